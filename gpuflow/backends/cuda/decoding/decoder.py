"""Gives the GPUs what they can decode or fit rightly, and leaves the rest to the CPU's decoder."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from gpuflow.data.decoding import Decoder, File, ReadAhead, is_image
from gpuflow.data.notices import notice_once
from gpuflow.data.values import Loaded, Resident
from gpuflow.data.video.codecs import IdleCodecs
from gpuflow.data.video.frames import FrameMaker
from gpuflow.errors import OutOfMemoryError, UsageError
from gpuflow.ports import Port

if TYPE_CHECKING:
    from gpuflow.backends.cuda.decoding.images import ImageStation
    from gpuflow.backends.cuda.decoding.jobs import Fitting
    from gpuflow.backends.cuda.decoding.jpegs import JpegStation
    from gpuflow.backends.cuda.decoding.station import FreeBlocks

#: The most for one call: files, their bytes, and those of their results. Each call has a cost in waits.
_FILES, _FILE_BYTES, _BLOCK_BYTES = 256, 32 << 20, 64 << 20
#: The last of those with ``fit: pad``, whose images are kept at their own size and seldom fill the buffer.
_PADDED_BYTES = 512 << 20
#: For each GPU: while some wait for it, others read their files.
_THREADS = 4


class GpuDecoder(Decoder):
    """With ``decode`` as ``cpu``, the GPUs only fit. What they need is imported with the first image."""

    def __init__(self, ordinals: Sequence[int], decode: str) -> None:
        super().__init__()
        self._ordinals, self._decode = ordinals, decode
        self._turns = itertools.count()
        self._idle: list[deque[ImageStation]] = [deque() for _ in ordinals]
        self._helpers: list[deque[JpegStation]] = [deque() for _ in ordinals]
        self._free: list[FreeBlocks] = [defaultdict(deque) for _ in ordinals]
        self._codecs = {it: IdleCodecs() for it in ordinals}
        self._fittings: dict[int, tuple[Port, Fitting | None]] = {}

    def read_ahead(self, port: Port, file_bytes: int) -> ReadAhead:
        if not self._fitting(port):
            return super().read_ahead(port, file_bytes)
        room = _PADDED_BYTES if port.fit == "pad" else _BLOCK_BYTES
        files = max(1, min(_FILES, _FILE_BYTES // max(file_bytes, 1), room // port.nbytes))
        threads = _THREADS * len(self._ordinals)
        return ReadAhead(files, threads, threads + 1)

    def load(self, files: Sequence[File], port: Port, key: str | None = None) -> list[Loaded]:
        images = [position for position, file in enumerate(files) if is_image(file)]
        fitted = self._fitted([files[position] for position in images], port) if images else {}
        loaded: dict[int, Loaded] = {images[position]: image for position, image in fitted.items()}
        if rest := [position for position in range(len(files)) if position not in loaded]:
            loaded.update(zip(rest, super().load([files[it] for it in rest], port, key), strict=True))
        return [loaded[position] for position in range(len(files))]

    def frame_makers(self, port: Port) -> list[FrameMaker]:
        from gpuflow.backends.cuda.decoding import nvdec

        makers = super().frame_makers(port)
        if (fitting := self._fitting(port)) and self._started(nvdec.describe, "video"):
            makers.insert(0, nvdec.GpuFrameMaker(fitting, self._station, self._codecs))
        return makers

    def close_codecs(self) -> None:
        """Frees the decoders of video that wait for a clip."""
        for codecs in self._codecs.values():
            codecs.close()

    def close(self) -> None:
        """A station that is in use is freed when its thread is done with it."""
        idle, self._idle = self._idle, [deque(maxlen=0) for _ in self._ordinals]
        for station in list(itertools.chain(*idle)):
            station.close()
        self.close_codecs()
        super().close()
        for helpers in self._helpers:  # the pool has ended, so none is in use
            while helpers:
                helpers.pop().close()

    def _fitted(self, files: Sequence[File], port: Port) -> dict[int, Resident]:
        if not (fitting := self._fitting(port)):
            return {}
        try:
            with self._station() as station:
                if not station.has_tried_nvjpeg:
                    self._started(station.use_nvjpeg, "JPEG")
                    station.has_tried_nvjpeg = True
                loaded, on_gpu = station.load(files, fitting)
        except OutOfMemoryError:
            notice_once("the GPU has too little free memory to decode some images, so the CPU does")
            return {}
        self.count("gpu", on_gpu)
        self.count("cpu", len(loaded) - on_gpu)
        return loaded

    def _started(self, start: Callable[[], object], what: str) -> bool:
        if self._decode == "cpu":
            return False
        try:
            start()
        except UsageError as error:
            if self._decode == "gpu":
                raise
            notice_once(f"decoding {what} on the CPU, because {error}")
            return False
        return True

    def _fitting(self, port: Port) -> Fitting | None:
        if id(port) not in self._fittings:
            from gpuflow.backends.cuda.decoding import jobs

            self._fittings[id(port)] = port, jobs.Fitting(port) if jobs.serves(port) else None
        return self._fittings[id(port)][1]

    @contextlib.contextmanager
    def _station(self) -> Iterator[ImageStation]:
        """The GPUs take turns. No caller waits: there are as many stations as were ever in use at once."""
        from gpuflow.backends.cuda.decoding.images import ImageStation

        turn = next(self._turns) % len(self._ordinals)
        try:
            station = self._idle[turn].pop()
        except IndexError:
            station = ImageStation(
                self._ordinals[turn],
                len(self._ordinals) > 1,
                self._free[turn],
                self._pool,
                self._helpers[turn],
            )
        yield station
        self._idle[turn].append(station)

"""A batch of plain images: nvJPEG decodes those that it can, and the CPU's threads the rest."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from typing import NamedTuple

from gpuflow import tracing
from gpuflow.backends.copier.files import FileReader
from gpuflow.backends.cuda.decoding.jobs import RGB, Fitting, Raster
from gpuflow.backends.cuda.decoding.jpegs import Jpeg, JpegStation
from gpuflow.backends.cuda.decoding.station import FreeBlocks, rounded_up
from gpuflow.data.decoding import File, decoding_threads
from gpuflow.data.images.channels import report_grey
from gpuflow.data.images.plain import Plain, look
from gpuflow.data.values import Resident
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import beside_captures, pinned_empty
from gpuflow.ports import subject
from gpuflow.tensor import align

#: The pixels that are decoded before any is fitted; a single image may have more.
_ROUND_BYTES = 512 << 20
#: The same for what one of the CPU's threads decodes before it uploads.
_SHARE_BYTES = 4 << 20
#: Each of those keeps the pinned memory that it decodes into. Uploads from other memory take turns.
_own = threading.local()


class _Found(NamedTuple):
    position: int
    start: int
    length: int
    plain: Plain
    layout: int
    on_gpu: bool
    nbytes: int


class ImageStation(JpegStation):
    """``helpers`` are idle stations for the pool's threads. The stations of a GPU share them."""

    def __init__(
        self, ordinal: int, shared: bool, free: FreeBlocks, pool: Executor, helpers: deque[JpegStation]
    ) -> None:
        super().__init__(ordinal, shared, free)
        self._pool, self._helpers, self._reader = pool, helpers, FileReader(pinned_empty)
        self.has_tried_nvjpeg = False

    def load(self, files: Sequence[File], fitting: Fitting) -> tuple[dict[int, Resident], int]:
        """By position, the files that it could read; and how many of them the GPU decoded."""
        loaded: dict[int, Resident] = {}
        first, on_gpu, name = 0, 0, fitting.port.name
        with self.working():
            while first < len(files):
                with tracing.span(f"read {name}", "decode"):
                    places = self._reader.read(files[first:])
                for found in self._rounds(places, first, fitting):
                    with tracing.span(f"decode {name}", "decode", len(found)):
                        rasters = self._decode(found, name)
                    if rasters:
                        with tracing.span(f"fit {name}", "decode", len(rasters)):
                            images = self.fit(list(rasters.values()), fitting)
                        loaded.update(zip(rasters, images, strict=True))
                        on_gpu += len([it for it in found if it.on_gpu and it.position in rasters])
                first += len(places)
        return loaded, on_gpu

    def _rounds(self, places: list[tuple[int, int]], first: int, fitting: Fitting) -> Iterator[list[_Found]]:
        found: list[_Found] = []
        used, data = 0, self._reader.data
        for position, (start, length) in enumerate(places, first):
            if not (plain := look(data[start : start + length], fitting.port)):
                continue
            height, width, grey, orientation, filtered, usual = plain
            if not fitting.takes(height, width, orientation):
                continue
            if fitting.grey and not grey:
                report_grey(fitting.port, subject(fitting.port))
            on_gpu = usual and self.jpeg is not None
            layout = RGB if on_gpu else plain.pixel_bytes
            nbytes = align(height * (filtered + width * layout))
            if found and used + nbytes > _ROUND_BYTES:
                yield found
                found, used = [], 0
            found.append(_Found(position, start, length, plain, layout, on_gpu, nbytes))
            used += nbytes
        if found:
            yield found

    def _decode(self, found: list[_Found], name: str) -> dict[int, Raster]:
        """By position, those that are not damaged."""
        on_cpu, on_gpu = [it for it in found if not it.on_gpu], [it for it in found if it.on_gpu]
        address, rasters = self.scratch("pixels", sum([it.nbytes for it in found])), {}
        for position, _, _, plain, layout, _, nbytes in on_cpu + on_gpu:
            height, width, _, orientation, filtered, _ = plain
            rasters[position] = Raster(
                address, filtered + width * layout, layout, height, width, orientation, filtered
            )
            address += nbytes
        jpegs = [
            Jpeg(it.position, (self._reader.address + it.start, it.length), rasters[it.position])
            for it in on_gpu
        ]
        others: list[Future[Iterable[int]]] = [
            self._pool.submit(self._upload, it, rasters[it[0].position].address, name)
            for it in _shares(on_cpu)
        ]
        if self.jpeg and len(jpegs) > 1 and self.jpeg.is_serial(len(jpegs)):
            threads = min(len(jpegs), decoding_threads())
            others += [self._pool.submit(self._help, jpegs[at::threads], name) for at in range(threads)]
            jpegs = []
        try:
            refused = self.decode_jpegs(jpegs)
        finally:
            wait(others)
        refused.update(*(it.result() for it in others))
        return {position: rasters[position] for position in sorted(rasters.keys() - refused)}

    def _help(self, share: list[Jpeg], name: str) -> set[int]:
        """Decodes them on a stream of its own, and waits. Gives those that are refused."""
        try:
            helper = self._helpers.pop()
        except IndexError:
            helper = JpegStation(self.context.device.ordinal, False, defaultdict(deque))
            helper.use_nvjpeg()
        with tracing.span(f"decode {name}", "decode", len(share)), helper.working():
            refused = helper.decode_jpegs(share)
            helper.wait()
        self._helpers.append(helper)
        return refused

    def _upload(self, share: list[_Found], address: int, name: str) -> list[int]:
        """Decodes images that lie one behind the other from ``address`` on. Gives those that are damaged."""
        damaged, used, nbytes = [], 0, sum(it.nbytes for it in share)
        with tracing.span(f"decode {name}", "decode", len(share)), beside_captures(self.context):
            if len(getattr(_own, "pixels", ())) < nbytes:
                _own.pixels = pinned_empty(rounded_up(max(nbytes, _SHARE_BYTES)), "uint8")
            for it in share:
                if not it.plain.decode_into(
                    self._reader.data[it.start : it.start + it.length], _own.pixels[used:]
                ):
                    damaged.append(it.position)
                used += it.nbytes
            call(cu.cuMemcpyHtoDAsync, address, _own.pixels.ctypes.data, nbytes, self.stream)
            self.wait()
        return damaged


def _shares(found: list[_Found]) -> Iterator[list[_Found]]:
    """Each call of the driver queues for the interpreter again, so small images are uploaded together."""
    if found:
        size = max(1, min(len(found) // decoding_threads(), _SHARE_BYTES // max(it.nbytes for it in found)))
        yield from (found[start : start + size] for start in range(0, len(found), size))

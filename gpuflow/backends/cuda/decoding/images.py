"""A batch of plain images: nvJPEG decodes those that it can, and the CPU's threads the rest."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, wait
from typing import NamedTuple

import numpy as np

from gpuflow import tracing
from gpuflow.backends.copier.files import FileReader
from gpuflow.backends.cuda.decoding.jobs import GREY, RGB, RGBX, Fitting, Raster
from gpuflow.backends.cuda.decoding.nvjpeg import BatchDecoder, has_engines
from gpuflow.backends.cuda.decoding.station import Station
from gpuflow.data.decoding import File
from gpuflow.data.images.channels import report_grey
from gpuflow.data.images.plain import Plain, look
from gpuflow.data.ports import Resident, subject
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import beside_captures
from gpuflow.errors import UsageError
from gpuflow.tensor import align

#: The pixels that are decoded before any is fitted; a single image may have more.
_ROUND_BYTES = 256 << 20
#: Each of the CPU's threads keeps the memory that it decodes into.
_own = threading.local()


class _Found(NamedTuple):
    position: int
    start: int
    length: int
    plain: Plain
    on_gpu: bool
    #: Its address is from the start of its round's memory.
    raster: Raster


class ImageStation(Station):
    def __init__(self, ordinal: int, shared: bool, pool: Executor) -> None:
        super().__init__(ordinal, shared)
        self._pool, self._reader = pool, FileReader()
        self._jpeg: BatchDecoder | None = None
        self.has_tried_nvjpeg = False

    def use_nvjpeg(self, engines_only: bool) -> None:
        with self.working():
            if engines_only and not has_engines(self.context.device.ordinal):
                raise UsageError(
                    "the GPU has no JPEG engines; --decode gpu uses CUDA kernels, which are less exact"
                )
            self._jpeg = BatchDecoder(self.context.device.ordinal)
        self.resources.cleanup.callback(self._jpeg.close)

    def load(self, files: Sequence[File], fitting: Fitting) -> tuple[dict[int, Resident], int]:
        """By position, the files that it could read; and how many of them the GPU decoded."""
        loaded: dict[int, Resident] = {}
        first = on_gpu = 0
        with self.working():
            while first < len(files):
                with tracing.span("read files", "decode"):
                    places = self._reader.read(files[first:])
                for found in self._rounds(places, first, fitting):
                    with tracing.span("decode", "decode", len(found)):
                        good = self._decode(found)
                    if good:
                        with tracing.span("fit", "decode", len(good)):
                            images = self.fit([it.raster for it in good], fitting)
                        loaded.update(zip((it.position for it in good), images, strict=True))
                        on_gpu += sum(it.on_gpu for it in good)
                first += len(places)
        return loaded, on_gpu

    def _rounds(self, places: list[tuple[int, int]], first: int, fitting: Fitting) -> Iterator[list[_Found]]:
        found: list[_Found] = []
        used, data = 0, self._reader.data
        for position, (start, length) in enumerate(places, first):
            if not (plain := look(data[start : start + length], fitting.port)):
                continue
            height, width, grey, orientation, _, usual = plain
            if not fitting.takes((width, height) if orientation > 4 else (height, width)):
                continue
            if not grey and fitting.grey:
                report_grey(fitting.port, subject(fitting.port))
            on_gpu = usual and self._jpeg is not None
            layout = RGB if on_gpu else GREY if grey else RGBX
            if found and used + height * width * layout > _ROUND_BYTES:
                yield found
                found, used = [], 0
            raster = Raster(used, width * layout, layout, height, width, orientation)
            found.append(_Found(position, start, length, plain, on_gpu, raster))
            used += align(height * raster.pitch)
        if found:
            yield found

    def _decode(self, found: list[_Found]) -> list[_Found]:
        """Those that are not damaged, with the true addresses of their pixels."""
        last = found[-1].raster
        base = self.scratch("pixels", last.address + last.height * last.pitch)
        found = [_Found(*it[:-1], Raster(base + it.raster.address, *it.raster[1:])) for it in found]
        on_cpu = {it.position: self._pool.submit(self._upload, it) for it in found if not it.on_gpu}
        try:
            refused = self._refused([it for it in found if it.on_gpu])
        finally:
            wait(on_cpu.values())
        refused.update(position for position, decoded in on_cpu.items() if not decoded.result())
        return [it for it in found if it.position not in refused]

    def _refused(self, found: list[_Found]) -> set[int]:
        """One file can fail a whole batch, so that is halved until the file is alone."""
        if not (found and self._jpeg):
            return set()
        files = [(self._reader.address + it.start, it.length) for it in found]
        accepted = self._jpeg.decode(files, [it.raster for it in found], self.stream)
        call(cu.cuStreamSynchronize, self.stream)  # until then, the decoder's own memory is in use
        if accepted or len(found) == 1:
            return set() if accepted else {found[0].position}
        return self._refused(found[: len(found) // 2]) | self._refused(found[len(found) // 2 :])

    def _upload(self, found: _Found) -> bool:
        nbytes = found.raster.height * found.raster.pitch
        if len(getattr(_own, "pixels", ())) < nbytes:
            _own.pixels = np.empty(nbytes, np.uint8)
        data = self._reader.data[found.start : found.start + found.length]
        with tracing.span("decode", "decode"), beside_captures(self.context):
            if decoded := found.plain.decode_into(data, _own.pixels):
                # A copy from pageable memory has read its source when the call returns.
                call(cu.cuMemcpyHtoDAsync, found.raster.address, _own.pixels.ctypes.data, nbytes, self.stream)
        return decoded

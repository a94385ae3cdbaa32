"""JPEGs through nvJPEG, on a station's stream."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuflow.backends.cuda.decoding.jobs import Raster
from gpuflow.backends.cuda.decoding.nvjpeg import BatchDecoder
from gpuflow.backends.cuda.decoding.station import Station
from gpuflow.driver.memory import releases


class Jpeg(NamedTuple):
    position: int
    #: Its address and length.
    file: tuple[int, int]
    raster: Raster


class JpegStation(Station):
    jpeg: BatchDecoder | None = None

    def use_nvjpeg(self) -> None:
        with releases.between_captures(), self.working():
            self.jpeg = BatchDecoder(self.context.device.ordinal)
        self.resources.cleanup.callback(self.jpeg.close)

    def decode_jpegs(self, jpegs: Sequence[Jpeg]) -> set[int]:
        """Queues them, and gives those that are refused. One can fail a whole batch, so that is halved."""
        if not (jpegs and self.jpeg):
            return set()
        if self.jpeg.decode([it.file for it in jpegs], [it.raster for it in jpegs], self.stream):
            return set()
        self.wait()  # until then, the decoder's own memory is in use
        if len(jpegs) == 1:
            return {jpegs[0].position}
        refused = self.decode_jpegs(jpegs[: len(jpegs) // 2])
        self.wait()
        return refused | self.decode_jpegs(jpegs[len(jpegs) // 2 :])

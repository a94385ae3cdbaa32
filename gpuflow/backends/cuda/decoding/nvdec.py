"""Video on a GPU's engines, through PyAV, so that the frames and their order are those of the CPU."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gpuflow.backends.cuda.decoding.jobs import LUMA_SHARES, NV12, Fitting, Raster
from gpuflow.backends.cuda.decoding.station import Station
from gpuflow.data import media
from gpuflow.data.images.channels import report_grey
from gpuflow.data.values import Loaded
from gpuflow.data.video.frames import FrameMaker
from gpuflow.driver.api import call, cu
from gpuflow.errors import UsageError
from gpuflow.ports import subject

#: Their standards fix every bit of a decoded frame.
_CODECS = ("h264", "hevc", "vp8", "vp9")
_FULL_RANGE = 2
#: FFmpeg takes the primary context only with flags of its own, and the current one as it is.
_CONTEXT = {"primary_ctx": "0", "current_ctx": "1"}


def describe() -> str:
    """Raises if it cannot be used."""
    if "cuda" not in media.pyav().codec.hwaccel.hwdevices_available():
        raise UsageError(
            "this PyAV is built without NVDEC: pip install --force-reinstall --only-binary av av"
        )
    try:
        ctypes.CDLL("libnvcuvid.so.1")
    except OSError:
        raise UsageError(
            "the driver's libnvcuvid.so.1 is missing; a container needs NVIDIA_DRIVER_CAPABILITIES=all"
        ) from None
    return f"through PyAV, for {', '.join(_CODECS)}"


class GpuFrameMaker(FrameMaker):
    """``lend`` gives a station for as long as a clip is open."""

    on_gpu = True

    def __init__(
        self, fitting: Fitting, lend: Callable[[], contextlib.AbstractContextManager[Station]]
    ) -> None:
        super().__init__(fitting.port)
        self._fitting, self._lend = fitting, lend

    def suits(self, stream: Any) -> bool:
        codec = stream.codec_context
        return codec.name in _CODECS and codec.pix_fmt in ("yuv420p", "yuvj420p")

    def for_session(self) -> FrameMaker:
        return GpuFrameMaker(self._fitting, self._lend)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[Any]:
        with self._lend() as station, station.working():
            self._station = station
            gpu = str(station.context.device.ordinal)
            hardware = media.pyav().codec.hwaccel.HWAccel("cuda", gpu, False, _CONTEXT, is_hw_owned=True)
            with media.opened(path, "video", hardware) as stream:
                yield stream

    def make(self, frames: Sequence[Any], orientation: int) -> list[Loaded]:
        rasters = [raster for frame in frames if (raster := self._raster(frame, orientation))]
        # FFmpeg fills its frames on the legacy stream.
        call(cu.cuStreamSynchronize, cu.CU_STREAM_LEGACY)
        if not frames or len(rasters) < len(frames):
            return super().make(frames, orientation)
        if self._fitting.grey:
            report_grey(self.port, subject(self.port))
        return list(self._station.fit(rasters, self._fitting))

    def _raster(self, frame: Any, orientation: int) -> Raster | None:
        if (
            frame.format.name != "cuda"
            or frame.sw_format.name != "nv12"
            or frame.colorspace not in LUMA_SHARES
        ):
            return None
        luma, chroma = frame.planes
        colours = frame.colorspace, frame.color_range == _FULL_RANGE
        size = frame.height, frame.width
        raster = Raster(
            luma.buffer_ptr, luma.line_size, NV12, *size, orientation, False, chroma.buffer_ptr, colours
        )
        return (
            raster if luma.line_size == chroma.line_size and self._fitting.takes(*size, orientation) else None
        )

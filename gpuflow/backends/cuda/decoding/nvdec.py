"""Video on a GPU's engines, through PyAV, so that the frames and their order are those of the CPU."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpuflow.backends.cuda.decoding.jobs import LUMA_SHARES, NV12, Fitting, Raster
from gpuflow.backends.cuda.decoding.station import Station
from gpuflow.data import media
from gpuflow.data.images.channels import report_grey
from gpuflow.data.images.picture import channels_of
from gpuflow.data.values import Loaded
from gpuflow.data.video.codecs import IdleCodecs, Loan, Settings
from gpuflow.data.video.colours import FULL_RANGE, HDR_TRANSFERS
from gpuflow.data.video.frames import FrameMaker, Unsuited, has_alpha_beside
from gpuflow.data.video.thinning import PROGRESSIVE
from gpuflow.data.video.view import Crop, View
from gpuflow.driver.api import call, cu
from gpuflow.errors import UsageError
from gpuflow.ports import subject

#: Their standards fix every bit of a decoded frame.
_CODECS = ("h264", "hevc", "vp8", "vp9")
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
    """``lend`` gives a station for as long as a clip is open. ``idle`` has each GPU's decoders."""

    on_gpu = True

    def __init__(
        self,
        fitting: Fitting,
        lend: Callable[[], contextlib.AbstractContextManager[Station]],
        idle: Mapping[int, IdleCodecs],
    ) -> None:
        super().__init__(fitting.port)
        self._fitting, self._lend, self._idle = fitting, lend, idle

    def suits(self, stream: Any, crop: Crop) -> bool:
        codec = stream.codec_context
        plain = (
            codec.name in _CODECS and codec.pix_fmt in ("yuv420p", "yuvj420p") and _has_plain_colours(codec)
        )
        # NVDEC rounds odd sides up.
        whole = not (any(crop) or codec.height % 2 or codec.width % 2 or codec.field_order > PROGRESSIVE)
        fits = any(self._fitting.takes(codec.height, codec.width, turn) for turn in (1, 6))
        return plain and whole and fits and not (has_alpha_beside(stream) and channels_of(self.port) == (4,))

    def for_session(self) -> FrameMaker:
        return GpuFrameMaker(self._fitting, self._lend, self._idle)

    @contextlib.contextmanager
    def decoder(self, settings: Settings, stream: Any = None, threads: int = 1) -> Iterator[Loan]:
        with self._lend() as station, station.working():
            self._station, gpu = station, station.context.device.ordinal
            hardware = media.pyav().codec.hwaccel.HWAccel
            with self._idle[gpu].lend(
                settings, lambda: hardware("cuda", str(gpu), False, _CONTEXT, is_hw_owned=True)
            ) as loan:
                self._codec, self._size = loan.codec, (settings.height, settings.width)
                yield loan

    def make(self, frames: Sequence[tuple[Any, View]]) -> list[Loaded]:
        if not (rasters := [self._raster(frame, view) for frame, view in frames]):
            return []
        # FFmpeg fills its frames on the legacy stream.
        call(cu.cuStreamSynchronize, cu.CU_STREAM_LEGACY)
        if self._fitting.grey:
            report_grey(self.port, subject(self.port))
        return list(self._station.fit(rasters, self._fitting))

    def _raster(self, frame: Any, view: View) -> Raster:
        size = frame.height, frame.width
        if (
            frame.format.name != "cuda"
            or frame.sw_format.name != "nv12"
            or frame.interlaced_frame  # the CPU takes the colours of each field by itself
            or not _has_plain_colours(frame)
            # A frame on the GPU keeps what is cropped at the left and top. At a new size, NVDEC starts anew,
            # without the frames that VP9 may still refer to.
            or not size == self._size == (self._codec.height, self._codec.width)
            or not self._fitting.takes(*size, view.orientation)
        ):
            raise Unsuited
        luma, chroma = frame.planes
        if luma.line_size != chroma.line_size:
            raise Unsuited
        colours, shown = (frame.colorspace, frame.color_range == FULL_RANGE), view.shown(frame, self.port)
        return Raster(
            luma.buffer_ptr,
            luma.line_size,
            NV12,
            *size,
            view.orientation,
            False,
            chroma.buffer_ptr,
            colours,
            shown,
        )


def _has_plain_colours(tagged: Any) -> bool:
    return tagged.colorspace in LUMA_SHARES and tagged.color_trc not in HDR_TRANSFERS

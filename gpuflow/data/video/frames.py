"""From the frames that PyAV decodes to a port's values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from gpuflow.data import media
from gpuflow.data.convert import conform_image
from gpuflow.data.images.picture import channels_of
from gpuflow.data.notices import notice_for_port
from gpuflow.data.values import Loaded
from gpuflow.data.video.codecs import Loan, Settings, prepared
from gpuflow.data.video.colours import Colours
from gpuflow.data.video.view import Crop, View
from gpuflow.errors import InputError
from gpuflow.ports import Port, subject

#: WebM has alpha in a stream beside the colours, which FFmpeg's own decoders pass over.
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}


class Unsuited(Exception):
    """A GPU would not give this frame as the CPU does."""


class FrameMaker:
    """Decodes on the CPU. Each thread that decodes a part of a clip has its own, from `for_session`."""

    on_gpu = False

    def __init__(self, port: Port) -> None:
        self.port, self._colours = port, Colours(port)

    def suits(self, stream: Any, crop: Crop) -> bool:
        return True

    def for_session(self) -> FrameMaker:
        return FrameMaker(self.port)

    @contextlib.contextmanager
    def decoder(self, settings: Settings, stream: Any = None, threads: int = 1) -> Iterator[Loan]:
        """For the packets of a stream with these settings. `make` is called within."""
        yield Loan(
            prepared(self._codec_for(stream), settings.is_strict, threads) if stream else settings.create()
        )

    def _codec_for(self, stream: Any) -> Any:
        own = stream.codec_context
        if not has_alpha_beside(stream) or channels_of(self.port) != (4,):
            return own
        if _WITH_ALPHA[own.name] not in media.pyav().codecs_available:
            raise InputError("its alpha needs libvpx: pip install --force-reinstall --only-binary av av")
        codec = media.pyav().CodecContext.create(_WITH_ALPHA[own.name], "r")
        for name in ("colorspace", "color_range", "color_trc", "color_primaries"):
            setattr(codec, name, getattr(own, name))
        return codec

    def make(self, frames: Sequence[tuple[Any, View]]) -> list[Loaded]:
        return [self._make(frame, view) for frame, view in frames]

    def _make(self, frame: Any, view: View) -> Loaded:
        from gpuflow.data.images import pillow

        port, what, image = self.port, subject(self.port), self._colours.image(frame)
        if any(view.crop):
            left, top, right, bottom = view.crop
            if left + right >= image.width or top + bottom >= image.height:
                raise InputError("its crop leaves nothing of a frame")
            image = image.crop((left, top, image.width - right, image.height - bottom))
        try:
            picture = pillow.decode(image, port, what, view.orientation)
            sample = conform_image(picture._replace(shown=(shown := view.shown(frame, port))), port, what)
        except InputError as error:
            return error.bare()
        return sample._replace(original_size=shown or sample.original_size)


def has_alpha_beside(stream: Any) -> bool:
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return stream.codec_context.name in _WITH_ALPHA and tags.get("alpha_mode") == "1"


def report_dropped_alpha(stream: Any, port: Port) -> None:
    if has_alpha_beside(stream) and channels_of(port) != (4,):
        notice_for_port(port, "alpha", f"{subject(port)} has an alpha channel, which is dropped")

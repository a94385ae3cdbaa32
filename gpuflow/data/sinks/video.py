"""Items as the frames of an H.264 clip."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from gpuflow.data import media
from gpuflow.data.atomic import PendingFile, writing
from gpuflow.data.formats.image import black_and_white
from gpuflow.data.notices import notice_for_port
from gpuflow.data.record import Origin, Record
from gpuflow.data.sinks.protocol import Destination, Sink, entry_objection
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import Location, RunError
from gpuflow.tensor import Array, describe

#: The usual frame rates are whole numbers of these.
_TICK = Fraction(1, 90_000)
_CONTAINERS = {".mp4": "mp4", ".mkv": "matroska"}
_USUAL_FPS = 30.0
#: x264 rounds a ratio with larger ones.
_LARGEST_ASPECT_TERM = 4096
_SETTINGS = {"crf": "18", "preset": "veryfast"}
#: FFmpeg's numbers.
_BT709 = _LIMITED = 1


class VideoSink(Sink):
    """Frames of video keep their times. Other items come at the destination's ``fps``."""

    seen_early = False
    takes_fps = True

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        (place,) = places
        self._av, self._place, self._fps = media.pyav(), place, place.fps or _USUAL_FPS
        self._pending = cleanup.enter_context(contextlib.closing(PendingFile(place.path)))
        self._container = self._av.open(self._pending.file, "w", _CONTAINERS[place.suffix])
        cleanup.callback(self._abandon)
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._stream: Any = None
        self._latest, self._aspect = -1, 1.0
        #: By time, for the frames that the encoder still holds.
        self._durations: dict[int, int] = {}

    @classmethod
    def objection(cls, place: Destination) -> str | None:
        port = place.port
        is_frame = len(port.shape) >= 2 and 0 not in port.shape and port.shape[2:] in ((), (1,), (3,))
        varies = " with a count" * port.counted or " of a size that varies" * bool(port.varies or port.join)
        if entry_objection(place) or (is_frame and port.dtype.name in ("uint8", "bool") and not varies):
            return entry_objection(place)
        found = describe(port.shape, port.dtype) + varies
        return f"it is {found}, and video takes uint8 [height, width] or [height, width, 3]"

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            for origin, results in record.rows():
                self._write(origin, results)

    def _write(self, origin: Origin, results: Mapping[str, Array]) -> None:
        timed = origin.frame is not None
        clock, duration = (
            (origin.clock, origin.duration) if timed else (origin.item / self._fps, 1 / self._fps)
        )
        pixels = np.ascontiguousarray(black_and_white(results[self._place.port.name]))
        grey = pixels.shape[2:] != (3,)
        with self._encoding():
            stream = self._stream = self._stream or self._add_stream(duration, origin.aspect)
            if origin.aspect != self._aspect:
                message = (
                    f"{self._place.text} can have only one shape of pixels, and takes that of its first frame"
                )
                notice_for_port(
                    self._place.port, "aspect", f"{message}; `fit: letterbox` would make all square"
                )
            frame = self._av.VideoFrame.from_ndarray(
                pixels.reshape(pixels.shape[:2]) if grey else pixels, "gray" if grey else "rgb24"
            )
            frame = self._reformatter.reformat(
                frame, format=stream.codec_context.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG"
            )
            frame.time_base, frame.pts = _TICK, max(round(clock / _TICK), self._latest + 1)
            self._latest, self._durations[frame.pts] = frame.pts, round(duration / _TICK)
            self._encode(frame)

    def finish(self) -> None:
        if self._stream is None:
            raise RunError("there is no item, and a video needs one", Location(self._place.text))
        with self._encoding():
            self._encode(None)
            self._container.close()
            self._pending.sync()

    def publish(self) -> None:
        with writing(self._place.text):
            self._pending.publish()

    def _add_stream(self, duration: float, aspect: float) -> Any:
        height, width = self._place.port.shape[:2]
        rate = Fraction(1 / duration).limit_denominator(1001) or 1
        stream = self._container.add_stream("libx264", rate, _SETTINGS, width=width, height=height)
        codec = stream.codec_context
        # Halved colour planes need even sides.
        codec.pix_fmt = "yuv444p" if height % 2 or width % 2 else "yuv420p"
        stream.time_base = codec.time_base = _TICK
        codec.colorspace, codec.color_range, codec.thread_type = _BT709, _LIMITED, "AUTO"
        self._aspect = aspect
        if aspect != 1:
            codec.sample_aspect_ratio = Fraction(aspect).limit_denominator(_LARGEST_ASPECT_TERM)
        return stream

    def _encode(self, frame: Any) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts, 0)
            self._container.mux(packet)

    @contextlib.contextmanager
    def _encoding(self) -> Iterator[None]:
        try:
            with writing(self._place.text):
                yield
        except self._av.FFmpegError as error:
            raise RunError(f"cannot encode it: {error.strerror}", Location(self._place.text)) from None

    def _abandon(self) -> None:
        with contextlib.suppress(self._av.FFmpegError, OSError):
            self._container.close()

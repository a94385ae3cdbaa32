"""One decoder's share of a clip. Each reads all the packets, which is cheap, and decodes only its own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow import tracing
from gpuflow.data import media
from gpuflow.data.values import Loaded
from gpuflow.data.video.frames import FrameMaker, orientation_of
from gpuflow.data.video.stretches import ends_early, has_times, starts_afresh, stretches
from gpuflow.errors import InputError


class Frame(NamedTuple):
    #: Its place in the clip, if each packet of the stretches that were passed over is one frame.
    number: int
    stretch: int
    #: In seconds; the time is from the clip's start.
    time: float
    duration: float
    #: None if it is not wanted.
    value: Loaded | None


class Share(NamedTuple):
    """Each ``step``-th stretch, from ``first`` on."""

    first: int
    step: int


def session(
    path: Path, share: Share, maker: FrameMaker, wanted: Callable[[int], bool], group: int
) -> Generator[list[Frame], None, None]:
    """Gives up to ``group`` frames at a time. At damage, it gives those before, and then raises."""
    with maker.open(path) as stream:
        stream.codec_context.thread_type = "SLICE"  # threads for whole frames would report damage late
        stream.codec_context.thread_count = 0 if share.step == 1 and not maker.on_gpu else 1
        decoded = _decoded(stream, share, maker.on_gpu)
        orientation, damage, more = 0, None, True
        while more:
            frames: list[tuple[Frame, Any]] = []
            with tracing.span(f"decode {maker.port.name}", "decode"):
                try:
                    while len(frames) < group and (more := bool(entry := next(decoded, ()))):
                        frames.append(entry)  # type: ignore[arg-type]
                except InputError as error:
                    damage, more = error, False
                if not frames:
                    break
                orientation = orientation or orientation_of(frames[0][1])
                kept = {frame.number: pixels for frame, pixels in frames if wanted(frame.number)}
                values = dict(zip(kept, maker.make(list(kept.values()), orientation), strict=True))
            yield [frame._replace(value=values.get(frame.number)) for frame, _ in frames]
        if damage:
            raise damage


def _decoded(stream: Any, share: Share, on_gpu: bool) -> Iterator[tuple[Frame, Any]]:
    """Its stretches go to the codec back to back, since a reset would make a GPU's decoder start anew."""
    av, codec, unit = media.pyav(), stream.codec_context, float(stream.time_base)
    start, usual = (stream.start_time or 0) * unit, 1 / float(stream.guessed_rate or 30)
    #: For each stretch that the codec has been given and has not begun: its first time, frame and number.
    coming: deque[tuple[int, int, int]] = deque()
    number = stretch = 0
    end, timed = 0.0, has_times(stream)

    def numbered(found: list[Any]) -> Iterator[tuple[Frame, Any]]:
        nonlocal number, stretch, end
        for pixels in found:
            if pixels.is_corrupt:
                raise InputError(_damaged(end, "a frame is incomplete"))
            if coming and pixels.pts == coming[0][0]:
                _, first, stretch = coming.popleft()
                # A lone decoder counts for itself, from the frame at which it began.
                number = first if share.step > 1 or stretch == share.first else number
            time = end if pixels.pts is None or not timed else pixels.pts * unit - start
            duration = pixels.duration * unit or usual
            yield Frame(number, stretch, time, duration, None), pixels
            number, end = number + 1, time + duration

    packets = shown = current = 0
    latest, cause = 0.0, ""
    try:
        for index, packet in stretches(stream):
            # Where two .ts files are joined, a whole packet is marked too. Only the CPU's decoder can tell.
            if packet.is_corrupt and (on_gpu or stream.container.format.name != "mpegts"):
                cause = "a packet is incomplete"
                break
            if not packets and codec.name == "h264" and not starts_afresh(packet, stream):
                codec.options, codec.thread_count = {}, 1  # its first frames refer to some that were cut off
            if index >= share.first and (index - share.first) % share.step == 0:
                if index != current:
                    coming.append((packet.pts, shown, index))
                yield from numbered(codec.decode(packet))
            current, packets, shown = index, packets + 1, shown + (not packet.is_discard)
            latest = max(latest, ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * unit)
        else:
            cause = "it ends early" if ends_early(stream, packets, latest) else ""
    except av.FFmpegError as error:
        cause = error.strerror
    try:
        for pixels in codec.decode(None):
            # What the codec still holds may lie beyond frames that the damage has taken.
            if cause and timed and pixels.pts is not None and pixels.pts * unit - start > end + usual / 2:
                break
            yield from numbered([pixels])
    except av.FFmpegError as error:
        cause = cause or error.strerror
    if cause:
        raise InputError(_damaged(end, cause))


def _damaged(seconds: float, cause: str) -> str:
    return f"the clip is damaged or truncated at {seconds:.3f} s ({cause})"

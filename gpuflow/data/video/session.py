"""One decoder's share of a clip. Each reads all the packets, which is cheap, and decodes only its own."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from gpuflow import tracing
from gpuflow.data import media
from gpuflow.data.values import Loaded
from gpuflow.data.video.clock import Clock
from gpuflow.data.video.colours import report_guess
from gpuflow.data.video.frames import FrameMaker, Unsuited
from gpuflow.data.video.recordings import Recording
from gpuflow.data.video.stretches import Damage, Incomplete, Share, Stretch, packets_of
from gpuflow.data.video.units import Units
from gpuflow.data.video.view import Crop, View, orientation_of


class Frame(NamedTuple):
    #: Its place in the clip, if each packet of the stretches that were passed over is one frame.
    number: int
    stretch: int
    #: In seconds; the time is from the clip's start.
    time: float
    duration: float
    #: The width of its value's pixels over their height.
    aspect: float
    #: None if it is not wanted.
    value: Loaded | None = None


def session(
    recording: Recording,
    share: Share,
    crop: Crop,
    maker: FrameMaker,
    wanted: Callable[[int], bool],
    group: int,
) -> Generator[list[Frame], None, None]:
    """Gives up to ``group`` frames at a time. At damage, it gives those before, and then raises."""
    with maker.open(recording) as stream:
        decoded, damage, more = _decoded(stream, share, crop, maker), None, True
        while more:
            frames: list[tuple[Frame, Any, View]] = []
            with tracing.span(f"decode {maker.port.name}", "decode"):
                try:
                    while len(frames) < group and (more := bool(entry := next(decoded, ()))):
                        frames.append(entry)  # type: ignore[arg-type]
                except Damage as error:
                    damage, more = error, False
                if not frames:
                    break
                kept = {
                    frame.number: (pixels, view) for frame, pixels, view in frames if wanted(frame.number)
                }
                values = dict(zip(kept, maker.make(list(kept.values())), strict=True))
            yield [frame._replace(value=values.get(frame.number)) for frame, _, _ in frames]
        if damage:
            raise damage


def _decoded(stream: Any, share: Share, crop: Crop, maker: FrameMaker) -> Iterator[tuple[Frame, Any, View]]:
    """Its stretches go to the codec back to back, since a reset would make a GPU's decoder start anew."""
    av, own, codec = media.pyav(), stream.codec_context, maker.codec(stream)
    codec.flags |= av.codec.context.Flags.unaligned  # or it leaves some of a crop at the left
    codec.thread_type = "SLICE"  # threads for whole frames would report damage late
    codec.thread_count = 0 if share.step == 1 and not maker.on_gpu else 1
    # The container's shape of pixels overrules the codec's, which can change at a keyframe.
    stated = stream.sample_aspect_ratio if stream.sample_aspect_ratio != own.sample_aspect_ratio else None
    packets, view, cause = packets_of(stream, share, strict=maker.on_gpu), None, ""
    number, units = 0, Units(own)
    #: By the time of each keyframe that the codec holds. Its own may be that of a later one already.
    aspects: dict[int | None, Any] = {}
    #: Each stretch that the codec has been given and has not ended, with the times of the frames to come.
    given: deque[tuple[Stretch, set[int]]] = deque()

    def numbered(found: list[Any]) -> Iterator[tuple[Frame, Any, View]]:
        nonlocal number, view
        for pixels in found:
            if pixels.is_corrupt:
                raise Damage("a frame is incomplete")
            if len(given) > 1 and pixels.pts in given[1][1] and pixels.pts not in given[0][1]:
                given.popleft()
                number = given[0][0].frame if share.step > 1 else number  # a lone one counts for itself
            given[0][1].discard(pixels.pts)
            if not view or pixels.key_frame:
                aspect = float(stated or aspects.pop(pixels.pts, own.sample_aspect_ratio) or 1)
                view = View(crop, aspect, view.orientation if view else turned or orientation_of(pixels))
                report_guess(pixels, maker.port)
            aspect = view.aspect_in(pixels, maker.port)
            yield Frame(number, given[0][0].ordinal, *clock.show(pixels), aspect), pixels, view
            number += 1

    try:
        if not (first := next(packets, None)):
            return
        number, clock = first[0].frame, Clock(stream, first[1])
        if own.name == "h264" and not units.starts_afresh(first[1]):
            codec.options, codec.thread_count = {}, 1  # its first frames refer to some that were cut off
        # Only the stream's own decoder is told of a turn.
        turned = 0 if codec is own else max(map(orientation_of, own.decode(first[1])), default=1)
        for stretch, packet in itertools.chain([first], packets):
            if maker.on_gpu and packet.is_keyframe and units.has_no_colours(packet):
                raise Unsuited  # NVDEC leaves the planes of colour as it finds them
            if not given or given[-1][0] != stretch:
                given.append((stretch, set()))
            if packet.pts is not None:
                given[-1][1].add(packet.pts)
            found = codec.decode(packet)
            if packet.is_keyframe and not stated:
                aspects[packet.pts] = own.sample_aspect_ratio
            yield from numbered(found)
    except av.FFmpegError as error:
        cause = "nothing more has come" if isinstance(error, av.ExitError) else error.strerror
    except Incomplete as error:
        cause = str(error)
    try:
        for pixels in codec.decode(None) if given else ():
            # What the codec still holds may lie beyond frames that the damage has taken.
            if cause and clock.lies_beyond_a_gap(pixels):
                break
            yield from numbered([pixels])
    except av.FFmpegError as error:
        cause = cause or error.strerror
    if cause:
        raise Damage(cause)

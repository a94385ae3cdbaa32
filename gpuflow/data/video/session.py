"""One decoder's share of a clip. Each reads all the packets, which is cheap, and decodes only its own."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, TypeAlias

from gpuflow import tracing
from gpuflow.data import media
from gpuflow.data.values import Loaded
from gpuflow.data.video.clock import Clock
from gpuflow.data.video.codecs import Settings, prepared
from gpuflow.data.video.colours import report_guess
from gpuflow.data.video.frames import FrameMaker, Unsuited, report_dropped_alpha
from gpuflow.data.video.stretches import Damage, Incomplete, Share, Stretch, packets_of
from gpuflow.data.video.thinning import Group, Unforeseen, groups_of
from gpuflow.data.video.units import Units
from gpuflow.data.video.view import Crop, View, orientation_of

#: So many frames are handed on together at most, however few of them are wanted.
_MOST_TOGETHER = 256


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


#: With what was decoded for it, and how that is to be seen.
_Found: TypeAlias = tuple[Frame, tuple[Any, View] | None]


def session(
    opened: Callable[[], contextlib.AbstractContextManager[Any]],
    share: Share,
    crop: Crop,
    maker: FrameMaker,
    wanted: Callable[[int], bool],
    group: int,
    kept: Callable[[int], bool] | None = None,
) -> Generator[list[Frame], None, None]:
    """Gives up to ``group`` wanted frames at a time. At damage, it gives those before, and then raises.

    ``opened`` gives the stream. With ``kept``, it decodes only what those frames need.
    """
    with opened() as stream, contextlib.ExitStack() as stack:
        decoded, damage, more = _decoded(stream, share, crop, maker, kept, stack), None, True
        while more:
            frames: list[Frame] = []
            pixels: dict[int, tuple[Any, View]] = {}
            with tracing.span(f"decode {maker.port.name}", "decode"):
                try:
                    while (
                        len(pixels) < group
                        and len(frames) < _MOST_TOGETHER
                        and (more := bool(found := next(decoded, ())))
                    ):
                        frame, seen = found  # type: ignore[misc]
                        frames.append(frame)
                        if seen and wanted(frame.number):
                            pixels[frame.number] = seen
                except Damage as error:
                    damage, more = error, False
                values = dict(zip(pixels, maker.make(list(pixels.values())), strict=True))
            if not (more or damage):
                stack.close()  # so that the next clip can have the decoder while these frames wait
            if frames:
                yield [it._replace(value=values[it.number]) if it.number in values else it for it in frames]
        if damage:
            raise damage


def _decoded(
    stream: Any,
    share: Share,
    crop: Crop,
    maker: FrameMaker,
    kept: Callable[[int], bool] | None,
    stack: contextlib.ExitStack,
) -> Iterator[_Found]:
    av, own, packets = media.pyav(), stream.codec_context, packets_of(stream, share, strict=maker.on_gpu)
    try:
        if not (first := next(packets, None)):
            return
        report_dropped_alpha(stream, maker.port)
        # Else its first frames refer to some that were cut off.
        is_strict = own.name != "h264" or Units(own).starts_afresh(first[1])
        threads = int(share.step > 1 or not is_strict)
        loan = stack.enter_context(maker.decoder(Settings.of(own, is_strict), stream, threads))
        decoder, clock = _Decoder(stream, loan.codec, crop, maker, first[1]), Clock(stream, first[1])
        rest = itertools.chain([first], packets)
        if kept:
            yield from _kept_frames(decoder, clock, groups_of(rest, own, kept), kept)
        else:
            yield from _all_frames(decoder, clock, rest, share)
        loan.is_clean = not decoder.units.has_seen_other_sets()
    except av.FFmpegError as error:
        raise Damage(_cause(error)) from None


def _cause(error: Any) -> str:
    return "nothing more has come" if isinstance(error, media.pyav().ExitError) else str(error.strerror)


class _Decoder:
    """From packets to frames, each with its view."""

    def __init__(self, stream: Any, codec: Any, crop: Crop, maker: FrameMaker, first: Any) -> None:
        own = stream.codec_context
        self.codec, self.port, self.units = codec, maker.port, Units(own)
        self._crop, self._on_gpu = crop, maker.on_gpu
        self._view: View | None = None
        # The container's shape of pixels overrules the codec's, which can change at a keyframe.
        self._stated = (
            stream.sample_aspect_ratio if stream.sample_aspect_ratio != own.sample_aspect_ratio else None
        )
        #: By the time of each keyframe that the codec holds. Its own may be that of a later one already.
        self._aspects: dict[int | None, Any] = {}
        self._turn = 0
        if codec is not own:  # only the stream's own decoder is told of a turn
            frames = [*prepared(own, False, 1).decode(first), *own.decode(None)]
            self._turn = max(map(orientation_of, frames), default=1)

    def decode(self, packet: Any) -> Iterator[tuple[Any, View]]:
        """None gives those that it still holds."""
        if packet is not None:
            if self._on_gpu and packet.is_keyframe and self.units.has_no_colours(packet):
                raise Unsuited  # NVDEC leaves the planes of colour as it finds them
            self.units.pass_over(packet)
        found = self.codec.decode(packet)
        if packet is not None and packet.is_keyframe and not self._stated:
            self._aspects[packet.pts] = self.codec.sample_aspect_ratio
        for pixels in found:
            if pixels.is_corrupt:
                raise Damage("a frame is incomplete")
            if not (view := self._view) or pixels.key_frame:
                aspect = self._stated or self._aspects.pop(pixels.pts, self.codec.sample_aspect_ratio) or 1
                turn = view.orientation if view else self._turn or orientation_of(pixels)
                self._view = view = View(self._crop, float(aspect), turn)
                report_guess(pixels, self.port)
            yield pixels, view


def _all_frames(
    decoder: _Decoder, clock: Clock, packets: Iterator[tuple[Stretch, Any]], share: Share
) -> Iterator[_Found]:
    """Its stretches go to the codec back to back, since a reset costs a GPU the time of five frames."""
    number, cause = 0, ""
    #: Each stretch that the codec has been given and has not ended, with the times of the frames to come.
    given: deque[tuple[Stretch, set[int]]] = deque()

    def numbered(pixels: Any, view: View) -> _Found:
        nonlocal number
        if len(given) > 1 and pixels.pts in given[1][1] and pixels.pts not in given[0][1]:
            given.popleft()
            number = given[0][0].frame if share.step > 1 else number  # a lone one counts for itself
        given[0][1].discard(pixels.pts)
        frame = Frame(number, given[0][0].ordinal, *clock.show(pixels), view.aspect_in(pixels, decoder.port))
        number += 1
        return frame, (pixels, view)

    try:
        for stretch, packet in packets:
            number = number if given else stretch.frame
            if not given or given[-1][0] != stretch:
                given.append((stretch, set()))
            if packet.pts is not None:
                given[-1][1].add(packet.pts)
            yield from itertools.starmap(numbered, decoder.decode(packet))
    except (media.pyav().FFmpegError, Incomplete) as error:
        cause = str(error) if isinstance(error, Incomplete) else _cause(error)
    try:
        for pixels, view in decoder.decode(None):
            # What the codec still holds may lie beyond frames that the damage has taken.
            if cause and clock.lies_beyond_a_gap(pixels):
                break
            yield numbered(pixels, view)
    except media.pyav().FFmpegError as error:
        cause = cause or _cause(error)
    if cause:
        raise Damage(cause)


def _kept_frames(
    decoder: _Decoder, clock: Clock, groups: Iterator[Group], kept: Callable[[int], bool]
) -> Iterator[_Found]:
    #: Frames that are not yet given, each with its time stamp if it is kept.
    waiting: deque[tuple[Frame, int | None]] = deque()

    def passed() -> Iterator[_Found]:
        while waiting and waiting[0][1] is None:
            yield waiting.popleft()[0], None

    def found(packet: Any) -> Iterator[_Found]:
        for pixels, view in decoder.decode(packet):
            if pixels.interlaced_frame:  # a packet may then be only a field
                raise Unforeseen
            if waiting and pixels.pts == waiting[0][1]:
                yield (
                    waiting.popleft()[0]._replace(aspect=view.aspect_in(pixels, decoder.port)),
                    (pixels, view),
                )
                yield from passed()
        if packet is None and waiting:
            raise Unforeseen

    for group in groups:
        if group.is_open and group.needed:
            yield from found(None)
            decoder.codec.flush_buffers()
        for number, packet in enumerate(group.shown, group.first):
            waiting.append(
                (Frame(number, group.stretch, *clock.show(packet), 1.0), packet.pts if kept(number) else None)
            )
        yield from passed()
        for packet in group.needed:
            yield from found(packet)
    yield from found(None)

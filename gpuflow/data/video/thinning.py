"""Which packets the frames that are kept depend on. The others are known by their packets' times alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from gpuflow.data.video.clock import has_times
from gpuflow.data.video.stretches import MOST_REORDERED, Stretch
from gpuflow.data.video.units import Units

#: In these, each packet is one frame.
_CODECS = ("h264", "hevc", "vp9", "av1")
#: Of FFmpeg's field orders, the last that is not interlaced.
PROGRESSIVE = 1
#: Of the packets between two places at which decoding can begin.
_MOST_BYTES = 64 << 20


class Unforeseen(Exception):
    """The packets do not tell which frames they give, so all of them must be decoded."""


class Group(NamedTuple):
    """Frames that are shown one after another, and that decode without any before them."""

    stretch: int
    #: The number of its first frame, and the packets of all its frames, in the order of those.
    first: int
    shown: list[Any]
    #: What a decoder is to be given; and whether it must forget first what it has had.
    needed: list[Any]
    is_open: bool


def can_thin(stream: Any) -> bool:
    codec = stream.codec_context
    is_known = codec.codec.canonical_name in _CODECS or codec.codec.intra_only
    return bool(is_known and has_times(stream) and codec.field_order <= PROGRESSIVE)


def groups_of(
    packets: Iterable[tuple[Stretch, Any]], codec: Any, kept: Callable[[int], bool]
) -> Iterator[Group]:
    units, number, latest, is_reordered = Units(codec), 0, Stretch(-1), False
    for stretch, own, is_open in _between_keyframes(packets, units, codec.name):
        number, latest = number if stretch == latest else stretch.frame, stretch
        # The keyframe of the next group is here only for the frames that are shown before it.
        given = [
            it
            for at, it in enumerate(own)
            if not (it.is_discard or (at and it.is_keyframe and codec.name == "hevc"))
        ]
        shown = sorted(given, key=lambda it: it.pts)
        ranks = {it.pts: rank for rank, it in enumerate(shown)}
        moved = max((abs(ranks[it.pts] - at) for at, it in enumerate(given)), default=0)
        is_reordered |= moved > 0
        # Some programs give frames the times at which they are decoded.
        is_doubtful = codec.reorder_depth and not is_reordered and len(given) > codec.reorder_depth + 1
        if len(ranks) < len(shown) or moved > MOST_REORDERED or is_doubtful:
            raise Unforeseen
        wanted = {id(it) for rank, it in enumerate(shown) if kept(number + rank)}
        yield Group(stretch.ordinal, number, shown, list(_needed(own, wanted, units)), is_open)
        number += len(shown)


def _needed(packets: list[Any], wanted: set[int], units: Units) -> Iterator[Any]:
    end = max((at + 1 for at, it in enumerate(packets) if id(it) in wanted), default=0)
    kinds = list(map(units.kind_of, packets[:end]))
    top = max(kinds, default=(0,))[0]
    for at, packet in enumerate(packets):
        if at < end and (id(packet) in wanted or kinds[at] != (top, False)):
            yield units.caught_up(packet)
        else:
            units.pass_over(packet)


def _between_keyframes(
    packets: Iterable[tuple[Stretch, Any]], units: Units, codec: str
) -> Iterator[tuple[Stretch, list[Any], bool]]:
    """In HEVC, frames that follow a keyframe may be shown before it and refer to the group before.

    They go with that group, behind the keyframe.
    """
    held: list[Any] = []
    stretch, nbytes, is_open, following = Stretch(), 0, False, None
    for own, packet in packets:
        if packet.pts is None or (nbytes := nbytes + packet.size) > _MOST_BYTES:
            raise Unforeseen
        if following and (packet.pts > following.pts or packet.is_keyframe):
            yield stretch, held, is_open
            held, nbytes, is_open, following = [following], 0, True, None
        if packet.is_keyframe and (codec not in ("h264", "hevc") or units.starts_afresh(packet)):
            yield from [(stretch, held, is_open)] * bool(held)
            stretch, held, nbytes, is_open = own, [], 0, False
        elif not held:  # its first frames refer to some that were cut off
            raise Unforeseen
        elif packet.is_keyframe and codec == "hevc":
            following = packet
        held.append(packet)
    yield from [(stretch, held, is_open)] * bool(held)
    yield from [(stretch, [following], True)] * bool(following)

"""Where a clip can be cut into stretches that decode apart."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuflow.data.video.clock import has_times
from gpuflow.data.video.length import ends_early
from gpuflow.data.video.units import Units

#: A shorter stretch would only make its threads take turns more often.
_LEAST_PACKETS = 24
#: The frame that is shown last is among so many of the last packets.
MOST_REORDERED = 32


class Damage(Exception):
    """Its argument is the cause."""


class Incomplete(Damage):
    """Packets are missing, and those before them are whole."""


class Stretch(NamedTuple):
    ordinal: int = 0
    #: The number of its first frame.
    frame: int = 0


class Share(NamedTuple):
    """Of each ``step`` stretches from ``start`` on, the one at ``turn``."""

    turn: int
    step: int
    start: Stretch = Stretch()


def packets_of(stream: Any, share: Share, strict: bool = False) -> Iterator[tuple[Stretch, Any]]:
    """From the first keyframe on, where a recording may join a stream. Each is taken to be one frame.

    Where two .ts files are joined, a whole packet is marked as damaged too. ``strict`` believes even that.
    """
    units, timed = Units(stream.codec_context), has_times(stream)
    strict = strict or stream.container.format.name != "mpegts"
    stretch, length, frames = Stretch(), 0, 0
    packets, mine = 0, share.turn == share.start.ordinal == 0
    last: deque[Any] = deque(maxlen=MOST_REORDERED)
    source, ahead = stream.container.demux(stream), deque[Any]()
    # Past damage, FFmpeg's reader of AVI goes on with the next chunk that it finds.
    index = stream.index_entries if stream.container.format.name == "avi" else ()
    # Every session sees every packet, so this does little.
    while (packet := ahead.popleft() if ahead else next(source, None)) is not None:
        if not packet.size:
            if packet.pos is None:  # past its own last packet, PyAV trips over streams that began late
                break
            continue
        packets += 1
        last.append(packet)
        if packet.is_keyframe:
            shown = timed and packet.pts is not None and not packet.is_discard
            if length >= _LEAST_PACKETS and shown and units.starts_afresh(packet):
                since = stretch.ordinal + 1 - share.start.ordinal
                frames = frames if since else share.start.frame
                stretch, length = Stretch(stretch.ordinal + 1, frames), 0
                mine = since >= 0 and since % share.step == share.turn
        elif not length:
            units.pass_over(packet)
            continue
        if packet.is_corrupt and (strict or not _is_at_join(packet, source, ahead)):
            raise Incomplete("a packet is incomplete")
        if packets < len(index) and packet.pos >= index[packets].pos:
            raise Incomplete("a packet is missing")
        length, frames = length + 1, frames + (not packet.is_discard)
        if not mine:
            units.pass_over(packet)
        else:
            yield stretch, units.caught_up(packet) if length == 1 else packet
    if last and ends_early(stream, packets, last):
        raise Incomplete("it ends early")


def _is_at_join(packet: Any, source: Iterator[Any], ahead: deque[Any]) -> bool:
    """Then the next recording soon begins: with a keyframe, or at an earlier time. So may the file's end."""
    while len(ahead) < 2 and (not ahead or ahead[-1].size) and (following := next(source, None)) is not None:
        ahead.append(following)
    return not ahead or any(
        it.is_keyframe or not it.size or (it.dts or 0) < (packet.dts or 0) for it in ahead
    )

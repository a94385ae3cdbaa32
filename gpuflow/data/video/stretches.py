"""Where a clip can be cut into stretches that decode apart."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuflow.data.video.clock import has_times
from gpuflow.data.video.length import ends_early
from gpuflow.data.video.units import Units

#: A shorter stretch would only make its threads take turns more often.
_LEAST_PACKETS = 24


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

    Where two .ts files are joined, a whole packet is marked as damaged too. Only ``strict`` believes that.
    """
    units, timed = Units(stream.codec_context), has_times(stream)
    strict = strict or stream.container.format.name != "mpegts"
    stretch, length, frames = Stretch(), 0, 0
    packets, latest, end = 0, 0, 0
    for packet in stream.container.demux(stream):
        if not packet.size:
            if packet.pos is None:  # past its own last packet, PyAV trips over streams that began late
                break
            continue
        packets, end = packets + 1, (packet.pos or 0) + packet.size
        latest = max(latest, (packet.pts or packet.dts or 0) + (packet.duration or 0))
        if not (length or packet.is_keyframe):
            units.pass_over(packet)
            continue
        if packet.is_corrupt and strict:
            raise Incomplete("a packet is incomplete")
        shown = timed and packet.pts is not None and not packet.is_discard
        if length >= _LEAST_PACKETS and packet.is_keyframe and shown and units.starts_afresh(packet):
            frames = share.start.frame if stretch.ordinal + 1 == share.start.ordinal else frames
            stretch, length = Stretch(stretch.ordinal + 1, frames), 0
        length, frames = length + 1, frames + (not packet.is_discard)
        since = stretch.ordinal - share.start.ordinal
        if since >= 0 and since % share.step == share.turn:
            yield stretch, packet if packet.is_discard else units.caught_up(packet)
        else:
            units.pass_over(packet)
    if ends_early(stream, packets, latest, end):
        raise Incomplete("it ends early")

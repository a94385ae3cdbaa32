"""Where a clip can be cut into stretches that decode apart, and whether it is all there."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

#: A shorter stretch would only make its threads take turns more often.
_LEAST_PACKETS = 24
_START_CODE = re.compile(b"\0\0\1")
#: By codec: the shift and mask that give a unit's type, the types that hold pictures, those of them that
#: nothing later looks past, and which byte of the extra data has the width of a unit's length.
_UNITS = {"h264": (0, 0x1F, range(1, 6), (5,), 4), "hevc": (1, 0x3F, range(32), (19, 20), 21)}
#: Containers round their durations, and count the last frame's in or out.
_SLACK_SECONDS = 0.25


def has_times(stream: Any) -> bool:
    """AVI has only the order in which frames are decoded, and FFmpeg passes that off as their times."""
    return bool(stream.container.format.name != "avi")


def stretches(stream: Any) -> Iterator[tuple[int, Any]]:
    """Each packet from the first keyframe on, where a recording may join a stream; and its stretch."""
    number, length, timed = 0, 0, has_times(stream)
    for packet in stream.container.demux(stream):
        if packet.size and (length or packet.is_keyframe):
            shown = timed and packet.pts is not None and not packet.is_discard
            if length >= _LEAST_PACKETS and packet.is_keyframe and shown and starts_afresh(packet, stream):
                number, length = number + 1, 0
            length += 1
            yield number, packet


def starts_afresh(packet: Any, stream: Any) -> bool:
    """The keyframes of open groups do not: frames after them refer to frames before."""
    codec = stream.codec_context
    if codec.name not in _UNITS:
        return bool(codec.name == "vp9")
    shift, mask, pictures, fresh, width_at = _UNITS[codec.name]
    extra, data = codec.extradata or b"", bytes(packet)
    counted = extra[:1] == b"\1" and len(extra) > width_at
    heads = _counted_heads(data, extra[width_at] % 4 + 1) if counted else _marked_heads(data)
    types = (data[head] >> shift & mask for head in heads if head < len(data))
    return next((found for found in types if found in pictures), None) in fresh


def _marked_heads(data: bytes) -> Iterator[int]:
    return (mark.end() for mark in _START_CODE.finditer(data))


def _counted_heads(data: bytes, width: int) -> Iterator[int]:
    head = width
    while head < len(data):
        yield head
        head += int.from_bytes(data[head - width : head]) + width


def ends_early(stream: Any, packets: int, seconds: float) -> bool:
    """Whether the header promises more than that many packets, which last until ``seconds``."""
    container = stream.container
    if container.format.name.startswith("mov"):
        return packets < len(stream.index_entries)
    if container.format.name == "avi":
        promised = stream.frames * stream.time_base
    elif tag := re.fullmatch(r"(\d+):(\d+):(\d+\.?\d*)", stream.metadata.get("DURATION", "")):
        promised = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
    else:
        return False
    return bool(seconds + _SLACK_SECONDS < promised)

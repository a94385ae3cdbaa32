"""Whether a file holds all the sound that it states. FFmpeg gives what is there, and does not say."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, field
from typing import Any

from gpuflow.data import containers, media
from gpuflow.errors import InputError

#: These state the number of their samples.
_COUNTING = ("flac", "aiff", "au", "nistsphere", "wv")
#: These may state the duration of their longest stream.
_TIMING = ("matroska", "flv", "asf")
#: In these, FFmpeg marks a packet only if the file ends within it.
_MARKING = ("w64", "avi", "mov", "flv")
_SLACK_SECONDS = 0.1
#: A program that writes to a pipe promises about a multiple of one of these many bytes.
_STAND_INS, _NEAR_BYTES = (10**9, 1 << 30, 0x7F000000), 1 << 17
_HEAD_BYTES, _PADDING_BYTES = 1 << 20, 4096
#: FFmpeg would else search 32 of them for packed sound in disguise, which takes longer than all the rest.
_LARGE_PACKETS = {"max_size": str(1 << 18), "max_probe_packets": "1"}
_NAME = re.compile(rb"\0*[\w ]{3}")


@dataclass
class Extent:
    """How far a file's packets have reached."""

    #: By the id of each track of sound, the part of the file in which its packets begin.
    tracks: dict[int, range] = field(default_factory=dict)
    #: In seconds, of any stream: the latest end, and the longest packet.
    end: float = 0
    step: float = 0
    is_cut: bool = False
    #: Where the last packet ends in the file.
    last_byte: int = 0

    def add(self, packet: Any) -> None:
        self.is_cut |= packet.is_corrupt
        if packet.pos is not None and (stream := packet.stream).type == "audio":
            earlier = self.tracks.get(stream.id)
            self.tracks[stream.id] = range(earlier.start if earlier else packet.pos, packet.pos + 1)
            self.last_byte = packet.pos + packet.size
        if (start := packet.dts if packet.pts is None else packet.pts) is not None:
            unit, duration = float(packet.time_base), packet.duration or 0
            self.end, self.step = max(self.end, (start + duration) * unit), max(self.step, duration * unit)


def ends_early(file: media.File, stream: Any, extent: Extent, seconds: float) -> bool:
    """``seconds`` were decoded."""
    name, codec = media.container_of(stream), stream.codec_context
    stated = float((stream.duration or 0) * stream.time_base)
    track = extent.tracks.get(stream.id, range(0))
    if name == "wav":
        return _is_cut_wav(file, track.start)
    if name == "asf" and containers.is_cut_asf(file):
        return True
    if name in _COUNTING:
        packed = stated * (codec.bit_rate or 0) / 8
        return round((stated - seconds) * codec.sample_rate) > 0 and not _is_stand_in(packed)
    if extent.is_cut and (name in _MARKING or (name == "caf" and stream.frames)):
        return True
    if name == "mp3":
        return seconds + 2 * extent.step < stated and not _is_estimate(file, stream, track)
    reached = extent.end + extent.step + _SLACK_SECONDS
    if name == "mov":
        return reached < stated
    is_short = name in _TIMING and reached < (stream.container.duration or 0) / 1e6
    return is_short and not _is_estimate(file, stream, track)


def bytes_left(file: media.File, extent: Extent) -> int:
    """Past a WAV's samples, unless they are a chunk or a tag. A recorder that crashes leaves sound there."""
    with media.content(file) as stream:
        stream.seek(extent.last_byte)
        is_named = _NAME.match(stream.read(16))
        left = stream.seek(0, os.SEEK_END) - extent.last_byte
    return left if extent.last_byte and left > _PADDING_BYTES and not is_named else 0


def options_for(file: media.File) -> dict[str, str]:
    """A WAV comes in large packets. An RF64 from a pipe states a length of 0, which FFmpeg would believe."""
    with media.content(file) as stream:
        head = stream.read(36)
    options = _LARGE_PACKETS if head[8:12] == b"WAVE" else {}
    return options | ({"ignore_length": "1"} if head[12:16] == b"ds64" and not any(head[20:]) else {})


def _is_stand_in(nbytes: float) -> bool:
    return any(nbytes > it / 2 and abs(math.remainder(nbytes, it)) < _NEAR_BYTES for it in _STAND_INS)


def _is_cut_wav(file: media.File, start: int) -> bool:
    """The size of the samples stands just before their ``start``, or in RF64 at the head of the file."""
    with media.content(file) as stream:
        head, total = stream.read(36), stream.seek(0, os.SEEK_END)
        start = start or total
        stream.seek(start - 8)
        chunk = stream.read(8)
    size = head[28:] if head[12:16] == b"ds64" else chunk[4:]
    stated = int.from_bytes(size, "big" if head.startswith(b"RIFX") else "little")
    # Some programs put the size of the whole file there.
    is_true = chunk.startswith(b"data") and not _is_stand_in(stated) and stated not in (total, total - 8)
    return is_true and start + stated > total


def _is_estimate(file: media.File, stream: Any, track: range) -> bool:
    """Where a file states no duration, FFmpeg takes one from its size, and so another from a part of it."""
    if len(track) < 2:
        return False
    try:
        with media.opened(file, "audio", part=range(min(track[-1], track[0] + _HEAD_BYTES))) as shorter:
            return bool(shorter.container.duration != stream.container.duration)
    except (InputError, OSError):
        return False

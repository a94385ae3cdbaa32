"""The units within packets of H.264 and HEVC."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

from gpuflow.data import media

_START_CODE = re.compile(b"\0\0\1")
#: A message that comes once, by which FFmpeg knows the faults of an older x264, and allows for them.
_X264_VERSION = re.compile(rb"\x06\x05.{17,24}x264 - core", re.DOTALL)


class _Syntax(NamedTuple):
    #: These give a unit's type from its first byte.
    shift: int
    mask: int
    #: The types that hold pictures, those of them that nothing later looks past, and the parameter sets.
    pictures: Container[int]
    fresh: Container[int]
    parameters: Container[int]
    #: Which byte of the extra data has the width of a unit's length.
    width_at: int
    #: A pattern for a picture, behind a delimiter at most, that takes what stands before each unit.
    plain: bytes


_SYNTAXES = {
    "h264": _Syntax(0, 0x1F, range(1, 6), (5,), (7, 8), 4, rb"(%b\x09.)?%b[\x01\x21\x41\x61]"),
    "hevc": _Syntax(1, 0x3F, range(32), (19, 20), (32, 33, 34), 21, rb"(%b\x46..)?%b[\0-\x13]"),
}


def _is_monochrome(sequence_set: bytes) -> bool:
    """From the High profile on, its number is followed by its chroma format, both in Exp-Golomb codes."""
    bits = f"{int.from_bytes(sequence_set[4:7]):024b}"
    return sequence_set[1] >= 100 and bits[2 * bits.find("1") + 1 :].startswith("1")


class Units:
    """Looks into a stream's packets, and keeps what a decoder must know of those that it is not given."""

    def __init__(self, codec: Any) -> None:
        self._name, self._syntax = codec.name, _SYNTAXES.get(codec.name)
        extra, at = codec.extradata or b"", self._syntax.width_at if self._syntax else 0
        #: Of the length before each unit; or 0, where a start code stands there.
        self._width = extra[at] % 4 + 1 if extra[:1] == b"\1" and len(extra) > at else 0
        self._header: bytes = extra
        self._missed: list[bytes] = []
        self._extradata: Any = None
        self._glanced: Any = None
        self._differs = False
        before = b"." * self._width or rb"\0+\x01"
        self._plain = self._syntax and re.compile(self._syntax.plain % (before, before), re.DOTALL)

    def starts_afresh(self, keyframe: Any) -> bool:
        """Those of open groups do not: frames after them refer to frames before. Alpha has its own."""
        if not (syntax := self._syntax):
            return self._name == "vp9" and not keyframe.has_sidedata("matroska_block_additional")
        kinds = (kind for kind, _ in self._units(keyframe, syntax) if kind in syntax.pictures)
        return next(kinds, -1) in syntax.fresh

    def kind_of(self, packet: Any) -> tuple[int, bool]:
        """The temporal layer of its picture, and whether others of that layer or below may refer to it."""
        syntax = self._syntax
        for kind, unit in self._units(packet, syntax) if syntax else ():
            if syntax and kind in syntax.pictures and len(unit) > 1:
                is_h264 = self._name == "h264"
                return (0, unit[0] >> 5 > 0) if is_h264 else (unit[1] & 7, kind % 2 == 1 or kind > 14)
        return 0, True

    def has_seen_other_sets(self) -> bool:
        """Whether any packet that was passed over has a parameter set that the header lacks."""
        if self._syntax:
            self._gather(self._syntax, self._glanced)
        return self._differs

    def has_no_colours(self, keyframe: Any) -> bool:
        """Of H.264, whose monochrome FFmpeg passes off as 4:2:0. By the sets in the header or the packet."""
        if self._name != "h264" or not self._syntax:
            return False
        extra = self._header
        if keyframe.has_sidedata("new_extradata"):
            extra = bytes(keyframe.get_sidedata("new_extradata"))
        stated = extra[8:] if self._width else extra.partition(b"\0\0\1")[2]
        sets = [stated, *(bytes(unit[:7]) for _, unit in self._units(keyframe, self._syntax))]
        return any(len(it) > 6 and it[0] & 0x1F == 7 and _is_monochrome(it) for it in sets)

    def pass_over(self, packet: Any) -> None:
        """Most start with a picture, and get only a glance. Some writers put sets behind a group's last."""
        if self._plain and self._plain.match(packet) and not packet.is_keyframe:
            self._glanced = packet
        elif self._syntax:
            self._gather(self._syntax, self._glanced, packet)

    def caught_up(self, packet: Any) -> Any:
        """The packet, behind the parameter sets of those that were passed over since the last."""
        if self._syntax:
            self._gather(self._syntax, self._glanced)
        missed, extradata, self._missed, self._extradata = self._missed, self._extradata, [], None
        if not (missed or extradata) or packet.is_discard or packet.has_sidedata("new_extradata"):
            return packet
        longer = media.pyav().Packet(len(data := b"".join([*missed, packet])))
        longer.update(data)
        for name in ("pts", "dts", "duration", "time_base", "is_keyframe"):
            setattr(longer, name, getattr(packet, name))
        for side_data in filter(None, [extradata, *packet.iter_sidedata()]):
            longer.set_sidedata(side_data)
        return longer

    def _gather(self, syntax: _Syntax, *packets: Any) -> None:
        self._glanced = None
        for packet in (it for it in packets if it is not None):
            if packet.has_sidedata("new_extradata"):
                self._extradata, self._missed = packet.get_sidedata("new_extradata"), []
                self._differs |= bytes(self._extradata) != self._header
            found = b""
            for kind, unit in self._units(packet, syntax):
                self._differs |= kind in syntax.parameters and bytes(unit).rstrip(b"\0") not in self._header
                if kind in syntax.parameters or (kind == 6 and _X264_VERSION.match(unit)):
                    found += (len(unit).to_bytes(self._width) if self._width else b"\0\0\0\1") + unit
            if found and [found] != self._missed[-1:]:
                self._missed.append(found)

    def _units(self, packet: Any, syntax: _Syntax) -> Iterator[tuple[int, memoryview]]:
        """With their types. Between start codes, it ends with the first picture, whose end is not sought."""
        data, width = memoryview(packet), self._width
        if width:
            head = width
            while head < len(data):
                length = int.from_bytes(data[head - width : head])
                yield data[head] >> syntax.shift & syntax.mask, data[head : head + length]
                head += length + width
            return
        mark = _START_CODE.search(data)
        while mark and (head := mark.end()) < len(data):
            kind = data[head] >> syntax.shift & syntax.mask
            mark = None if kind in syntax.pictures else _START_CODE.search(data, head)
            yield kind, data[head : mark.start() if mark else None]

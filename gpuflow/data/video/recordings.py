"""Where transport streams were joined. FFmpeg follows one stream, and passes over its successor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpuflow.data import checksums, media

_SYNC, _PACKET_BYTES = 0x47, 188
#: What is searched at a time, and how far beyond that a table may reach.
_CHUNK_BYTES, _REACH_BYTES = 4 << 20, 256 << 10
#: The tables that list the programs, and a program's streams.
_PAT, _PMT = 0, 2
_VIDEO_TYPES = frozenset({0x01, 0x02, 0x10, 0x1B, 0x24, 0x33, 0x42, 0xD1, 0xD2, 0xD4, 0xEA})


class Recording(NamedTuple):
    """A file, or those of its bytes that decode as one."""

    path: Path
    part: range | None = None

    def opened(self) -> contextlib.AbstractContextManager[Any]:
        """Gives the video stream."""
        return media.opened(self.path, "video", self.part)


def recordings_in(path: Path) -> list[Recording]:
    """Of a transport stream. Another begins where the tables name video, but none that they named before."""
    programs: dict[int, frozenset[tuple[int, int]]] = {}
    named: set[tuple[int, int]] = set()
    starts, listed_at = [0], None
    for place, pid, table in _tables(path):
        if table[0] == _PAT:
            listed = (_pid(table, at) for at in range(10, len(table) - 4, 4))
            programs, listed_at = {it: programs.get(it, frozenset()) for it in listed}, place
            continue
        programs[pid] = _videos(table)
        if named and programs[pid] and all(map(named.isdisjoint, programs.values())):
            starts.append(listed_at or place)
            named.clear()
        named |= programs[pid]
        listed_at = None
    if len(starts) == 1:
        return [Recording(path)]
    return [Recording(path, part) for part in map(range, starts, [*starts[1:], path.stat().st_size])]


def _tables(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """Each with its place and PID. A join may lie within a packet, so they are sought at every byte."""
    with path.open("rb") as file:
        for first in range(0, path.stat().st_size, _CHUNK_BYTES):
            file.seek(first)
            data = file.read(_CHUNK_BYTES + _REACH_BYTES) + bytes(3 * _PACKET_BYTES)
            values = np.frombuffer(data, np.uint8)
            heads = np.flatnonzero(values[:_CHUNK_BYTES] == _SYNC)
            heads = heads[values[heads + 1] & 0xC0 == 0x40]
            starts = heads + 4 + (values[heads + 3] >> 5 & 1) * (values[heads + 4].astype(int) + 1)
            starts += values[starts].astype(int) + 1
            likely = np.isin(values[starts], (_PAT, _PMT)) & (values[starts + 1] & 0xCC == 0x80)
            for head, start in zip(heads[likely].tolist(), starts[likely].tolist(), strict=True):
                if _is_whole(table := _table(data, head, start)):
                    yield first + head, _pid(data, head + 1), table


def _table(data: bytes, head: int, start: int) -> bytes:
    """It goes on in the next packets of its PID."""
    length, table = 3 + _length(data, start + 1), data[start : head + _PACKET_BYTES]
    sequel = bytes([_SYNC, data[head + 1] & 0x3F, data[head + 2]])
    while len(table) < length and (head := data.find(sequel, head + _PACKET_BYTES, start + _REACH_BYTES)) > 0:
        table += data[head + 4 + (data[head + 3] >> 5 & 1) * (data[head + 4] + 1) : head + _PACKET_BYTES]
    return table[:length]


@functools.lru_cache(64)
def _is_whole(table: bytes) -> bool:
    """And in force. It ends in its checksum, which makes that of the whole 0."""
    return len(table) >= 16 and table[5] & 1 == 1 and checksums.crc32(table, inverted_start=True) == 0


@functools.lru_cache(64)
def _videos(table: bytes) -> frozenset[tuple[int, int]]:
    """The PID and the type of each."""
    found, at = set(), 12 + _length(table, 10)
    while at + 9 <= len(table):
        if table[at] in _VIDEO_TYPES:
            found.add((_pid(table, at + 1), table[at]))
        at += 5 + _length(table, at + 3)
    return frozenset(found)


def _pid(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 2]) & 0x1FFF


def _length(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 2]) & 0xFFF

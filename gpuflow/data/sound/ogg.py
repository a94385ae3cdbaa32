"""The pages of Ogg files. FFmpeg passes over damaged ones, and takes files that were joined for one."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterator
from typing import IO

from gpuflow.data import checksums, media
from gpuflow.errors import InputError

_MARK = b"OggS"
#: Its flags, position, stream and number. Then come its checksum and the number of its segments.
_HEAD, _HEAD_BYTES = struct.Struct("<5xBqII"), 27
_BEGINS_STREAM = 2
_MOST_PAGE_BYTES = 1 << 16


def parts_of(file: media.File) -> list[range | None]:
    """The bytes of each file that it was joined from. None stands for all."""
    starts, end, begun = [], 0, True
    #: By stream, the number of its next page. A part of a broadcast has a gap after its headers.
    expected: dict[int, int | None] = {}
    with media.content(file) as content:
        for place, page in _pages(content):
            flags, position, stream, number = _HEAD.unpack_from(page)
            if flags & _BEGINS_STREAM and begun:
                starts.append(place)
                expected.clear()
            if expected.get(stream) not in (None, number):
                raise _damaged("a page is missing", place)
            expected[stream] = number + 1 if position > 0 else None
            end, begun = place + len(page), not flags & _BEGINS_STREAM
    return [range(*it) for it in itertools.pairwise([*starts, end])] if starts[1:] else [None]


def _pages(content: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each with its place. A file of another format has none, and a tag may follow the last."""
    place = 0
    while (head := content.read(_HEAD_BYTES)).startswith(_MARK):
        sizes = content.read(head[-1])
        page = head + sizes + content.read(sum(sizes))
        checksum = checksums.crc32(page[:22] + bytes(4) + page[26:], inverted_start=False)
        if checksum.to_bytes(4, "little") != page[22:26]:
            raise _damaged("a page is not whole", place)
        yield place, page
        place += len(page)
    if place and _MARK in head + content.read(_MOST_PAGE_BYTES):
        raise _damaged("a page is not whole", place)


def _damaged(cause: str, place: int) -> InputError:
    return InputError(f"the audio is damaged or truncated at byte {place:,} ({cause})")

"""What the head of a sound or a clip says about the file's own size, which FFmpeg does not check."""

from __future__ import annotations

import os
import re
import struct
from typing import IO

from gpuflow.data import media
from gpuflow.errors import InputError

_HEAD_BYTES = 1 << 16
_FLV_SIZE = re.compile(rb"\0\x08filesize\0(.{8})", re.DOTALL)
#: Among an ASF file's properties: its size, and the flags whose lowest says that this is not known.
_ASF_SIZE = re.compile(rb"\xa1\xdc\xab\x8c\x47\xa9\xcf\x11.{32}(.{8}).{40}(.)", re.DOTALL)


def stated_size(file: media.File, form: str) -> int:
    """In bytes, or 0 where it states none. ``form`` is FFmpeg's name for the container."""
    if form not in ("flv", "asf", "wav", "aiff"):
        return 0
    with media.content(file) as content:
        head = content.read(_HEAD_BYTES)
    if form == "flv":
        (size,) = struct.unpack(">d", found[1]) if (found := _FLV_SIZE.search(head)) else (0,)
        return int(size) if 0 < size < 2**63 else 0
    if form == "asf":
        found = _ASF_SIZE.search(head)
        return int.from_bytes(found[1], "little") if found and not found[2][0] & 1 else 0
    return 8 + int.from_bytes(head[4:8], "little" if head.startswith(b"RIFF") else "big")


def is_cut_asf(file: media.File) -> bool:
    """An index may follow the last packet, and be missing."""
    with media.content(file) as content:
        return content.seek(0, os.SEEK_END) < 0.99 * stated_size(file, "asf")


def refuse_joined(file: media.File, form: str) -> None:
    """Of these containers, FFmpeg would give only the first of several that were put end to end."""
    size = stated_size(file, form)
    with media.content(file) as content:
        start, total = content.read(4), content.seek(0, os.SEEK_END)
        content.seek(min(size, total))
        if _has_two_movies(content, total) if form == "mov" else size and start in content.read(5):
            raise InputError(
                "it is several files, put end to end, and FFmpeg reads only the first; give them one by one"
            )


def _has_two_movies(content: IO[bytes], total: int) -> bool:
    place = movies = 0
    while place < total and movies < 2:
        content.seek(place)
        box = content.read(16)
        movies += box[4:8] == b"moov"
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        place += size if size >= 8 else total
    return movies > 1

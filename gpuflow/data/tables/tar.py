"""The members of a tar archive, read in large pieces of which they are views.

``tarfile`` takes three times as long over a photo as a GPU does, and takes a damaged header for the
archive's end.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpuflow.errors import InputError

_RECORD, _PIECE_BYTES, _MOST_EXTENSION_BYTES = 512, 8 << 20, 1 << 20
#: The name, size, checksum, kind, magic and folder.
_HEADER = struct.Struct("100s24x12s12x8sB100x6s82x155s")
#: Kinds of header.
_FILES, _LINKS, _EXTENSIONS = b"0\x007", b"12", b"xgKL"
_PAX, _LONG_NAME, _SPARSE = b"xLS"
#: Most pax headers hold only a time.
_MATTERS = re.compile(b" (path=|size=|GNU.sparse)")
_ADLER = 65521


class Archive:
    """It only ever goes forward in its stream."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        #: What has been read last, and where that starts and ends in the stream.
        self._piece = memoryview(b"")
        self._start = self._end = 0

    def read(self, position: int, size: int) -> tuple[memoryview, int]:
        """With its place in the array that it is a view of."""
        if position + size > self._end:
            self._advance(position, max(size, _PIECE_BYTES))
            if position + size > self._end:
                raise EOFError("it ends within a member, or before the archive's end")
        at = position - self._start
        return self._piece[at : at + size], at

    def members(self) -> Iterator[tuple[str, int, int, bool]]:
        """The path, position and size of each file, and whether it is a link."""
        extension: dict[bytes, bytes] = {}
        position = 0
        while True:
            header = self.read(position, _RECORD)[0]
            name, digits, checksum, kind, magic, folder = _HEADER.unpack_from(header)
            if not (checksum[0] or any(header)):
                self._require_end(position)
                return
            content = position + _RECORD
            try:
                # The sum takes its own field for spaces. The lower half of Adler's is a quick sum.
                if ((zlib.adler32(header, 0) & 0xFFFF) - sum(checksum) + 8 * 32 - _number(checksum)) % _ADLER:
                    raise ValueError
                size = int(extension[b"size"]) if b"size" in extension else _number(digits)
                if size < 0 or (kind in _EXTENSIONS and size > _MOST_EXTENSION_BYTES):
                    raise ValueError
                if kind == _PAX and _MATTERS.search(records := self.read(content, size)[0]):
                    extension |= _pax_records(bytes(records))
            except ValueError:
                problem = f"is damaged from byte {position:,} on" if position else "is no tar archive"
                raise InputError(f"it {problem}") from None
            if kind == _LONG_NAME:
                extension[b"path"] = bytes(self.read(content, size)[0]).rstrip(b"\0")
            elif kind not in _EXTENSIONS:
                if kind == _SPARSE or (extension and any(it.startswith(b"GNU.sparse") for it in extension)):
                    raise InputError("it holds a sparse file; pack it without --sparse")
                if kind in _FILES or kind in _LINKS:
                    path = name.partition(b"\0")[0]
                    if folder[0] and magic == b"ustar\0":
                        path = folder.partition(b"\0")[0] + b"/" + path
                    yield (
                        extension.get(b"path", path).decode("utf-8", "surrogateescape"),
                        content,
                        size,
                        kind in _LINKS,
                    )
                extension = {}
            position = content + size + -size % _RECORD

    def _advance(self, position: int, size: int) -> None:
        rest, piece = self._piece[position - self._start :], np.empty(size, np.uint8).data
        piece[: (filled := len(rest))] = rest
        if position > self._end:
            self._stream.seek(position)
        while filled < size and (count := self._stream.readinto(piece[filled:])):
            filled += count
        self._piece, self._start, self._end = piece[:filled], position, position + filled

    def _require_end(self, end: int) -> None:
        rest = self._piece[end - self._start :]
        while rest:
            if np.asarray(rest).any():
                raise InputError(
                    f"it goes on behind its end at byte {end:,}; give joined archives one by one"
                )
            self._advance(self._end, _PIECE_BYTES)
            rest = self._piece


def _number(field: bytes) -> int:
    """Octal digits; or, for what has too many, bytes."""
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.rstrip(b"\0 ") or b"0", 8)


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is ``LENGTH KEY=VALUE`` on a line."""
    found = {}
    while data:
        if (length := int(data.partition(b" ")[0])) < 1:
            raise ValueError
        key, _, found[key] = data[: length - 1].partition(b" ")[2].partition(b"=")
        data = data[length:]
    return found

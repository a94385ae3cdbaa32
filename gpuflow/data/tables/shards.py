"""WebDataset's shards: a row for each stem in a tar, and a column for each suffix. Nothing is unpacked.

``tarfile`` takes three times as long over a row as a GPU does over its photo, and takes a damaged header
for the archive's end. So the headers are read here.
"""

from __future__ import annotations

import contextlib
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from typing import IO, Any

from gpuflow.data.tables.protocol import (
    MOST_FILE_BYTES,
    SAMPLE_ROWS,
    Block,
    Blocks,
    Table,
    by_column,
    unpacked,
)
from gpuflow.errors import InputError

KEY = "__key__"
_RECORD, _BUFFER_BYTES, _MOST_EXTENSION_BYTES = 512, 4 << 20, 1 << 20
_BLOCK_ROWS, _BLOCK_BYTES = 256, 32 << 20
#: Members with these suffixes are cells of text, and all others files.
_TEXTS = ("txt", "text", "cls", "json", "md", "html", "xml", "csv")
#: Kinds of header.
_FILES, _LINKS, _EXTENSIONS = b"0\x007", b"12", b"xgKL"
_PAX, _LONG_NAME, _SPARSE = b"xLS"
#: Most pax headers hold only a time.
_MATTERS = re.compile(b" (path=|size=|GNU.sparse)")
_END, _ADLER = bytes(_RECORD), 65521
_CUT = "it ends within a member, or before the archive's end"


class Shard(Table):
    is_open_ended = True

    def __init__(self, path: str, hoped: Collection[str]) -> None:
        self._path = path
        with contextlib.closing(self._rows(())) as rows:
            first = [row for row, _ in itertools.islice(rows, SAMPLE_ROWS)]
        self.examples = by_column(first, None)

    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        rows: list[dict[str, Any]] = []
        problems: dict[int, str] = {}
        nbytes = 0

        def block() -> Block:
            keys = [row[KEY] for row in rows]
            return Block(by_column(rows, names), len(rows), keys.__getitem__, problems)

        with contextlib.closing(self._rows(names)) as each:
            try:
                for row, problem in each:
                    if problem:
                        problems[len(rows)] = problem
                    rows.append(row)
                    nbytes += sum(map(len, row.values()))
                    if len(rows) == _BLOCK_ROWS or nbytes > _BLOCK_BYTES or problem:
                        yield block()
                        rows, problems, nbytes = [], {}, 0
            except (InputError, EOFError):
                yield block()  # the rows before the damage are whole
                raise
        yield block()

    def _rows(self, names: Collection[str] | None) -> Any:
        """Each with its problem. A member that is not wanted is left empty."""
        row: dict[str, Any] = {}
        problem = None
        is_packed = self._path.lower().endswith("gz")
        with unpacked(self._path) if is_packed else open(self._path, "rb", _BUFFER_BYTES) as stream:
            for path, size, is_link in _members(stream):
                folder, slash, name = path.removeprefix("./").rpartition("/")
                stem, _, suffix = name.partition(".")
                if not stem:  # hidden, as the ._ files of macOS are
                    continue
                key, suffix = folder + slash + stem, suffix.lower()
                if row and (key != row[KEY] or suffix in row):
                    yield row, problem
                    row, problem = {}, None
                row[KEY], row[suffix] = key, b""
                if names is not None and suffix not in names:
                    continue
                if is_link:
                    problem = f"{path} is a link; pack the file itself (tar --dereference --hard-dereference)"
                elif size > MOST_FILE_BYTES:
                    problem = (
                        f"{path} has {size:,} bytes, which is over the limit of {MOST_FILE_BYTES >> 20} MiB"
                    )
                else:
                    data, is_text = _read(stream, size), suffix.rpartition(".")[2] in _TEXTS
                    row[suffix] = data.decode("utf-8-sig", "surrogateescape") if is_text else data
        if row:
            yield row, problem


def _members(stream: IO[bytes]) -> Iterator[tuple[str, int, bool]]:
    """The path and size of each file, and whether it is a link. The stream then stands at its content."""
    extension: dict[bytes, bytes] = {}
    position, read = 0, stream.read
    while (header := read(_RECORD)) != _END:
        if len(header) < _RECORD:
            raise EOFError(_CUT)
        kind, checksum = header[156], header[148:156]
        try:
            # The sum takes its own field for spaces. The lower half of Adler's is a quick sum.
            if ((zlib.adler32(header, 0) & 0xFFFF) - sum(checksum) + 8 * 32 - _number(checksum)) % _ADLER:
                raise ValueError
            size = int(extension[b"size"]) if b"size" in extension else _number(header[124:136])
            if size < 0 or (kind in _EXTENSIONS and size > _MOST_EXTENSION_BYTES):
                raise ValueError
            if kind == _PAX and _MATTERS.search(records := _read(stream, size)):
                extension |= _pax_records(records)
        except ValueError:
            problem = f"is damaged from byte {position:,} on" if position else "is no tar archive"
            raise InputError(f"it {problem}") from None
        if kind == _LONG_NAME:
            extension[b"path"] = _read(stream, size).rstrip(b"\0")
        elif kind not in _EXTENSIONS:
            if kind == _SPARSE or (extension and any(it.startswith(b"GNU.sparse") for it in extension)):
                raise InputError("it holds a sparse file; pack it without --sparse")
            if kind in _FILES or kind in _LINKS:
                name = extension.get(b"path") or _name(header)
                yield name.decode("utf-8", "surrogateescape"), size, kind in _LINKS
            extension = {}
        position += _RECORD + size + -size % _RECORD
        stream.seek(position)
    while rest := stream.read(_BUFFER_BYTES):
        if rest.strip(b"\0"):
            raise InputError(
                f"it goes on behind its end at byte {position:,}; give joined archives one by one"
            )


def _read(stream: IO[bytes], size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise EOFError(_CUT)
    return data


def _number(field: bytes) -> int:
    """Octal digits; or, for what has too many, bytes."""
    return int.from_bytes(field[1:]) if field[0] == 0x80 else int(field.rstrip(b"\0 ") or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_folder = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_folder else name


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is ``LENGTH KEY=VALUE`` on a line."""
    found = {}
    while data:
        if (length := int(data.partition(b" ")[0])) < 1:
            raise ValueError
        key, _, found[key] = data[: length - 1].partition(b" ")[2].partition(b"=")
        data = data[length:]
    return found

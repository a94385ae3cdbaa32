"""WebDataset's shards: a row for each stem in a tar, and a column for each suffix. Nothing is unpacked."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Generator
from typing import Any

from gpuflow.data.tables.protocol import (
    MOST_FILE_BYTES,
    SAMPLE_ROWS,
    Block,
    Blocks,
    Cells,
    Table,
    by_column,
    unpacked,
)
from gpuflow.data.tables.tar import Archive
from gpuflow.data.values import Encoded
from gpuflow.errors import InputError

KEY = "__key__"
_BLOCK_ROWS, _BLOCK_BYTES = 256, 32 << 20
#: Members with these suffixes are cells of text, and all others files.
_TEXTS = ("txt", "text", "cls", "json", "md", "html", "xml", "csv")


class Shard(Table):
    is_open_ended = True

    def __init__(self, path: str, hoped: Collection[str]) -> None:
        self._path = path
        with contextlib.closing(self._rows(())) as rows:
            first = [row for row, _, _ in itertools.islice(rows, SAMPLE_ROWS)]
        self.examples = by_column(first, None)

    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        rows: list[dict[str, Any]] = []
        start = 0

        def block(problem: str | None = None) -> Block:
            keys, problems = [row[KEY] for row in rows], {len(rows) - 1: problem} if problem else {}
            return Block(by_column(rows, names), len(rows), keys.__getitem__, problems)

        with contextlib.closing(self._rows(names)) as each:
            try:
                for row, problem, position in each:
                    rows.append(row)
                    if len(rows) == _BLOCK_ROWS or position - start > _BLOCK_BYTES or problem:
                        yield block(problem)
                        rows, start = [], position
            except (InputError, EOFError):
                yield block()  # the rows before the damage are whole
                raise
        yield block()

    def for_keeping(self, cells: Cells) -> Cells:
        return [bytes(it.data) if type(it) is Encoded else it for it in cells]

    def _rows(self, names: Collection[str] | None) -> Generator[tuple[dict[str, Any], str | None, int]]:
        """Each with its problem, and about where it ends. A member that is not wanted is left empty."""
        row: dict[str, Any] = {}
        problem = None
        with unpacked(self._path) as stream:
            for path, position, size, is_link in (archive := Archive(stream)).members():
                folder, slash, name = path.removeprefix("./").rpartition("/")
                stem, _, suffix = name.partition(".")
                if not stem:  # hidden, as the ._ files of macOS are
                    continue
                key, suffix = folder + slash + stem, suffix.lower()
                if row and (key != row[KEY] or suffix in row):
                    yield row, problem, position
                    row, problem = {}, None
                row[KEY], row[suffix] = key, b""
                if names is not None and suffix not in names:
                    continue
                if is_link:
                    problem = f"{path} is a link; pack the file itself (tar --dereference --hard-dereference)"
                elif size > MOST_FILE_BYTES:
                    problem = f"{path} has {size:,} bytes, over the limit of {MOST_FILE_BYTES >> 20} MiB"
                elif suffix.rpartition(".")[2] in _TEXTS:
                    row[suffix] = str(archive.read(position, size)[0], "utf-8-sig", "surrogateescape")
                else:
                    data, start = archive.read(position, size)
                    row[suffix] = Encoded(data, "", start)
        if row:
            yield row, problem, position

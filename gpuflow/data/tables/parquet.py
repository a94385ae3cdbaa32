"""Parquet, read a few pages at a time, however large its row groups are."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gpuflow.data.tables.protocol import Block, Blocks, Table
from gpuflow.engines import libraries
from gpuflow.errors import InputError

_READ_BYTES = 1 << 20
#: By what the file says of its size. A dictionary can hide long values, hence the limits on rows.
_BLOCK_BYTES, _FILE_BLOCK_BYTES = 2 << 20, 32 << 20
_MOST_ROWS, _MOST_TEXTS, _MOST_FILES = 1 << 16, 2048, 256


class Parquet(Table):
    def __init__(self, path: str, hoped: Collection[str]) -> None:
        self._path = path
        with self._opened() as file:
            self.count = file.metadata.num_rows
            self.examples = {it.name: [_example(it.type)] for it in file.schema_arrow}
            if len(self.examples) < len(file.schema_arrow):
                raise InputError("two of its columns have one name")

    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        wanted, start = list(self.examples if names is None else names), 0
        with self._opened() as file:
            for number in range(file.metadata.num_row_groups):
                group = file.metadata.row_group(number)
                if start + group.num_rows <= first:
                    start += group.num_rows
                    continue
                for batch in file.iter_batches(
                    self._rows(group, wanted), [number], wanted, use_threads=False
                ):
                    if rows := len(part := batch.slice(min(max(first - start, 0), len(batch)))):
                        columns, at = {it: part.column(it) for it in wanted}, max(first, start)
                        yield Block(columns, rows, lambda row, at=at: f"row {at + row}")  # type: ignore[misc]
                    start += len(batch)

    def _rows(self, group: Any, names: list[str]) -> int:
        chunks = map(group.column, range(group.num_columns))
        own = [it for it in chunks if f"{it.path_in_schema}.".startswith(tuple(f"{name}." for name in names))]
        nbytes = sum(max(it.total_uncompressed_size, 4 * it.num_values) for it in own)
        room, most = _BLOCK_BYTES, _MOST_ROWS
        if any(isinstance(self.examples[it][0], bytes | dict) for it in names):
            room, most = _FILE_BLOCK_BYTES, _MOST_FILES
        elif any(it.physical_type == "BYTE_ARRAY" for it in own):
            most = _MOST_TEXTS
        return int(np.clip(room * group.num_rows // max(nbytes, 1), 1, most))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        arrow = libraries.require("pyarrow", "reading Parquet")
        from pyarrow import parquet

        try:
            with (
                arrow.OSFile(self._path) as stream,
                parquet.ParquetFile(stream, buffer_size=_READ_BYTES, pre_buffer=False) as file,
            ):
                yield file
        except (arrow.ArrowException, OSError) as error:
            if getattr(error, "errno", None) or isinstance(error, MemoryError):
                raise
            raise InputError(f"it is damaged, or is no Parquet file ({str(error).strip()[:300]})") from None


def _example(kind: Any) -> Any:
    """A value such as a column of that type holds."""
    from pyarrow import types

    if types.is_dictionary(kind):
        return _example(kind.value_type)
    if types.is_struct(kind):
        return {it.name: _example(it.type) for it in kind}
    if hasattr(kind, "value_type"):
        return [_example(kind.value_type)]
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_decimal(kind):
        return 0
    return "text" if "string" in str(kind) else b"" if "binary" in str(kind) else kind

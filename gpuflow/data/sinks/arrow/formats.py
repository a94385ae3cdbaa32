"""How results become a table, how that is written, and how a finished one is read again."""

from __future__ import annotations

import csv
import io
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, Protocol

import pyarrow as pa
from pyarrow import parquet

from gpuflow.data.record import Record
from gpuflow.data.sinks.arrow import columns
from gpuflow.data.sinks.kept import kept_columns
from gpuflow.data.sinks.numbers import as_texts
from gpuflow.data.sinks.protocol import Destination
from gpuflow.data.sinks.rows import column_of
from gpuflow.data.tables.protocol import Cells
from gpuflow.errors import notice
from gpuflow.ports import Port
from gpuflow.tensor import Array

_GROUP_BYTES, _GROUP_ROWS = 32 << 20, 1 << 16
_READ_ROWS = 1024
#: What a spreadsheet would run. A number is only a number.
_FORMULA = re.compile(r"(?![-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?\Z)(\s*[-+=@]|[\t\r])")


class Writer(Protocol):
    schema: Any

    def write(self, table: Any) -> None: ...

    def close(self, finishes: bool) -> None: ...


class TableFormat(ABC):
    def __init__(self, places: Sequence[Destination]) -> None:
        self._places, self.keys = places, [it.key for it in places]

    def table(self, records: Sequence[Record]) -> Any:
        pieces = [it.values for it in records]
        found = {key: it for key, it in columns.of_origins(records).items() if key not in self.keys}
        found |= {key: self._kept(it) for key, it in kept_columns(records, {*found, *self.keys}).items()}
        return pa.table(
            found | {it.key: self._results(column_of(pieces, it.port.name), it.port) for it in self._places}
        )

    def empty(self) -> Any:
        results = {it.key: self._results([], it.port) for it in self._places}
        return pa.table({"item": pa.array([], pa.int64()), **results})

    @abstractmethod
    def writer(self, file: IO[bytes], schema: Any) -> Writer: ...

    @abstractmethod
    def read(self, path: Path) -> Iterator[Any]:
        """At least one table. Raises a `ValueError` for a file that it did not write."""

    @abstractmethod
    def _kept(self, parts: Sequence[Cells]) -> Any: ...

    @abstractmethod
    def _results(self, arrays: Sequence[Array] | Array, port: Port) -> Any: ...


class ParquetFormat(TableFormat):
    def writer(self, file: IO[bytes], schema: Any) -> Writer:
        return _ParquetWriter(file, schema)

    def read(self, path: Path) -> Iterator[Any]:
        with pa.OSFile(str(path)) as stream:
            file = parquet.ParquetFile(stream, pre_buffer=False)
            yield file.schema_arrow.empty_table()
            yield from map(file.read_row_group, range(file.num_row_groups))

    def _kept(self, parts: Sequence[Cells]) -> Any:
        column = columns.of_kept(parts)
        return columns.as_text_column(parts) if "struct<>" in str(column.type) else column  # Parquet has none

    def _results(self, arrays: Sequence[Array] | Array, port: Port) -> Any:
        return columns.of_results(arrays, port)


class _ParquetWriter:
    """A row group is encoded on a thread of its own, while the next one gathers."""

    def __init__(self, file: IO[bytes], schema: Any) -> None:
        self.schema = schema
        # Vectors hardly shrink, and trying takes longer than a small model does to make them.
        plain = [it.name for it in schema if not pa.types.is_nested(it.type)]
        packing = dict.fromkeys(plain, "snappy")
        self._writer = parquet.ParquetWriter(
            file,
            schema,
            compression=packing,
            use_dictionary=plain,
            write_statistics=plain,
            write_batch_size=1 << 15,
        )
        self._thread = ThreadPoolExecutor(1, "gpuflow-parquet")
        self._writing: Future[None] | None = None
        self._held: list[Any] = []
        self._nbytes = self._rows = 0

    def write(self, table: Any) -> None:
        self._held.append(table)
        self._nbytes, self._rows = self._nbytes + table.nbytes, self._rows + len(table)
        if self._nbytes >= _GROUP_BYTES or self._rows >= _GROUP_ROWS:
            self._flush()

    def close(self, finishes: bool) -> None:
        try:
            if finishes:
                self._flush()
                self._flush()  # which waits for the one before
        finally:
            self._thread.shutdown()
            try:
                self._writer.close()
            except (OSError, ValueError):
                self._writer.is_open = False
                if finishes:
                    raise

    def _flush(self) -> None:
        held, writing = self._held, self._writing
        self._held, self._writing, self._nbytes, self._rows = [], None, 0, 0
        if writing:
            writing.result()
        if sum(map(len, held)):
            self._writing = self._thread.submit(self._writer.write_table, pa.concat_tables(held))


class CsvFormat(TableFormat):
    """But for the numbers of origins, its tables hold the cells' text."""

    def __init__(self, places: Sequence[Destination]) -> None:
        super().__init__(places)
        self._has_told = False

    def table(self, records: Sequence[Record]) -> Any:
        table = super().table(records)
        cells = [
            it
            if name == "item"
            else columns.as_text_column([it])
            if pa.types.is_list(it.type)
            else it.cast(pa.string())
            for name, it in zip(table.column_names, table.columns, strict=True)
        ]
        return pa.table(cells, table.column_names)

    def writer(self, file: IO[bytes], schema: Any) -> Writer:
        return _CsvWriter(file, schema, self)

    def read(self, path: Path) -> Iterator[Any]:
        csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
        with path.open(encoding="utf-8-sig", newline="") as file:
            try:
                rows = csv.reader(file, strict=True)
                header = [it[1:] if it[:1] == "'" and _FORMULA.match(it[1:]) else it for it in next(rows, [])]
                cells: list[Any] = [()] * len(header)
                while cells:
                    found = {name: pa.array(it, pa.string()) for name, it in zip(header, cells, strict=True)}
                    yield pa.table(
                        {name: it.cast(pa.int64()) if name == "item" else it for name, it in found.items()}
                    )
                    cells = list(zip(*itertools.islice(rows, _READ_ROWS), strict=True))
            except csv.Error as error:
                raise ValueError(error) from None

    def guarded(self, cells: list[Any]) -> list[Any]:
        """With an apostrophe before each formula."""
        formulas = [at for at, it in enumerate(cells) if type(it) is str and _FORMULA.match(it)]
        if formulas and not self._has_told:
            self._has_told = True
            notice(
                f"{self._places[0].text}: text that a spreadsheet would run as a formula gets an apostrophe "
                "before it; .parquet and .jsonl keep it as it is"
            )
        for at in formulas:
            cells[at] = f"'{cells[at]}"
        return cells

    def _kept(self, parts: Sequence[Cells]) -> Any:
        return columns.as_text_column(parts)

    def _results(self, arrays: Sequence[Array] | Array, port: Port) -> Any:
        if port.tokenizer or (port.names and not port.shape):
            return columns.of_results(arrays, port)
        cells = as_texts(arrays, port) if len(arrays) else []
        return columns.texts([None if it == "null" else it for it in cells])


class _CsvWriter:
    def __init__(self, file: IO[bytes], schema: Any, kind: CsvFormat) -> None:
        self._file, self.schema, self._guarded = file, schema, kind.guarded
        self._write([self._guarded(list(schema.names))])

    def write(self, table: Any) -> None:
        self._write(zip(*(self._guarded(it.to_pylist()) for it in table.columns), strict=True))

    def close(self, finishes: bool) -> None:
        """It holds nothing back."""

    def _write(self, rows: Any) -> None:
        csv.writer(text := io.StringIO()).writerows(rows)
        self._file.write(text.getvalue().encode(errors="backslashreplace"))

"""Parquet and CSV: a row for each item, with the columns of JSON lines."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from gpuflow.data import registry
from gpuflow.data.atomic import writing
from gpuflow.data.record import Record
from gpuflow.data.sinks.protocol import Destination
from gpuflow.data.sinks.rows import RowSink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.engines import libraries
from gpuflow.tensor import Array

if TYPE_CHECKING:
    from gpuflow.data.sinks.arrow.chunk_file import ChunkFile  # noqa: F401
    from gpuflow.data.sinks.arrow.formats import TableFormat, Writer


class _TableSink(RowSink["ChunkFile"]):
    #: As in the registry. It imports pyarrow.
    format: ClassVar[str]

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        libraries.require("pyarrow", f"writing {places[0].suffix} files")
        from gpuflow.data.sinks.arrow import chunk_file

        self._format: TableFormat = registry.load(self.format)(places)
        self._writer: Writer | None = None
        super().__init__(
            places, inputs, cleanup, lambda: chunk_file.ChunkFile(places[0], self._format, cleanup)
        )

    def write(self, records: Sequence[Record]) -> None:
        if not records:
            return
        table = self._format.table(records)
        with writing(self._place.text):
            if not self._stdout:
                self._part.append(table)
                return
            self._writer = self._writer or self._format.writer(self._stdout, table.schema)
            if table.schema != self._writer.schema:
                self._place.refuse("the kept columns change from row to row; name them, or write to a file")
            self._writer.write(table)
            self._stdout.flush()

    def earlier_journal(self) -> Path | None:
        if (columns := self._part.earlier_columns()) is None:
            return None
        if not columns >= {"item", *self._format.keys}:
            self._place.refuse("--resume finds a table there that these outputs did not write")
        return self.final_journal if self._part.is_empty else self.journal

    def keep_unrecorded(self) -> Array:
        return self._kept_below(self._inputs.span.stop)


class ParquetSink(_TableSink):
    format = "sinks.arrow.formats:ParquetFormat"

    @classmethod
    def takes_unnamed(cls, place: Destination) -> bool:
        return True


class CsvSink(_TableSink):
    format = "sinks.arrow.formats:CsvFormat"
    is_text = True

"""Parquet and CSV: a row for each item, with the columns of JSON lines."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, ClassVar

from gpuflow.data import registry
from gpuflow.data.atomic import writing
from gpuflow.data.record import Origin, Record
from gpuflow.data.sinks.lines import RowSink
from gpuflow.data.sinks.part_file import journals
from gpuflow.data.sinks.protocol import CHANGED, Destination, Renumber
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.stdout import open_stdout
from gpuflow.engines import libraries
from gpuflow.tensor import Array

if TYPE_CHECKING:
    from gpuflow.data.sinks.arrow.formats import TableFormat, Writer


class _TableSink(RowSink):
    #: As in the registry. It imports pyarrow.
    format: ClassVar[str]

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        self._place, self._inputs = places[0], inputs
        libraries.require("pyarrow", f"writing {self._place.suffix} files")
        from gpuflow.data.sinks.arrow.chunk_file import ChunkFile

        self._format: TableFormat = registry.load(self.format)(places)
        self._stdout: IO[bytes] | None = None
        self._writer: Writer | None = None
        if self._place.kind == "stdout":
            self._stdout = open_stdout(cleanup)
            return
        self._part = ChunkFile(self._place, self._format, cleanup)
        self.journal, self.final_journal = journals(self._place)
        if self._part.is_empty:
            self.journal.unlink(missing_ok=True)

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

    def finish(self) -> None:
        if not self._stdout:
            with writing(self._place.text):
                self._part.finish()

    def publish(self) -> None:
        if not self._stdout:
            with writing(self._place.text):
                self._part.publish()

    def earlier_journal(self) -> Path | None:
        if (columns := self._part.earlier_columns()) is None:
            return None
        if not columns >= {"item", *self._format.keys}:
            self._place.refuse("--resume finds a table there that these outputs did not write")
        return self.final_journal if self._part.is_empty else self.journal

    def keep(self, done: Iterable[int], renumber: Renumber) -> Array:
        return self._part.keep(renumber, self._inputs)

    def keep_below(self, end: int) -> None:
        self._part.keep(lambda index: index if index < end else CHANGED, self._inputs)

    def keep_unrecorded(self) -> Array:
        end = self._inputs.span.stop
        return self._part.keep(lambda index: index if index < end else CHANGED, self._inputs)

    def begin(self, first: Origin | None) -> None:
        with writing(self._place.text):
            self._part.begin()


class ParquetSink(_TableSink):
    format = "sinks.arrow.formats:ParquetFormat"

    @classmethod
    def takes_unnamed(cls, place: Destination) -> bool:
        return True


class CsvSink(_TableSink):
    format = "sinks.arrow.formats:CsvFormat"
    is_text = True

"""The rows of a Parquet or CSV file as they gather. A Parquet file cannot be read until it is whole.

``NAME.part`` is a series of chunks: a length of 8 bytes, a CRC-32 of 4, and a table as an Arrow IPC stream.
What follows a damaged one is left out. The file itself is written meanwhile, for as long as rows come in
order and keep their types; otherwise from the chunks, at the end.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuflow.data.atomic import PendingFile
from gpuflow.data.sinks.arrow.columns import MISMATCHES, as_text_column, texts
from gpuflow.data.sinks.arrow.formats import TableFormat, Writer
from gpuflow.data.sinks.part_file import PartFile, is_of_its_file
from gpuflow.data.sinks.protocol import CHANGED, GONE, Destination, Renumber, stale_path
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import counted, notice
from gpuflow.tensor import Array

_HEAD = struct.Struct("<QI")
_CHUNKS_AT_HAND = 4


class _Chunk(NamedTuple):
    offset: int
    schema: Any


class ChunkFile(PartFile):
    def __init__(self, place: Destination, kind: TableFormat, cleanup: contextlib.ExitStack) -> None:
        super().__init__(place, cleanup)
        self._format = kind
        #: The file that is written meanwhile, and the last item in it. None once that has been given up.
        self._output: _Output | None = None
        self._highest: int | None = -1
        cleanup.callback(self._give_up)

    def earlier_columns(self) -> set[str] | None:
        """None if there are no earlier rows."""
        with contextlib.closing(self._earlier()) as tables:
            return next((set(it.column_names) for it in tables), None)

    def keep(self, renumber: Renumber, inputs: Inputs) -> Array:
        kept, gone = [np.zeros(0, np.int64)], 0
        with contextlib.closing(PendingFile(self._path)) as new, contextlib.ExitStack() as stack:
            stale = stack.enter_context(tempfile.TemporaryFile(dir=self._path.parent, prefix=".gpuflow-"))
            self._give_up()
            self._highest = -1
            for table in self._earlier():
                items, renewed = _renumbered(table, renumber, inputs)
                if (are_gone := items == GONE).any():
                    _append(stale, table.filter(are_gone))
                    gone += int(are_gone.sum())
                if len(renewed):
                    _append(new.file, renewed)
                    self._follow(renewed)
                    kept.append(items[items >= 0])
            if gone:
                self._set_aside(stale)  # before they leave this file
                notice(
                    f"{counted(gone, 'row')} of files that are gone moved to {stale_path(self._place.path)}"
                )
            self._replace_with(new)
        return np.concatenate(kept)

    def append(self, table: Any) -> None:
        _append(self._file, table)
        self._follow(table)

    def finish(self) -> None:
        if not self._output:
            self._output = self._sorted(self._file, self._place.path)
        self._output.finish()

    def publish(self) -> None:
        assert self._output
        self._output.pending.publish()
        self._path.unlink()
        self._published = True

    def _follow(self, table: Any) -> None:
        items = table["item"].to_numpy()
        is_alike = not self._output or self._output.writer.schema == table.schema
        if self._highest is None or not is_alike or (np.diff(items, prepend=self._highest) <= 0).any():
            self._give_up()
            return
        self._output = self._output or _Output(self._place.path, self._format, table.schema)
        self._output.writer.write(table)
        self._highest = int(items[-1])

    def _give_up(self) -> None:
        output, self._output, self._highest = self._output, None, None
        if output:
            output.close()

    def _earlier(self) -> Any:
        """The unfinished rows of an earlier run, or else its finished ones."""
        if self._follows_finished:
            yield from self._finished(self._place.path)
        else:
            yield from (table for _, table in _chunks(self._file))

    def _finished(self, path: Path) -> Iterator[Any]:
        try:
            yield from self._format.read(path)
        except (ValueError, pa.ArrowException) as error:
            self._place.refuse(f"--resume cannot read {path.name}: {error}")

    def _set_aside(self, chunks: IO[bytes]) -> None:
        """The rows join those that are there already."""
        if (path := stale_path(self._place.path)).exists():
            for table in filter(len, self._finished(path)):
                _append(chunks, table)
        with contextlib.closing(self._sorted(chunks, path)) as output:
            output.finish()
            output.pending.publish()

    def _sorted(self, file: IO[bytes], path: Path) -> _Output:
        found = [(_Chunk(offset, it.schema), it["item"].to_numpy().copy()) for offset, it in _chunks(file)]
        chunks, items = [it for it, _ in found], [it for _, it in found]
        schemas = [it.schema for it in chunks] or [self._format.empty().schema]
        schema = _unified(schemas, self._format.keys, file)

        @functools.lru_cache(_CHUNKS_AT_HAND)
        def table_of(number: int) -> Any:
            return _conformed(next(_chunks(file, chunks[number].offset))[1], schema)

        with contextlib.ExitStack() as on_failure:
            output = on_failure.enter_context(contextlib.closing(_Output(path, self._format, schema)))
            for number, start, length in _runs(items):
                # A copy, since a slice would keep all of its chunk alive until its row group is written.
                whole = table_of(number)
                output.writer.write(
                    whole if length == len(whole) else whole.take(np.arange(start, start + length))
                )
            on_failure.pop_all()
        return output


class _Output:
    def __init__(self, path: Path, kind: TableFormat, schema: Any) -> None:
        self.pending = PendingFile(path)
        self.writer: Writer = kind.writer(self.pending.file, schema)

    def finish(self) -> None:
        self.writer.close(finishes=True)
        self.pending.sync()

    def close(self) -> None:
        self.writer.close(finishes=False)
        self.pending.close()


def _append(file: IO[bytes], table: Any) -> None:
    stream = pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write(table)
    data = stream.getvalue()
    file.writelines((_HEAD.pack(len(data), zlib.crc32(data)), data))
    file.flush()


def _chunks(file: IO[bytes], offset: int = 0) -> Iterator[tuple[int, Any]]:
    size = os.fstat(descriptor := file.fileno()).st_size
    while offset + _HEAD.size < size:
        length, checksum = _HEAD.unpack(os.pread(descriptor, _HEAD.size, offset))
        start = offset + _HEAD.size
        if (
            not 0 < length <= size - start
            or zlib.crc32(data := os.pread(descriptor, length, start)) != checksum
        ):
            return
        yield offset, pa.ipc.open_stream(data).read_all()
        offset = start + length


def _renumbered(table: Any, renumber: Renumber, inputs: Inputs) -> tuple[Array, Any]:
    """Each row's present number, and the rows that are kept as they are to be."""
    items = np.fromiter(map(renumber, table["item"].to_pylist()), np.int64, len(table))
    if inputs.item_files.paths and not inputs.leader and "source" in table.column_names:
        sources = table["source"].to_pylist()
        for at in np.flatnonzero(items >= 0).tolist():
            # A CSV may have an apostrophe there.
            if not is_of_its_file(str(sources[at]).removeprefix("'"), items[at], inputs):
                items[at] = CHANGED
            else:
                sources[at] = inputs.origin(items[at]).source
        table = table.set_column(table.column_names.index("source"), "source", texts(sources))
    table = table.set_column(table.column_names.index("item"), "item", pa.array(items))
    return items, table if (items >= 0).all() else table.filter(items >= 0)


def _runs(items: Sequence[Array]) -> Iterable[tuple[int, int, int]]:
    """The chunk, first row and length of each stretch, in the order of their items."""
    if not items:
        return ()
    numbers = np.repeat(np.arange(len(items)), list(map(len, items)))
    firsts = np.cumsum([0, *map(len, items)])
    order = np.argsort(np.concatenate(items), kind="stable")
    breaks = np.flatnonzero((np.diff(order, prepend=-2) != 1) | (np.diff(numbers[order], prepend=-1) != 0))
    starts = order[breaks]
    lengths = np.diff(breaks, append=len(order))
    return zip(
        numbers[starts].tolist(), (starts - firsts[numbers[starts]]).tolist(), lengths.tolist(), strict=True
    )


def _unified(schemas: Sequence[Any], last: Sequence[str], file: IO[bytes]) -> Any:
    """A kept column whose values no one type holds becomes text."""
    fields = []
    names = dict.fromkeys(name for it in schemas for name in it.names)
    for name in sorted(names, key=last.__contains__):
        own = [pa.schema([it.field(name)]) for it in schemas if name in it.names]
        try:
            common = pa.unify_schemas(own, promote_options="permissive")
            for _, table in _chunks(file) if any(it != common for it in own) else ():
                _conformed(table, common)  # a float may not hold a large whole number
            fields.append(common.field(0))
        except MISMATCHES:
            notice(f"the kept column '{name}' holds values of several types, so it is written as text")
            fields.append(pa.field(name, pa.string()))
    return pa.schema(fields)


def _conformed(table: Any, schema: Any) -> Any:
    def column(field: Any) -> Any:
        if field.name not in table.column_names:
            return pa.nulls(len(table), field.type)
        if (own := table[field.name]).type == field.type:
            return own
        if field.type == pa.string():
            return as_text_column(own.chunks)
        return (
            own.cast(field.type)
            if not pa.types.is_nested(field.type)
            else pa.array(own.to_pylist(), field.type)
        )

    return pa.table(list(map(column, schema)), schema=schema)

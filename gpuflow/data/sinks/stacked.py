"""All the results of an output as one array: in a file, or as raw bytes on stdout."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from typing import IO

from gpuflow.data.atomic import PendingFile, close_quietly, write_error, writing
from gpuflow.data.formats.base import Contents
from gpuflow.data.record import Record, Rows
from gpuflow.data.sinks.joining import Joined, placed, trimmed
from gpuflow.data.sinks.protocol import Destination, Sink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.stdout import open_stdout
from gpuflow.data.values import bytes_of
from gpuflow.errors import RunError
from gpuflow.ports import Port, result_fits
from gpuflow.tensor import Array, describe

#: Below this size, copying an array's bytes is quicker than making a view of them.
_TINY_BYTES = 16 << 10


class _Column:
    """The successive results of one output, appended to ``stream`` as bare elements."""

    def __init__(self, place: Destination, stream: IO[bytes], inputs: Inputs) -> None:
        self.place, self.stream, self.count = place, stream, 0
        is_one = place.final or place.is_joined
        self._expected = 1 if is_one else inputs.count
        self._item_axis = inputs.many and not is_one and place.format.holds_many
        self.joined: Joined | None = None
        self._item_shape, self._dtype = place.port.shape, place.port.dtype

    def write(self, records: Sequence[Record]) -> None:
        name, arrays = self.place.port.name, []
        for origin, results in records:
            is_block = isinstance(results, Rows)
            array = (results.arrays if isinstance(results, Rows) else results).get(name)
            if array is None:  # a file may hold outputs beside what is read once, at the end
                continue
            if self.place.is_joined:
                # A file that holds other outputs too is given the pieces as well.
                if isinstance(array, Joined):
                    self.joined, self.count = array, 1
                continue
            if origin.item != self.count:
                raise RunError(
                    f"item {origin.item} of '{name}' came out of order; expected item {self.count}"
                )
            if array.shape[is_block:] != self._item_shape or array.dtype != self._dtype:
                self._take_shape(array, array.shape[is_block:])
            arrays.append(array)
            self.count += array.shape[0] if is_block else 1
        try:
            if all(array.nbytes < _TINY_BYTES for array in arrays):
                self.stream.write(b"".join([array.tobytes() for array in arrays]))
            else:
                self.stream.writelines(map(bytes_of, arrays))
        except OSError as error:
            raise write_error(self.place.text, error) from None

    def require_complete(self) -> None:
        if self._expected not in (None, self.count):
            raise RunError(
                f"'{self.place.port.name}' got {self.count} of {self._expected} results, so "
                f"{self.place.text} is incomplete"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self._item_shape) if self._item_axis else self._item_shape

    def read_back(self) -> Contents:
        return (
            self.joined.contents()
            if self.joined
            else Contents.in_file(self.stream, 0, self.shape, self.place.port)
        )

    def _take_shape(self, array: Array, shape: tuple[int, ...]) -> None:
        """The one result of an output with a count may be shorter."""
        if self.count or array.dtype != self._dtype or not result_fits(shape, self.place.port):
            raise RunError(
                f"result {self.count} of '{self.place.port.name}' is {describe(shape, array.dtype)}; "
                f"expected {describe(self._item_shape, self._dtype)}"
            )
        self._item_shape = shape


class _Stacking(Sink):
    by_position = True
    _columns: list[_Column]

    @classmethod
    def misfit(cls, place: Destination, inputs: Inputs) -> str | None:
        count, is_cut = inputs.count, inputs.wholes is not inputs
        if count != 1 and place.is_joined:
            return (
                f"each file has a joined result of its own size; use a folder, such as 'out/*{place.suffix}'"
            )
        if count != 1 and place.port.varies:
            return (
                "its length varies from item to item, so each needs a file; "
                "use a folder, such as out/, or .jsonl"
            )
        if count != 1 and not place.format.holds_many:
            remedy = ", or `join` to make one result of a file's pieces" * is_cut
            return f"such a file holds one item; use 'out/*{place.suffix}' for one file an item{remedy}"
        return None

    def write(self, records: Sequence[Record]) -> None:
        for column in self._columns:
            column.write(records)

    def finish(self) -> None:
        for column in self._columns:
            column.require_complete()


def _joins(port: Port, inputs: Inputs) -> bool:
    return bool(port.join and port.join.input in inputs.opened and inputs.wholes is not inputs)


class RawStdoutSink(_Stacking):
    """The pieces of a joined result are written as they come, each cut to its file's extent."""

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        self._port, self._stream = places[0].port, open_stdout(cleanup)
        self._joins = _joins(self._port, inputs)
        self._columns = [] if self._joins else [_Column(places[0], self._stream, inputs)]

    @classmethod
    def misfit(cls, place: Destination, inputs: Inputs) -> str | None:
        if not (place.port.join and _joins(place.port, inputs)):
            return super().misfit(place, inputs)
        if len(place.port.join.steps) > 1 or inputs.wholes.count != 1:
            return (
                "it takes a joined result only of one file that is cut along one axis; name a file "
                "or a folder"
            )
        return None

    def write(self, records: Sequence[Record]) -> None:
        super().write(records)
        with writing("stdout"):
            for origin, results in (row for it in records if self._joins for row in it.rows()):
                assert origin.piece
                self._stream.write(
                    bytes_of(trimmed(results[self._port.name], placed(origin.piece, self._port)[1]))
                )
            self._stream.flush()


class StackedSink(_Stacking):
    """One file for all the items of one output, or of several under their keys.

    Where the format allows, items go straight to their place. Else they wait in unnamed files beside it.
    """

    seen_early = False
    takes_joined = True

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        first = places[0]
        self._label, self._format = first.text, first.format
        self._pending = cleanup.enter_context(contextlib.closing(PendingFile(first.path)))
        if self._format.header:
            self._columns = [_Column(first, self._pending.file, inputs)]
            self._write_header(self._format.header)
            return
        self._columns = []
        for place in places:
            spool = tempfile.TemporaryFile(dir=first.path.parent, prefix=".gpuflow-")  # noqa: SIM115
            cleanup.callback(close_quietly, spool)
            self._columns.append(_Column(place, spool, inputs))

    @classmethod
    def has_keys(cls, place: Destination) -> bool:
        return bool(place.format.keys)

    def finish(self) -> None:
        super().finish()
        with writing(self._label):
            if self._format.header and (joined := self._columns[0].joined):
                joined.pending.path, self._pending = self._pending.path, joined.pending
            elif self._format.header:
                self._write_header(self._format.header)
            else:
                arrays = {column.place.key: column.read_back() for column in self._columns}
                self._format.write(self._pending.file, arrays)
            self._pending.sync()

    def publish(self) -> None:
        with writing(self._label):
            self._pending.publish()

    def _write_header(self, header: Callable[..., bytes]) -> None:
        (column,) = self._columns
        column.stream.seek(0)
        column.stream.write(header(column.shape, column.place.port.dtype))

"""The three kinds of place that results go to: a folder, one file, and stdout."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from gpuflow.data import formats
from gpuflow.data.atomic import PendingFile, write_error, writing
from gpuflow.data.formats.base import Contents, reading
from gpuflow.data.listing import index_stem
from gpuflow.data.output_paths import Destination
from gpuflow.data.values import bytes_of
from gpuflow.errors import InputError, RunError, notice
from gpuflow.ports import shape_fits
from gpuflow.tensor import Array, describe

_COPY_BYTES = 4 << 20
#: Below this size, copying an array's bytes is quicker than making a view of them.
_TINY_BYTES = 16 << 10


class FolderWriter:
    """Writes each result to a file of its own, at once. It can be pickled, and threads may share it."""

    def __init__(self, folders: Sequence[Destination], stems: Sequence[str]) -> None:
        self._folders, self._stems = folders, stems
        self.paths = [folder.path for folder in folders]

    def write(self, index: int, results: Mapping[str, Array]) -> None:
        for folder in self._folders:
            path = folder.path / self._file_name(index, folder)
            with writing(path), contextlib.closing(PendingFile(path)) as pending:
                folder.format.write(pending.file, {folder.key: Contents.of(results[folder.port.name])})
                pending.publish()

    def is_finished(self, index: int) -> bool:
        """Whether all the item's files are there, whole, and fit their outputs."""
        for folder in self._folders:
            path = folder.path / self._file_name(index, folder)
            if not os.path.exists(path):
                return False
            try:
                with reading(path):
                    stored = formats.inspect(path, folder.key, folder.port)
            except InputError:
                return False
            dtype_known = folder.format.holds_many
            if not shape_fits(stored.shape, folder.port) or (
                dtype_known and stored.dtype != folder.port.dtype
            ):
                return False
        return True

    def report_missing(self, count: int) -> None:
        """For when other machines wrote ``count`` items, perhaps each to a disk of its own."""
        for folder in self._folders:
            with writing(folder.path), os.scandir(folder.path) as entries:
                found = sum(entry.name.endswith(folder.suffix) for entry in entries)
            if found < count:
                notice(
                    f"{folder.path} holds {found} of {count} results here; unless they were moved, "
                    "the rest are in that folder on nodes that do not share it"
                )

    def _file_name(self, index: int, folder: Destination) -> str:
        return (self._stems[index] if self._stems else index_stem(index)) + folder.suffix


class Column:
    """The successive results of one output, appended to ``stream`` as bare elements."""

    def __init__(self, destination: Destination, stream: IO[bytes], many: bool) -> None:
        self.destination, self.stream, self.count = destination, stream, 0
        self._item_axis = many and not destination.final and destination.format.holds_many
        self._item_shape, self._dtype = destination.port.shape, destination.port.dtype

    def extend(self, arrays: Sequence[Array]) -> None:
        for number, array in enumerate(arrays, self.count):
            if array.shape != self._item_shape or array.dtype != self._dtype:
                if number or array.dtype != self._dtype or not shape_fits(array.shape, self.destination.port):
                    raise RunError(
                        f"result {number} of '{self.destination.port.name}' is "
                        f"{describe(array.shape, array.dtype)}; "
                        f"expected {describe(self._item_shape, self._dtype)}"
                    )
                self._item_shape = array.shape
        try:
            if arrays[0].nbytes < _TINY_BYTES:
                self.stream.write(b"".join([array.tobytes() for array in arrays]))
            else:
                self.stream.writelines(map(bytes_of, arrays))
        except OSError as error:
            raise write_error(self.destination.text, error) from None
        self.count += len(arrays)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.count, *self._item_shape) if self._item_axis else self._item_shape

    def read_back(self) -> Contents:
        self.stream.seek(0)
        return Contents(self.shape, self._dtype, iter(functools.partial(self.stream.read, _COPY_BYTES), b""))


class FileWriter:
    """One file for all the items of one output, or of several under their keys. ``cleanup`` discards it.

    Where the format allows, items go straight to their place. Else they wait in unnamed files beside it.
    """

    def __init__(
        self, destinations: Sequence[Destination], many: bool, cleanup: contextlib.ExitStack
    ) -> None:
        first = destinations[0]
        self._label, self._format = first.text, first.format
        self._pending = PendingFile(first.path)
        cleanup.callback(self._pending.close)
        if self._format.header:
            self.columns = [Column(first, self._pending.file, many)]
            self._write_header(self._format.header)
            return
        self.columns = []
        for destination in destinations:
            spool = tempfile.TemporaryFile(dir=first.path.parent, prefix=".gpuflow-")  # noqa: SIM115
            cleanup.callback(close_quietly, spool)
            self.columns.append(Column(destination, spool, many))

    def finish(self) -> None:
        """Everything that can run out of room."""
        with writing(self._label):
            if self._format.header:
                self._write_header(self._format.header)
            else:
                arrays = {column.destination.key: column.read_back() for column in self.columns}
                self._format.write(self._pending.file, arrays)
            self._pending.sync()

    def publish(self) -> None:
        with writing(self._label):
            self._pending.publish()

    def _write_header(self, header: Callable[..., bytes]) -> None:
        (column,) = self.columns
        column.stream.seek(0)
        column.stream.write(header(column.shape, column.destination.port.dtype))


def open_stdout(cleanup: contextlib.ExitStack) -> IO[bytes]:
    """Stdout as it is now, so that descriptor 1 may then be moved to keep prints out of the data."""
    sys.stdout.flush()
    try:
        raw = io.FileIO(os.dup(sys.stdout.fileno()), "w")
    except io.UnsupportedOperation:
        return sys.stdout.buffer
    # Closing the buffer itself would wait for a reader that has stalled.
    cleanup.callback(close_quietly, raw)
    return io.BufferedWriter(raw, 1 << 16)


def close_quietly(stream: IO[bytes]) -> None:
    with contextlib.suppress(OSError):
        stream.close()

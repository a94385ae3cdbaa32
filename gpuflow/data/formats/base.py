"""What a file format provides: a `Stored` for each array it reads, and a way to write `Contents`."""

from __future__ import annotations

import contextlib
import functools
import io
import lzma
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from gpuflow.data.boxes import Box, BoxReader, read_box
from gpuflow.data.values import bytes_of
from gpuflow.errors import InputError, Location, abridged, located, suggest
from gpuflow.garbage import Finalizer
from gpuflow.ports import Port
from gpuflow.tensor import Array, DType, Shape, describe

Bytes: TypeAlias = bytes | memoryview

_READ_BYTES = 4 << 20
_SEEK_WORTH_BYTES = 16 << 10


@contextlib.contextmanager
def reading(label: object) -> Iterator[None]:
    """Whatever goes wrong with a file inside becomes an `InputError` that names it."""
    with located(Location(str(label))):
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror or error}") from None
        except MemoryError as error:
            raise InputError(f"it does not fit in memory: {error}") from None
        except (EOFError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"the file is damaged or truncated ({error}); copy or save it again") from None


@dataclass(frozen=True)
class Stored:
    """An array in a file, known from its header. It holds nothing open."""

    path: Path
    shape: Shape
    dtype: DType
    #: Where the elements begin in the stream that `open` gives.
    start: int = 0
    fortran_order: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def file_offset(self) -> int | None:
        """Where the elements lie in the file itself, if they do so unpacked and in C order."""
        return None if self.fortran_order else self.start

    def open(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.path.open("rb")

    def check_length(self, available: int) -> None:
        if available < self.nbytes:
            raise InputError(
                f"the file is truncated: {describe(self.shape, self.dtype)} needs {self.nbytes} bytes, "
                f"and {max(available, 0)} are there; copy or save it again"
            )

    def load(self) -> Array:
        with self.open() as stream:
            if self.fortran_order:
                return self._read(stream, 0, self.shape[::-1]).T
            return self._read(stream, 0, self.shape)

    def rows(self, stream: IO[bytes], rows: range) -> Array:
        """Consecutive entries of the leading axis, from the stream that `open` gave."""
        length, rest = self.shape[0], self.shape[1:]
        if not self.fortran_order:
            return self._read(stream, rows.start * math.prod(rest), (len(rows), *rest))
        # Each element of a row lies in a run of its own, along with that element of all other rows.
        runs = np.empty((math.prod(rest), len(rows)), self.dtype)
        run_bytes = length * self.dtype.itemsize
        if run_bytes > _SEEK_WORTH_BYTES:
            for run in range(len(runs)):
                runs[run] = self._read(stream, run * length + rows.start, (len(rows),))
        else:
            step = _READ_BYTES // run_bytes
            for run in range(0, len(runs), step):
                whole = self._read(stream, run * length, (min(step, len(runs) - run), length))
                runs[run : run + step] = whole[:, rows.start : rows.stop]
        return np.ascontiguousarray(runs.reshape(*rest[::-1], len(rows)).T)

    def boxes(self) -> BoxReader:
        """Reads any part of it, on any thread. What is packed is first unpacked into an unnamed file."""
        file: IO[bytes]
        if (start := replace(self, fortran_order=False).file_offset) is None:
            file, start = tempfile.TemporaryFile(), 0  # noqa: SIM115
            with self.open() as stream:
                stream.seek(self.start)
                shutil.copyfileobj(stream, file, _READ_BYTES)
            file.flush()
        else:
            file = self.path.open("rb")

        def read(box: Box) -> Array:
            if self.fortran_order:
                return read_box(file, start, self.shape[::-1], self.dtype, box[::-1]).T
            return read_box(file, start, self.shape, self.dtype, box)

        Finalizer(read, file.close)
        return read

    def _read(self, stream: IO[bytes], first_element: int, shape: Shape) -> Array:
        array = np.empty(shape, self.dtype)
        stream.seek(self.start + first_element * self.dtype.itemsize)
        rest = bytes_of(array)
        while rest.nbytes:
            count = stream.readinto(rest[:_READ_BYTES])  # type: ignore[attr-defined]
            if not count:
                raise EOFError("it ends before its last element")
            rest = rest[count:]
        return array


@dataclass(frozen=True, kw_only=True)
class InMemory(Stored):
    """An array that is at hand already. Its ``path`` is only what messages call it."""

    array: Array

    @property
    def file_offset(self) -> None:
        return None

    def open(self) -> IO[bytes]:
        return io.BytesIO()

    def load(self) -> Array:
        return self.array

    def rows(self, stream: IO[bytes], rows: range) -> Array:
        return self.array[rows.start : rows.stop]


class Contents(NamedTuple):
    """An array to be written, which need not fit in memory. ``chunks`` can be read once."""

    shape: Shape
    #: Its shape may differ. With fewer axes, the leading one here is that of the items.
    port: Port
    #: Each holds whole rows, unless those are very long.
    chunks: Iterable[Bytes]

    @classmethod
    def of(cls, array: Array, port: Port) -> Contents:
        return cls(array.shape, port, [bytes_of(array)])

    @classmethod
    def in_file(cls, file: IO[bytes], start: int, shape: Shape, port: Port) -> Contents:
        row = max(math.prod(shape[1:]) * port.dtype.itemsize, 1)
        file.seek(start)
        return cls(
            shape, port, iter(functools.partial(file.read, _READ_BYTES // row * row or _READ_BYTES), b"")
        )

    @property
    def dtype(self) -> DType:
        return self.port.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Format:
    #: Reads the header of the array under a key, for a port, and checks that its data is all there.
    inspect: Callable[[Path, str | None, Port], Stored]
    #: Writes a whole file. A format without keys gets exactly one array.
    write: Callable[[IO[bytes], Mapping[str, Contents]], None]
    #: For a format that is a header and then the elements, so that items can go straight to their place:
    #: the header, whose length may not depend on the length of the leading axis.
    header: Callable[[Shape, DType], bytes] | None = None
    #: Given the suffix, why an output cannot be written in this format, if it cannot.
    objection: Callable[[Port, str], str | None] = lambda port, suffix: None
    #: For a format that holds several arrays: their names in a file.
    keys: Callable[[Path], Collection[str]] | None = None
    #: A file may hold many items, along a leading axis or as pages.
    holds_many: bool = True
    #: An array comes back from a file with the dtype that it went in with.
    keeps_dtype: bool = True


def choose_key(keys: Collection[str], key: str | None, port: Port, path: Path) -> str:
    """The key that was asked for, else the only one, else the port's name."""
    if not keys:
        raise InputError("the file holds no arrays")
    if key is not None:
        if key not in keys:
            raise InputError(f"there is no array '{key}' in it{suggest(key, keys)}")
        return key
    if len(keys) == 1:
        return next(iter(keys))
    if port.name in keys:
        return port.name
    raise InputError(f"it holds {len(keys)} arrays ({abridged(keys, 16)}); pick one with {path.name}:KEY")


def is_shape(value: object) -> bool:
    """Whether a value from a header is a shape that NumPy can make."""
    return (
        isinstance(value, tuple | list)
        and len(value) <= 32
        and all(type(length) is int and length >= 0 for length in value)
        and math.prod(length or 1 for length in value) < 1 << 58
    )

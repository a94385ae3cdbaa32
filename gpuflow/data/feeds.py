"""The items of one input: from one array, from the rows of one, from many files, or from stdin."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import math
import os
import select
import sys
import termios
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import NoReturn, TypeAlias

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from gpuflow.data import formats
from gpuflow.data.arrays import check_item, load_item
from gpuflow.data.background import read_ahead
from gpuflow.data.convert import conform, convert_for_port
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.ports import FileSlice, Port, Sample, SharedFile, Value, bytes_of, subject
from gpuflow.data.shapes import is_fitted
from gpuflow.errors import InputError, UsageError, notice
from gpuflow.tensor import Array, Shape, describe

Values: TypeAlias = Generator[Value, None, None]

SLICE_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 20
#: Each block of a Fortran-order file costs a pass over the whole file, so these are large.
_FORTRAN_BLOCK_BYTES = 32 << 20
_BLOCK_ITEMS = 8192
_AHEAD_BYTES = 256 << 20
_MAX_THREADS = 16


class OneItem:
    """A file that is one item, which is repeated for as long as there are others."""

    def __init__(self, stored: Stored, port: Port) -> None:
        check_item(stored, port)
        self.stored, self.port = stored, port

    def item(self, repeated: bool) -> Value:
        with reading(self.stored.path):
            return load_item(self.stored, self.port) if repeated else _whole_file(self.stored, self.port)


class Rows:
    """A file with one item for each entry of its leading axis."""

    def __init__(self, stored: Stored, port: Port) -> None:
        self.stored, self.port = stored, port
        self.count, self._shape = stored.shape[0], stored.shape[1:]
        self._item_bytes = math.prod(self._shape) * stored.dtype.itemsize

    def items(self, indexes: Iterable[int]) -> Values:
        offset = _slice_offset(self.stored, self._shape, self.port)
        if offset is not None:
            file = SharedFile(self.stored.path)
            for index in indexes:
                yield FileSlice(file, offset + index * self._item_bytes, self._shape, self.port.dtype)
            return
        with reading(self.stored.path), self.stored.open() as stream:

            def read(wanted: list[int]) -> tuple[list[int], Array, bool]:
                block = self.stored.rows(stream, range(wanted[0], wanted[-1] + 1))
                if len(block) > len(wanted):
                    block = block[np.array(wanted) - wanted[0]]
                if not is_fitted(self.port):
                    # A block that fails is taken item by item, to give all the items before the bad one.
                    with contextlib.suppress(InputError):
                        return wanted, convert_for_port(block, self.port, subject(self.port)), True
                return wanted, block, False

            with contextlib.closing(read_ahead(read, self._blocks(indexes), threads=1, depth=2)) as blocks:
                if is_fitted(self.port):
                    rows = (pair for wanted, block, _ in blocks for pair in zip(wanted, block, strict=True))
                    yield from read_ahead(self._conform, rows, *_threads_and_depth(self.port))
                    return
                for wanted, block, ready in blocks:
                    if ready:
                        yield from map(Sample, _split(block))
                    else:
                        yield from map(self._conform, zip(wanted, _split(block), strict=True))

    @property
    def chunk_rows(self) -> int:
        """How many rows one read takes; 0 unless they lie in the file just as the port holds them."""
        exact = (self._shape, self.stored.dtype) == (self.port.shape, self.port.dtype)
        plain = exact and not (self.port.fit or self.stored.fortran_order)
        return plain * min(_BLOCK_BYTES // max(self._item_bytes, 1), _BLOCK_ITEMS)

    def chunks(self, rows: int, count: int) -> Generator[Array, None, None]:
        """The first ``count`` rows, that many at a time."""
        spans = (range(start, min(start + rows, count)) for start in range(0, count, rows))
        with reading(self.stored.path), self.stored.open() as stream:
            yield from read_ahead(functools.partial(self.stored.rows, stream), spans, threads=1, depth=2)

    def _conform(self, row: tuple[int, Array]) -> Sample:
        return conform(row[1], self.port, f"item {row[0]} of {subject(self.port)}")

    def _blocks(self, indexes: Iterable[int]) -> Iterator[list[int]]:
        """Groups of rising indexes that lie close enough together for one read."""
        budget = _FORTRAN_BLOCK_BYTES if self.stored.fortran_order else _BLOCK_BYTES
        reach = min(budget // max(self._item_bytes, 1), _BLOCK_ITEMS)
        block: list[int] = []
        for index in indexes:
            if block and not block[-1] < index < block[0] + reach:
                yield block
                block = []
            block.append(index)
        if block:
            yield block


class FilePerItem:
    """One item a file. A file is not opened until shortly before its turn."""

    def __init__(self, paths: list[str], key: str | None, port: Port) -> None:
        self.paths, self.key, self.port = paths, key, port
        self.count = len(paths)

    def items(self, indexes: Iterable[int]) -> Values:
        return read_ahead(self._load, indexes, *_threads_and_depth(self.port))

    def _load(self, index: int) -> Value:
        path = Path(self.paths[index])
        with reading(path):
            return _whole_file(formats.inspect(path, self.key, self.port), self.port)


class StandardInput:
    """Raw items, each given as soon as it is whole. The pipe does the reading ahead."""

    count = None

    def __init__(self, port: Port) -> None:
        self.port = port
        self._item_bytes = math.prod(port.shape) * port.dtype.itemsize
        #: Read, but not yet given.
        self._unused_bytes = 0
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError(f"'{port.name}' is to come from stdin, but nothing is piped in")
        if not self._item_bytes:
            raise UsageError(f"'{port.name}' has no elements, so stdin cannot tell how many items there are")

    def __reduce__(self) -> NoReturn:
        raise UsageError("other processes cannot read this one's stdin; give the input as a file or a folder")

    def redirected_files(self) -> list[Path]:
        """The file behind ``< FILE``."""
        with contextlib.suppress(OSError):
            path = Path(f"/proc/self/fd/{sys.stdin.fileno()}")
            if path.is_file():
                return [path.resolve()]
        return []

    def has(self, count: int) -> bool:
        """Whether that many more items can be read without waiting."""
        if (missing := count * self._item_bytes - self._unused_bytes) <= 0:
            return True
        try:
            waiting = fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4))
        except OSError:  # a device, which cannot tell
            return False
        return int.from_bytes(waiting, sys.byteorder, signed=True) >= missing

    def items(self) -> Values:
        # A thread that waits in the buffered reader would hold its lock, which Python needs as it exits.
        stream: io.RawIOBase = sys.stdin.buffer.raw  # type: ignore[union-attr]
        with contextlib.suppress(OSError):
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, _BLOCK_BYTES)
        size = (self.port.shape[0], self.port.shape[1]) if is_fitted(self.port) else None
        per_block, total = max(1, _BLOCK_BYTES // self._item_bytes), 0
        with reading("stdin"):
            while True:
                block = np.empty((per_block, *self.port.shape), self.port.dtype)
                memory, filled = bytes_of(block), 0
                while filled < memory.nbytes:
                    given = filled // self._item_bytes
                    count = stream.readinto(memory[filled:])
                    if count is None:  # a parent left the pipe non-blocking
                        select.select([stream], [], [])
                        continue
                    if not count:
                        self._check_end(total + given, filled % self._item_bytes)
                        return
                    if not (total or filled) and bytes(memory[:count][:16]).startswith(MAGIC_PREFIX):
                        raise InputError(
                            "it is a .npy file, but stdin takes raw items with no header; name the file "
                            f"instead: -i {self.port.name}=FILE.npy"
                        )
                    filled += count
                    self._unused_bytes += count
                    for row in _split(block[given : filled // self._item_bytes]):
                        self._unused_bytes -= self._item_bytes
                        yield Sample(row, size)
                total += per_block

    def _check_end(self, items: int, spare_bytes: int) -> None:
        if spare_bytes:
            raise InputError(
                f"it ended {spare_bytes} bytes into item {items}; each item of '{self.port.name}' is "
                f"{describe(self.port.shape, self.port.dtype)}, {self._item_bytes} bytes with no header"
            )
        if not items:
            notice("stdin is empty, so there are no items")


def _split(block: Array) -> Iterator[Array]:
    """Views of the rows. Plain iteration would give scalars for a block with one axis."""
    return iter(block) if block.ndim > 1 else (block[row, ...] for row in range(len(block)))


def _slice_offset(stored: Stored, shape: Shape, port: Port) -> int | None:
    """Where the items begin, if they are large and need nothing done to them."""
    large = math.prod(shape) * port.dtype.itemsize >= SLICE_BYTES
    return stored.file_offset if large and stored.dtype == port.dtype and not port.fit else None


def _whole_file(stored: Stored, port: Port) -> Value:
    offset = _slice_offset(stored, stored.shape, port)
    if offset is None:
        return load_item(stored, port)
    check_item(stored, port)
    return FileSlice(SharedFile(stored.path), offset, stored.shape, port.dtype)


def _threads_and_depth(port: Port) -> tuple[int, int]:
    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    affordable = _AHEAD_BYTES // max(math.prod(port.shape) * port.dtype.itemsize, 1)
    return threads, max(1, min(4 * threads, affordable))

"""The items of one input: from one array, from the rows of one, from many files, or from stdin."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import itertools
import math
import os
import select
import sys
import termios
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, Protocol, TypeAlias

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from gpuflow.data.arrays import check_item, load_item, load_or_slice, slice_offset
from gpuflow.data.background import read_ahead
from gpuflow.data.convert import conform, convert_for_port
from gpuflow.data.decoding import Decoder, cpu_read_ahead, is_image
from gpuflow.data.formats.base import Stored, reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.values import FileSlice, Loaded, Sample, SharedFile, bytes_of
from gpuflow.errors import InputError, UsageError, notice
from gpuflow.ports import Port, is_fitted, subject
from gpuflow.tensor import Array, describe

Values: TypeAlias = Generator[Loaded, None, None]

_BLOCK_BYTES = 1 << 20
#: Each block of a Fortran-order file costs a pass over the whole file, so these are large.
_FORTRAN_BLOCK_BYTES = 32 << 20
_BLOCK_ITEMS = 8192
_SAMPLED_FILES = 16


class Feed(Protocol):
    @property
    def count(self) -> int | None:
        """None where only reading to the end tells."""

    @property
    def paths(self) -> Sequence[str]:
        """The files that it reads."""

    def items(self, indexes: Iterable[int], decoder: Decoder) -> Values:
        """An item that cannot be read gives its error in its place. Without a count, the indexes rise."""


class OneItem:
    """A file that is one item, which is repeated for as long as there are others."""

    def __init__(self, stored: Stored, port: Port) -> None:
        check_item(stored, port)
        self.stored, self.port, self.paths = stored, port, [str(stored.path)]

    def item(self, repeated: bool, decoder: Decoder) -> Loaded:
        if isinstance(self.stored, StoredImage):
            return decoder.load(self.paths, self.port)[0]
        with reading(self.stored.path):
            return (load_item if repeated else load_or_slice)(self.stored, self.port)


class Rows:
    """A file with one item for each entry of its leading axis."""

    def __init__(self, stored: Stored, port: Port) -> None:
        self.stored, self.port, self.paths = stored, port, [str(stored.path)]
        self.count, self._shape = stored.shape[0], stored.shape[1:]
        self._item_bytes = math.prod(self._shape) * stored.dtype.itemsize

    def items(self, indexes: Iterable[int], decoder: Decoder) -> Values:
        offset = slice_offset(self.stored, self._shape, self.port)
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
                    yield from read_ahead(self._conform, rows, *cpu_read_ahead(self.port)[1:])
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

    def _conform(self, row: tuple[int, Array]) -> Loaded:
        try:
            with reading(self.stored.path):
                return conform(row[1], self.port, f"item {row[0]} of {subject(self.port)}")
        except InputError as error:
            return error.bare()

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
        self.count, self._has_images = len(paths), any(map(is_image, paths))

    def items(self, indexes: Iterable[int], decoder: Decoder) -> Values:
        pace = (
            decoder.read_ahead(self.port, self._usual_bytes)
            if self._has_images
            else cpu_read_ahead(self.port)
        )
        load = functools.partial(decoder.load, port=self.port, key=self.key)
        paths = map(self.paths.__getitem__, indexes)
        # The first shares are smaller, so that results come soon and the threads are out of step.
        sizes = (math.ceil(pace.files * min(turn / pace.threads, 1)) for turn in itertools.count(1))
        shares = itertools.takewhile(bool, (list(itertools.islice(paths, size)) for size in sizes))
        with contextlib.closing(read_ahead(load, shares, pace.threads, pace.depth)) as loaded:
            yield from itertools.chain.from_iterable(loaded)

    @functools.cached_property
    def _usual_bytes(self) -> int:
        sizes = []
        for path in self.paths[:: math.ceil(self.count / _SAMPLED_FILES)]:
            with contextlib.suppress(OSError):
                sizes.append(os.path.getsize(path))
        return sum(sizes) // max(len(sizes), 1)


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

    @property
    def paths(self) -> list[str]:
        """The file behind ``< FILE``."""
        with contextlib.suppress(OSError):
            path = Path(f"/proc/self/fd/{sys.stdin.fileno()}")
            if path.is_file():
                return [str(path.resolve())]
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

    def items(self, indexes: Iterable[int], decoder: Decoder) -> Values:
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

"""The forms that one input's data takes on its way from a file to a slot."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuflow.dlpack import DeviceArray
from gpuflow.errors import InputError, Location
from gpuflow.garbage import Finalizer
from gpuflow.tensor import Array, DType, Shape


class Sample(NamedTuple):
    """Data in its port's dtype and shape (smaller, if counted or padded), with any strides."""

    array: Array
    #: Height and width before ``fit``, for a port that has one.
    original_size: tuple[int, int] | None = None


class Overfilled(Sample):
    """The last piece of a file, with its window's edge behind the part that counts."""

    length: int

    @classmethod
    def of(cls, array: Array, length: int) -> Overfilled:
        piece = cls(array)
        piece.length = length
        return piece


def bytes_of(array: Array) -> memoryview:
    """The elements in C order, for any dtype. A view of ``array`` if it is contiguous, else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class SharedFile:
    """Opens when first read and closes with its last reference, so that slices outlive their source."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @functools.cached_property
    def descriptor(self) -> int:
        descriptor = os.open(self.path, os.O_RDONLY)
        Finalizer(self, functools.partial(os.close, descriptor))
        return descriptor

    def __reduce__(self) -> tuple[type[SharedFile], tuple[Path]]:
        return SharedFile, (self.path,)


@dataclass(frozen=True, slots=True)
class FileSlice:
    """A large item, or a block of rows, that lies in a file just as its port wants it. It is not read yet."""

    file: SharedFile
    offset: int
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> FileSlice:
        start, stop, _ = rows.indices(self.shape[0])
        return FileSlice(self.file, self.row(start).offset, (stop - start, *self.shape[1:]), self.dtype)

    def row(self, row: int) -> FileSlice:
        offset = self.offset + row * math.prod(self.shape[1:]) * self.dtype.itemsize
        return FileSlice(self.file, offset, self.shape[1:], self.dtype)

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill ``buffer`` with the item's bytes from ``start`` on. Threads may call this together."""
        if start < 0 or start + buffer.nbytes > self.nbytes:
            raise ValueError(f"bytes {start} to {start + buffer.nbytes} are outside an item of {self.nbytes}")
        rest, position = buffer.cast("B"), self.offset + start
        try:
            while rest.nbytes:
                count = os.preadv(self.file.descriptor, [rest], position)
                if not count:
                    raise InputError("the file was truncated during the run", Location(str(self.file.path)))
                rest, position = rest[count:], position + count
        except OSError as error:
            raise InputError(f"cannot read it: {error.strerror}", Location(str(self.file.path))) from None

    def load(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.read_into(bytes_of(array), 0)
        return array


class Resident(NamedTuple):
    """An image that a GPU has fitted to its port: one row of a block, which lasts while it is referred to."""

    block: DeviceArray
    row: int
    original_size: tuple[int, int]


class Encoded(NamedTuple):
    """The content of an image file."""

    data: bytes | memoryview
    #: What messages call it.
    name: str
    #: Of a view, its place in the array that it is a view of. Neighbours there can be copied together.
    start: int = 0

    def alone(self) -> Encoded:
        return Encoded(bytes(self.data), self.name)


#: One input's data, as a source gives it.
InputValue: TypeAlias = Sample | FileSlice | Resident
#: The same, or the reason why this one item has none.
Loaded: TypeAlias = InputValue | InputError

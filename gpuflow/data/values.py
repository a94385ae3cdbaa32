"""The forms that one input's data takes on its way from a file to a slot."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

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
    """A large item that lies in a file just as its port wants it. Nothing has been read yet."""

    file: SharedFile
    offset: int
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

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

    data: bytes
    #: What messages call it.
    name: str


ORIGIN_KEYS = frozenset({"item", "source", "frame", "time"})


class Origin(NamedTuple):
    """Where an item comes from."""

    item: int
    source: str | None = None
    #: Of video: the frame's number and time in its clip, its time among all the clips, and how long it lasts.
    frame: int | None = None
    time: float = 0.0
    clock: float = 0.0
    duration: float = 0.0

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"item": self.item}
        if self.source is not None:
            found["source"] = self.source
        if self.frame is not None:
            found |= {"frame": self.frame, "time": round(self.time, 6)}
        return found


#: One input's data, as a feed gives it.
InputValue: TypeAlias = Sample | FileSlice | Resident
#: The same, or the reason why this one item has none.
Loaded: TypeAlias = InputValue | InputError
#: The data for one run of a pipeline (under ``batch``, for one sample), by input name.
Item: TypeAlias = Mapping[str, Any]

"""Parts of an array that lies in a file, unpacked and in C order."""

from __future__ import annotations

import math
import mmap
import os
from collections.abc import Callable
from typing import IO, TypeAlias

import numpy as np

from gpuflow.data.values import bytes_of
from gpuflow.tensor import Array, DType, Shape, dense_strides

#: A stretch of each axis, within the array.
Box: TypeAlias = tuple[range, ...]
BoxReader: TypeAlias = Callable[[Box], Array]

#: What is mapped counts as the process's memory, and the system maps more than is touched.
_MAPPED_BYTES = 8 << 20


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(slice(it.start, it.stop) for it in box)


def read_box(file: IO[bytes], start: int, shape: Shape, dtype: DType, box: Box) -> Array:
    """The elements begin at ``start``."""
    if os.fstat(file.fileno()).st_size < start + math.prod(shape) * dtype.itemsize:
        raise EOFError("it has been cut during the run")
    result, strides = np.empty(tuple(map(len, box)), dtype), dense_strides(shape, dtype.itemsize)
    if result.size:
        _copy(file.fileno(), start + _offset(box, strides), strides, result)
    return result


def _copy(descriptor: int, start: int, strides: Shape, target: Array) -> None:
    """By way of a mapping, since a system call for each row would queue for the interpreter's lock."""
    span = (
        sum((length - 1) * step for length, step in zip(target.shape, strides, strict=True)) + target.itemsize
    )
    if span > _MAPPED_BYTES and target.size > 1:
        axis = next(axis for axis, length in enumerate(target.shape) if length > 1)
        count = max(_MAPPED_BYTES // strides[axis], 1)
        for first in range(0, target.shape[axis], count):
            part = target[(slice(None),) * axis + (slice(first, first + count),)]
            _copy(descriptor, start + first * strides[axis], strides, part)
        return
    lead = start % mmap.ALLOCATIONGRANULARITY
    with mmap.mmap(descriptor, lead + span, prot=mmap.PROT_READ, offset=start - lead) as mapped:
        target[...] = np.ndarray(target.shape, target.dtype, mapped, lead, strides)


def write_box(file: IO[bytes], start: int, shape: Shape, box: Box, array: Array) -> None:
    """One call for each stretch that is in one piece there. The first length of ``shape`` is not used."""
    strides = dense_strides(shape, array.itemsize)
    outer = max((axis for axis in range(1, len(shape)) if len(box[axis]) != shape[axis]), default=0)
    places = sum(np.ix_(*(np.arange(len(it)) * step for it, step in zip(box[:outer], strides, strict=False))))
    data, length = bytes_of(array), math.prod(array.shape[outer:]) * array.itemsize
    descriptor = file.fileno()
    for number, place in enumerate(np.ravel(places + start + _offset(box, strides)).tolist()):
        rest = data[number * length : (number + 1) * length]
        while rest:
            done = os.pwrite(descriptor, rest, place)
            rest, place = rest[done:], place + done


def _offset(box: Box, strides: Shape) -> int:
    return sum(it.start * step for it, step in zip(box, strides, strict=True))

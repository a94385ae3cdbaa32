"""Sets of a buffer's bytes, as the sorted offsets at which their runs start and stop."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gpuflow.tensor import Array, Region

NOTHING: Array = np.zeros(0, np.int64)
#: A region with more runs than this counts as all the bytes from its first to its last.
_MOST_RUNS = 2**16


def bytes_of(region: Region) -> Array:
    axes = [
        (length, stride) for length, stride in zip(region.shape, region.strides, strict=True) if length != 1
    ]
    width = region.dtype.itemsize
    while axes and axes[-1][1] == width:
        width *= axes.pop()[0]
    if math.prod(length for length, _ in axes) > _MOST_RUNS:
        return np.array([region.offset, region.end])
    edges = np.array([region.offset, region.offset + width])
    for length, stride in reversed(axes):
        edges = np.add.outer(np.arange(length) * stride, edges).ravel()
    return np.sort(edges)


def _combine(first: Array, second: Array, keep: Callable[[Array, Array], Array]) -> Array:
    edges = np.union1d(first, second)
    inside = (np.searchsorted(own, edges, "right") % 2 == 1 for own in (first, second))
    kept: Array = edges[np.diff(keep(*inside), prepend=False)]
    return kept


def either(first: Array, second: Array) -> Array:
    return _combine(first, second, np.logical_or)


def both(first: Array, second: Array) -> Array:
    return _combine(first, second, np.logical_and)


def without(first: Array, second: Array) -> Array:
    return _combine(first, second, np.greater)

"""A region within a copy of the bytes that it spans."""

from __future__ import annotations

import numpy as np

from gpuflow.tensor import Array, Region, Tensor


def extent(region: Region) -> int:
    """The bytes from a region's first to its last."""
    return region.end - region.offset


def elements(region: Region, data: Array) -> Array:
    """A view of the region within ``data``, the bytes of its extent."""
    return Tensor(data.ctypes.data, region.shape, region.strides, region.dtype).numpy(data)


def bytes_in(region: Region, data: Array) -> Array:
    """The region's bytes in ``data``, which starts where the region does."""
    shape, strides = (*region.shape, region.dtype.itemsize), (*region.strides, 1)
    return Tensor(data.ctypes.data, shape, strides, np.dtype(np.uint8)).numpy(data)

"""Reads and writes a machine's memory by address, on either back end."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from gpuflow.driver.api import call, cu
from gpuflow.tensor import Array, Region, Tensor


class Memory:
    """On a GPU, all of this needs the machine's context to be current."""

    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu

    def wait(self) -> None:
        """Lets all queued work end."""
        if self._on_gpu:
            call(cu.cuCtxSynchronize)

    def read(self, address: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        self._move(data.ctypes.data, address, nbytes)
        return data

    def write(self, address: int, data: Array) -> None:
        self._move(address, data.ctypes.data, data.nbytes)
        self.wait()  # a copy from pageable memory may return before it has arrived

    def queue_copy(self, destination: int, source: int, nbytes: int, stream: Any) -> None:
        if self._on_gpu:
            call(cu.cuMemcpyAsync, destination, source, nbytes, stream)
        else:
            self._move(destination, source, nbytes)

    def _move(self, destination: int, source: int, nbytes: int) -> None:
        if self._on_gpu and nbytes:
            call(cu.cuMemcpy, destination, source, nbytes)
        elif nbytes:
            ctypes.memmove(destination, source, nbytes)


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

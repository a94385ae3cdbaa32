"""The memory that kernels see on the CPU."""

from __future__ import annotations

import ctypes
import mmap

import numpy as np

from gpuflow.errors import OutOfMemoryError, format_bytes
from gpuflow.tensor import Array, align

_FENCE_BYTES = 16 * 2**20


def fenced(nbytes: int) -> Array:
    """Zeroed bytes between pages that fault, so that a stray write is an error and not a damaged heap."""
    inner = align(max(nbytes, 1), mmap.PAGESIZE)
    try:
        pages = np.frombuffer(mmap.mmap(-1, inner + 2 * _FENCE_BYTES, mmap.MAP_PRIVATE), np.uint8)
    except OSError:
        raise OutOfMemoryError(f"cannot allocate {format_bytes(nbytes)} of host memory") from None
    protect = ctypes.CDLL(None).mprotect
    for fence in (pages, pages[_FENCE_BYTES + inner :]):
        protect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(_FENCE_BYTES), 0)
    return pages[_FENCE_BYTES : _FENCE_BYTES + nbytes]

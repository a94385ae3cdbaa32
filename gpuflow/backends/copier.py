"""Large copies on the host, on several threads: one core moves a fifth of what the link can."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from gpuflow.data.ports import FileSlice
from gpuflow.tensor import Array

#: A smaller share does not pay for waking a thread.
_SHARE_BYTES = 2**20
_MOST_THREADS = 12


class Copier:
    def __init__(self) -> None:
        self._threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        self._pool = ThreadPoolExecutor(max(self._threads - 1, 1), "gpuflow-copy")

    def copy(self, destination: Array, source: Array) -> None:
        if source.nbytes < 2 * _SHARE_BYTES:
            destination[...] = source
            return
        if source.flags.c_contiguous and destination.flags.c_contiguous:
            destination, source = (array.reshape(-1).view(np.uint8) for array in (destination, source))
        self._split(len(source), source.nbytes, lambda part: np.copyto(destination[part], source[part]))

    def duplicate(self, source: Array) -> Array:
        result = np.empty(source.shape, source.dtype)
        self.copy(result, source)
        return result

    def read(self, destination: Array, source: FileSlice) -> None:
        if not destination.flags.c_contiguous:
            self.copy(destination, source.load())
            return
        flat = destination.reshape(-1).view(np.uint8).data
        self._split(len(flat), len(flat), lambda part: source.read_into(flat[part], part.start))

    def _split(self, length: int, nbytes: int, work: Callable[[slice], object]) -> None:
        count = max(min(self._threads, nbytes // _SHARE_BYTES, length), 1)
        parts = [slice(length * share // count, length * (share + 1) // count) for share in range(count)]
        others = [self._pool.submit(work, part) for part in parts[1:]]
        try:
            work(parts[0])
            for other in others:
                other.result()
        except BaseException:
            wait(others)  # they write into memory that the caller may now free
            raise

    def close(self) -> None:
        self._pool.shutdown()

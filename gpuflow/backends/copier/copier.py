"""Chooses how each copy is shared out."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuflow.data.values import FileSlice
from gpuflow.tensor import Array
from gpuflow.threads import JobThread, cores, flush

#: Less than this is copied on the calling thread, which leaves it in the cache for the host to use.
_THREADED_BYTES = 2**20
#: The same where a GPU reads the result.
_THREADED_BYTES_FOR_GPU = 2**17
#: A native thread is started for each this many bytes of the largest copy.
_SHARE_BYTES = 48 * 2**10
_MOST_NATIVE_THREADS = 14
#: More of Python's threads only queue for the interpreter's lock.
_MOST_PYTHON_THREADS = 6
_BRIEF_BYTES = 2**20


class Copier:
    """For one thread at a time. Its own threads start with the first large copy, or with ``expect``."""

    def __init__(self, for_gpu: bool = False) -> None:
        self._least = _THREADED_BYTES_FOR_GPU if for_gpu else _THREADED_BYTES
        self._largest = 0
        self._helpers = min(cores() - min(cores() // 4, 2), _MOST_NATIVE_THREADS) - 1
        self._shares = min(cores(), _MOST_PYTHON_THREADS)
        self._threads: list[JobThread] = []
        self._library: Any = None
        self._native_pool: int | None = None

    def expect(self, nbytes: int) -> bool:
        """Gets ready for copies of this size. True if the native threads will make them."""
        if nbytes < self._least or not self._helpers:
            return False
        if self._native_pool is None:
            from gpuflow.backends.copier.thread_pool import library

            self._library = library()
            self._native_pool = self._library.pool_open() if self._library else 0
        if self._native_pool and nbytes > self._largest:
            self._largest = nbytes
            self._library.pool_grow(self._native_pool, min(self._helpers, nbytes // _SHARE_BYTES - 1))
        return bool(self._native_pool)

    def copy(self, destination: Array, source: Array) -> None:
        """The two have one shape and dtype, and do not overlap."""
        nbytes = source.nbytes
        if nbytes < self._least:
            destination[...] = source
            return
        if source.flags.c_contiguous and destination.flags.c_contiguous:
            if self.expect(nbytes):
                self._library.pool_move(
                    self._native_pool, destination.ctypes.data, source.ctypes.data, -1, 0, nbytes
                )
                return
            destination, source = (array.reshape(-1).view(np.uint8) for array in (destination, source))
        self._split(len(source), nbytes, lambda part: np.copyto(destination[part], source[part]))

    def into(self, destination: Array) -> Callable[[Array], None]:
        """``copy`` to one contiguous place, with what does not change worked out beforehand."""
        nbytes, address = destination.nbytes, destination.ctypes.data
        if nbytes < self._least:
            return functools.partial(destination.__setitem__, ...)
        if not self.expect(nbytes):
            return functools.partial(self.copy, destination)
        # A short copy is over sooner than another thread could take the interpreter's lock and give it back.
        move = self._library.pool_move_briefly if nbytes <= _BRIEF_BYTES else self._library.pool_move

        def copy(source: Array) -> None:
            if source.flags.c_contiguous:
                move(self._native_pool, address, source.ctypes.data, -1, 0, nbytes)
            else:
                self.copy(destination, source)

        return copy

    def duplicate(self, source: Array) -> Array:
        result = np.empty(source.shape, source.dtype)
        self.copy(result, source)
        return result

    def read(self, destination: Array, source: FileSlice) -> None:
        if not destination.flags.c_contiguous:
            self.copy(destination, source.load())
        elif not (self.expect(source.nbytes) and self._read_natively(destination, source)):
            flat = destination.reshape(-1).view(np.uint8).data
            self._split(len(flat), len(flat), lambda part: source.read_into(flat[part], part.start))

    def _read_natively(self, destination: Array, source: FileSlice) -> bool:
        """After a failure the read is made again from Python, which can say what is wrong."""
        try:
            file = source.file.descriptor
        except OSError:
            return False
        address = destination.ctypes.data
        return bool(
            self._library.pool_move(self._native_pool, address, None, file, source.offset, source.nbytes)
        )

    def _split(self, length: int, nbytes: int, work: Callable[[slice], object]) -> None:
        count = max(min(self._shares, nbytes // _THREADED_BYTES, length), 1)
        parts = [slice(length * share // count, length * (share + 1) // count) for share in range(count)]
        while len(self._threads) < count - 1:
            self._threads.append(JobThread("copy"))
        helpers, errors = self._threads[: count - 1], list[Exception]()

        def help_with(part: slice) -> None:
            try:
                work(part)
            except Exception as error:
                errors.append(error)

        try:
            for helper, part in zip(helpers, parts[1:], strict=True):
                helper.put(functools.partial(help_with, part))
            work(parts[0])
            flush(helpers)
        except BaseException:
            flush(helpers)  # they write into memory that the caller may now use again
            raise
        if errors:
            raise errors[0]

    def close(self) -> None:
        while self._threads:
            self._threads.pop().close()
        if self._native_pool:
            self._library.pool_close(self._native_pool)
        self._native_pool = 0

"""Memory by address, alike on the host and on a GPU's stream."""

from __future__ import annotations

import ctypes
from abc import ABC, abstractmethod

import numpy as np

from gpuflow.driver.api import call, cu
from gpuflow.tensor import ALIGNMENT, Array, align


class MemoryAccess(ABC):
    """It owns what it allocates, until ``close``. On a GPU, its context must be current."""

    device: int | None = None
    stream = 0

    @abstractmethod
    def allocate(self, nbytes: int) -> int: ...

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def zero(self, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def set_int32(self, address: int, value: int) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """Lets the stream's work end."""

    @abstractmethod
    def wait_for_device(self) -> None:
        """Lets the work of every stream end."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self, address: int, nbytes: int) -> Array:
        data = np.empty(nbytes, np.uint8)
        self.copy(data.ctypes.data, address, nbytes)
        self.wait()
        return data

    def write(self, address: int, data: Array) -> None:
        self.copy(address, data.ctypes.data, data.nbytes)
        self.wait_for_device()


def memory_access(device: int | None, stream: int = 0) -> MemoryAccess:
    """``device`` is a GPU's ordinal, or None for the host."""
    return _HostAccess() if device is None else _StreamAccess(device, stream)


class _HostAccess(MemoryAccess):
    def __init__(self) -> None:
        self._owned: list[Array] = []

    def allocate(self, nbytes: int) -> int:
        self._owned.append(np.zeros(nbytes + ALIGNMENT, np.uint8))
        return align(self._owned[-1].ctypes.data)

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        ctypes.memmove(destination, source, nbytes)

    def zero(self, address: int, nbytes: int) -> None:
        ctypes.memset(address, 0, nbytes)

    def set_int32(self, address: int, value: int) -> None:
        ctypes.c_int32.from_address(address).value = value

    def wait(self) -> None:
        """Work on the host is finished when its call returns."""

    wait_for_device = wait

    def close(self) -> None:
        self._owned.clear()


class _StreamAccess(MemoryAccess):
    def __init__(self, device: int, stream: int) -> None:
        self.device = device
        self.stream = stream
        self._owned: list[int] = []

    def allocate(self, nbytes: int) -> int:
        self._owned.append(int(call(cu.cuMemAlloc, max(nbytes, 1))))
        return self._owned[-1]

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        if nbytes:
            call(cu.cuMemcpyAsync, destination, source, nbytes, self.stream)

    def zero(self, address: int, nbytes: int) -> None:
        if nbytes:
            call(cu.cuMemsetD8Async, address, 0, nbytes, self.stream)

    def set_int32(self, address: int, value: int) -> None:
        call(cu.cuMemsetD32Async, address, value, 1, self.stream)

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self.stream)

    def wait_for_device(self) -> None:
        call(cu.cuCtxSynchronize)

    def close(self) -> None:
        while self._owned:
            # Unchecked: it fails only in a context whose fault has been reported already.
            cu.cuMemFree(self._owned.pop())

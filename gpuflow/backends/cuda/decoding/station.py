"""What one thread needs to fit images on a GPU: a stream, memory to work in, and blocks for the results."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from gpuflow.backends.cuda.decoding.jobs import Fitting, Raster
from gpuflow.backends.cuda.launching import KernelLaunch
from gpuflow.backends.cuda.pools import Lease
from gpuflow.backends.cuda.resources import Resources
from gpuflow.data.values import Resident
from gpuflow.dlpack import DeviceArray
from gpuflow.driver import device
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import Allocation, Space, beside_captures
from gpuflow.garbage import Finalizer
from gpuflow.tensor import Tensor

#: By size: the blocks whose images have all been dropped. The stations of a GPU share them.
FreeBlocks: TypeAlias = defaultdict[int, deque[Allocation]]


def rounded_up(nbytes: int) -> int:
    """To one of four sizes between two powers of two, so that memory can be used again."""
    step = 1 << max(nbytes.bit_length() - 3, 12)
    return -(-nbytes // step) * step


class Station:
    """One thread uses it at a time, within `working`. It is freed with its last reference.

    With ``shared``, results are in pinned memory, which every GPU can read.
    """

    def __init__(self, ordinal: int, shared: bool, free: FreeBlocks) -> None:
        self.context = device.context(ordinal)
        self.resources, self._shared = Resources(self.context, ()), shared
        self.close = Finalizer(self, self.resources.close)
        self._function = functools.cache(self.resources.own_function)
        self._scratch: dict[str, Allocation] = {}
        self._free = free
        self.resources.cleanup.callback(self._scratch.clear)
        self.resources.cleanup.callback(self._free.clear)
        with self.context:
            self.stream = self.resources.stream("decode", urgent=True)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """However it ends, the stream is idle afterwards."""
        with beside_captures(self.context):
            try:
                yield
            except BaseException:
                self.resources.drain()
                raise

    def wait(self) -> None:
        call(cu.cuStreamSynchronize, self.stream)

    def scratch(self, use: str, nbytes: int) -> int:
        """Its address holds until the next call for that use."""
        if use not in self._scratch or self._scratch[use].nbytes < nbytes:
            self._scratch[use] = Allocation(self.context, "device", rounded_up(nbytes))
        return self._scratch[use].address

    def fit(self, rasters: Sequence[Raster], fitting: Fitting) -> list[Resident]:
        """Behind the work on the stream, and waits."""
        tensor = Tensor.dense(0, (len(rasters), *fitting.shape(rasters)), fitting.port.dtype)
        jobs, with_tables, sizes = fitting.jobs(rasters)
        nbytes, address = tensor.nbytes, self.scratch("jobs", with_tables)
        block, free = self._block(nbytes)
        images = self.scratch("images", nbytes) if self._shared else block.address
        call(cu.cuMemcpyHtoDAsync, address, jobs, len(jobs), self.stream)
        for name, grid, threads, arguments in fitting.launches(rasters, address, images):
            KernelLaunch(self._function(name), grid, threads, arguments, self.stream)()
        if self._shared:
            call(cu.cuMemcpyAsync, block.address, images, nbytes, self.stream)
        self.wait()
        Finalizer(lease := Lease(block), functools.partial(free.append, block))
        tensor = tensor._replace(address=block.address)
        array = DeviceArray(tensor, None if self._shared else self.context.device.ordinal, lease)
        return [Resident(array, row, size) for row, size in enumerate(sizes)]

    def _block(self, nbytes: int) -> tuple[Allocation, deque[Allocation]]:
        """A block, and where it goes back to."""
        space: Space = "pinned" if self._shared else "device"
        free = self._free[size := 1 << (nbytes - 1).bit_length()]
        with contextlib.suppress(IndexError):
            return free.pop(), free
        return Allocation(self.context, space, size), free

"""An item's way onto the GPU and off it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuflow import ops, tracing
from gpuflow.backends.copier import Copier
from gpuflow.backends.cuda.copies import Copies, on_host
from gpuflow.backends.cuda.launching import Action, driver_action
from gpuflow.backends.cuda.pools import DevicePool, PinnedPool
from gpuflow.dlpack import DeviceArray
from gpuflow.driver import compat
from gpuflow.driver.api import call, cu
from gpuflow.driver.arrays import GpuArray
from gpuflow.driver.memory import Allocation
from gpuflow.plan.model import Method
from gpuflow.tensor import Array, Tensor


class Upload:
    """From the slot's pinned staging, or from memory that the caller lends for one item.

    ``queued`` makes copies on the stream of the step's segment; ``copies`` on that of the step.
    """

    def __init__(
        self, op: ops.Upload, method: Method, destination: Tensor, copies: Copies, queued: Copies
    ) -> None:
        self.staging = copies.resources.pinned(op.region.shape, op.region.dtype)
        self.stream = queued.stream
        self.loans: list[tuple[Tensor, Tensor]] = []
        self._queued = queued
        self._sparse = False
        self._source = Tensor.of(self.staging)
        self._destination = destination
        self._from_staging = queued.linear(self._source, destination)
        self._zero = driver_action(
            cu.cuMemsetD8Async, destination.address, 0, destination.nbytes, self.stream
        )
        self._kernel = copies.by_kernel(self._source, destination) if method.name == "kernel" else None
        self._copy_in_range = tracing.traced(self.copy, op.name, op.kind)
        self._capture_stream = copies.stream
        self._node: Any = None
        #: Whether that node is switched on. None while it is being switched.
        self._enabled: bool | None = True
        self.enqueue: Action = self._record if self._kernel else self.copy

    def lend(self, source: Tensor, place: Array, sparse: bool) -> None:
        part, self._sparse = Tensor.of(place), sparse
        address = self._destination.address + part.address - self._source.address
        self.loans.append((source, part._replace(address=address)))

    def copy(self) -> None:
        if sum(place.nbytes for _, place in self.loans) < self._source.nbytes:
            (self._zero if self.loans and self._sparse else self._from_staging)()
        for source, place in self.loans:
            dense = source.contiguous and place.contiguous
            (self._queued.linear if dense else self._queued.by_kernel)(source, place)()

    def _record(self) -> None:
        assert self._kernel
        self._kernel()
        (self._node,) = compat.capture_position(self._capture_stream)[1]

    def choose_source(self, graph: Any) -> None:
        """The graph's own upload is switched off for an item whose data is lent, which is copied now."""
        if self._enabled != (wanted := not self.loans):
            self._enabled = None
            call(cu.cuGraphNodeSetEnabled, graph, self._node, int(wanted))
            self._enabled = wanted
        if self.loans:
            self._copy_in_range()


class StagedDownload:
    """Into fixed staging, from which the result is copied."""

    def __init__(self, op: ops.Download, method: Method, source: Tensor, copies: Copies) -> None:
        make = np.zeros if method.name == "host" else copies.resources.pinned
        self.staging: Array = make(op.region.shape, op.region.dtype)
        bind = {"host": on_host, "kernel": copies.by_kernel, "linear": copies.linear}[method.name]
        self.enqueue = bind(source, Tensor.of(self.staging))


class PooledDownload:
    """Into a block that becomes the result. With ``sizes``, only those corners of it are filled."""

    def __init__(
        self,
        source: Tensor,
        pool: PinnedPool | DevicePool,
        copies: Copies,
        copier: Copier,
        sizes: Tensor | None,
    ) -> None:
        self._source, self._sizes = source, sizes
        self._pool = pool
        self._copies = copies
        self._copier = copier
        self._block = pool.new()
        if sizes:  # its kernel is loaded now, and not amid the items
            copies.corners(source, self._block.address, sizes)
        #: Takes its place at the next item. Until then, ``take`` can be repeated.
        self._next: Allocation | None = None
        copies.resources.cleanup.callback(delattr, self, "_block")

    def enqueue(self) -> None:
        if self._next:
            self._block, self._next = self._next, None
        if self._sizes:
            with self._copies.resources.context:
                self._copies.corners(self._source, self._block.address, self._sizes)()
            return
        call(
            cu.cuMemcpyAsync,
            self._block.address,
            self._source.address,
            self._block.nbytes,
            self._copies.stream,
        )

    def take(self) -> Array | DeviceArray:
        result = self._source._replace(address=self._block.address)
        self._next = self._next or self._pool.spare()
        if self._next is None:
            return self._copier.duplicate(result.numpy())
        lease = self._pool.lease(self._block)
        if isinstance(self._pool, DevicePool):
            return GpuArray(result, self._copies.resources.device.ordinal, lease)
        return result.numpy(lease)

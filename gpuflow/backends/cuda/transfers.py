"""An item's way onto the GPU and off it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.backends.copier import Copier
from gpuflow.backends.cuda.copies import Copies, on_host
from gpuflow.backends.cuda.launching import Action
from gpuflow.backends.cuda.pools import DevicePool, Lease, PinnedPool
from gpuflow.dlpack import DeviceArray
from gpuflow.driver import compat
from gpuflow.driver.api import call, cu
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
        self.loans: list[tuple[DeviceArray, Tensor]] = []
        self._queued = queued
        self._source = Tensor.of(self.staging)
        self._destination = destination
        self._from_staging = queued.linear(self._source, destination)
        self._kernel = copies.by_kernel(self._source, destination) if method.name == "kernel" else None
        self._capture_stream = copies.stream
        self._node: Any = None
        self.enqueue: Action = self._record if self._kernel else self.copy

    def lend(self, source: DeviceArray, place: Array) -> None:
        part = Tensor.of(place)
        address = self._destination.address + part.address - self._source.address
        self.loans.append((source, part._replace(address=address)))

    def copy(self) -> None:
        if sum(place.nbytes for _, place in self.loans) < self._source.nbytes:
            self._from_staging()
        for source, place in self.loans:
            dense = source.tensor.contiguous and place.contiguous
            (self._queued.linear if dense else self._queued.by_kernel)(source.tensor, place)()

    @property
    def in_graph(self) -> bool:
        return self._kernel is not None

    def _record(self) -> None:
        assert self._kernel
        self._kernel()
        (self._node,) = compat.capture_position(self._capture_stream)[1]

    def enable(self, graph: Any, enabled: bool) -> None:
        """The graph's own upload is switched off for an item whose data is lent."""
        call(cu.cuGraphNodeSetEnabled, graph, self._node, int(enabled))


class StagedDownload:
    """Into fixed staging, from which the result is copied."""

    def __init__(self, op: ops.Download, method: Method, source: Tensor, copies: Copies) -> None:
        make = np.zeros if method.name == "host" else copies.resources.pinned
        self.staging: Array = make(op.region.shape, op.region.dtype)
        bind = {"host": on_host, "kernel": copies.by_kernel, "linear": copies.linear}[method.name]
        self.enqueue = bind(source, Tensor.of(self.staging))


class PooledDownload:
    """Into a block that becomes the result."""

    def __init__(self, source: Tensor, pool: PinnedPool | DevicePool, copies: Copies, copier: Copier) -> None:
        self._source = source
        self._pool = pool
        self._copies = copies
        self._copier = copier
        self._block = pool.new()
        copies.resources.cleanup.callback(lambda: self._block.free())

    def enqueue(self) -> None:
        call(
            cu.cuMemcpyAsync,
            self._block.address,
            self._source.address,
            self._block.nbytes,
            self._copies.stream,
        )

    def take(self) -> Array | DeviceArray:
        result = self._source._replace(address=self._block.address)
        spare = self._pool.spare()
        if spare is None:
            return self._copier.duplicate(result.numpy())
        lease, self._block = Lease(self._block, self._pool.returned), spare
        if isinstance(self._pool, DevicePool):
            return DeviceArray(result, self._copies.resources.device.ordinal, lease)
        return result.numpy(lease)

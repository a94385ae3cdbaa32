"""Blocks that results are downloaded into and handed out in, so that no last copy is made."""

from __future__ import annotations

import weakref

from gpuflow.backends.cuda.resources import Resources
from gpuflow.driver.memory import Allocation, Space, wait_for_all_streams
from gpuflow.errors import OutOfMemoryError

#: What a caller who keeps every result can pin, for each output; at least two results.
_PINNED_BYTES = 256 * 2**20
_MOST_PINNED_BLOCKS = 64
#: Dropped results of an output gather up to one part in so many of the GPU's memory, or up to this number.
_DROPPED_SHARE, _MOST_DROPPED = 64, 64


class Lease:
    """Owns a block for as long as any array views it. It has no finaliser: its pool looks for dead ones."""

    __slots__ = ("__weakref__", "_block")

    def __init__(self, block: Allocation) -> None:
        self._block = block


class _Pool:
    space: Space

    def __init__(self, resources: Resources, nbytes: int) -> None:
        self._resources = resources
        self._nbytes = nbytes
        self._blocks: list[Allocation] = []
        self._leases: dict[Allocation, weakref.ref[Lease]] = {}
        resources.cleanup.callback(self._close)

    def new(self) -> Allocation:
        self._blocks.append(block := Allocation(self._resources.context, self.space, self._nbytes))
        return block

    def lease(self, block: Allocation) -> Lease:
        lease = self._lease_on(block) or Lease(block)
        self._leases[block] = weakref.ref(lease)
        return lease

    def _lease_on(self, block: Allocation) -> Lease | None:
        return self._leases[block]() if block in self._leases else None

    def _returned(self) -> Allocation | None:
        for block, lease in self._leases.items():
            if lease() is None:
                del self._leases[block]
                return block
        return None

    def _close(self) -> None:
        """A block that the caller still holds is freed with its lease."""
        while self._blocks:
            if not self._lease_on(block := self._blocks.pop()):
                block.free()
        self._leases.clear()


class PinnedPool(_Pool):
    space = "pinned"

    def __init__(self, resources: Resources, nbytes: int) -> None:
        super().__init__(resources, nbytes)
        self._unused = [self.new() for _ in range(2)]
        self._room = min(_PINNED_BYTES // nbytes, _MOST_PINNED_BLOCKS) - len(self._unused)
        resources.cleanup.callback(self._unused.clear)

    def spare(self) -> Allocation | None:
        """None when the caller holds as much as it may."""
        if block := self._returned() or (self._unused.pop() if self._unused else None):
            return block
        if self._room <= 0:
            return None
        self._room -= 1
        try:
            return self.new()
        except OutOfMemoryError:
            self._room = 0
            return None


class DevicePool(_Pool):
    """A dropped result may still be read by work that its consumer queued, on a stream that is not known.

    So dropped blocks gather, and one wait for the whole GPU makes all of them fit for reuse.
    """

    space = "device"

    def __init__(self, resources: Resources, nbytes: int) -> None:
        super().__init__(resources, nbytes)
        self._dropped: list[Allocation] = []
        self._unused: list[Allocation] = []
        self._most_dropped = min(resources.device.total_bytes // _DROPPED_SHARE // nbytes, _MOST_DROPPED)

    def spare(self) -> Allocation:
        while block := self._returned():
            self._dropped.append(block)
        if not self._unused and len(self._dropped) <= self._most_dropped:
            try:
                return self.new()
            except OutOfMemoryError:
                if not self._dropped:
                    raise
        if not self._unused:
            wait_for_all_streams(self._resources.context)
            self._unused, self._dropped = self._dropped, []
        return self._unused.pop()

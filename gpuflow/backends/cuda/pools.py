"""Blocks that results are downloaded into and handed out in, so that no last copy is made."""

from __future__ import annotations

from collections import deque
from typing import Any

from gpuflow.backends.cuda.resources import Resources
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import Allocation
from gpuflow.errors import OutOfMemoryError

#: What a caller who keeps every result can pin, for each output; at least two results.
_PINNED_BYTES = 256 * 2**20
_MOST_PINNED_BLOCKS = 64
_MOST_COOLING = 8


class Lease:
    """Owns a block for as long as any array views it."""

    __slots__ = ("_block", "_returned")

    def __init__(self, block: Allocation, returned: deque[Allocation]) -> None:
        self._block = block
        self._returned = returned

    def __del__(self) -> None:
        self._returned.append(self._block)


class _Returned(deque[Allocation]):
    """Once closed it keeps nothing, and a block is freed with its lease."""

    closed = False

    def append(self, block: Allocation) -> None:
        if not self.closed:
            super().append(block)

    def close(self) -> None:
        self.closed = True
        self.clear()


class PinnedPool:
    def __init__(self, resources: Resources, nbytes: int) -> None:
        self._context = resources.context
        self._nbytes = nbytes
        self.returned = _Returned(self.new() for _ in range(2))
        self._room = min(_PINNED_BYTES // nbytes, _MOST_PINNED_BLOCKS) - len(self.returned)
        resources.cleanup.callback(self.returned.close)

    def new(self) -> Allocation:
        return Allocation(self._context, "pinned", self._nbytes)

    def spare(self) -> Allocation | None:
        """None when the caller holds as much as it may."""
        if self.returned:
            return self.returned.pop()
        if self._room <= 0:
            return None
        self._room -= 1
        try:
            return self.new()
        except OutOfMemoryError:
            self._room = 0
            return None


class DevicePool:
    """A dropped result may still be read by work that its consumer queued, so it cools off before reuse."""

    def __init__(self, resources: Resources, nbytes: int) -> None:
        self._resources = resources
        self._nbytes = nbytes
        self.returned = _Returned()
        self._cooling: deque[tuple[Allocation, Any]] = deque()
        self._events: list[Any] = []
        resources.cleanup.callback(self.returned.close)
        resources.cleanup.callback(self._cooling.clear)

    def new(self) -> Allocation:
        return Allocation(self._resources.context, "device", self._nbytes)

    def spare(self) -> Allocation:
        while self.returned:
            block = self.returned.popleft()
            event = self._events.pop() if self._events else self._resources.event()
            call(cu.cuCtxRecordEvent, self._resources.context.handle, event)
            self._cooling.append((block, event))
        if not self._cooling or (
            len(self._cooling) < _MOST_COOLING and cu.cuEventQuery(self._cooling[0][1])[0]
        ):
            return self.new()
        block, event = self._cooling.popleft()
        call(cu.cuEventSynchronize, event)
        self._events.append(event)
        return block

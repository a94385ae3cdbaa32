"""Finds bytes that a step changed without having declared so."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.backends.binding import Addresses
from gpuflow.driver.access import MemoryAccess
from gpuflow.errors import counted
from gpuflow.plan.model import Plan
from gpuflow.tensor import Region
from gpuflow.tools.verify.extents import bytes_in, extent
from gpuflow.tools.verify.findings import Finding, element_at

#: All memory is compared around each step while that comes to no more than this for an item.
_MOST_COMPARED = 2**29
_BOUNDS = "check its bounds, and that any counter that it indexes by is cleared first"
_BYTE = np.dtype(np.uint8)


class _Window(NamedTuple):
    start: int
    end: int


class StrayWrites:
    """The plan is serial, so each buffer has its own bytes, with a guard on both sides."""

    def __init__(self, plan: Plan, addresses: Addresses, memory: MemoryAccess) -> None:
        self._plan = plan
        self._addresses = addresses
        self._memory = memory
        sizes = plan.layout.sizes
        affordable = sum(sizes.values()) * sum(1 for _ in plan.schedule.walk()) <= _MOST_COMPARED
        arenas = [_Window(addresses.arenas[arena], addresses.arenas[arena] + sizes[arena]) for arena in sizes]
        self._everything = arenas if affordable else None

    def during(self, op: ops.Op, action: Callable[[], None]) -> Finding | None:
        uses = [use for use in op.uses if use.region.buffer.memory != "module" and use.region.size]
        windows = self._everything or self._near(uses)
        self._memory.wait_for_device()
        before = [self._memory.read(start, end - start) for start, end in windows]
        action()
        self._memory.wait_for_device()
        for window, old in zip(windows, before, strict=True):
            changed = self._memory.read(window.start, len(old)) != old
            for region, access in uses:
                if access.writes and window.start <= self._start(region) < window.end:
                    bytes_in(region, changed[self._start(region) - window.start :])[...] = 0
            if changed.any():
                return self._describe(op, uses, window.start + int(changed.argmax()), int(changed.sum()))
        return None

    def _start(self, region: Region) -> int:
        return self._addresses.of(region).address

    def _near(self, uses: list[ops.Use]) -> list[_Window]:
        guard = self._plan.options.guard
        windows: list[_Window] = []
        for region in sorted((use.region for use in uses), key=self._start):
            start, end = self._start(region) - guard, self._start(region) + extent(region) + guard
            if windows and start < windows[-1].end:
                windows[-1] = _Window(windows[-1].start, max(windows[-1].end, end))
            else:
                windows.append(_Window(start, end))
        return windows

    def _describe(self, op: ops.Op, uses: list[ops.Use], address: int, count: int) -> Finding:
        def distance(region: Region) -> int:
            start = self._start(region)
            return max(start - address, address - (start + extent(region)) + 1, 0)

        amount = f"{counted(count, 'stray byte')} in all"
        buffer = min(self._plan.layout.places, key=lambda buffer: distance(buffer.storage()))
        offset = address - self._start(buffer.storage())
        if distance(buffer.storage()):
            place = f"{-offset} bytes before the start" if offset < 0 else "past the end"
            size = buffer.storage().size
            problem = (
                f"writes {place} of '{buffer.name}' (element {offset // buffer.dtype.itemsize} of {size}"
            )
            return Finding.of("writes out of bounds", op, f"{problem}; {amount}); {_BOUNDS}")
        byte = Region(buffer, offset, (1,), (1,), _BYTE, "")
        place = f"{element_at(buffer, offset)} ({amount})"
        keys = "'writes'" if isinstance(op, ops.Call) else "both 'reads' and 'writes'"
        if read := next((use.region for use in uses if use.region.overlaps(byte)), None):
            return Finding.of(
                "writes what it reads",
                op,
                f"writes {place}, but declares that it only reads '{read.label}'; "
                f"stop the write, or list the buffer in {keys}",
            )
        given = ", ".join(f"'{use.region.label}'" for use in uses if use.access.writes) or "nothing"
        return Finding.of(
            "writes out of bounds",
            op,
            f"writes {place}, but may write only {given}; check its bounds, or name the region in 'writes'",
        )

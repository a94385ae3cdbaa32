"""Finds a kernel that reads more of a buffer than it was given, as a stencil does at the edge of its tile."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpuflow import ops
from gpuflow.data.record import Item
from gpuflow.driver.access import memory_access
from gpuflow.tensor import Buffer, Region
from gpuflow.tools.verify.agreement import Agreement, Mismatch, Results
from gpuflow.tools.verify.extents import bytes_in
from gpuflow.tools.verify.findings import Finding
from gpuflow.tools.verify.probe import Probe, State, restore_state, save_state


def _partly_given(op: ops.Op) -> dict[Buffer, list[Region]]:
    given: dict[Buffer, list[Region]] = {}
    for use in op.uses:
        if use.region.buffer.memory != "module":
            given.setdefault(use.region.buffer, []).append(use.region)
    return {
        buffer: regions
        for buffer, regions in given.items()
        if not any(region.covers(buffer.storage()) for region in regions)
    }


@contextlib.contextmanager
def _scrambled_beside(probe: Probe, buffer: Buffer, regions: list[Region]) -> Iterator[None]:
    """Inverts the buffer's bytes near the regions, but not in them, for a while."""
    memory, reach = memory_access(probe.machine.ordinal), probe.machine.plan.options.guard
    start = max(min(region.offset for region in regions) - reach, 0)
    end = min(max(region.end for region in regions) + reach, buffer.nbytes)
    address = probe.machine.slots[0].addresses.of(buffer.storage()).address + start
    mask = np.full(end - start, 0xFF, np.uint8)
    for region in regions:
        bytes_in(region, mask[region.offset - start :])[...] = 0

    def invert() -> None:
        memory.wait_for_device()
        memory.write(address, memory.read(address, len(mask)) ^ mask)

    invert()
    yield
    invert()


def find(
    probe: Probe, agreement: Agreement, samples: Sequence[Item], state: State, usual: Results
) -> list[Finding]:
    """``samples`` gave ``usual`` from ``state``. Leaves the probe's state as it found it."""
    suspects = [op for op in probe.program.find(ops.Launch) if op.runs_user_code and _partly_given(op)]

    def mismatches(count: int) -> list[Mismatch]:
        chosen = set(suspects[:count])

        def around(op: ops.Op, action: Callable[[], None]) -> None:
            with contextlib.ExitStack() as stack:
                for buffer, regions in _partly_given(op).items() if op in chosen else ():
                    stack.enter_context(_scrambled_beside(probe, buffer, regions))
                action()

        return agreement.mismatches(probe.run(samples, state, around=around).results, usual)

    after = save_state(probe.machine)
    wrong = mismatches(len(suspects)) if suspects else []
    # What differs with nothing scrambled varies by itself.
    if not wrong or mismatches(0):
        restore_state(probe.machine, after)
        return []
    op = suspects[
        bisect.bisect_left(range(1, len(suspects)), True, key=lambda count: bool(mismatches(count)))
    ]
    given = ", ".join(f"'{region.label}'" for regions in _partly_given(op).values() for region in regions)
    problem = f"is given {given}, but reads beside that, and '{wrong[0].name}' depends on it"
    return [Finding.of("reads out of bounds", op, f"{problem}; name all that it reads in 'reads'")]

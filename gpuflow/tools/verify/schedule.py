"""Finds the first node whose result under the optimised schedule is not its serial one."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuflow import ops
from gpuflow.backends.protocol import Site
from gpuflow.data.record import Item
from gpuflow.driver import device
from gpuflow.driver.access import memory_access
from gpuflow.plan.model import Plan
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.expect import difference
from gpuflow.tensor import Array, Region
from gpuflow.tools.observed import ObservedMachine, Phase
from gpuflow.tools.verify.agreement import Agreement, Mismatch, close
from gpuflow.tools.verify.extents import elements, extent
from gpuflow.tools.verify.findings import Finding
from gpuflow.tools.verify.probe import Probe, State, restore_state, save_state
from gpuflow.tools.verify.undefined import writer_of, writes
from gpuflow.tools.workload import Workload

_ATTEMPTS = 3
_REMEDY = "a node reads or writes more than it declares; name all that it touches in 'reads' and 'writes'"

Contents = dict[str, dict[Region, Array]]


class _Taps:
    """Copies what each step writes to the side, on the step's own stream. Closed after its machine."""

    def __init__(self, ordinal: int | None, program: ops.Program) -> None:
        self._tapped = set(program.ops)  # a loop counts as one step
        self._ordinal = ordinal
        self._memory = memory_access(ordinal)
        self._taps: dict[int, list[tuple[str, Region, int]]] = defaultdict(list)
        #: What each finished item's steps wrote.
        self.items: list[Contents] = []

    def instrument(self, site: Site, action: Callable[[], None]) -> Callable[[], None]:
        op = site.step.op
        if op not in self._tapped:
            return action
        copies, on_stream = [], memory_access(self._ordinal, int(site.stream or 0))
        for region in dict.fromkeys(use.region for use in op.uses if use.access.writes and use.region.size):
            if region.buffer.memory != "module":
                side = self._memory.allocate(extent(region))
                self._taps[site.slot].append((op.name, region, side))
                copies.append((side, site.addresses.of(region).address, extent(region)))

        def tapped() -> None:
            action()
            for copy in copies:
                on_stream.copy(*copy)

        return tapped

    def __call__(self, phase: Phase, slot: int, start: float, end: float) -> None:
        if phase == "wait":
            contents: Contents = defaultdict(dict)
            for name, region, side in self._taps[slot]:
                contents[name][region] = elements(region, self._memory.read(side, extent(region)))
            self.items.append(contents)

    def close(self) -> None:
        with contextlib.nullcontext() if self._ordinal is None else device.context(self._ordinal):
            self._memory.close()


def explain_schedule(
    workload: Workload,
    plan: Plan,
    probe: Probe,
    agreement: Agreement,
    items: Sequence[Sequence[Item]],
    state: State,
    mismatch: Mismatch,
) -> Finding:
    """``items`` run from ``state`` again, with taps. These change the timing, and may hide the fault."""
    for attempt in range(_ATTEMPTS):
        if found := _replay(workload, plan, probe, agreement, items, state, attempt):
            return found
    problem = f"'{mismatch.name}' is not as in a serial run: {mismatch.problem}; {_REMEDY}"
    writer = writer_of(plan.program, mismatch)
    if writer is None:
        return Finding(
            "schedule", None, problem, plan.program.endpoints[mismatch.name].region.buffer.location
        )
    return Finding.of("schedule", writer, f"or a node before it goes wrong only now and then: {problem}")


def _replay(
    workload: Workload,
    plan: Plan,
    probe: Probe,
    agreement: Agreement,
    items: Sequence[Sequence[Item]],
    state: State,
    seed: int,
) -> Finding | None:
    options = replace(
        plan.options, disable=plan.options.disable | {"programmatic-launch", "merge-copies", "fuse"}
    )
    taps = _Taps(workload.ordinal, plan.program.unfused)
    with (
        contextlib.closing(taps),
        contextlib.closing(workload.machine(plan.program, options, taps.instrument, seed)) as machine,
        Executor(ObservedMachine(machine, taps)) as executor,
    ):
        restore_state(machine, state)
        # A few items at a time run back to back, with no serial run between them.
        for start in range(0, len(items), 2 * plan.in_flight):
            group = items[start : start + 2 * plan.in_flight]
            taps.items.clear()
            list(executor.stream(sample for samples in group for sample in samples))
            for samples, contents in zip(group, taps.items, strict=True):
                if found := _first_difference(probe, agreement, samples, state, contents):
                    return found
                state = save_state(probe.machine)
    return None


def _first_difference(
    probe: Probe, agreement: Agreement, samples: Sequence[Item], state: State, tapped: Contents
) -> Finding | None:
    first, second = (
        probe.run(samples, state, areas, snapshots=writes).snapshots for areas in (probe.areas, ())
    )
    for (op, contents), (_, other) in zip(second, first, strict=False):
        for region, got in tapped.get(op.name, {}).items():
            serial = contents[region]
            tolerance = agreement.tolerance(region.buffer.name, region.dtype)
            rtol, atol = tolerance if agreement.may_vary(region.buffer) else (0.0, 0.0)
            # What depends on the poison is undefined, and is left out.
            defined = close(other.get(region, serial), serial, rtol, atol)
            if found := difference(np.where(defined, got, serial), serial, rtol, atol):
                problem = f"is the first whose result is not as in a serial run: in '{region.label}', {found}"
                return Finding.of("schedule", op, f"{problem}; {_REMEDY}")
    return None

"""Runs an item a step at a time, in poisoned and guarded memory, as often as it takes to explain it."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuflow import ops
from gpuflow.backends.protocol import Machine, Site
from gpuflow.data.record import Item, singly
from gpuflow.data.values import Sample
from gpuflow.driver.access import memory_access
from gpuflow.errors import RunError
from gpuflow.plan.options import Options
from gpuflow.runtime.executor import Executor
from gpuflow.tensor import ALIGNMENT, Array, Buffer, Region, align
from gpuflow.tools.verify.agreement import Results
from gpuflow.tools.verify.extents import elements, extent
from gpuflow.tools.verify.findings import Finding
from gpuflow.tools.verify.strays import StrayWrites
from gpuflow.tools.workload import Workload

#: As a float NaN, and as an integer -1.
USUAL_POISON = 0xFF
#: A small float, which a stray addition changes; zero, which alone makes a flag false; and a huge number of
#: each sign, which win a maximum or a minimum that passes over NaN.
OTHER_POISONS = (0x3C, 0x00, 0x7B, 0xFB)
_WIDEST_GUARD = 64 * 2**10
_ALL_GUARDS = 8 * 2**20
#: Of a loop, only the first passes are looked at step by step.
_WATCHED_PASSES = 3

State: TypeAlias = dict[Buffer, Array]
Wrapper: TypeAlias = Callable[[ops.Op, Callable[[], None]], None]


class Area(NamedTuple):
    """Memory whose content no result may depend on: a scratch buffer, or the guards around any buffer."""

    buffer: Buffer
    guards: bool


class Snapshot(NamedTuple):
    """What a step's regions held once it was over."""

    op: ops.Op
    contents: dict[Region, Array]


@dataclass
class Run:
    #: None at all if the item failed after a stray write.
    results: Results = ()
    strays: list[Finding] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)


def save_state(machine: Machine) -> State:
    with machine.context:
        return {buffer: machine.read(buffer.storage()) for buffer in machine.plan.program.written_state}


def restore_state(machine: Machine, state: State) -> None:
    with machine.context:
        for buffer, data in state.items():
            address = machine.slots[0].addresses.of(buffer.storage()).address
            memory_access(machine.ordinal).write(address, data)


class Probe:
    """Owns a serial executor until ``close``. A run moves its state on, as any item does."""

    def __init__(self, workload: Workload, program: ops.Program) -> None:
        self.program = program.unfused
        self._memory = memory_access(workload.ordinal)
        self._guard = align(max(min(_WIDEST_GUARD, _ALL_GUARDS // (len(program.endpoints) or 1)), ALIGNMENT))
        #: The usual poison, and the one for the areas that ``run`` names.
        self.poisons = USUAL_POISON, OTHER_POISONS[0]
        self._run = Run()
        self._wrapper: Wrapper | None = None
        self._watching = False
        self._wanted: Callable[[ops.Use], bool] | None = None
        self._passes: Counter[ops.Op] = Counter()
        self.machine = workload.machine(program, Options(serial=True, guard=self._guard), self._around)
        self.executor = Executor(self.machine)
        self._addresses = self.machine.slots[0].addresses
        self._strays = StrayWrites(self.machine.plan, self._addresses, self._memory)
        buffers = self.machine.plan.layout.places
        self.areas = [Area(buffer, False) for buffer in buffers if buffer.role == "scratch"]
        self.areas += (Area(buffer, True) for buffer in buffers)

    def close(self) -> None:
        self.executor.close()

    def run(
        self,
        samples: Sequence[Item],
        state: State,
        other_poison: Collection[Area] = (),
        watch: bool = False,
        snapshots: Callable[[ops.Use], bool] | None = None,
        around: Wrapper | None = None,
        noise: bool = False,
        raising: bool = True,
    ) -> Run:
        """One item from ``state``. If ``raising``, its results include the state that it writes.

        ``watch`` looks for stray writes, and ``snapshots`` chooses the regions to keep after each step.
        ``around`` is given each step to run. ``noise`` takes the place of every poison.
        """
        restore_state(self.machine, state)
        self._poison(set(other_poison), noise)
        self._run, self._watching, self._wanted = Run(), watch, snapshots
        self._wrapper = around
        self._passes.clear()
        try:
            results = list(singly(self.executor.pieces(iter(samples), raising)))
        except RunError as error:
            if self._run.strays:  # the likelier cause
                return self._run
            if not error.__cause__:
                error.message += " (if a plain run does not fail so, a node uses memory that nothing wrote)"
            raise
        if raising:
            results[-1] |= read_written_state(self.executor)
        self._run.results = results
        return self._run

    def outcomes(self, samples: Sequence[Item], state: State) -> Sequence[Any]:
        return self.run(samples, state, raising=False).results

    def loaded(self, item: Item, row: int) -> dict[str, Sample]:
        """Every input of an item in that row of its batch."""
        given = {name: it if isinstance(it, Sample) else Sample(it.load()) for name, it in item.items()}
        defaults = self.executor.defaults
        return {name: given.get(name) or defaults.beside(given, name, row) for name in self.program.taken}

    def _poison(self, other: set[Area], noise: bool) -> None:
        random = np.random.default_rng(0)
        with self.machine.context:
            for area in self.areas:
                start, nbytes = self._addresses.of(area.buffer.storage()).address, area.buffer.nbytes
                guards = (
                    (start - self._guard, self._guard),
                    (start + nbytes, align(nbytes + self._guard) - nbytes),
                )
                for address, count in guards if area.guards else [(start, nbytes)]:
                    if noise:
                        data = np.frombuffer(random.bytes(count), np.uint8)
                    else:
                        data = np.full(count, self.poisons[area in other], np.uint8)
                    self._memory.write(address, data)

    def _around(self, site: Site, action: Callable[[], None]) -> Callable[[], None]:
        return functools.partial(self._step, site.step.op, action)

    def _step(self, op: ops.Op, action: Callable[[], None]) -> None:
        self._passes[op] += 1
        early = self._passes[op] <= _WATCHED_PASSES
        if early and self._watching and (op.runs_user_code or op.bodies):
            known = len(self._run.strays)
            found = self._strays.during(op, action)
            # A loop is blamed only for what none of its steps was.
            if found and len(self._run.strays) == known and self._is_first(op):
                self._run.strays.append(found)
        elif early and self._wrapper:
            self._wrapper(op, action)
        else:
            action()
        if early and self._wanted and not isinstance(op, ops.Transfer):
            self._memory.wait_for_device()
            regions = (use.region for use in op.uses if self._wanted(use))
            self._run.snapshots.append(Snapshot(op, {region: self._read(region) for region in regions}))

    def _is_first(self, op: ops.Op) -> bool:
        return all(finding.node != op.name for finding in self._run.strays)

    def _read(self, region: Region) -> Array:
        return elements(region, self._memory.read(self._addresses.of(region).address, extent(region)))


def read_written_state(executor: Executor) -> dict[str, Array]:
    """What ``final`` lists, and the other state that is written and is no output."""
    program = executor.plan.program
    written = (buffer.name for buffer in program.written_state if buffer.memory != "module")
    return {name: executor.read(name) for name in (*program.final, *written) if name not in program.outputs}

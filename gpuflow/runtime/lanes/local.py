"""A machine's slots as lanes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpuflow import tracing
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Group, Machine, Slot
from gpuflow.data.output_writers import FolderWriter
from gpuflow.data.sources import Inputs
from gpuflow.data.values import Item
from gpuflow.errors import GpuflowError, OutOfMemoryError, RunError
from gpuflow.ops import FAILURES, Failure
from gpuflow.runtime import machines
from gpuflow.runtime.inputs import Prepared, Preparer
from gpuflow.runtime.lanes.protocol import Lane, Lanes
from gpuflow.runtime.lanes.spread import SpreadMachine
from gpuflow.runtime.lanes.staging import Stager
from gpuflow.runtime.results import Outcome, needs_trimming, outcome_of, part, trimmed
from gpuflow.tensor import Array


class LocalLanes(Lanes):
    """It owns ``machine``."""

    def __init__(self, machine: Machine, decode: str) -> None:
        self._machine = machine
        ordinals = machine.ordinals if isinstance(machine, SpreadMachine) else [machine.ordinal]
        self.decoder = machines.decoder(decode, ordinals)
        self.plan = plan = machine.plan
        self.backend, self.description, self.engines = machine.backend, machine.description, machine.engines
        self.preparer = Preparer(plan.program, machine.borrow, self.decoder)
        self.prepare = self.preparer.prepare
        self.told: set[Failure] = set()
        self.copier = Copier(for_gpu=self.backend == "cuda")
        plain = [_SlotLane(self, slot) for slot in machine.slots]
        numbers = [0]
        self.lanes = [_TracedLane(lane, numbers) for lane in plain] if tracing.active() else plain
        self.depth = len(plain)
        groups = [_GroupLane(self, lane, lane.slot.group) for lane in plain if lane.slot.group]
        self.groups, self.group_size = groups, groups[0].size if groups else 0
        ends = [plan.program.endpoints[name] for name in (*plan.program.inputs, *plan.program.outputs)]
        plain_ends = all(end.storage is end.region and not (end.count or end.size) for end in ends)
        if plain_ends and not plan.program.failures:
            self.blocks = [_BlockLane(self, slot, slot.group) for slot in machine.slots if slot.group]
        self.threads = machine.threads if isinstance(machine, SpreadMachine) else ()
        self.launch_is_quick = self.backend == "cuda" and plan.is_replayed
        # A step may write an input that is used in place.
        uploaded = all(name in slot.uploaded for slot in machine.slots for name in plan.program.fed)
        self.launch_can_repeat = (
            self.launch_is_quick and uploaded and not (plan.program.written_state or self.threads)
        )

    def items_from(
        self,
        inputs: Inputs,
        indexes: Sequence[int] | None,
        writer: FolderWriter | None,
        send_back: Callable[[], bool],
    ) -> Iterator[Item]:
        """Makes default data and opens the first file now, so that they are not part of the rate."""
        if self.blocks and indexes is None and (table := inputs.table(self.plan.program.inputs)):
            return table
        items = inputs.items(indexes, self.decoder, raising=False)
        first = list(itertools.islice(items, 1))
        for name in self.plan.program.inputs:
            if first and name not in first[0]:
                self.preparer.defaults.sample(name)
        return itertools.chain(first, items)

    def read(self, name: str) -> Array:
        machine, endpoints = self._machine, self.plan.program.endpoints
        endpoint, count = endpoints[name], None
        with machine.context:
            counter = endpoints.get(endpoint.count or "")
            if counter and counter.region.buffer.role == "state" and counter.region.size == 1:
                count = machine.read(counter.storage)
            state: Array = trimmed(endpoint, endpoint.region.shape, machine.read(endpoint.storage), count)
        return state

    def reset(self) -> None:
        with self._machine.context:
            self._machine.reset()

    def close(self) -> None:
        self.decoder.close()
        self.copier.close()
        self._machine.close()

    def finish(self, slot: Slot, failure: GpuflowError | None) -> GpuflowError | None:
        """Waits for a group, and gives the error that its items are to fail with, if any."""
        try:
            slot.wait()
        except GpuflowError as error:
            failure = error
        return failure and self.recover(slot, failure)

    def recover(self, slot: Slot, error: GpuflowError) -> GpuflowError:
        """The error that the slot's item is to fail with."""
        if fatal := slot.recover(error):
            self.fault = RunError(f"a fault has made the GPU unusable for this process: {fatal}")
        return fatal or error


class _SlotLane:
    """One item, or one batch."""

    def __init__(self, owner: LocalLanes, slot: Slot) -> None:
        self._owner, self.slot = owner, slot
        self._program = program = owner.plan.program
        self._batch, self._fetched, self._trims = program.batch, program.fetched, needs_trimming(program)
        padded = [name for name in slot.uploaded if program.endpoints[name].port.fit == "pad"]
        sparse = padded if owner.backend == "cuda" else ()
        self._stager = Stager(
            program, slot.staging, program.batch, slot.uploaded, owner.preparer.defaults, owner.copier, sparse
        )
        self._loans = self._stager.loans
        self.fill, self.unload, self.done = self._stager.fill, self._stager.unload, slot.done

    def launch(self, rows: int, alone: bool) -> None:
        if self._batch:
            self._stager.finish_batch(rows)
        self.slot.submit(self._stager.loans_in(rows) if self._loans else (), alone)

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Outcome]:
        slot, fetched = self.slot, {}
        if failure is None:
            try:
                slot.wait()
                for name in self._fetched:
                    fetched[name] = slot.take(name)
            except GpuflowError as error:
                failure = error
            except MemoryError as error:
                failure = OutOfMemoryError(f"out of host memory for a result: {error}")
        outcome: Outcome = self._owner.recover(slot, failure) if failure else fetched
        if self._loans:
            self._loans.clear()
        outcomes: list[Any] = _samples(outcome, rows) if self._batch else [outcome]
        if failure or not self._trims:
            return outcomes
        return [outcome_of(self._program, it, self._owner.told) for it in outcomes]


def _samples(batch: Outcome, rows: int) -> list[Outcome]:
    if isinstance(batch, Exception):
        return [batch] * rows
    samples: list[Any] = [{} for _ in range(rows)]
    for name, data in batch.items():
        plain = isinstance(data, np.ndarray) and data.ndim > 1  # and contiguous, as every result is
        views = data if plain else (part(data, (row, ...)) for row in range(rows))
        for sample, view in zip(samples, [data] * rows if name == FAILURES else views, strict=False):
            sample[name] = view
    return samples


class _GroupLane:
    """Several items in the slot of ``single``. Too few, or any with a borrowed input, run one by one."""

    def __init__(self, owner: LocalLanes, single: _SlotLane, group: Group) -> None:
        self._owner, self._single, self._group, self.size = owner, single, group, group.size
        self._program = program = owner.plan.program
        self._trims = needs_trimming(program)
        self._stager = Stager(program, group.staging, group.size, (), owner.preparer.defaults, owner.copier)
        self._results = [
            [(name, array[row, ...]) for name, array in group.results.items()] for row in range(group.size)
        ]
        self._one_by_one: list[Outcome] = []
        self.fill, self.unload, self.done = self._stager.fill, self._stager.unload, single.done

    def launch(self, rows: int, alone: bool) -> None:
        self._one_by_one = []
        if rows == self.size and not self._stager.loans:
            self._group.submit()
            return
        for inputs in self.unload(rows):
            self._single.fill(inputs, 0)
            self._single.launch(1, False)
            self._one_by_one += self._single.collect(1, None)
        self._stager.loans.clear()

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Outcome]:
        if failure := self._owner.finish(self._single.slot, failure):
            return [failure] * rows
        if self._one_by_one:
            return self._one_by_one
        outcomes: list[Outcome] = []
        for results in self._results:
            fetched = {}
            for name, array in results:
                fetched[name] = array.copy()
            outcomes.append(outcome_of(self._program, fetched, self._owner.told) if self._trims else fetched)
        return outcomes


class _BlockLane:
    """A whole group, whose inputs come as one array each and count as one row."""

    def __init__(self, owner: LocalLanes, slot: Slot, group: Group) -> None:
        self._owner, self._slot, self._group, self.done = owner, slot, group, slot.done

    def fill(self, inputs: Prepared, row: int) -> None:
        for name, block in inputs.items():
            self._group.staging[name][...] = block

    def unload(self, rows: int) -> list[Prepared]:
        return [{name: block.copy() for name, block in self._group.staging.items()}][:rows]

    def launch(self, rows: int, alone: bool) -> None:
        self._group.submit()

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Outcome]:
        failure = self._owner.finish(self._slot, failure)
        return _samples(
            failure or {name: it.copy() for name, it in self._group.results.items()}, self._group.size
        )


class _TracedLane:
    """With NVTX ranges. ``launched`` holds the number of items so far, for all lanes."""

    def __init__(self, lane: Lane, launched: list[int]) -> None:
        self._lane, self._launched, self._number = lane, launched, 0
        self.unload, self.done = lane.unload, lane.done

    def fill(self, inputs: Prepared, row: int) -> None:
        with tracing.span("stage", "upload", self._launched[0]):
            self._lane.fill(inputs, row)

    def launch(self, rows: int, alone: bool) -> None:
        self._number, self._launched[0] = self._launched[0], self._launched[0] + 1
        with tracing.span("item", "item", self._number):
            self._lane.launch(rows, alone)

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Outcome]:
        with tracing.span("wait", "download", self._number):
            return self._lane.collect(rows, failure)

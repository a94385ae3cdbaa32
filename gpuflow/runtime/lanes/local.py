"""A machine's slots as lanes."""

from __future__ import annotations

from collections.abc import Callable

from gpuflow import tracing
from gpuflow.backends.protocol import Machine
from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Rows
from gpuflow.errors import GpuflowError
from gpuflow.runtime import machines
from gpuflow.runtime.inputs import Prepared, Preparer
from gpuflow.runtime.lanes.batches import BatchLane
from gpuflow.runtime.lanes.protocol import Lane, Lanes
from gpuflow.runtime.lanes.slots import GroupLane, LaneContext, SlotLane
from gpuflow.runtime.lanes.spread import SpreadMachine
from gpuflow.runtime.results import Piece, trimmed
from gpuflow.tensor import Array


class LocalLanes(Lanes):
    """It owns ``machine`` and ``decoder``."""

    def __init__(self, machine: Machine, decoder: Decoder | None = None) -> None:
        self._machine = machine
        ordinals = machine.ordinals if isinstance(machine, SpreadMachine) else [machine.ordinal]
        self.decoder = decoder or machines.decoder("auto", ordinals)
        self.plan = plan = machine.plan
        self.backend, self.description, self.engines = machine.backend, machine.description, machine.engines
        self.preparer = Preparer(plan.program, machine.borrow, self.decoder)
        self.prepare, self.borrow = self.preparer.prepare, machine.borrow
        self._context = context = LaneContext(machine, self.preparer.defaults)
        plain = [(BatchLane if plan.program.batch else SlotLane)(context, slot) for slot in machine.slots]
        numbers = [0]
        self.lanes = [_TracedLane(lane, numbers) for lane in plain] if tracing.active() else plain
        self.depth = len(plain)
        self.seats = (
            machine.seats if isinstance(machine, SpreadMachine) else [(0, it) for it in range(len(plain))]
        )
        groups = [GroupLane(context, lane, lane.slot.group) for lane in plain if lane.slot.group]
        self.groups, self.group_size = groups, groups[0].size if groups else 0
        self.threads = machine.threads if isinstance(machine, SpreadMachine) else ()
        self.launch_is_quick = self.backend == "cuda" and plan.is_replayed and not context.settles_at_launch
        # A step may write an input that is used in place.
        uploaded = all(name in slot.uploaded for slot in machine.slots for name in plan.program.fed)
        self.launch_can_repeat = (
            self.launch_is_quick and uploaded and not (plan.program.written_state or self.threads)
        )

    @property
    def rows(self) -> int:
        return self.plan.program.rows

    @property
    def fault(self) -> GpuflowError | None:
        return self._context.fault

    @property
    def exhausted(self) -> int:
        return self._context.unpacker.exhausted

    def watch(self, launched: Callable[[int], None]) -> None:
        """Has ``launched`` told the number of samples in each batch from now on."""
        self._context.launched = launched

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
        self._context.close()
        self._machine.close()


class _TracedLane:
    """With NVTX ranges. ``launched`` holds the number of items so far, for all lanes."""

    def __init__(self, lane: Lane, launched: list[int]) -> None:
        self._lane, self._launched, self._number = lane, launched, 0
        self.unload, self.done = lane.unload, lane.done

    def fill(self, inputs: Prepared | Rows, row: int) -> None:
        with tracing.span("stage", "upload", self._launched[0]):
            self._lane.fill(inputs, row)

    def launch(self, rows: int, alone: bool) -> None:
        self._number, self._launched[0] = self._launched[0], self._launched[0] + 1
        with tracing.span("item", "item", self._number):
            self._lane.launch(rows, alone)

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        with tracing.span("wait", "download", self._number):
            return self._lane.collect(rows, failure)

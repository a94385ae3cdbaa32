"""A slot as a lane: for one item, or for a group of small ones."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from gpuflow import ops
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Group, Machine, Slot
from gpuflow.errors import GpuflowError, OutOfMemoryError, RunError
from gpuflow.runtime.inputs import Defaults
from gpuflow.runtime.lanes.staging import Stager
from gpuflow.runtime.results import Piece, Unpacker


class LaneContext:
    """What the lanes of one machine share."""

    def __init__(self, machine: Machine, defaults: Defaults) -> None:
        self.program = program = machine.plan.program
        self.on_gpu, self.defaults = machine.backend == "cuda", defaults
        self.unpacker = Unpacker(program, machine.plan.options.outputs_on == "host")
        self.copier, self.spare_copier = Copier(self.on_gpu), Copier(self.on_gpu)
        #: Set when no further item can run.
        self.fault: GpuflowError | None = None
        #: Held while a batch is submitted, since the thread that collects may run samples again.
        self.launching = threading.Lock()
        #: A batch may have to run again for its state, so the next must not start before that is known.
        self.settles_at_launch = any(
            it.samples_at and it.holds_back and not it.after_state for it in program.failures
        )
        #: A sample has failed beside zeros, and passed beside copies of itself.
        self.padding_fails = False
        self.launched: Callable[[int], None] | None = None

    def recover(self, slot: Slot, error: GpuflowError) -> GpuflowError:
        """The error that the slot's item is to fail with."""
        if fatal := slot.recover(error):
            self.fault = RunError(f"a fault has made the GPU unusable for this process: {fatal}")
        error.spoils_state = bool(self.program.written_state) and error.location not in self.program.harmless
        return fatal or error

    def close(self) -> None:
        self.copier.close()
        self.spare_copier.close()


class SlotLane:
    def __init__(self, context: LaneContext, slot: Slot) -> None:
        self._context, self.slot = context, slot
        self._program, self._unpacker = context.program, context.unpacker
        self._fetched, self._unpacks = self._program.fetched, not context.unpacker.is_idle
        self._stager = self._new_stager(context.copier)
        self._loans = self._stager.loans
        self.fill, self.unload, self.done = self._stager.fill, self._stager.unload, slot.done

    def launch(self, rows: int, alone: bool) -> None:
        self.slot.submit(self._stager.loans_in(rows) if self._loans else (), alone)

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        fetched = self._fetch(failure)
        if self._loans:
            self._loans.clear()
        return [self._unpacker.item(fetched) if self._unpacks and type(fetched) is dict else fetched]

    def _fetch(self, failure: GpuflowError | None) -> dict[str, Any] | GpuflowError:
        slot, fetched = self.slot, {}
        if failure is None:
            try:
                slot.wait()
                for name in self._fetched:
                    fetched[name] = slot.take(name)
                return fetched
            except GpuflowError as error:
                failure = error
            except MemoryError as error:
                failure = OutOfMemoryError(f"out of host memory for a result: {error}")
        return self._context.recover(slot, failure)

    def _new_stager(self, copier: Copier) -> Stager:
        program, slot = self._program, self.slot
        padded = [name for name in slot.uploaded if program.endpoints[name].port.fit == "pad"]
        sparse = padded if self._context.on_gpu else ()
        return Stager(
            program, slot.staging, program.batch, slot.uploaded, self._context.defaults, copier, sparse
        )


class GroupLane:
    """Several items in the slot of ``single``. Too few, or any with a borrowed input, run one by one."""

    def __init__(self, context: LaneContext, single: SlotLane, group: Group) -> None:
        self._context, self._single, self._group, self.size = context, single, group, group.size
        self._stager = Stager(
            context.program, group.staging, group.size, (), context.defaults, context.copier
        )
        self._one_by_one: list[Piece] = []
        self.fill, self.unload, self.done = self._stager.fill, self._stager.unload, single.done

    def launch(self, rows: int, alone: bool) -> None:
        self._one_by_one = []
        if rows == self.size and not self._stager.loans:
            self._group.submit()
            return
        for inputs in self._stager.items(rows):
            self._single.fill(inputs, 0)
            self._single.launch(1, False)
            self._one_by_one += self._single.collect(1, None)
        self._stager.loans.clear()

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        slot, unpacker = self._single.slot, self._context.unpacker
        try:
            slot.wait()
        except GpuflowError as error:
            failure = error
        if failure:
            return [self._context.recover(slot, failure)] * rows
        if self._one_by_one:
            return self._one_by_one
        fetched = {name: array.copy() for name, array in self._group.results.items()}
        if ops.FAILURES in fetched and fetched[ops.FAILURES].any():
            return [
                unpacker.item({name: it[row, ...] for name, it in fetched.items()}) for row in range(rows)
            ]
        return unpacker.rows(fetched, 0, rows)

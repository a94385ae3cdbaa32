"""Several devices as one machine, whose slots are theirs in turn. The usual executor drives it."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from gpuflow import ops
from gpuflow.backends.protocol import Group, Loan, Machine, Slot
from gpuflow.dlpack import Borrowed, DeviceArray
from gpuflow.errors import GpuflowError, UsageError
from gpuflow.ports import Port
from gpuflow.runtime.lanes.protocol import as_failure
from gpuflow.tensor import Array, Region
from gpuflow.threads import JobThread, Sleepers

#: All that the side which feeds a device and reads its results relies on.
Interface: TypeAlias = tuple[int | None, Mapping[str, tuple[Port, tuple[int, ...]]]]


def refuse_written_state(program: ops.Program) -> None:
    if program.written_state:
        state = program.written_state[0]
        kind = "__device__ variable" if state.memory == "module" else "state"
        user = next(op for op in program.ops if any(use.region.buffer is state for use in op.uses))
        raise UsageError(
            f"the {kind} '{state.name}' is written, so each item depends on those before it, and items "
            "cannot be spread over devices or workers; run on one device, or use scratch or an output",
            state.location or user.location,
        )


def interface_of(program: ops.Program) -> Interface:
    ends = {name: program.endpoints[name] for name in (*program.fed, *program.fetched)}
    return program.batch, {name: (end.port, end.storage.shape) for name, end in ends.items()}


def require_same(one: Interface, other: Interface) -> None:
    if one != other:
        raise UsageError(
            "the inputs or outputs differ from one GPU to another, because they depend on sm_count; "
            "size them with a param"
        )


def describe_all(descriptions: Iterable[str]) -> str:
    return " + ".join(f"{count} x {text}" for text, count in Counter(descriptions).items())


def on_all(build: Callable[[int], Machine], count: int) -> Machine:
    """``build`` is given each device's position."""
    return build(0) if count == 1 else SpreadMachine(build, count)


class SpreadMachine:
    """Owns one machine a device. Each submits on a thread of its own, since a node may block the host."""

    def __init__(self, build: Callable[[int], Machine], count: int) -> None:
        self.context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._machines: list[Machine] = []
        self.threads: set[int | None] = set()
        groups = []
        with contextlib.ExitStack() as cleanup:
            for position in range(count):
                machine = cleanup.enter_context(contextlib.closing(build(position)))
                self._machines.append(machine)
                require_same(interface_of(self._machines[0].plan.program), interface_of(machine.plan.program))
                thread = cleanup.enter_context(
                    contextlib.closing(JobThread(f"device-{machine.ordinal or 0}"))
                )
                self.threads.add(thread.ident)
                groups.append([_DeviceSlot(slot, thread) for slot in machine.slots])
            self._cleanup = cleanup.pop_all()
        first = self._machines[0]
        self.plan, self.backend, self.engines = first.plan, first.backend, first.engines
        self.ordinal, self.ordinals = first.ordinal, [machine.ordinal for machine in self._machines]
        self.description = describe_all(machine.description for machine in self._machines)
        #: Of each slot: its device's position, and its number there.
        self.seats = sorted(
            ((at, number) for at, own in enumerate(groups) for number in range(len(own))),
            key=lambda it: it[::-1],
        )
        self.slots: Sequence[Slot] = [groups[at][number] for at, number in self.seats]

    def borrow(self, name: str, value: Any) -> Borrowed:
        there = (machine for machine in self._machines if machine.ordinal == value.__dlpack_device__()[1])
        return next(there, self._machines[0]).borrow(name, value)

    def read(self, region: Region) -> Array:
        """No state is written, so every device has the same."""
        with self._machines[0].context:
            return self._machines[0].read(region)

    def reset(self) -> None:
        for machine in self._machines:
            with machine.context:
                machine.reset()

    def close(self) -> None:
        self._cleanup.close()


class _DeviceSlot:
    """A slot that is submitted on its device's thread."""

    group: Group | None = None

    def __init__(self, slot: Slot, thread: JobThread) -> None:
        self._slot, self._thread = slot, thread
        self.addresses, self.staging, self.uploaded = slot.addresses, slot.staging, slot.uploaded
        self._submitted = True
        self._error: GpuflowError | None = None
        self._sleepers = Sleepers()

    def submit(self, loans: Sequence[Loan], alone: bool) -> None:
        job = functools.partial(self._submit, loans, alone)
        self._submitted, self._error = False, None
        self._thread.put(job)

    def _submit(self, loans: Sequence[Loan], alone: bool) -> None:
        try:
            self._slot.submit(loans, alone)
        except BaseException as error:
            self._error = as_failure(error)
        self._submitted = True
        self._sleepers.wake()

    def done(self) -> bool:
        return self._submitted and self._slot.done()

    def wait(self) -> None:
        self._sleepers.sleep_until(lambda: self._submitted)
        if self._error:
            raise self._error
        self._slot.wait()

    def take(self, name: str) -> Array | DeviceArray:
        return self._slot.take(name)

    def recover(self, error: BaseException) -> GpuflowError | None:
        self._sleepers.sleep_until(lambda: self._submitted)
        return self._slot.recover(error)

"""Several devices as one machine, whose slots are theirs in turn. The usual executor drives it."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeAlias

from gpuflow import ops
from gpuflow.backends.protocol import Machine, Slot
from gpuflow.data.ports import Port
from gpuflow.dlpack import DeviceArray
from gpuflow.errors import GpuflowError, UsageError
from gpuflow.tensor import Array, Region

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


class SpreadMachine:
    """Owns one machine a device. Each submits on a thread of its own, since a node may block the host."""

    def __init__(self, build: Callable[[int], Machine], ordinals: Sequence[int]) -> None:
        self.context: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self._machines: list[Machine] = []
        groups = []
        with contextlib.ExitStack() as cleanup:
            for ordinal in ordinals:
                machine = cleanup.enter_context(contextlib.closing(build(ordinal)))
                self._machines.append(machine)
                require_same(interface_of(self._machines[0].plan.program), interface_of(machine.plan.program))
                thread = cleanup.enter_context(ThreadPoolExecutor(1, f"gpuflow-device-{ordinal}"))
                groups.append([_DeviceSlot(slot, machine, thread) for slot in machine.slots])
            self._cleanup = cleanup.pop_all()
        first = self._machines[0]
        self.plan, self.backend, self.engines = first.plan, first.backend, first.engines
        self.ordinal = first.ordinal
        self.description = describe_all(machine.description for machine in self._machines)
        self._slots = [slot for turn in itertools.zip_longest(*groups) for slot in turn if slot]
        self.slots: Sequence[Slot] = self._slots

    def read(self, region: Region) -> Array:
        """No state is written, so every device has the same."""
        with self._machines[0].context:
            return self._machines[0].read(region)

    def reset(self) -> None:
        for machine in self._machines:
            with machine.context:
                machine.reset()

    def recover(self, error: BaseException) -> GpuflowError | None:
        wait([slot.submission for slot in self._slots])
        faults = []
        for machine in self._machines:
            with machine.context:
                faults.append(machine.recover(error))
        return next(filter(None, faults), None)

    def close(self) -> None:
        self._cleanup.close()


class _DeviceSlot:
    """A slot that enters its own machine's context."""

    def __init__(self, slot: Slot, machine: Machine, thread: ThreadPoolExecutor) -> None:
        self._slot, self._context, self._thread = slot, machine.context, thread
        self.addresses, self.staging, self.uploaded = slot.addresses, slot.staging, slot.uploaded
        self.submission: Future[None] = Future()
        self.submission.set_result(None)

    def borrow(self, name: str, value: Any) -> DeviceArray:
        with self._context:
            return self._slot.borrow(name, value)

    def lend(self, name: str, source: DeviceArray, place: Array) -> None:
        with self._context:
            self._slot.lend(name, source, place)

    def submit(self, alone: bool = False) -> None:
        self.submission = self._thread.submit(self._submit, alone)

    def _submit(self, alone: bool) -> None:
        with self._context:
            self._slot.submit(alone)

    def done(self) -> bool:
        with self._context:
            return self.submission.done() and self._slot.done()

    def wait(self) -> None:
        self.submission.result()
        with self._context:
            self._slot.wait()

    def take(self, name: str) -> Array | DeviceArray:
        with self._context:
            return self._slot.take(name)

"""A machine that tells an observer what the executor does with its slots."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Literal, Protocol, TypeAlias

from gpuflow.backends.protocol import Group, Loan, Machine, Slot
from gpuflow.dlpack import Borrowed, DeviceArray
from gpuflow.errors import GpuflowError
from gpuflow.tensor import Array, Region

Phase: TypeAlias = Literal["queue", "wait", "collect"]


class Observer(Protocol):
    def __call__(self, phase: Phase, slot: int, start: float, end: float) -> None:
        """The times are by ``perf_counter``. After a wait, it is called in the machine's context."""


class _ObservedSlot:
    group: Group | None = None

    def __init__(self, machine: Machine, number: int, observer: Observer) -> None:
        self._slot = slot = machine.slots[number]
        self._context, self._number, self._observer = machine.context, number, observer
        self.addresses, self.staging, self.uploaded = slot.addresses, slot.staging, slot.uploaded

    def submit(self, loans: Sequence[Loan], alone: bool) -> None:
        start = perf_counter()
        self._slot.submit(loans, alone)
        self._observer("queue", self._number, start, perf_counter())

    def done(self) -> bool:
        return self._slot.done()

    def wait(self) -> None:
        start = perf_counter()
        self._slot.wait()
        end = perf_counter()
        with self._context:
            self._observer("wait", self._number, start, end)

    def take(self, name: str) -> Array | DeviceArray:
        start = perf_counter()
        result = self._slot.take(name)
        self._observer("collect", self._number, start, perf_counter())
        return result

    def recover(self, error: BaseException) -> GpuflowError | None:
        return self._slot.recover(error)


class ObservedMachine:
    """Closing it leaves ``machine`` open."""

    def __init__(self, machine: Machine, observer: Observer) -> None:
        self._machine = machine
        self.plan, self.context, self.ordinal = machine.plan, machine.context, machine.ordinal
        self.backend, self.description, self.engines = machine.backend, machine.description, machine.engines
        self.slots: Sequence[Slot] = [
            _ObservedSlot(machine, number, observer) for number in range(len(machine.slots))
        ]

    def borrow(self, name: str, value: Any) -> Borrowed:
        return self._machine.borrow(name, value)

    def read(self, region: Region) -> Array:
        return self._machine.read(region)

    def reset(self) -> None:
        self._machine.reset()

    def close(self) -> None:
        pass

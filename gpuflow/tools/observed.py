"""A machine that tells an observer what the executor does with its slots."""

from __future__ import annotations

from collections.abc import Sequence
from time import perf_counter
from typing import Any, Literal, Protocol, TypeAlias

from gpuflow.backends.protocol import Machine, Slot
from gpuflow.dlpack import DeviceArray
from gpuflow.errors import GpuflowError
from gpuflow.tensor import Array, Region

Phase: TypeAlias = Literal["queue", "wait", "collect"]


class Observer(Protocol):
    def __call__(self, phase: Phase, slot: int, start: float, end: float) -> None:
        """The times are by ``perf_counter``. It is called in the machine's context."""


class _ObservedSlot:
    def __init__(self, slot: Slot, number: int, observer: Observer) -> None:
        self._slot, self._number, self._observer = slot, number, observer
        self.addresses, self.staging, self.uploaded = slot.addresses, slot.staging, slot.uploaded

    def borrow(self, name: str, value: Any) -> DeviceArray:
        return self._slot.borrow(name, value)

    def lend(self, name: str, source: DeviceArray, place: Array) -> None:
        self._slot.lend(name, source, place)

    def submit(self, alone: bool = False) -> None:
        start = perf_counter()
        self._slot.submit(alone)
        self._observer("queue", self._number, start, perf_counter())

    def done(self) -> bool:
        return self._slot.done()

    def wait(self) -> None:
        start = perf_counter()
        self._slot.wait()
        self._observer("wait", self._number, start, perf_counter())

    def take(self, name: str) -> Array | DeviceArray:
        start = perf_counter()
        result = self._slot.take(name)
        self._observer("collect", self._number, start, perf_counter())
        return result


class ObservedMachine:
    """Closing it leaves ``machine`` open."""

    def __init__(self, machine: Machine, observer: Observer) -> None:
        self._machine = machine
        self.plan, self.context, self.ordinal = machine.plan, machine.context, machine.ordinal
        self.backend, self.description, self.engines = machine.backend, machine.description, machine.engines
        self.slots: Sequence[Slot] = [
            _ObservedSlot(slot, number, observer) for number, slot in enumerate(machine.slots)
        ]

    def read(self, region: Region) -> Array:
        return self._machine.read(region)

    def reset(self) -> None:
        self._machine.reset()

    def recover(self, error: BaseException) -> GpuflowError | None:
        return self._machine.recover(error)

    def close(self) -> None:
        pass

"""A machine that tells a listener what the executor does with its slots."""

from __future__ import annotations

from collections.abc import Callable
from time import perf_counter
from typing import Any, Literal, TypeAlias, cast

from gpuflow.backends.protocol import Machine, Slot

Phase: TypeAlias = Literal["queue", "wait", "collect"]
#: Gets the phase, the slot's number, and the start and end by ``perf_counter``, in the machine's context.
Listener: TypeAlias = Callable[[Phase, int, float, float], None]


class _ObservedSlot:
    def __init__(self, slot: Slot, number: int, listener: Listener) -> None:
        self._slot = slot
        self._number = number
        self._listener = listener

    def __getattr__(self, name: str) -> Any:
        return getattr(self._slot, name)

    def submit(self) -> None:
        start = perf_counter()
        self._slot.submit()
        self._listener("queue", self._number, start, perf_counter())

    def wait(self) -> None:
        start = perf_counter()
        self._slot.wait()
        self._listener("wait", self._number, start, perf_counter())

    def take(self, name: str) -> Any:
        start = perf_counter()
        result = self._slot.take(name)
        self._listener("collect", self._number, start, perf_counter())
        return result


class _ObservedMachine:
    def __init__(self, machine: Machine, listener: Listener) -> None:
        self._machine = machine
        self.slots = [_ObservedSlot(slot, number, listener) for number, slot in enumerate(machine.slots)]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._machine, name)

    def close(self) -> None:
        pass


def observed(machine: Machine, listener: Listener) -> Machine:
    """Closing the result leaves ``machine`` open."""
    return cast(Machine, _ObservedMachine(machine, listener))

"""What the executor asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from gpuflow.backends.binding import Addresses
from gpuflow.dlpack import DeviceArray
from gpuflow.errors import GpuflowError
from gpuflow.plan.model import Plan, Step
from gpuflow.tensor import Array, Region


@dataclass(frozen=True)
class Site:
    """One step of one slot. A loop's step and those of its body each have one."""

    step: Step
    slot: int
    addresses: Addresses
    #: The CUDA stream that the step's work is queued on; None on the CPU.
    stream: Any = None
    #: Its action is then called once, during capture, and not for each item.
    in_graph: bool = False


#: Lets a tool put work of its own around each step's action, once the step's waits are queued.
Instrument: TypeAlias = Callable[[Site, Callable[[], None]], Callable[[], None]]


class Slot(Protocol):
    """The memory and streams of one item in flight: filled, submitted, waited for, and read, over and over.

    Items take the slots in turn. When none is in flight, the next may take any.
    """

    addresses: Addresses

    @property
    def staging(self) -> Mapping[str, Array]:
        """Where each input is put before ``submit``, in its padded shape."""

    @property
    def uploaded(self) -> Collection[str]:
        """Inputs that are uploaded from their staging, which stays as it is. The rest are used in place."""

    def borrow(self, name: str, value: Any) -> DeviceArray:
        """A DLPack producer's GPU memory, ordered before the input's upload."""

    def lend(self, name: str, source: DeviceArray, place: Array) -> None:
        """For this item, takes the part ``place`` of the staging from pinned or GPU memory instead."""

    def submit(self, alone: bool = False) -> None:
        """``alone`` promises that no other item is in flight until this one has been waited for."""

    def done(self) -> bool:
        """Whether ``wait`` would return at once."""

    def wait(self) -> None: ...

    def take(self, name: str) -> Array | DeviceArray:
        """An output in its padded shape, once for each item. It belongs to the caller."""


class Machine(Protocol):
    """A plan, ready to run. Everything but ``close`` is called within ``context``."""

    plan: Plan
    #: ``cuda`` or ``cpu``; and the same with the hardware, for people.
    backend: str
    description: str
    #: The GPU, or None on the CPU.
    ordinal: int | None
    #: The engine that runs each ``infer`` node.
    engines: dict[str, str]
    slots: Sequence[Slot]
    context: AbstractContextManager[Any]

    def read(self, region: Region) -> Array:
        """A copy of a contiguous region of state. No item is in flight."""

    def reset(self) -> None:
        """Gives all state its initial value. No item is in flight."""

    def recover(self, error: BaseException) -> GpuflowError | None:
        """Lets a failed item's work end. Returns the error to report if the machine cannot go on."""

    def close(self) -> None: ...


class NotCapturable(Exception):
    """These nodes were planned into a graph, and their engines turned out not to allow it."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(*names)
        self.names = frozenset(names)

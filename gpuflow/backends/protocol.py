"""What the executor asks of a back end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from gpuflow.backends.binding import Addresses
from gpuflow.dlpack import Borrowed, DeviceArray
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


class Loan(NamedTuple):
    """For one item, the part ``place`` of an input's staging comes from pinned or GPU memory instead."""

    name: str
    source: DeviceArray
    place: Array
    #: What no loan covers of this input is zero, whatever the staging holds.
    sparse: bool = False


class Group(NamedTuple):
    """Runs several items in one slot, one after the other, with one launch. Each array has a row an item."""

    size: int
    staging: Mapping[str, Array]
    results: Mapping[str, Array]
    submit: Callable[[], None]


class Slot(Protocol):
    """The memory and streams of one item in flight: filled, submitted, waited for, and read, over and over.

    Items take the slots in turn; one that does not may be held back until the one before has ended. One
    thread may submit while another waits for an earlier slot. An interrupt may cut any call short: a
    ``submit`` is then followed by ``recover``, and the other calls are made again.
    """

    addresses: Addresses

    @property
    def staging(self) -> Mapping[str, Array]:
        """Where each input is put before ``submit``, in its padded shape."""

    @property
    def uploaded(self) -> Collection[str]:
        """Inputs that are uploaded from their staging, which stays as it is. The rest are used in place."""

    @property
    def group(self) -> Group | None: ...

    def submit(self, loans: Sequence[Loan], alone: bool) -> None:
        """``alone`` says that no other item is in flight, and that none is expected."""

    def done(self) -> bool:
        """Whether ``wait`` would return at once."""

    def wait(self) -> None: ...

    def take(self, name: str) -> Array | DeviceArray:
        """An output in its padded shape. It belongs to the caller."""

    def recover(self, error: BaseException) -> GpuflowError | None:
        """Lets a failed item's work end. Returns the error to report if the machine cannot go on."""


class Machine(Protocol):
    """A plan, ready to run. ``read`` and ``reset`` are called within ``context``."""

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

    def borrow(self, name: str, value: Any) -> Borrowed:
        """The GPU memory of a DLPack producer, for the input ``name``. Any thread may ask, at any time."""

    def read(self, region: Region) -> Array:
        """A copy of a contiguous region of state. No item is in flight."""

    def reset(self) -> None:
        """Gives all state its initial value. No item is in flight."""

    def close(self) -> None: ...


class NotCapturable(Exception):
    """These nodes were planned into a graph, and the libraries behind them turned out not to allow it."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__(*names)
        self.names = frozenset(names)

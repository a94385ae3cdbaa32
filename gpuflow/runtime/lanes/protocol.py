"""All that an executor asks of the place where items run: this machine's devices, or a cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Rows
from gpuflow.errors import GpuflowError, RunError
from gpuflow.plan.model import Plan
from gpuflow.runtime.inputs import Prepared, Preparer
from gpuflow.runtime.results import Piece
from gpuflow.tensor import Array


class Lane(Protocol):
    """A slot as the core sees it. It has a row for each item, or for each sample of a batch.

    An interrupt may cut any call short. ``fill`` and ``collect`` are then made again; after ``launch``,
    ``collect`` is given the failure.
    """

    def fill(self, inputs: Prepared | Rows, row: int) -> None:
        """Copies what is not borrowed. It runs none of the user's code."""

    def unload(self, rows: int) -> list[Prepared | Rows]:
        """Gives back what was filled in, so that the lane can serve someone else first."""

    def launch(self, rows: int, alone: bool) -> None:
        """Lanes are launched one at a time, in the order of their items."""

    def done(self) -> bool:
        """Whether ``collect`` would return without waiting."""

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        """Waits, and gives each row's result or error. Lanes are collected one at a time, in order."""


class Lanes(ABC):
    plan: Plan
    #: ``cuda`` or ``cpu``; the same with the hardware; and the engine of each ``infer`` node.
    backend: str
    description: str
    engines: dict[str, str]
    preparer: Preparer
    #: For the files that this process reads. Its counts include those of any workers.
    decoder: Decoder
    #: As `Preparer.prepare`: on the caller's thread, and outside any lock.
    prepare: Callable[..., Prepared]
    lanes: Sequence[Lane]
    #: How many of them may be in use now.
    depth: int
    #: The same slots, as lanes that take ``group_size`` items each, if there are such.
    groups: Sequence[Lane] = ()
    group_size = 0
    #: Whether ``launch`` only queues work, and neither waits nor runs the user's code.
    launch_is_quick = False
    #: Whether a launch that was cut short can simply be made again.
    launch_can_repeat = False
    #: Threads of its own that run the user's code.
    threads: Collection[int | None] = ()
    #: Its workers are other processes, which must be ended at exit.
    remote = False

    @property
    def fault(self) -> GpuflowError | None:
        """Set when no further item can run."""
        return None

    @property
    def rows(self) -> int:
        """How many items or samples a lane holds."""
        return self.plan.program.most_rows

    @property
    def unit(self) -> int:
        """How many rows of a block a lane takes at a time."""
        return self.group_size or self.rows

    @property
    @abstractmethod
    def exhausted(self) -> int:
        """As `Executor.exhausted`."""

    @abstractmethod
    def read(self, name: str) -> Array:
        """A copy of a state buffer. No item is in flight."""

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Interrupted(RunError):
    """What stopped the item was no fault of its own."""


def as_failure(error: BaseException) -> GpuflowError:
    """What an item fails with when ``error`` has stopped its launch."""
    if isinstance(error, GpuflowError):
        return error
    failure = Interrupted(f"the item was stopped by {error!r}")
    failure.__cause__ = error if isinstance(error, Exception) else None
    return failure

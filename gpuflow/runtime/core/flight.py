"""The unit of work that the core moves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpuflow.data.record import Rows
from gpuflow.errors import GpuflowError
from gpuflow.runtime.inputs import Prepared
from gpuflow.runtime.lanes.protocol import Lane
from gpuflow.runtime.results import Piece


class Flight:
    """What one lane runs in one go: an item, a batch or a group."""

    __slots__ = (
        "awaited",
        "due",
        "failure",
        "lane",
        "number",
        "outcomes",
        "parked",
        "promises",
        "rows",
        "via",
    )
    lane: Lane

    def __init__(self, parked: list[Prepared | Rows] | None = None, awaited: bool = False) -> None:
        #: Rows that are in no lane yet, or whose lane another caller has needed.
        self.parked = parked
        #: Closing waits for it.
        self.awaited = awaited
        #: Its place among all flights, once it has a lane.
        self.number = -1
        self.rows = 0
        #: The lanes that it takes one of, if not the usual ones.
        self.via: Sequence[Lane] | None = None
        #: It takes anyone's samples until this time, by ``perf_counter``. None for one caller's own.
        self.due: float | None = None
        #: What stopped its launch.
        self.failure: GpuflowError | None = None
        self.outcomes: list[Piece] | None = None
        #: The futures that wait for it, each with its row.
        self.promises: list[tuple[Any, int]] = []


#: The flight and the row that a sample has gone into.
Seat: TypeAlias = tuple[Flight, int]
#: Is told the seat, in the order of the samples, and must not wait. Closing then waits for that flight.
Promise: TypeAlias = Callable[[Flight, int], None]

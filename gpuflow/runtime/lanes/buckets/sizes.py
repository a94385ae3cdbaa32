"""Buckets that differ only in the size of their batch. Each flight takes the smallest that holds it."""

from __future__ import annotations

from collections.abc import Sequence

from gpuflow.data.record import Rows
from gpuflow.errors import GpuflowError
from gpuflow.runtime.inputs import Prepared, detached
from gpuflow.runtime.lanes.local import LocalLanes
from gpuflow.runtime.lanes.protocol import Lane
from gpuflow.runtime.results import Piece


class HoldingLane:
    """It keeps what it is filled with, since where that goes is known only at the launch."""

    def __init__(self) -> None:
        #: By their first row.
        self._held: dict[int, Prepared | Rows] = {}

    def fill(self, inputs: Prepared | Rows, row: int) -> None:
        if not row:
            self._held = {}
        self._held[row] = inputs if isinstance(inputs, Rows) else detached(inputs)

    def unload(self, rows: int) -> list[Prepared | Rows]:
        return [inputs for row, inputs in self._held.items() if row < rows]


class SizedLane(HoldingLane):
    """The same slot of each size."""

    def __init__(self, sizes: Sequence[LocalLanes], seat: tuple[int, int]) -> None:
        super().__init__()
        self._lanes = [(it.rows, it.lanes[it.seats.index(seat)]) for it in sizes]
        self._running: Lane | None = None

    def launch(self, rows: int, alone: bool) -> None:
        self._running = None
        lane = next(it for size, it in self._lanes if size >= rows)
        for row, inputs in self._held.items():
            if row < rows:
                lane.fill(inputs, row)
        self._held, self._running = {}, lane
        lane.launch(rows, alone)

    def done(self) -> bool:
        return not self._running or self._running.done()

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        pieces = self._running.collect(rows, failure) if self._running else [failure] * rows
        self._running = None
        return pieces  # type: ignore[return-value]


def sized_lanes(sizes: Sequence[LocalLanes]) -> list[SizedLane]:
    return [SizedLane(sizes, seat) for seat in sizes[-1].seats if all(seat in it.seats for it in sizes)]

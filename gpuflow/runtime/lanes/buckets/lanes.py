"""Lanes that take samples of any size, and give their results in order."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from gpuflow import ops
from gpuflow.data.record import Rows
from gpuflow.errors import GpuflowError
from gpuflow.runtime.inputs import Prepared, Preparer
from gpuflow.runtime.lanes.buckets.router import Router
from gpuflow.runtime.lanes.buckets.sizes import HoldingLane, sized_lanes
from gpuflow.runtime.lanes.buckets.tickets import Ticket
from gpuflow.runtime.lanes.local import LocalLanes
from gpuflow.runtime.lanes.protocol import Lanes
from gpuflow.runtime.results import Piece
from gpuflow.tensor import Array

#: A sample waits for its batch to fill while at most so many of the largest batches, or so many bytes, come.
_WINDOW_BATCHES, _WINDOW_BYTES = 32, 64 << 20
#: A lane takes up to so many of those from a block, since each bucket's share of a lane costs some calls.
_BLOCK_BATCHES = 4


def window(program: ops.Program) -> int:
    """In the largest batches."""
    if len(program.buckets) < 2 or not program.batch:
        return 0
    nbytes = sum(program.endpoints[name].port.nbytes for name in program.outputs)
    nbytes += sum(it.nbytes for it in program.buckets[0][0].input_ports.values())
    return min(_WINDOW_BATCHES, _WINDOW_BYTES // max(nbytes * program.most_rows, 1))


class BucketLanes(Lanes):
    """``groups`` are as ``program.buckets``. ``cleanup`` closes them."""

    launch_is_quick = True

    def __init__(
        self, program: ops.Program, groups: Sequence[Sequence[LocalLanes]], cleanup: contextlib.ExitStack
    ) -> None:
        self.each, self._cleanup = [it for group in groups for it in group], cleanup
        self._largest = largest = self.each[-1]
        self.plan, self.decoder = replace(largest.plan, program=program), largest.decoder
        self.backend, self.description, self.engines = largest.backend, largest.description, largest.engines
        self.preparer = Preparer(program, largest.borrow, self.decoder)
        self.prepare = self.preparer.prepare
        self._block_batches = _BLOCK_BATCHES if window(program) >= 4 * _BLOCK_BATCHES else 1
        self.threads = {thread for it in self.each for thread in it.threads}
        if len(groups) == 1:
            self.lanes, self.launch_is_quick = sized_lanes(groups[0]), largest.launch_is_quick
        else:
            router = cleanup.enter_context(contextlib.closing(Router(program, groups, self.plan.options)))
            self.threads.add(router.ident)
            depth = max(window(program) // self._block_batches, largest.depth + 1)
            self.lanes = [_Lane(router) for _ in range(depth)]
        self.depth = len(self.lanes)

    @property
    def unit(self) -> int:
        return self.rows * self._block_batches

    @property
    def fault(self) -> GpuflowError | None:
        return next(filter(None, (it.fault for it in self.each)), None)

    @property
    def exhausted(self) -> int:
        return sum(it.exhausted for it in self.each)

    def read(self, name: str) -> Array:
        return self._largest.read(name)

    def reset(self) -> None:
        """No state is written, so there is none to put back."""

    def close(self) -> None:
        self._cleanup.close()


def each_bucket(lanes: Lanes) -> Sequence[LocalLanes]:
    """Of lanes that are in this process."""
    return lanes.each if isinstance(lanes, BucketLanes) else [cast(LocalLanes, lanes)]


class _Lane(HoldingLane):
    def __init__(self, router: Router) -> None:
        super().__init__()
        self._router = router
        self._ticket: Ticket | None = None

    def fill(self, inputs: Prepared | Rows, row: int) -> None:
        if not row:
            self._ticket = None
        super().fill(inputs, row)

    def launch(self, rows: int, alone: bool) -> None:
        ticket = Ticket(self.unload(rows), rows)
        # No interrupt comes between the assignment and the call.
        self._held, self._ticket = {}, ticket
        self._router.put(ticket)

    def done(self) -> bool:
        return not self._ticket or self._ticket.pieces is not None

    def collect(self, rows: int, failure: GpuflowError | None) -> list[Piece]:
        pieces = self._router.wait(self._ticket) if self._ticket else []
        return [failure] * rows if failure else pieces

"""Follows writes from top to bottom: finds reads of nothing, and the state that outlives an item."""

from __future__ import annotations

from collections.abc import Sequence
from typing import assert_never

from gpuflow import ops
from gpuflow.compute.stages import Statement, uses_of
from gpuflow.errors import Location, SpecError
from gpuflow.nodes.assembly import Linked
from gpuflow.nodes.walk import Loop
from gpuflow.overlap import RegionIndex
from gpuflow.tensor import Access, Buffer, Region


class Dataflow:
    def __init__(self, program: Sequence[Linked]) -> None:
        self._written: RegionIndex[None] = RegionIndex()
        self._state: dict[Buffer, None] = {}
        #: For each module variable, the bytes that ``symbols`` fills before anything else touches it.
        self._filled_first: dict[Buffer, int] = {}
        self._follow(program)

    @property
    def written_state(self) -> tuple[Buffer, ...]:
        return tuple(self._state)

    def require_written(self, region: Region, reader: str, location: Location | None) -> None:
        if region.buffer.role == "scratch" and region.size and not any(self._written.overlapping(region)):
            raise SpecError(
                f"{reader} '{region.label}', but nothing has written it; write it first, "
                f"give '{region.buffer.name}' an 'init', or list it in 'inputs'",
                location,
            )

    def _follow(self, program: Sequence[Linked]) -> None:
        for position, op in enumerate(program):
            match op:
                case Loop():
                    self._follow(op.body)
                    if op.until:
                        self.require_written(op.until, "'until' reads", op.where.location)
                case Statement():
                    for stage in op.stages:
                        self._visit(op, uses_of(stage.reads, ()))
                        self._visit(op, uses_of((), stage.writes))
                case ops.Launch():
                    for pair in op.symbols:
                        self._filled_first.setdefault(pair.destination.buffer, pair.destination.end)
                    self._visit(op, op.uses)
                case ops.Call():
                    # The copies that stage its arguments on the host stand on both sides of it.
                    around = [
                        it for it in program[max(position - 1, 0) : position + 2] if not isinstance(it, Loop)
                    ]
                    self._visit(op, [use for it in around if ops.node_of(it) == op.name for use in it.uses])
                case ops.Copy() | ops.Fill() | ops.Library() | ops.Infer() | ops.Repeat() | ops.Transfer():
                    if op.node is not None:
                        self._visit(op, op.uses)
                case _:
                    assert_never(op)

    def _visit(self, op: ops.BaseOp, uses: Sequence[ops.Use]) -> None:
        for region, access in uses:
            buffer = region.buffer
            refilled = buffer.memory == "module" and region.end <= self._filled_first.setdefault(buffer, 0)
            if access.writes and buffer.role == "scratch":
                self._written.put(region, None)
            elif access.writes and buffer.role == "state" and not refilled:
                self._state[buffer] = None
        for region, access in uses:
            if access is Access.READ:
                self.require_written(region, f"'{op.node}' reads", op.location)

"""Follows writes from top to bottom: finds reads of nothing, and the state that outlives an item."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import assert_never

from gpuflow import ops
from gpuflow.compute.stages import Statement, uses_of
from gpuflow.errors import Location, SpecError
from gpuflow.nodes.passes import coverage
from gpuflow.nodes.pending import Block, Linked, leaves
from gpuflow.overlap import RegionIndex
from gpuflow.tensor import Access, Array, Buffer, Region


class Dataflow:
    """``is_blank`` tells the buffers that hold nothing at the start."""

    def __init__(self, program: Sequence[Linked], is_blank: Callable[[Buffer], bool]) -> None:
        self._is_blank = is_blank
        self._written: RegionIndex[None] = RegionIndex()
        self._state: dict[Buffer, None] = {}
        #: For each module variable, the bytes that ``symbols`` fills before anything else touches it.
        self._filled_first: dict[Buffer, int] = {}
        #: For the buffers that a body may write or not: the bytes written on some path, and on this one.
        self._maybe = dict.fromkeys(filter(is_blank, _written_on_some_paths(program)), coverage.NOTHING)
        self._surely: dict[Buffer, Array] = dict(self._maybe)
        #: The last block to leave each of them in doubt; and how many such bodies are around this op.
        self._doubts: dict[Buffer, ops.Control] = {}
        self._optional = 0
        self._follow(program)

    @property
    def written_state(self) -> tuple[Buffer, ...]:
        return tuple(self._state)

    def require_written(self, region: Region, reader: str, location: Location | None) -> None:
        buffer = region.buffer
        if not (self._is_blank(buffer) and region.size):
            return
        if not any(self._written.overlapping(region)):
            raise SpecError(
                f"{reader} '{region.label}', but nothing has written it; write it first, "
                f"give '{buffer.name}' an 'init', or list it in 'inputs'",
                location,
            )
        if block := self._doubts.get(buffer):
            doubtful = coverage.without(self._maybe[buffer], self._surely[buffer])
            if doubtful.size and coverage.both(doubtful, coverage.bytes_of(region)).size:
                is_branch = isinstance(block, ops.Branch)
                raise SpecError(
                    f"{reader} '{region.label}', which is written on only some paths through the "
                    f"'{block.kind}' at {block.location}{', which may run no pass' * (not is_branch)}; write "
                    f"it before that{', or in both branches' * is_branch}, or allocate it with an 'init'",
                    location,
                )

    def _follow(self, program: Sequence[Linked]) -> None:
        for position, op in enumerate(program):
            match op:
                case Block():
                    self._follow_block(op)
                case Statement():
                    for stage in op.stages:
                        self._visit(op, uses_of(stage.reads, ()))
                        self._visit(op, uses_of((), stage.writes))
                case ops.Launch():
                    for pair in op.symbols:
                        filled = 0 if self._optional else pair.destination.end
                        self._filled_first.setdefault(pair.destination.buffer, filled)
                    self._visit(op, op.uses)
                case ops.Call():
                    # The copies that stage its arguments on the host stand on both sides of it.
                    around = [
                        it for it in program[max(position - 1, 0) : position + 2] if not isinstance(it, Block)
                    ]
                    self._visit(op, [use for it in around if ops.node_of(it) == op.name for use in it.uses])
                case ops.Copy() | ops.Fill() | ops.Library() | ops.Infer() | ops.Control() | ops.Transfer():
                    if op.node is not None:
                        self._visit(op, op.uses)
                case _:
                    assert_never(op)

    def _follow_block(self, block: Block[ops.Op | Statement]) -> None:
        op, paths, before = block.op, _paths(block), self._surely
        self._optional += len(paths) > 1
        ends = []
        for path in paths:
            self._surely = dict(before)
            self._follow(path)
            if isinstance(op, ops.Repeat) and path is block.bodies[0]:
                self._end_pass(op)
            ends.append(self._surely)
            self._doubts.update(
                (it, op) for it in before if len(paths) > 1 and ends[-1][it] is not before[it]
            )
        self._optional -= len(paths) > 1
        for end in ends[:-1]:
            for buffer, surely in end.items():
                if surely is not self._surely[buffer]:
                    self._surely[buffer] = coverage.both(surely, self._surely[buffer])

    def _end_pass(self, op: ops.Repeat) -> None:
        if op.until:
            self.require_written(op.until, "'until' reads", op.location)
        for buffer in (buffer for pair in op.swaps for buffer in pair):
            self.require_written(buffer.region(), "'swap' hands on", op.location)
        self._visit(op, [use for use in op.uses if use.access.writes])

    def _visit(self, op: ops.BaseOp, uses: Sequence[ops.Use]) -> None:
        for region, access in uses:
            buffer = region.buffer
            refilled = buffer.memory == "module" and region.end <= self._filled_first.setdefault(buffer, 0)
            if access.writes and self._is_blank(buffer):
                self._written.put(region, None)
            if access.writes and buffer.role == "state" and not refilled:
                self._state[buffer] = None
            if access.writes and buffer in self._maybe:
                for known in (self._maybe, self._surely):
                    known[buffer] = coverage.either(known[buffer], coverage.bytes_of(region))
        for region, access in uses:
            if access is Access.READ:
                self.require_written(region, f"'{op.node or op.name}' reads", op.location)


def _paths(block: Block[ops.Op | Statement]) -> Sequence[Sequence[Linked]]:
    """What may run. An ``if`` has both of its bodies still, even if one is empty."""
    may_skip = block.op.while_ if isinstance(block.op, ops.Repeat) else block.op.node
    return [*block.bodies, []] if may_skip else block.bodies


def _written_on_some_paths(program: Sequence[Linked]) -> set[Buffer]:
    found: set[Buffer] = set()
    for block in (item for item in program if isinstance(item, Block)):
        if len(_paths(block)) > 1:
            found.update(use.region.buffer for op in leaves([block]) for use in op.uses if use.access.writes)
        else:
            found.update(_written_on_some_paths(block.bodies[0]))
    return found

"""Refuses a write into what would be a view, where NumPy would show it to a later reader."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from gpuflow import ops
from gpuflow.compute.stages import Statement, Store
from gpuflow.errors import SpecError
from gpuflow.nodes.pending import Block, Linked, leaves
from gpuflow.tensor import Region

#: The regions that are still to be read, each with what is said about it.
_Needed: TypeAlias = dict[Region, str]


def refuse_lost_writes(program: Sequence[Linked], outputs: Iterable[Region]) -> None:
    statements = (it for it in leaves(program) if isinstance(it, Statement))
    watched = {it.buffer for statement in statements for _, shared in statement.views for it in shared}

    def read_by(op: ops.BaseOp, regions: Iterable[Region]) -> _Needed:
        return {it: f"is read at {op.location}" for it in regions if it.buffer in watched}

    def reads(op: ops.BaseOp) -> _Needed:
        return read_by(op, (use.region for use in op.uses if use.access.reads))

    def before(items: Sequence[Linked], needed: _Needed, checks: bool) -> _Needed:
        for item in reversed(items):
            if isinstance(item, Block):
                ends = needed | reads(item.op)
                if checks and item.op.passes > 1:
                    ends |= before(item.bodies[0], ends, checks=False)
                starts = [before(body, ends, checks) for body in item.bodies]
                needed = {region: said for start in (ends, *starts) for region, said in start.items()}
            elif isinstance(item, Statement):
                if checks:
                    _check(item, needed)
                for stage in reversed(item.stages):
                    if isinstance(stage, Store) and stage.fills:
                        needed = {it: said for it, said in needed.items() if not stage.fills.covers(it)}
                    needed = needed | read_by(item, stage.reads)
            else:
                needed = needed | reads(item)
        return needed

    if watched:
        before(program, dict.fromkeys(outputs, "is an output"), checks=True)


def _check(statement: Statement, needed: _Needed) -> None:
    for name, shared in statement.views:
        for region, said in needed.items():
            if any(map(region.overlaps, shared)):
                other = region.label.partition("[")[0]
                raise SpecError(
                    f"in NumPy this would change '{other}' too, which {said}, but here '{name}' is a value "
                    f"and no view; write into '{other}' itself, or make '{name}' with .copy()",
                    statement.location,
                )

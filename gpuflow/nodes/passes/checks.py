"""Where each check notes a failure, and what a failure means for the state."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpuflow import ops
from gpuflow.compute import expr, indexes
from gpuflow.compute.builder import PipelineTables
from gpuflow.compute.dtypes import INT32
from gpuflow.compute.expr import Expr
from gpuflow.compute.stages import Stage, Statement, Store
from gpuflow.compute.values import apply, stored
from gpuflow.errors import Location
from gpuflow.nodes.passes.samples.holdings import Layout
from gpuflow.nodes.pending import Block, Linked, leaves, with_stages
from gpuflow.tensor import Access, Buffer, Region


def flag_each_sample(
    linked: Sequence[Linked], layouts: Mapping[Store, Layout | None], batch: int, tables: PipelineTables
) -> list[Linked]:
    """A check that looks at one sample at a time gets a flag for each, behind the flags that there are."""
    flags = tables.flags

    def change(stage: Stage) -> list[Stage]:
        if not (isinstance(stage, Store) and (layout := layouts.get(stage))):
            return [stage]
        number, (start,) = tables.checks[stage.target.param], flags.shape
        if not tables.failures[number].fatal:
            return [stage]
        region = Region(
            flags, flags.nbytes, (batch,), (flags.dtype.itemsize,), flags.dtype, stage.target.param.label
        )
        flags.shape = flags.storage_shape = (start + batch,)
        tables.failures[number] = tables.failures[number]._replace(samples_at=start)
        tables.checks[region] = number
        row = indexes.divide(indexes.flatten(indexes.axes(stage.shape), stage.shape), layout.stride)[0]
        sample = indexes.divide(indexes.scaled(row, layout.step, layout.first), batch)[1]
        return [replace(stage, target=expr.load(region, [sample]))]

    return with_stages(linked, change)


@dataclass(frozen=True)
class _Past:
    """What may have happened before an op, within its item."""

    checked: bool = False
    state_written: bool = False
    #: An op was left out, so what it would have written is undefined.
    skipped: bool = False
    #: The ops that can fail on the host. A call stands for those before it, since calls keep their order.
    calls: frozenset[str] = frozenset()
    models: frozenset[str] = frozenset()

    def __or__(self, other: _Past) -> _Past:
        return _Past(
            self.checked or other.checked,
            self.state_written or other.state_written,
            self.skipped or other.skipped,
            self.calls | other.calls,
            self.models | other.models,
        )


class StateGuard:
    """Keeps state from being written once a check, a function or a model has failed.

    ``samples`` holds the number of real samples in a batch: its padding never fails.
    """

    def __init__(self, state: Collection[Buffer], tables: PipelineTables, samples: Region | None) -> None:
        self._state, self._tables, self._samples = set(state), tables, samples
        self._failed = Buffer("[failed]", (), INT32, ()).region()
        self._guarded: set[int] = set()
        self._places: dict[bool, set[Location | None]] = {False: set(), True: set()}

    @property
    def harmless(self) -> frozenset[Location | None]:
        """Where the ops are that leave all state as it was if they fail on the host."""
        return frozenset(self._places[False] - self._places[True])

    def guarded(self, linked: Sequence[Linked]) -> list[Linked]:
        self._find_guarded(linked, set())
        linked = self._guard(linked, _Past())[0]
        if not self._guarded:
            return linked
        uses = (ops.Use(self._failed, Access.WRITE),)
        return [ops.Fill(name="clear [failed]", uses=uses, destination=self._failed, value=bytes(4)), *linked]

    def _find_guarded(self, linked: Sequence[Linked], before: set[int]) -> None:
        """The checks that a write of state may follow."""
        for item in linked:
            if isinstance(item, Block):
                if item.op.passes > 1:
                    before.update(self._checks_in([item]))
                self._find_guarded([it for body in item.bodies for it in body], before)
            for part in _parts(item.op if isinstance(item, Block) else item):
                if self._writes_state(part):
                    self._guarded |= before
                elif (number := self._check(part)) is not None:
                    before.add(number)

    def _guard(self, linked: Sequence[Linked], past: _Past) -> tuple[list[Linked], _Past]:
        result: list[tuple[Linked, bool]] = []
        for item in linked:
            op = item.op if isinstance(item, Block) else item
            writes = self._writes_state(op)
            skips = past.checked and (writes or (past.skipped and op.runs_user_code))
            if writes and (fallible := sorted(past.calls | past.models)):
                op = replace(op, after=tuple(dict.fromkeys([*op.after, *fallible])))
            if isinstance(op, Statement):
                item, past, skips = *self._guard_statement(op, past), False
            elif isinstance(item, Block):
                assert isinstance(op, ops.Repeat | ops.Branch)
                item, past = self._guard_block(Block(op, item.bodies), past | _Past(skipped=skips))
            else:
                item = op
                self._places[past.state_written or writes].add(op.location)
                past |= _Past(False, writes, skips)
                if isinstance(op, ops.Call):
                    past = replace(past, calls=frozenset([op.name]))
                elif isinstance(op, ops.Infer) and (op.counts or op.lengths):
                    past |= _Past(models=frozenset([op.name]))
            result.append((item, skips))
        grouped: list[Linked] = []
        for skips, run in itertools.groupby(result, lambda pair: pair[1] and not isinstance(pair[0], Block)):
            pairs = list(run)
            if skips:
                grouped.append(self._unless_failed([item for item, _ in pairs]))
            else:
                grouped += (self._unless_failed([item]) if alone else item for item, alone in pairs)
        return grouped, past

    def _guard_block(self, block: Block[ops.Op | Statement], past: _Past) -> tuple[Linked, _Past]:
        if block.op.passes > 1:  # an earlier pass has been through all of it
            writers = [it for it in (block.op, *leaves([block])) if self._writes_state(it)]
            checked = past.checked or any(True for _ in self._checks_in([block]))
            skipped = checked and any(not isinstance(it, Statement) for it in writers)
            past |= _Past(checked, bool(writers), skipped)
        paths = [self._guard(body, past) for body in block.bodies]
        for _, end in paths:
            past |= end
        past |= _Past(state_written=self._writes_state(block.op))
        return Block(block.op, [body for body, _ in paths]), past

    def _guard_statement(self, statement: Statement, past: _Past) -> tuple[Statement, _Past]:
        failures, failed = self._tables.failures, stored(self._failed)

        def change(stage: Stage) -> list[Stage]:
            nonlocal past
            if not isinstance(stage, Store):
                return [stage]
            if self._writes_state(stage):
                past |= _Past(state_written=True)
                passing = apply("equal", failed, 0).element if past.checked else expr.TRUE
                return [replace(stage, guard=expr.both(stage.guard, passing))]
            if (number := self._check(stage)) is None:
                return [stage]
            holds_back = number in self._guarded
            failures[number] = failures[number]._replace(
                after_state=past.state_written, holds_back=holds_back
            )
            if not holds_back:
                return [stage]
            past |= _Past(checked=True)
            guard = expr.both(stage.guard, self._is_real(stage.target))
            return [stage, replace(stage, target=failed.element, value=expr.constant(1, INT32), guard=guard)]

        return statement.with_stages(change), past

    def _is_real(self, flag: Expr) -> Expr:
        if not (flag.args and self._samples):
            return expr.TRUE
        count = expr.load(self._samples, indexes.axes(self._samples.shape))
        return expr.call("less", expr.BOOL, expr.cast(flag.args[0], INT32), count)

    def _unless_failed(self, items: list[Linked]) -> Linked:
        first = items[0].op if isinstance(items[0], Block) else items[0]
        branch = ops.Branch(
            name=f"{first.name} (unless a check has failed)",
            location=first.location,
            uses=(ops.Use(self._failed, Access.READ),),
            choice=self._failed,
            cases=("no check has failed",),
        )
        return Block(branch, [items])

    def _writes_state(self, part: ops.BaseOp | Stage) -> bool:
        if isinstance(part, ops.BaseOp):
            return any(use.access.writes and use.region.buffer in self._state for use in part.uses)
        return any(region.buffer in self._state for region in part.writes)

    def _check(self, part: ops.BaseOp | Stage) -> int | None:
        """Its number, if it is a check that fails an item."""
        number = self._tables.checks.get(part.target.param) if isinstance(part, Store) else None
        return number if number is not None and self._tables.failures[number].fatal else None

    def _checks_in(self, linked: Sequence[Linked]) -> Iterator[int]:
        numbers = (self._check(part) for op in leaves(linked) for part in _parts(op))
        return (number for number in numbers if number is not None)


def _parts(op: ops.BaseOp) -> Sequence[ops.BaseOp | Stage]:
    return op.stages if isinstance(op, Statement) else [op]

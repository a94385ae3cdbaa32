"""Stages that one kernel carries out, put on one footing: rows, and for a reduction, columns too."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from gpuflow.compute import expr, indexes
from gpuflow.compute.expr import Expr
from gpuflow.compute.stages import StatementId, Store, is_too_large, overlap, reach
from gpuflow.tensor import Buffer, Region

_MOST_STAGES = 64
ROW, COLUMN = "row", "column"


class Write(NamedTuple):
    """Here a ``read`` is a ``load`` by one offset, and a ``reduce`` combines the columns of a row.

    A value that is an ``accumulate`` is combined with the target, and does not replace it.
    """

    target: Expr
    value: Expr
    guard: Expr


def inputs_of(writes: Iterable[Write]) -> list[Expr]:
    return [part for write in writes for part in (*write.target.args, write.value, write.guard)]


class _Flat(NamedTuple):
    #: Each with whether it is done for each column, not once a row.
    writes: dict[Write, bool]
    regions: dict[Expr, Region]
    is_sound: bool


@dataclass(frozen=True)
class Kernel:
    stages: tuple[Store, ...]
    #: Only these are written; all if None.
    needed: frozenset[Buffer] | None = None

    @property
    def origins(self) -> tuple[StatementId, ...]:
        return tuple(dict.fromkeys(origin for stage in self.stages for origin in stage.origins))

    @cached_property
    def lead(self) -> Store:
        """The stage whose shape the threads are laid over."""
        return next((stage for stage in self.stages if stage.reduction), self.stages[-1])

    @property
    def columns(self) -> int:
        return self.lead.shape[1] if self.lead.reduction else 1

    @property
    def rows(self) -> int:
        return self.lead.size // self.columns

    @cached_property
    def written(self) -> set[Buffer]:
        return {stage.target.param.buffer for stage in self.stages}

    @cached_property
    def stores(self) -> dict[Write, bool]:
        writes = self._flat.writes.items()
        return {
            it: each for it, each in writes if self.needed is None or it.target.param.buffer in self.needed
        }

    @cached_property
    def reads(self) -> tuple[Region, ...]:
        inputs = inputs_of(self.stores) + [it.target for it in self.stores if it.value.op == "accumulate"]
        return tuple(dict.fromkeys(self._flat.regions[read] for read in expr.find("read", inputs)))

    @cached_property
    def writes(self) -> tuple[Region, ...]:
        return tuple(dict.fromkeys(self._flat.regions[write.target] for write in self.stores))

    @property
    def is_sound(self) -> bool:
        """Whether the stages fit one layout of threads, and no thread needs what another writes."""
        lead = self.lead
        fits = len(self.stages) <= _MOST_STAGES and all(
            stage.shape == lead.shape if stage.reduction else stage.size in (lead.size, self.rows)
            for stage in self.stages
        )
        for own in (it for it in self.stages if it.scatter):
            others = (region for it in self.stages if it is not own for region in (*it.reads, *it.writes))
            fits = fits and not lead.reduction and not overlap(own.writes, others)
        return fits and self._flat.is_sound and not is_too_large(itertools.chain(*self.stores))

    def _position(self, stage: Store) -> list[Expr]:
        row = expr.variable(ROW, self.rows)
        if stage.size == self.rows and not stage.reduction:
            return indexes.unflatten(row, stage.shape)
        outer, inner = indexes.divide(row, self.lead.shape[2])
        position = [outer, expr.variable(COLUMN, self.columns), inner]
        return indexes.unflatten(indexes.flatten(position, self.lead.shape), stage.shape)

    @cached_property
    def _flat(self) -> _Flat:
        """A value that a stage has written reaches the later ones in a register."""
        writes: dict[Write, bool] = {}
        regions: dict[Expr, Region] = {}
        latest: dict[Expr, Expr] = {}
        guarded: set[Expr] = set()
        is_sound, target = True, expr.TRUE
        for stage in self.stages:
            loads = [*stage.loads, stage.target]
            *placed, value, guard = indexes.at([*loads, stage.value, stage.guard], self._position(stage))
            reaches = dict(zip(placed, map(reach, loads), strict=True))
            new: dict[Expr, Expr] = {}
            for part in expr.walk([value, guard, placed[-1]]):
                new[part] = indexes.with_args(part, tuple(new[arg] for arg in part.args))
                if part.op == "load":
                    read = Expr("read", part.dtype, (indexes.offset(new[part]),), part.param)
                    regions.setdefault(read, reaches[part])
                    is_sound = is_sound and read not in guarded
                    new[part] = latest.get(read, read)
                    target = read if part == placed[-1] else target
            value, guard = new[value], new[guard]
            if reduction := stage.reduction:
                param = COLUMN, reduction.function
                value = Expr("reduce", value.dtype, (reduction.start, value), param, binds=COLUMN)
            elif stage.accumulates:
                value = Expr("accumulate", value.dtype, (value,), stage.scatter)
            is_sound = is_sound and not (target in latest and guard != expr.TRUE)
            if guard != expr.TRUE:
                guarded.add(target)
            writes.pop(Write(target, latest.get(target, value), guard), None)
            latest[target] = value
            writes[Write(target, value, guard)] = stage.size > self.rows and not stage.reduction
        clash = any(
            other != target and regions[target].overlaps(region)
            for target in latest
            for other, region in regions.items()
        )
        return _Flat(writes, regions, is_sound and not clash)

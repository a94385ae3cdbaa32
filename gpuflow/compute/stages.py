"""What a statement comes to: a list of stages, each of which could be one kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from gpuflow import ops
from gpuflow.compute import expr, indexes
from gpuflow.compute.expr import Expr
from gpuflow.engines.math.routines import Routine
from gpuflow.errors import Location
from gpuflow.spec import regions
from gpuflow.tensor import Access, Region, Shape

#: Fusion stops here, where registers run short and compiling gets slow.
MOST_PRIMITIVES = 600
#: A block of random bits counts as so many. Threads wait for their instructions if a kernel has dozens.
_RANDOM_PRIMITIVES = 64


class StatementId(NamedTuple):
    """Names one statement of a pipeline."""

    node: str
    #: Within the node. In a pipeline that is given as Python values, they all have one location.
    number: int
    location: Location


class Team(NamedTuple):
    """How threads share the middle axis of ``[outer, length, inner]``.

    This fixes the order of a sum, so it is chosen from the shape alone, before any fusion.
    """

    many: int
    #: Each takes so many neighbouring elements at a time.
    width: int
    #: They are so many threads apart; those between take neighbours along the inner axis.
    stride: int


class Reduction(NamedTuple):
    function: str
    start: Expr
    lanes: Team


#: How positions that may share one element of the target get on. With ``set``, the guard holds for one of
#: them. The others combine unsigned integers of 32 or 64 bits by atomics, so the order cannot show.
Scatter: TypeAlias = Literal["", "set", "add", "maximum"]


@dataclass(frozen=True, eq=False)
class Store:
    """``target = value`` at each position of ``shape`` where ``guard`` holds. The target is a ``load``."""

    origins: tuple[StatementId, ...]
    shape: Shape
    target: Expr
    value: Expr
    guard: Expr = expr.TRUE
    #: The values along the middle of three axes are combined, and stored once.
    reduction: Reduction | None = None
    scatter: Scatter = ""

    @property
    def accumulates(self) -> bool:
        return self.scatter in ("add", "maximum")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def inputs(self) -> tuple[Expr, ...]:
        return self.value, self.guard, *self.target.args

    @cached_property
    def loads(self) -> list[Expr]:
        return expr.find("load", self.inputs)

    @cached_property
    def reads(self) -> tuple[Region, ...]:
        return tuple(dict.fromkeys(map(reach, [*self.loads, *[self.target] * self.accumulates])))

    @cached_property
    def writes(self) -> tuple[Region, ...]:
        return (reach(self.target),)

    @cached_property
    def fills(self) -> Region | None:
        """The region, if each of its elements gets the value at the same position."""
        region: Region = self.target.param
        plain = (
            self.guard == expr.TRUE and not (self.reduction or self.scatter) and self.shape == region.shape
        )
        return region if plain and list(self.target.args) == indexes.axes(self.shape) else None

    @property
    def races(self) -> bool:
        """Whether one thread may read what another writes."""
        return any(load != self.target and reach(load).overlaps(self.writes[0]) for load in self.loads)


class Template(NamedTuple):
    """A function in a ``.cu`` file among the functions, which takes a pointer for each argument."""

    file: str
    function: str
    blocks: int
    threads: int
    #: Its arrays are so many rows, each of which depends on no other.
    rows: int


@dataclass(frozen=True, eq=False)
class Dense:
    """Work on whole, dense arrays, which nothing fuses with."""

    origins: tuple[StatementId, ...]
    work: Template | Routine
    reads: tuple[Region, ...]
    #: Its arguments are ``reads``, and then these.
    writes: tuple[Region, ...]


Stage: TypeAlias = Store | Dense


@dataclass(frozen=True, eq=False, kw_only=True)
class Statement(ops.BaseOp):
    """Stands among the ops until its kernels are made."""

    kind = "compute"
    stages: tuple[Stage, ...]
    #: Each name that it writes and that would be a view in NumPy, with what else would change then.
    views: tuple[tuple[str, tuple[Region, ...]], ...] = ()

    def with_stages(self, change: Callable[[Stage], list[Stage]]) -> Statement:
        stages = tuple(new for stage in self.stages for new in change(stage))
        reads, writes = (
            [it for stage in stages for it in getattr(stage, side)] for side in ("reads", "writes")
        )
        return replace(self, stages=stages, uses=uses_of(reads, writes))


def reach(load: Expr) -> Region:
    """A region that holds every element that the load may touch."""
    region: Region = load.param
    parts = []
    for index, length in zip(load.args, region.shape, strict=True):
        step = math.gcd(*indexes.terms_of(index)[0].values()) if index.low >= 0 else 1
        start, stop = max(index.low, 0), min(index.high + 1, length)
        parts.append(slice(start or None, stop if stop < length else None, step if step > 1 else None))
    return region if all(part == slice(None) for part in parts) else regions.part(region, list(parts))


def overlap(first: Iterable[Region], second: Iterable[Region]) -> bool:
    others = list(second)
    return any(one.overlaps(other) for one in first for other in others)


def uses_of(reads: Iterable[Region], writes: Iterable[Region]) -> tuple[ops.Use, ...]:
    uses = dict.fromkeys(reads, Access.READ)
    for region in writes:
        uses[region] = uses.get(region, Access.WRITE) | Access.WRITE
    return tuple(ops.Use(*use) for use in uses.items() if use[0].size)


def is_too_large(roots: Iterable[Expr]) -> bool:
    """For one kernel."""
    return (
        sum(_RANDOM_PRIMITIVES if it.dtype == expr.BLOCK else 1 for it in expr.walk(roots)) > MOST_PRIMITIVES
    )

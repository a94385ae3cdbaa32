"""Collects a statement's stages, as its functions ask for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

from gpuflow import ops
from gpuflow.compute import counts, dtypes, expr, indexes
from gpuflow.compute.draws import Draws
from gpuflow.compute.expr import Expr
from gpuflow.compute.stages import (
    Dense,
    Reduction,
    Scatter,
    Stage,
    StatementId,
    Store,
    Template,
    is_too_large,
    overlap,
    reach,
)
from gpuflow.compute.values import Operand, Value, apply, as_value, joint_shape, new_buffer, stored
from gpuflow.engines.math.routines import Routine
from gpuflow.tensor import Buffer, DType, Region, Shape, dense_strides

#: What libraries get their arrays aligned to.
ALIGNED = 16
_UNROLLED_TURNS = 3
LENGTHS_DIFFER = "these arrays must be equally long, but their lengths depend on the data, and differ"


class PipelineTables:
    """What all the statements of a pipeline have in common."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        #: An element for each failure. A kernel stores the number at fault there, which is never 0.
        self.flags = Buffer(ops.FAILURES, (0,), dtypes.INT64, (0,))
        self.failures: list[ops.Failure] = []
        #: The number of the failure that each region of ``flags`` stands for.
        self.checks: dict[Region, int] = {}
        self.temporaries: set[Buffer] = set()
        #: Those of them that hold a count.
        self.counts: set[Buffer] = set()
        self.draws = Draws()


class Builder:
    def __init__(self, tables: PipelineTables, origin: StatementId, hint: Callable[[str], None]) -> None:
        self.stages: list[Stage] = []
        self.hint = hint
        self._tables, self._origins = tables, (origin,)
        #: Of the function that is being built.
        self.location = origin.location
        #: What the message of a failure starts with.
        self.subject = f"compute '{origin.node}'"
        #: False where Python would not have come this far, as after ``and``.
        self.reached: Expr = expr.TRUE
        self._draws = itertools.count()

    @property
    def drawn_rows(self) -> int:
        """How many leading axes of a draw are those of the batch."""
        return int(self._tables.draws.batched and not self._tables.draws.in_setup)

    def hint_at_padding(self, x: Value, axis: int, what: str) -> None:
        """For what goes by the full size of an axis that has a declared count."""
        if axis - x.rank in x.counts and axis >= self.drawn_rows:
            self.hint(
                f"axis {axis} has a count, but {what} goes by its full size, {x.shape[axis]}; use the count"
            )

    def random_blocks(self, shape: Shape, each: int) -> tuple[Expr, Expr]:
        """As `Draws.blocks`, and other ones at each call."""
        node, number, _ = self._origins[0]
        return self._tables.draws.blocks((node, number, next(self._draws)), shape, each, self.location)

    def temporary(self, shape: Shape, dtype: DType) -> Region:
        name = f"{self._origins[0].node}.{next(self._tables.numbers)}"
        buffer = new_buffer(name, shape, dtype, self.location)
        self._tables.temporaries.add(buffer)
        return buffer.region()

    def new_count(self, shape: Shape) -> Region:
        """A temporary that is never written unless a result depends on it."""
        self._tables.counts.add((region := self.temporary(shape, dtypes.INT32)).buffer)
        return region

    def store(self, target: Value, value: Value, guard: Expr = expr.TRUE, scatter: Scatter = "") -> None:
        """The target is stored data, or a part of it. Its indexes and the whole value are read first."""
        if not target.size:
            return
        place = _place_of(target)
        if overlap(map(reach, expr.find("load", [*place.args, guard])), [reach(place)]):
            target, guard = self.keep_indexes(target, guard)
            place = _place_of(target)
        stage = Store(
            self._origins, target.shape, place, expr.cast(value.element, place.dtype), guard, None, scatter
        )
        if stage.races:
            first = self.keep(Value(target.shape, target.dtype, expr.cast(stage.value, target.element.dtype)))
            stage = replace(stage, value=expr.cast(first.element, place.dtype))
        self.stages.append(stage)

    def copy(self, value: Value, dtype: DType | None = None) -> Region:
        """In a new temporary, and unless ``dtype`` says otherwise, with all its digits."""
        region = self.temporary(value.shape, value.element.dtype if dtype is None else dtype)
        self.store(stored(region), value)
        return region

    def keep(self, value: Value) -> Value:
        """For what is read many times, or is costly. Fusion leaves it out of memory if that pays."""
        return replace(as_value(stored(self.copy(value)), value.dtype), counts=value.counts)

    def keep_indexes(self, target: Value, guard: Expr) -> tuple[Value, Expr]:
        """The same place and condition, whatever is written from now on."""

        def kept(part: Expr) -> Expr:
            if part.dtype == expr.INDEX or not expr.find("load", [part]):
                return part
            return self.keep(Value(counts.shape_of(part, target.shape), part.dtype, part)).element

        (element,) = indexes.rewrite(
            [target.element], "clamp", lambda it: indexes.clamp(kept(it.args[0]), it.param)
        )
        return replace(target, element=element), kept(guard)

    def keep_counts(self, value: Value) -> Value:
        """With the counts that it has now, whatever is written from now on."""
        kept = {}
        for axis, count in value.counts.items():
            place = stored(self.new_count(counts.shape_of(count, value.shape)))
            self.store(place, replace(place, element=count))
            kept[axis] = counts.strict(place.element) if counts.is_strict(count) else place.element
        return replace(value, counts=kept)

    def bounded(self, value: Value) -> Value:
        """Stored if it has grown large, so that no kernel grows with the product of its parts."""
        return self.keep(value) if is_too_large([value.element]) else value

    def dense(self, value: Value, dtype: DType) -> Region:
        return in_place(value, dtype) or self.copy(value, dtype)

    def run(self, work: Template | Routine, reads: list[Region], writes: list[Region]) -> None:
        self.stages.append(Dense(self._origins, work, tuple(reads), tuple(writes)))

    def reduce(self, value: Value, reduction: Reduction) -> Value:
        """Along the middle of three axes."""
        outer, _, inner = value.shape
        result = stored(self.temporary((outer, 1, inner), value.element.dtype))
        self.stages.append(
            Store(self._origins, value.shape, result.element, value.element, reduction=reduction)
        )
        return as_value(result, value.dtype)

    def fail_if(self, wrong: Value, number: Value, before: str, after: str, fatal: bool = True) -> None:
        """The item fails with a message that has the number between ``before`` and ``after``.

        What lies past a count never fails.
        """
        if real := wrong.real_part(range(wrong.rank)):
            wrong &= real
        flags, failures = self._tables.flags, self._tables.failures
        if 0 in (shape := joint_shape(wrong, number)) or wrong.element == expr.FALSE:
            return
        flag = Region(flags, flags.nbytes, (), (), flags.dtype, f"{flags.name}[{len(failures)}]")
        self._tables.checks[flag] = len(failures)
        failures.append(ops.Failure(before and f"{self.subject}: {before}", after, self.location, fatal))
        flags.shape = flags.storage_shape = (len(failures),)
        guard, value = expr.both(wrong.element, self.reached), expr.cast(number.element, flags.dtype)
        self.stages.append(Store(self._origins, shape, expr.load(flag, ()), value, guard))

    def require(self, holds: Value, problem: str) -> None:
        """The item fails with that message unless it holds for each element."""
        self.fail_if(as_value(apply("invert", holds)), as_value(1), problem, "")

    def require_equal_lengths(self, *operands: Operand) -> None:
        """Of operands that broadcast, along each axis that is strict in one of them."""
        arrays = [it for it in operands if isinstance(it, Value)]
        for axis, x in {axis - it.rank: it for it in arrays for axis in it.strict_axes}.items():
            for other in (as_value(it) for it in operands if isinstance(it, Value | tuple)):
                spans = other.rank >= -axis and other.shape[axis] == x.shape[axis] != 1
                if spans and other.counts.get(axis) != x.counts[axis]:
                    lengths = (it.real_length(axis + it.rank) for it in (x, other))
                    self.require(apply("equal", *lengths), LENGTHS_DIFFER)

    def loop(
        self, function: str, count: Operand, most: int, body: Callable[[Operand], Value], start: Operand = 0
    ) -> Value:
        """Combines ``start``, ``body(0)``, ``body(1)`` ... in a thread. ``count`` is ``most`` at most."""
        if isinstance(count, int) and 0 < count <= _UNROLLED_TURNS:
            total, *others = map(body, range(count))
            for other in others:
                total = replace(total, element=expr.call(function, total.dtype, total.element, other.element))
            return total
        name, count = f"turn{next(self._tables.numbers)}", as_value(count)
        each = body(Value((), dtypes.INT32, expr.cast(expr.variable(name, most), dtypes.INT32)))
        turns, first = indexes.clamp(count.element, most + 1), expr.constant(start, each.element.dtype)
        return Value(
            joint_shape(each, count), each.dtype, expr.loop(name, function, turns, first, each.element)
        )


def _place_of(target: Value) -> Expr:
    return target.element if target.element.op == "load" else target.element.args[0]


def in_place(value: Value, dtype: DType) -> Region | None:
    """The region that holds the value as a dense array of this type already, if there is one."""
    load = expr.cast(value.element, dtype)
    if load.op != "load" or not value.size:
        return None
    dense = indexes.flatten(indexes.axes(value.shape), value.shape)
    start = indexes.affine([(indexes.offset(load), 1), (dense, -1)])
    region: Region = load.param
    if start.op != "constant" or (offset := region.offset + start.param * dtype.itemsize) % ALIGNED:
        return None
    return replace(
        region, offset=offset, shape=value.shape, strides=dense_strides(value.shape, dtype.itemsize)
    )

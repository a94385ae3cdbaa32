"""``x[...]``, with numbers, slices and integer arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuflow.compute import counts, dtypes, expr, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import Expr
from gpuflow.compute.functions.layout import changed, reshape
from gpuflow.compute.functions.table import axis_of, function, whole
from gpuflow.compute.values import (
    Cut,
    Operand,
    Value,
    apply,
    as_length,
    as_value,
    joint_shape,
    kind_of,
    positions,
    spell,
    where,
)
from gpuflow.errors import SpecError

_ALL = slice(None)


def integers(operand: Operand, what: str) -> Value:
    if kind_of(operand) != dtypes.INTEGER:
        hint = "use where, or find" if kind_of(operand) == dtypes.BOOLEAN else "convert it with astype"
        raise SpecError(f"{what} must be an integer, not {spell(operand)}; {hint}")
    return as_value(operand)


def length_within(build: Builder, operand: Operand, most: int, what: str) -> Value:
    """As int32. The item fails unless it lies between 0 and ``most``."""
    length = integers(operand, what)
    build.fail_if(
        (length < 0) | (length > most), length, f"{what} is ", f", but must lie between 0 and {most}"
    )
    return as_length(as_value(length, dtypes.INT32))


def gather(x: Value, where_: Sequence[Operand]) -> Value:
    """With an integer array for each axis. An index beyond an end stands for that end."""
    parts = [as_value(index) for index in where_]
    return x.view(
        joint_shape(*parts),
        lambda _: [indexes.clamp(part.element, length) for part, length in zip(parts, x.shape, strict=True)],
    )


def gather_along(x: Value, index: Value, axis: int) -> Value:
    every = [positions(length, x.rank - own - 1, dtypes.INT64) for own, length in enumerate(x.shape)]
    taken = gather(x, changed(every, axis, index))
    return taken.with_counts_of(x, x.other_axes(axis)).with_counts_of(index, index.other_axes())


def _checked(build: Builder, x: Value, axis: int, operand: Operand) -> tuple[Value, Value]:
    """The index, counted from the start, and where it is inside the axis."""
    index, length = integers(operand, "an index"), x.shape[axis]
    outside = f" is outside axis {axis} of {x}"
    if index.size and not length:
        raise SpecError(f"any index{outside}")
    if not isinstance(operand, Value):
        for number in (int(np.min(operand)), int(np.max(operand))):
            picked(x, axis, number)
        return as_value(apply("remainder", operand, length)), as_value(True)
    build.fail_if((index < -length) | (index >= length), index, "the index ", outside)
    inside = (index >= -length) & (index < length)
    index = as_value(index, dtypes.INT32 if index.dtype.itemsize <= 4 and length < 2**31 else dtypes.INT64)
    return where(index < 0, index + length, index), inside


def picked(x: Value, axis: int, item: Operand) -> range | int:
    """By a slice or a number."""
    length = x.shape[axis]
    if not isinstance(item, slice):
        if not -length <= whole(item, "an index") < length:
            raise SpecError(f"the index {item} is outside axis {axis} of {x}, of length {length}")
        return int(item % length)
    for bound in (item.start, item.stop):
        if isinstance(bound, Value):
            raise SpecError(
                "a buffer can end a slice only as in y = x[:found]; a window is x[start + arange(n)]"
            )
        if bound is not None and not -length <= whole(bound, "a slice's bound") <= length:
            raise SpecError(f"the slice's bound {bound} is outside axis {axis} of {x}, of length {length}")
    if item.step is not None and not whole(item.step, "a slice's step"):
        raise SpecError("a slice's step cannot be 0")
    return range(length)[item]


def _cut(build: Builder, x: Value, items: list[Operand]) -> Cut | None:
    for axis, item in enumerate(items[:2]):
        rest_is_whole = all(other in (_ALL, ...) for other in changed(items, axis, _ALL))
        if (
            rest_is_whole
            and isinstance(item, slice)
            and isinstance(item.stop, Value)
            and ... not in items[:axis]
        ):
            if item.start not in (None, 0) or item.step not in (None, 1):
                return None
            if item.stop.shape not in ((), x.shape[:axis]):
                wanted = f"a scalar, or one for each of {x.shape[0]} samples" if axis else "a scalar"
                hint = "; under 'batch', write x[:, :found]" * (not axis and item.stop.shape == x.shape[:1])
                raise SpecError(f"the end of this slice of {x} must be {wanted}, not {item.stop}{hint}")
            count = length_within(build, item.stop, x.shape[axis], "the end of the slice")
            after = x.rank - axis - 1
            end = reshape(count, (*count.shape, *[1] * (after + 1)))
            value = where(positions(x.shape[axis], after) < end, x, False)
            own = counts.smaller(value.counts, {axis - x.rank: end.element})
            return Cut(replace(value, counts=own), axis, count)
    return None


def subscript(build: Builder, x: Value, items: list[Operand]) -> tuple[Value | Cut, Expr]:
    """Also gives the condition that each index which comes from data is inside its axis."""
    if items.count(...) > 1:
        raise SpecError("an index can hold only one '...'")
    missing = x.rank - len(items) + items.count(...) + items.count(None)
    if missing < 0:
        raise SpecError(f"too many indexes for {x}, which has {x.rank} axes")
    if cut := _cut(build, x, items):
        return cut, expr.TRUE
    # NumPy puts the axes of the index arrays where those stand, but first if anything parts them.
    arrays = [
        place for place, item in enumerate(items) if not (item in (None, ...) or isinstance(item, slice))
    ]
    together = not arrays or arrays[-1] - arrays[0] < len(arrays)
    gap = items.index(...) if ... in items else len(items)

    lengths: list[int] = []
    sources: list[tuple[int, range] | Value] = []
    inside, first = expr.TRUE, None
    for item in (*items[:gap], *[_ALL] * missing, *items[gap + 1 :]):
        axis = len(sources)
        if item is None:
            lengths.append(1)
            continue
        if isinstance(item, Value | tuple):
            index, own = _checked(build, x, axis, item)
            inside = expr.both(inside, own.element)
        elif isinstance(places := picked(x, axis, item), range):
            sources.append((len(lengths), places))
            lengths.append(len(places))
            continue
        else:
            index = as_value(places)
        first = len(lengths) * together if first is None else first
        sources.append(index)
    joint = joint_shape(as_value(0), *(source for source in sources if isinstance(source, Value)))
    start = first or 0

    def position(at: list[Expr]) -> list[Expr]:
        theirs, sliced = at[start : start + len(joint)], [*at[:start], *at[start + len(joint) :]]
        return [
            indexes.clamp(source.at(theirs), length)
            if isinstance(source, Value)
            else indexes.scaled(sliced[source[0]], source[1].step, source[1].start)
            for source, length in zip(sources, x.shape, strict=True)
        ]

    kept, own_counts = {}, dict(x.counts)
    for axis, source in enumerate(sources):
        if not isinstance(source, Value) and (steps := source[1]).step > 0:
            kept[axis] = source[0] + len(joint) * (source[0] >= start)
            if (count := x.counts.get(axis - x.rank)) and len(steps) < x.shape[axis]:
                own_counts[axis - x.rank] = counts.sliced(count, steps)
    result = replace(x, counts=own_counts).view((*lengths[:start], *joint, *lengths[start:]), position, kept)
    for index in (source for source in sources if isinstance(source, Value)):
        end = start + len(joint)
        result = result.with_counts_of(index, dict(enumerate(range(end - index.rank, end))))
    return result, inside


@function()
def take_along_axis(build: Builder, x: Operand, indices: Operand, axis: Operand = -1) -> Value:
    value = as_value(x) if axis is not None else reshape(x, -1)
    axis = axis_of(value, axis or 0)
    index, _ = _checked(build, value, axis, indices)
    if index.rank != value.rank:
        raise SpecError(f"{value} and its indexes {index} must have as many axes; add one as in i[..., None]")
    return gather_along(value, index, axis)

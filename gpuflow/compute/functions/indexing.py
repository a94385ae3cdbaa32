"""``x[...]``, with numbers, slices, integer arrays and windows at an offset from the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuflow.compute import counts, dtypes, expr, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import Expr
from gpuflow.compute.functions import slices
from gpuflow.compute.functions.layout import changed, reshape
from gpuflow.compute.functions.table import axis_of, function, integers, whole
from gpuflow.compute.values import (
    Cut,
    Operand,
    Value,
    apply,
    as_length,
    as_value,
    joint_shape,
    positions,
    where,
)
from gpuflow.errors import SpecError

_ALL = slice(None)


class Selection(NamedTuple):
    """What a subscript takes. The conditions are in terms of the value's axes."""

    value: Value
    #: Each index that comes from the data is inside its axis.
    inside: Expr
    #: By the axis that each one indexes, counted from its start; and shaped to broadcast to the value.
    arrays: dict[int, Value]


class _Window(NamedTuple):
    #: Its axis in the result, without those of the index arrays.
    axis: int
    places: range
    #: An index that is added to them.
    start: Expr = expr.constant(0, expr.INDEX)

    def at(self, position: Sequence[Expr]) -> Expr:
        return indexes.affine([(position[self.axis], self.places.step), (self.start, 1)], self.places.start)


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


def _counting(index: Expr) -> Expr | None:
    """The position along an axis, if the index is just that, as ``arange`` is."""
    while index.op == "cast" and index.dtype.kind in "iu" and index.dtype.itemsize >= 4:
        index = index.args[0]
    return index if index.op == "variable" and index.high < 2**31 else None


def names_each_once(arrays: Sequence[Value]) -> bool:
    """Whether index arrays plainly do, since one of them counts along each axis."""
    counting = set(filter(None, (_counting(it.element) for it in arrays)))
    return all(it in counting for it in indexes.axes(joint_shape(as_value(0), *arrays)) if it.free)


def _checked(build: Builder, x: Value, axis: int, operand: Operand) -> tuple[Value, Value]:
    """The index, counted from the start, and where it is inside the axis."""
    index, length = integers(operand, "an index"), x.shape[axis]
    if axis in x.strict_axes:
        index, end = as_value(index, dtypes.INT64), x.real_length(axis)
        end = end if end.size > 1 else reshape(end, ())
        inside = (index >= 0 - end) & (index < end)
        build.require(inside, f"an index is outside axis {axis}, whose length depends on the data")
        return where(index < 0, index + end, index), inside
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
    if (own := _counting(index.element)) and own.high < length:
        return replace(index, element=expr.cast(own, index.dtype)), as_value(True)
    return where(index < 0, index + length, index), inside


def picked(x: Value, axis: int, item: Operand) -> range | int:
    """By a slice or a number."""
    length = x.shape[axis]
    if not isinstance(item, slice):
        if not -length <= whole(item, "an index") < length:
            raise SpecError(f"the index {item} is outside axis {axis} of {x}, of length {length}")
        return int(item % length)
    for bound in (item.start, item.stop):
        if bound is not None and not -length <= whole(bound, "a slice's bound") <= length:
            raise SpecError(f"the slice's bound {bound} is outside axis {axis} of {x}, of length {length}")
    return range(length)[item.start : item.stop : slices.step_of(item)]


def cut(build: Builder, x: Value, items: list[Operand]) -> Cut | None:
    """For ``x[:found]`` and ``x[:, :found]``."""
    for axis, item in enumerate(items[: min(x.rank, 2)]):
        rest_is_whole = all(other in (_ALL, ...) for other in changed(items, axis, _ALL))
        if (
            rest_is_whole
            and isinstance(item, slice)
            and isinstance(item.stop, Value)
            and axis not in x.strict_axes
            and ... not in items[:axis]
        ):
            if item.start not in (None, 0) or item.step not in (None, 1):
                return None
            if item.stop.shape not in ((), x.shape[:axis]):
                wanted = f"a scalar, or one for each of {x.shape[0]} samples" if axis else "a scalar"
                hint = "; under 'batch', write x[:, :found]" * (not axis and item.stop.shape == x.shape[:1])
                raise SpecError(f"the end of this slice of {x} must be {wanted}, not {item.stop}{hint}")
            return cut_at(x, axis, length_within(build, item.stop, x.shape[axis], "the end of the slice"))
    return None


def cut_at(x: Value, axis: int, count: Value) -> Cut:
    after = x.rank - axis - 1
    end = reshape(count, (*count.shape, *[1] * (after + 1)))
    value = where(positions(x.shape[axis], after) < end, x, False)
    return Cut(replace(value, counts=counts.smaller(value.counts, {axis - x.rank: end.element})), axis, count)


def subscript(build: Builder, x: Value, items: list[Operand]) -> Value:
    return select(build, x, items).value


def select(build: Builder, x: Value, items: list[Operand]) -> Selection:
    if items.count(...) > 1:
        raise SpecError("an index can hold only one '...'")
    missing = x.rank - len(items) + items.count(...) + items.count(None)
    if missing < 0:
        raise SpecError(f"too many indexes for {x}, which has {x.rank} axes")
    # NumPy puts the axes of the index arrays where those stand, but first if anything parts them.
    arrays = [
        place for place, item in enumerate(items) if not (item in (None, ...) or isinstance(item, slice))
    ]
    together = not arrays or arrays[-1] - arrays[0] < len(arrays)
    gap = items.index(...) if ... in items else len(items)

    lengths: list[int] = []
    sources: list[_Window | Value] = []
    inside, first, within = expr.TRUE, None, []
    ends: dict[int, Expr] = {}
    for item in (*items[:gap], *[_ALL] * missing, *items[gap + 1 :]):
        axis = len(sources)
        if item is None:
            lengths.append(1)
            continue
        is_plain = isinstance(item, slice) and slices.is_plain(item, x.shape[axis])
        if not (reach := None if is_plain else x.end_of(axis)) and slices.counts_from_the_end(item):
            build.hint_at_padding(x, axis, "a negative index or step")
        if reach and isinstance(item, slice):
            steps, offset, ends[axis] = slices.up_to(reach, item)
            sources.append(_Window(len(lengths), steps, offset))
            lengths.append(len(steps))
            continue
        if reach or isinstance(item, Value | tuple):
            index, own = _checked(build, x, axis, item)
            within.append(own)
        elif isinstance(item, slice) and any(isinstance(it, Value) for it in (item.start, item.stop)):
            steps, offset, fits = slices.window(build, x, axis, item)
            inside = expr.both(inside, fits)
            sources.append(_Window(len(lengths), steps, offset))
            lengths.append(len(steps))
            continue
        elif isinstance(places := picked(x, axis, item), range):
            sources.append(_Window(len(lengths), places))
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
            indexes.clamp(source.at(theirs) if isinstance(source, Value) else source.at(sliced), length)
            for source, length in zip(sources, x.shape, strict=True)
        ]

    kept, own_counts = {}, dict(x.counts)
    for axis, source in enumerate(sources):
        if not isinstance(source, Value) and ((steps := source.places).step > 0 or axis in ends):
            kept[axis] = source.axis + len(joint) * (source.axis >= start)
            if axis in ends:
                own_counts[axis - x.rank] = ends[axis]
            elif (count := x.counts.get(axis - x.rank)) and len(steps) < x.shape[axis]:
                own_counts[axis - x.rank] = counts.sliced(count, steps, source.start)
    result = replace(x, counts=own_counts).view((*lengths[:start], *joint, *lengths[start:]), position, kept)
    end, found = start + len(joint), {}

    def aligned(part: Value) -> Value:
        return reshape(part.uncounted(), (*part.shape, *[1] * (result.rank - end)))

    for axis, source in enumerate(sources):
        if isinstance(source, Value):
            result = result.with_counts_of(source, dict(enumerate(range(end - source.rank, end))))
            found[axis] = aligned(source)
    for own in within:
        inside = expr.both(inside, aligned(own).element)
    inside = expr.both(inside, counts.is_real(result.counts, result.shape, (kept[it] for it in ends)))
    return Selection(result, inside, found)


@function()
def take_along_axis(build: Builder, x: Operand, indices: Operand, axis: Operand = -1) -> Value:
    value = as_value(x) if axis is not None else reshape(x, -1)
    axis = axis_of(value, axis or 0)
    index, _ = _checked(build, value, axis, indices)
    if index.rank != value.rank:
        raise SpecError(f"{value} and its indexes {index} must have as many axes; add one as in i[..., None]")
    return gather_along(value, index, axis)

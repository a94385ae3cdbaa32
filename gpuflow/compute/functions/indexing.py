"""``x[...]``, with numbers, slices, integer arrays and windows at an offset from the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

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


def integers(operand: Operand, what: str) -> Value:
    if kind_of(operand) != dtypes.INTEGER:
        is_mask = kind_of(operand) == dtypes.BOOLEAN
        hint = "a mask stands alone, as in x[mask] or x[:, mask]" if is_mask else "convert it with astype"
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
    if item.step is not None and not whole(item.step, "a slice's step"):
        raise SpecError("a slice's step cannot be 0")
    return range(length)[item]


def cut(build: Builder, x: Value, items: list[Operand]) -> Cut | None:
    """For ``x[:found]`` and ``x[:, :found]``."""
    for axis, item in enumerate(items[: min(x.rank, 2)]):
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
            return cut_at(x, axis, length_within(build, item.stop, x.shape[axis], "the end of the slice"))
    return None


def cut_at(x: Value, axis: int, count: Value) -> Cut:
    after = x.rank - axis - 1
    end = reshape(count, (*count.shape, *[1] * (after + 1)))
    value = where(positions(x.shape[axis], after) < end, x, False)
    return Cut(replace(value, counts=counts.smaller(value.counts, {axis - x.rank: end.element})), axis, count)


def _linear(part: Expr) -> dict[Expr | None, int]:
    """An integer as multiples of what it is made from. The number that is added stands under None."""
    if part.op == "constant":
        return {None: part.param}
    if part.op == "cast" and np.can_cast(part.args[0].dtype, part.dtype):
        return _linear(part.args[0])
    if part.op == "call" and part.param == "negative":
        return {key: -factor for key, factor in _linear(part.args[0]).items()}
    if part.op == "call" and part.param in ("add", "subtract", "multiply"):
        left, right = map(_linear, part.args)
        if part.param != "multiply":
            sign = 1 if part.param == "add" else -1
            return {key: left.get(key, 0) + sign * right.get(key, 0) for key in left | right}
        for one, other in ((left, right), (right, left)):
            if list(one) == [None]:
                return {key: factor * one[None] for key, factor in other.items()}
    return {part: 1}


def _window(build: Builder, x: Value, axis: int, item: slice) -> tuple[range, Expr, Expr]:
    """For ``x[i : i + 8]``: the places after its start, that start, and whether it lies inside the axis."""
    bounds = [integers(it, "a slice's bound") for it in (item.start, item.stop) if it is not None]
    if any(it.size != 1 for it in bounds):
        raise SpecError("a slice's bound must be a scalar; for one in each row, use take_along_axis")
    start, stop = (reshape(as_value(it, dtypes.INT64), ()) for it in (bounds[0], bounds[-1]))
    terms, length = _linear((stop - start).element), x.shape[axis]
    width = terms.pop(None, 0)
    if len(bounds) < 2 or any(terms.values()):
        raise SpecError(
            "the length of a slice must be known before the run, as in x[i : i + 8]; "
            "or take x[:found], with no other index"
        )
    if not 0 <= width <= length:
        raise SpecError(f"a slice of length {width} does not fit axis {axis} of {x}")
    step = 1 if item.step is None else whole(item.step, "the step of a slice that starts at a buffer", 1)
    first = where(start < -width, start + length, start)
    inside = (first >= 0) & (first <= length - width)
    build.fail_if(
        apply("invert", inside), start, f"the {width} elements from ", f" are outside axis {axis} of {x}"
    )
    return range(0, width, step), indexes.clamp(first.element, length - width + 1), inside.element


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
    for item in (*items[:gap], *[_ALL] * missing, *items[gap + 1 :]):
        axis = len(sources)
        if item is None:
            lengths.append(1)
            continue
        if isinstance(item, Value | tuple):
            index, own = _checked(build, x, axis, item)
            within.append(own)
        elif isinstance(item, slice) and any(isinstance(it, Value) for it in (item.start, item.stop)):
            steps, offset, fits = _window(build, x, axis, item)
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
            indexes.clamp(source.at(theirs), length)
            if isinstance(source, Value)
            else indexes.affine(
                [(sliced[source.axis], source.places.step), (source.start, 1)], source.places.start
            )
            for source, length in zip(sources, x.shape, strict=True)
        ]

    kept, own_counts = {}, dict(x.counts)
    for axis, source in enumerate(sources):
        if not isinstance(source, Value) and (steps := source.places).step > 0:
            kept[axis] = source.axis + len(joint) * (source.axis >= start)
            if (count := x.counts.get(axis - x.rank)) and len(steps) < x.shape[axis]:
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
    return Selection(result, inside, found)


@function()
def take_along_axis(build: Builder, x: Operand, indices: Operand, axis: Operand = -1) -> Value:
    value = as_value(x) if axis is not None else reshape(x, -1)
    axis = axis_of(value, axis or 0)
    index, _ = _checked(build, value, axis, indices)
    if index.rank != value.rank:
        raise SpecError(f"{value} and its indexes {index} must have as many axes; add one as in i[..., None]")
    return gather_along(value, index, axis)

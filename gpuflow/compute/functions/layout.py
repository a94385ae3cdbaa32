"""Functions that put elements in another order. None of them moves data by itself."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from gpuflow.compute import expr, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import INT32, INT64
from gpuflow.compute.expr import Expr
from gpuflow.compute.functions.elementwise import astype
from gpuflow.compute.functions.table import (
    axes_of,
    axis_of,
    choice,
    function,
    require_ends_kept,
    wholes,
)
from gpuflow.compute.values import Operand, Value, apply, as_value, broadcast, common, positions, spell, where
from gpuflow.errors import SpecError
from gpuflow.tensor import Shape


def changed(items: Sequence[Operand], axis: int, item: Operand) -> tuple[Operand, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def _listed(given: tuple[Operand, ...]) -> Operand:
    """``f(x, 1, 2)`` means ``f(x, (1, 2))``."""
    return given[0] if len(given) == 1 else given


@function(method=True)
def transpose(x: Operand, *axes: Operand) -> Value:
    value = as_value(x)
    order = axes_of(value, _listed(axes)) if axes not in ((), (None,)) else tuple(range(value.rank))[::-1]
    if len(order) != value.rank:
        raise SpecError(f"transpose needs each of the {value.rank} axes of {value} once, not {list(order)}")
    shape = tuple(value.shape[axis] for axis in order)
    places = {axis: order.index(axis) for axis in range(value.rank)}
    return value.view(shape, lambda at: [at[place] for place in places.values()], places)


def moved(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source)
    return transpose(x, tuple(order))


@function(method=True)
def reshape(x: Operand, *shape: Operand) -> Value:
    value = as_value(x)
    wanted = lengths = wholes(_listed(shape), "a length", -1)
    if lengths.count(-1) == 1 and (known := -math.prod(lengths)):
        lengths = changed(lengths, lengths.index(-1), value.size // known)
    if -1 in lengths or math.prod(lengths) != value.size:
        raise SpecError(f"{value} has {value.size} elements, so it cannot take the shape {list(wanted)}")
    kept = _untouched(value.shape, lengths) if value.counts else {}
    return value.view(lengths, lambda at: indexes.unflatten(indexes.flatten(at, lengths), value.shape), kept)


def _untouched(old: Shape, new: Shape) -> dict[int, int]:
    """The new place of each axis that a reshape neither splits nor merges."""
    free, places = dict(enumerate(new)), {}
    for axis, length in enumerate(old):
        before = math.prod(old[:axis])
        for place in [it for it in free if (math.prod(new[:it]), new[it]) == (before, length)][:1]:
            places[axis] = place
            del free[place]
    return places


def merged(x: Value, axes: Shape) -> Value:
    """With these axes as one, the last. That has no count."""
    others = list(x.other_axes(*axes))
    shape = (*(x.shape[axis] for axis in others), math.prod(x.shape[axis] for axis in axes))
    flat = reshape(transpose(x.uncounted(), (*others, *sorted(axes))), shape)
    return flat.with_counts_of(x, {axis: place for place, axis in enumerate(others)})


def with_rank(x: Value, rank: int) -> Value:
    """With axes of length 1 in front."""
    return replace(x, shape=(*[1] * (rank - x.rank), *x.shape))


def along(x: Value, axis: int, length: int, start: int = 0) -> Value:
    """A part of one axis. Beyond its ends, the nearest element is repeated."""

    def source(at: list[Expr]) -> Sequence[Expr]:
        return changed(at, axis, indexes.clamp(indexes.scaled(at[axis], 1, start), x.shape[axis]))

    return x.view(changed(x.shape, axis, length), source, x.other_axes(axis))


def listed_arrays(arrays: Operand, dtype: Operand) -> list[Value]:
    if not isinstance(arrays, tuple) or not arrays:
        raise SpecError(f"a list of arrays is needed, as in [a, b], not {spell(arrays)}")
    if dtype is not None:
        return [astype(array, dtype) for array in arrays]
    shared = common(*arrays)
    return [as_value(array, shared) for array in arrays]


@function()
def concatenate(arrays: Operand, axis: Operand = 0, *, dtype: Operand = None) -> Value:
    parts = listed_arrays(arrays, dtype)
    if axis is None:
        for part in parts:
            require_ends_kept("joining with axis=None", [part], reshape(part, -1))
        parts, axis = [reshape(part, -1) for part in parts], 0
    axis = axis_of(parts[0], axis)
    is_strict = any(axis in part.strict_axes for part in parts)
    return (
        functools.reduce(lambda one, other: followed_by(one, other, axis), parts)
        if is_strict
        else _joined(parts, axis)
    )


def _joined(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    for part in parts:
        if part.rank != first.rank or changed(part.shape, axis, 0) != changed(first.shape, axis, 0):
            raise SpecError(f"{first} and {part} cannot be joined: they may differ only along axis {axis}")
    end = length = sum(part.shape[axis] for part in parts)
    shape: Shape = changed(first.shape, axis, length)
    position, element = indexes.axes(shape)[axis], None
    for part in (part for part in reversed(parts) if part.size):
        own = along(part, axis, length, part.shape[axis] - end).element
        element = own if element is None else expr.select(indexes.below(position, end), own, element)
        end -= part.shape[axis]
    joined = Value(shape, first.dtype, element or first.element)
    for part in parts:
        joined = joined.with_counts_of(part, part.other_axes(axis))
    return joined


def followed_by(first: Value, second: Value, axis: int) -> Value:
    """The second starts where the real part of the first ends."""
    joined = _joined((first, second), axis)
    if axis - first.rank not in {*first.counts, *second.counts}:
        return joined
    place, end = positions(joined.shape[axis], first.rank - axis - 1, INT64), first.real_length(axis)
    source = where(place < end, place, place - end + first.shape[axis])
    return _moved_within(joined, axis, source, end + second.real_length(axis))


def _moved_within(x: Value, axis: int, source: Value, length: Value) -> Value:
    """Each element comes from that place along the axis, which gets that count."""
    place = indexes.clamp(source.element, x.shape[axis])
    element = x.at(changed(indexes.axes(x.shape), axis, place))
    return replace(x, element=element, counts={**x.counts, axis - x.rank: as_value(length, INT32).element})


@function()
def stack(arrays: Operand, axis: Operand = 0, *, dtype: Operand = None) -> Value:
    parts = listed_arrays(arrays, dtype)
    shape, axis = parts[0].shape, axis_of(parts[0], axis, extra=1)
    for part in parts:
        if part.shape != shape:
            raise SpecError(f"{parts[0]} and {part} cannot be stacked: their shapes must be equal")
    return concatenate(tuple(reshape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts), axis)


def wrapped(x: Value, axis: int, length: int, start: int) -> Value:
    def source(at: list[Expr]) -> Sequence[Expr]:
        return changed(at, axis, indexes.divide(indexes.scaled(at[axis], 1, start), x.shape[axis])[1])

    return x.view(changed(x.shape, axis, length), source, x.other_axes(axis))


def _between(x: Value, axis: int, before: int, after: int, fill: Sequence[Operand]) -> tuple[Value, ...]:
    first, last = (
        broadcast(astype(value, x.dtype), changed(x.shape, axis, length))
        for value, length in zip(fill, (before, after), strict=True)
    )
    return first, x, last


def padded(x: Value, axis: int, before: int, after: int, fill: Sequence[Operand] = (0, 0)) -> Value:
    """Round its full size."""
    return _joined(listed_arrays(_between(x, axis, before, after, fill), None), axis)


def _pairs(given: Operand, x: Value, what: str) -> list[tuple[Operand, ...]]:
    """One for each axis, as NumPy broadcasts them."""
    rows = given if isinstance(given, tuple) and all(isinstance(it, tuple) for it in given) else (given,)
    pairs = [row if isinstance(row, tuple) else (row,) for row in rows]
    if len(pairs) not in (1, x.rank) or any(len(pair) not in (1, 2) for pair in pairs):
        raise SpecError(f"{what} needs a number, (before, after), or such a pair for each axis of {x}")
    return [(pair[0], pair[-1]) for pair in pairs] * (x.rank if len(pairs) == 1 else 1)


@function()
def pad(x: Operand, pad_width: Operand, mode: Operand = "constant", *, constant_values: Operand = 0) -> Value:
    value, mode = as_value(x), choice(mode, "mode", ("constant", "edge", "wrap", "reflect", "symmetric"))
    fills = _pairs(constant_values, value, "constant_values")
    for axis, widths in enumerate(_pairs(pad_width, value, "pad_width")):
        before, after = wholes(widths, "a width", 0)
        length = value.shape[axis]
        if not before + after:
            continue
        if mode == "constant":
            value = concatenate(_between(value, axis, before, after, fills[axis]), axis)
        elif not length:
            raise SpecError(f"axis {axis} of {value} is empty, so it can only be padded with a constant")
        elif mode == "edge" or length == 1:
            value = along(value, axis, before + length + after, -before)
        else:
            period = value if mode == "wrap" else _there_and_back(value, axis, int(mode == "reflect"))
            value = wrapped(period, axis, before + length + after, -before)
    return value


def _there_and_back(x: Value, axis: int, skipped: int) -> Value:
    """One period of a mirrored axis."""
    length = x.shape[axis]
    period = 2 * (length - skipped)

    def source(at: list[Expr]) -> Sequence[Expr]:
        within = indexes.clamp(at[axis], length)
        back = indexes.clamp(indexes.scaled(at[axis], 1, skipped - length), period)
        return changed(at, axis, indexes.clamp(indexes.affine([(within, 1), (back, -1)]), length))

    return x.view(changed(x.shape, axis, period), source, x.other_axes(axis))


@function()
def roll(x: Operand, shift: Operand, axis: Operand = None) -> Value:
    value, shifts = as_value(x), wholes(shift, "a shift")
    if axis is None:
        return reshape(roll(reshape(value, value.size), sum(shifts), 0), value.shape)
    axes = [axis_of(value, it) for it in wholes(axis, "an axis")]
    if len(shifts) not in (1, len(axes)):
        raise SpecError(f"roll needs one shift, or one for each of {len(axes)} axes, not {len(shifts)}")
    for own, steps in zip(axes, shifts * len(axes), strict=False):
        if own in value.strict_axes:
            end, place = value.real_length(own), positions(value.shape[own], value.rank - own - 1, INT64)
            value = _moved_within(value, own, apply("remainder", place - steps, end), end)
        else:
            value = wrapped(value, own, value.shape[own], -steps)
    return value


@function()
def len_(build: Builder, x: Operand) -> int | Value:
    if isinstance(x, tuple):
        return len(x)
    if end := (value := as_value(x)).end_of(axis_of(value, 0)):
        return end
    build.hint_at_padding(value, 0, "len")
    return value.shape[0]

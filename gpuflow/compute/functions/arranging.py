"""NumPy's everyday ways to reshape, reorder and repeat."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gpuflow.compute import counts, dtypes, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.functions.indexing import subscript
from gpuflow.compute.functions.layout import (
    along,
    changed,
    concatenate,
    listed_arrays,
    reshape,
    roll,
    transpose,
    with_rank,
    wrapped,
)
from gpuflow.compute.functions.making import eye
from gpuflow.compute.functions.table import (
    axes_of,
    axis_of,
    function,
    integers,
    require_ends_kept,
    whole,
    wholes,
)
from gpuflow.compute.values import Operand, Value, apply, as_value, spell, where
from gpuflow.errors import SpecError


@function(method=True)
@function("flatten", method=True)
def ravel(x: Operand) -> Value:
    return reshape(x, as_value(x).size)


@function(method=True)
def squeeze(x: Operand, axis: Operand = None) -> Value:
    value = as_value(x)
    axes = axes_of(value, axis)
    if axis is not None and any(value.shape[it] != 1 for it in axes):
        raise SpecError(f"only an axis of length 1 can be squeezed out, not {spell(axis)} of {value}")
    left = [own for own, length in enumerate(value.shape) if length != 1 or own not in axes]
    return _with_axes(value, left, list(range(len(left))), len(left))


@function()
def expand_dims(x: Operand, axis: Operand) -> Value:
    value, given = as_value(x), wholes(axis, "an axis")
    if len(new := {axis_of(value, it, len(given)) for it in given}) < len(given):
        raise SpecError(f"{spell(axis)} names an axis twice")
    rank = value.rank + len(new)
    return _with_axes(value, list(range(value.rank)), [it for it in range(rank) if it not in new], rank)


def _with_axes(x: Value, old: list[int], new: list[int], rank: int) -> Value:
    """The others have length 1. A reshape could not tell which of several such axes has the count."""
    shape = tuple(x.shape[old[new.index(it)]] if it in new else 1 for it in range(rank))
    return reshape(x.uncounted(), shape).with_counts_of(x, dict(zip(old, new, strict=True)))


@function(method=True)
def swapaxes(x: Operand, axis1: Operand, axis2: Operand) -> Value:
    value = as_value(x)
    one, other = axis_of(value, axis1), axis_of(value, axis2)
    return transpose(value, changed(changed(range(value.rank), one, other), other, one))


@function()
def moveaxis(x: Operand, source: Operand, destination: Operand) -> Value:
    value = as_value(x)
    old, new = (axes_of(value, wholes(it, "an axis")) for it in (source, destination))
    if len(old) != len(new):
        raise SpecError(f"{len(old)} axes cannot be moved to {len(new)} places")
    order = list(value.other_axes(*old))
    for place, axis in sorted(zip(new, old, strict=True)):
        order.insert(place, axis)
    return transpose(value, tuple(order))


@function()
def flip(build: Builder, x: Operand, axis: Operand = None) -> Operand:
    axes = axes_of(value := as_value(x), axis)
    steps = [slice(None, None, -1 if it in axes else 1) for it in range(value.rank)]
    return subscript(build, value, steps)


def _shift(sign: int) -> Callable[..., Value]:
    def shift(x: Operand, axes: Operand = None) -> Value:
        axes = axes_of(value := as_value(x), axes)
        return roll(value, tuple(sign * (value.shape[it] // 2) for it in axes), axes)

    return shift


function("fftshift")(_shift(1))
function("ifftshift")(_shift(-1))


@function()
def hstack(arrays: Operand, *, dtype: Operand = None) -> Value:
    parts = tuple(with_rank(it, 1) for it in listed_arrays(arrays, dtype))
    return concatenate(parts, int(parts[0].rank > 1))


@function()
def vstack(arrays: Operand, *, dtype: Operand = None) -> Value:
    return concatenate(tuple(with_rank(it, 2) for it in listed_arrays(arrays, dtype)))


@function()
def append(x: Operand, values: Operand, axis: Operand = None) -> Value:
    return concatenate((x, values), axis)


@function()
def tile(x: Operand, reps: Operand) -> Value:
    times = wholes(reps, "a number of repeats", 0)
    value = with_rank(as_value(x), len(times))
    for axis, own in enumerate(times, value.rank - len(times)):
        value = value if own == 1 else wrapped(value, axis, value.shape[axis] * own, 0)
    return value


@function(method=True)
def repeat(x: Operand, repeats: Operand, axis: Operand = None) -> Value:
    value, times = ravel(x) if axis is None else as_value(x), whole(repeats, "the number of repeats", 0)
    axis = axis_of(value, 0 if axis is None else axis)
    if count := value.counts.get(axis - value.rank):
        value = replace(value, counts={**value.counts, axis - value.rank: counts.repeated(count, times)})
    return value.view(
        changed(value.shape, axis, value.shape[axis] * times),
        lambda at: changed(at, axis, indexes.divide(at[axis], times)[0]),
        value.other_axes(),
    )


@function(method=True)
def take(build: Builder, x: Operand, indices: Operand, axis: Operand = None) -> Operand:
    value = ravel(x) if axis is None else as_value(x)
    require_ends_kept("take", [x], value)
    integers(indices, "an index")
    return subscript(build, value, [*[slice(None)] * axis_of(value, 0 if axis is None else axis), indices])


@function()
def diag(x: Operand, k: Operand = 0) -> Value:
    value, k = as_value(x), whole(k, "k")
    down, right = max(-k, 0), max(k, 0)
    if value.rank == 1:
        side = value.size + abs(k)
        line = along(value.uncounted(), 0, side, -right) if value.size else False
        return as_value(where(eye(side, side, k, "bool"), line, as_value(False, value.dtype)))
    if value.rank != 2:
        raise SpecError(f"diag needs a vector or a matrix, not {value}")
    length = max(min(value.shape[0] - down, value.shape[1] - right), 0)
    return value.view((length,), lambda at: [indexes.scaled(at[0], 1, it) for it in (down, right)])


@function()
def unravel_index(build: Builder, indices: Operand, shape: Operand) -> tuple[Value, ...]:
    place, lengths = integers(indices, "an index"), wholes(shape, "a length", 1)
    outside = (place < 0) | (place >= math.prod(lengths))
    build.fail_if(outside, place, "the index ", f" is outside the shape {list(lengths)}")
    place = as_value(place, dtypes.INT64)
    return tuple(
        apply("remainder", place // math.prod(lengths[axis + 1 :]), length)
        for axis, length in enumerate(lengths)
    )

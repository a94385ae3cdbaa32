"""Functions of neighbouring elements, as in NumPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

from gpuflow.compute import counts, dtypes, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import BOOL, Expr
from gpuflow.compute.functions.elementwise import as_inexact
from gpuflow.compute.functions.indexing import gather_along
from gpuflow.compute.functions.layout import (
    along,
    changed,
    followed_by,
    moved,
    padded,
    reshape,
    with_rank,
)
from gpuflow.compute.functions.reductions import reduced, require_order
from gpuflow.compute.functions.scans import running
from gpuflow.compute.functions.table import axis_of, choice, function, whole, wholes
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    common,
    joint_shape,
    positions,
    where,
)
from gpuflow.errors import SpecError, counted

#: So many products of a window are written out.
UNROLLED_TAPS = 32
#: With fewer results, threads share a window.
_ENOUGH_RESULTS = 2**14
_MOST_DIFFERENCES = 64


def recounted(x: Value, source: Value, axis: int, by: int) -> Value:
    """With the count that the source has along the axis, longer or shorter by so much. They end alike."""
    count = source.counts.get(axis := axis - source.rank)
    return replace(x, counts={**x.counts, axis: counts.changed(count, by)}) if count else x


def windows_of(x: Value, lengths: Sequence[int], axes: Sequence[int]) -> Value:
    """With a new last axis for each of those."""
    for length, axis in zip(lengths, axes, strict=True):
        if length > x.shape[axis]:
            raise SpecError(f"a window of {length} does not fit axis {axis} of {x}")

        def source(at: list[Expr], axis: int = axis) -> Sequence[Expr]:
            return changed(at[:-1], axis, indexes.affine([(at[axis], 1), (at[-1], 1)]))

        shape = (*changed(x.shape, axis, x.shape[axis] - length + 1), length)
        x = recounted(x, x, axis, 1 - length).view(shape, source, x.other_axes())
    return x


@function()
def sliding_window_view(x: Operand, window_shape: Operand, axis: Operand = None) -> Value:
    value, lengths = as_value(x), wholes(window_shape, "a window's length", 1)
    axes = range(value.rank) if axis is None else [axis_of(value, it) for it in wholes(axis, "an axis")]
    if len(lengths) != len(axes):
        raise SpecError(
            f"{len(axes)} axes of {value} need as many lengths, not {len(lengths)}; name the axis"
        )
    return windows_of(value, lengths, axes)


def weighted_sums(build: Builder, windows: Value, weights: Value) -> Value:
    """Along the last axis, which is then gone. Neither has a count there."""
    shape, weights = joint_shape(windows, weights), with_rank(weights, windows.rank)
    windows = with_rank(windows, len(shape))
    last, taps = len(shape) - 1, shape[-1]

    def product(tap: Operand) -> Value:
        place = with_rank(as_value(tap), len(shape))
        return gather_along(windows, place, last) * gather_along(weights, place, last)

    if taps <= UNROLLED_TAPS:
        total = functools.reduce(Value.__add__, map(product, range(taps)))
    elif math.prod(shape[:-1]) >= _ENOUGH_RESULTS:
        total = build.loop("add", taps, taps, product)
    else:
        total = reduced(build, "add", windows * weights, (last,))
    return reshape(total.uncounted(), shape[:-1])


def _operands(a: Operand, v: Operand) -> tuple[Value, Value]:
    dtype = common(a, v)
    one, other = (with_rank(as_value(it, dtype), 1) for it in (a, v))
    if not (one.shape[-1] and other.shape[-1]):
        raise SpecError(f"neither array may be empty, but they are {one} and {other}")
    return one, other


def backwards(x: Value) -> Value:
    """Along the last axis, which then has no count."""
    last = x.rank - 1
    return x.view(
        x.shape, lambda at: changed(at, last, indexes.scaled(at[-1], -1, x.shape[-1] - 1)), x.other_axes(last)
    )


def convolved(build: Builder, a: Value, v: Value, start: int, length: int) -> Value:
    """A part of the full convolution along the last axis, which has no count."""
    a, v = (it.zero_padded(it.rank - 1) for it in sorted((a, v), key=lambda it: -it.shape[-1]))
    last, taps = a.rank - 1, v.shape[-1]
    wide = along(padded(a, last, taps - 1, taps - 1), last, length + taps - 1, start)
    weights = build.keep(backwards(v).uncounted())
    windows = windows_of(build.keep(wide.uncounted()), [taps], [last])
    result = weighted_sums(build, windows, reshape(weights, (*v.shape[:-1], 1, taps)))
    for side in (a, v):
        result = result.with_counts_of(
            side, {it: it + result.rank - side.rank for it in range(side.rank - 1)}
        )
    return result


def _in_mode(build: Builder, a: Value, v: Value, mode: Operand, late: bool = False) -> Value:
    """``late``: where the middle part cannot lie evenly, it starts one later."""
    short, long = sorted((v, a), key=lambda it: it.shape[-1])
    mode, taps = choice(mode, "mode", ("full", "same", "valid")), short.shape[-1]
    if -1 in short.counts:
        raise SpecError(
            f"the shorter array, {short}, is the filter, and cannot have a count along its last axis"
        )
    if long.rank - 1 in long.strict_axes:
        least = 1 if mode == "full" else taps
        problem = f"with mode '{mode}', the array must have at least {counted(least, 'element')}"
        build.require(long.real_length(long.rank - 1) >= least, problem)
    start, more = {"full": (0, taps - 1), "same": ((taps - 1 + late) // 2, 0), "valid": (taps - 1, 1 - taps)}[
        mode
    ]
    return recounted(convolved(build, a, v, start, long.shape[-1] + more), long, long.rank - 1, more)


@function()
def convolve(build: Builder, a: Operand, v: Operand, mode: Operand = "full") -> Value:
    return _in_mode(build, *_operands(a, v), mode)


@function()
def correlate(build: Builder, a: Operand, v: Operand, mode: Operand = "valid") -> Value:
    one, other = _operands(a, v)
    if -1 in other.counts:
        raise SpecError(f"the second array, {other}, cannot have a count along its last axis")
    other = backwards(other if other.dtype == BOOL else apply("conjugate", other))
    return _in_mode(build, one, other, mode, late=other.shape[-1] > one.shape[-1])


@function()
def diff(
    build: Builder,
    x: Operand,
    n: Operand = 1,
    axis: Operand = -1,
    prepend: Operand = None,
    append: Operand = None,
) -> Value:
    value, times = as_value(x), whole(n, "n", 0)
    axis = axis_of(value, axis)
    if times > _MOST_DIFFERENCES:
        raise SpecError(f"n is limited to {_MOST_DIFFERENCES}")
    for end, step in ((prepend, -1), (append, 1)) if times else ():
        if end is not None:
            own = as_value(end, common(value, end))
            own = own if own.rank else broadcast(own, changed(value.shape, axis, 1))
            first, second = (as_value(value, own.dtype), own)[::step]
            value = followed_by(first, second, axis)
    for _ in range(min(times, value.shape[axis])):
        later, earlier = (along(value, axis, value.shape[axis] - 1, at) for at in (1, 0))
        change = apply("not_equal" if value.dtype == BOOL else "subtract", later, earlier)
        value = build.bounded(recounted(change, value, axis, -1))
    return value


@function()
def unwrap(
    build: Builder, p: Operand, discont: Operand = None, axis: Operand = -1, *, period: Operand = 2 * math.pi
) -> Value:
    require_order(given := as_value(p), ())
    is_whole = dtypes.kind(common(given, period)) < dtypes.FLOAT
    value = moved(given if is_whole else as_inexact(given), axis := axis_of(given, axis), -1)
    if value.shape[-1] < 2:
        return moved(value, -1, axis)
    value, last = build.keep(value), value.rank - 1
    half = apply("floor_divide" if is_whole else "divide", period, 2)
    step = value - along(value, last, value.shape[-1], -1)
    least = apply("remainder", step + half, period) - half
    is_tie = apply("equal", least, apply("negative", half)) & (step > 0)
    least = where(
        is_tie & (apply("equal", apply("remainder", period, 2), 0) if is_whole else True), half, least
    )
    is_small = apply("absolute", step) < (apply("divide", period, 2) if discont is None else discont)
    turns = where(is_small | (positions(value.shape[-1]) < 1), 0, least - step).uncounted()
    if is_whole:
        return moved(value + running(build, turns), -1, axis)
    wide = dtypes.FLOAT64  # a long sum of float32 would drift
    return moved(
        as_value(as_value(value, wide) + running(build, as_value(turns, wide)), value.dtype), -1, axis
    )

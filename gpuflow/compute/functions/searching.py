"""Places in a rising array, and values between its points."""

from __future__ import annotations

from gpuflow.compute import dtypes
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import INT32, INT64
from gpuflow.compute.functions.indexing import gather, gather_along
from gpuflow.compute.functions.layout import along, with_rank
from gpuflow.compute.functions.reductions import require_order
from gpuflow.compute.functions.table import choice, function
from gpuflow.compute.values import Operand, Value, apply, as_value, broadcast, joint_shape, positions, where
from gpuflow.errors import SpecError


def require_rising(build: Builder, x: Value, what: str) -> None:
    """Along the last axis. Neighbours may be equal."""
    last, steps = x.rank - 1, x.shape[-1] - 1
    falls = along(x, last, steps) > along(x, last, steps, 1)
    later = positions(steps) + 1
    build.fail_if(
        falls & (later < x.real_length(last)), later, f"{what} must rise, but fall at index ", ". Sort them"
    )


def _look_up(table: Value, index: Value) -> Value:
    """In its only row, or in that which goes with each row of the index."""
    if table.rank == 1:
        return gather(table.uncounted(), [index])
    return gather_along(with_rank(table.uncounted(), index.rank), index.uncounted(), index.rank - 1)


def _shaped_for(table: Value, x: Value) -> Value:
    if not table.rank:
        raise SpecError(f"an array is needed to search in, not {table}")
    require_order(table, ())
    require_order(x, ())
    if table.rank == 1:
        return x
    rows = along(table.uncounted(), table.rank - 1, 1)
    return broadcast(x, joint_shape(rows, x)).with_counts_of(table, _leading(table, max(x.rank, table.rank)))


def _leading(table: Value, rank: int) -> dict[int, int]:
    return {axis: axis + rank - table.rank for axis in range(table.rank - 1)}


def places_among(build: Builder, table: Value, x: Value, side: str) -> Value:
    """A binary search along the last axis, with NaN as the largest. Both should be cheap to read again."""
    x, length = _shaped_for(table, x), table.shape[-1]
    dtype = INT32 if length < 2**30 else INT64
    place, end = broadcast(as_value(0, dtype), x.shape), as_value(table.real_length(table.rank - 1), dtype)
    for bit in reversed(range(length.bit_length())):
        own = _look_up(table, place + ((1 << bit) - 1))
        is_past = _precedes(own, x) if side == "left" else apply("invert", _precedes(x, own))
        place = build.bounded(where(is_past & (place + (1 << bit) <= end), place + (1 << bit), place))
    return Value(x.shape, dtype, place.element, x.counts)


def _precedes(one: Value, other: Value) -> Value:
    if dtypes.kind(one.dtype) < dtypes.FLOAT > dtypes.kind(other.dtype):
        return one < other
    return as_value(apply("invert", (one >= other) | apply("isnan", one)))


@function()
def searchsorted(build: Builder, a: Operand, v: Operand, side: Operand = "left") -> Value:
    table, side = build.keep(as_value(a)), choice(side, "side", ("left", "right"))
    return as_value(places_among(build, table, build.keep(as_value(v)), side), INT64)


@function()
def interp(
    build: Builder, x: Operand, xp: Operand, fp: Operand, left: Operand = None, right: Operand = None
) -> Value:
    given, points, heights = map(as_value, (x, xp, fp))
    if not (points.rank and heights.rank) or heights.shape[-1] != points.shape[-1] or not points.shape[-1]:
        raise SpecError(
            f"xp and fp need a last axis of one length, which is not 0; they are {points} and {heights}"
        )
    require_order(given, ())
    build.require_equal_lengths(points, heights)
    if points.rank - 1 in points.strict_axes:
        build.require(points.real_length(points.rank - 1) > 0, "interp has no points xp")
    weak = dtypes.DEFAULTS[dtypes.FLOAT]
    dtype = dtypes.DEFAULTS[max(dtypes.kind(heights.dtype), dtypes.FLOAT)]
    if -1 in heights.counts:
        points = broadcast(points, joint_shape(points, heights)).with_counts_of(
            heights, _all(heights, points)
        )
    given, points, heights = map(
        build.keep, (_shaped_for(heights if dtype == weak else points, given), points, heights)
    )
    require_rising(build, points, "the points xp")
    given, points, heights = as_value(given, weak), as_value(points, weak), as_value(heights, dtype)
    last = points.real_length(points.rank - 1) - 1
    last = last if points.rank > 1 else Value((), last.dtype, last.element)
    place = build.keep(places_among(build, points, given, "right")) - 1
    (x0, x1), (y0, y1) = ([_look_up(it, place + step) for step in (0, 1)] for it in (points, heights))
    slope = (y1 - y0) / (x1 - x0)
    line = slope * (given - x0) + y0
    line = where(apply("isnan", line), where(apply("equal", y0, y1), y0, slope * (given - x1) + y1), line)
    line = where(apply("equal", given, x0), y0, where(place < last, line, y0 if right is None else right))
    line = where(place < 0, y0 if left is None else left, line)
    result = as_value(where(apply("isnan", given), given, line), dtype)
    is_chosen = any(dtypes.is_double(as_value(it).dtype) for it in (x, xp, fp))
    return Value(result.shape, dtypes.bare(dtype) if is_chosen else dtype, result.element, place.counts)


def _all(source: Value, other: Value) -> dict[int, int]:
    return {axis: axis + max(other.rank - source.rank, 0) for axis in range(source.rank)}

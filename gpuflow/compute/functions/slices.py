"""Slices whose bounds, or whose axis's length, come from the data."""

from __future__ import annotations

import numpy as np

from gpuflow.compute import counts, dtypes, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import Expr
from gpuflow.compute.functions.layout import reshape
from gpuflow.compute.functions.table import integers, whole
from gpuflow.compute.values import (
    Length,
    Operand,
    Value,
    apply,
    as_value,
    where,
)
from gpuflow.errors import SpecError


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


def step_of(item: slice) -> int:
    if not (step := 1 if item.step is None else whole(item.step, "a slice's step")):
        raise SpecError("a slice's step cannot be 0")
    return step


def is_plain(item: slice, length: int) -> bool:
    """It takes the same places from any array that is long enough."""
    bounds = all(it is None or (type(it) is int and 0 <= it <= length) for it in (item.start, item.stop))
    return bounds and step_of(item) > 0


def up_to(end: Length, item: slice) -> tuple[range, Expr, Expr]:
    """A slice of a strict axis, as Python takes it: the places after its start, that start, and the count."""
    step = step_of(item)
    low, high = (as_value(0), end) if step > 0 else (as_value(-1), end - 1)
    given = [None if it is None else _scalar_bound(it) for it in (item.start, item.stop)]
    start, stop = (
        apply("minimum", apply("maximum", where(it < 0, it + end, it), low), high) if it else default
        for it, default in zip(given, (low, high) if step > 0 else (high, low), strict=True)
    )
    count = apply("maximum", (stop - start + (step - 1 if step > 0 else step + 1)) // step, 0)
    if not any(isinstance(it, Value) for it in (item.start, item.stop)):
        lengths = end.room, *(abs(it) + more for it in (item.start, item.stop) if it for more in (0, 1))
        room = max(len(range(min(it, end.room))[item]) for it in lengths)
    else:
        room = len(range(0, end.room, abs(step)))
    own = counts.strict(as_value(count, dtypes.INT32).element)
    return range(0, room * step, step), indexes.clamp(start.element, end.room), own


def _scalar_bound(bound: Operand) -> Value:
    if (own := integers(bound, "a slice's bound")).size != 1:
        raise SpecError("a slice's bound must be a scalar; for one in each row, use take_along_axis")
    return reshape(as_value(own, dtypes.INT64), ())


def window(build: Builder, x: Value, axis: int, item: slice) -> tuple[range, Expr, Expr]:
    """For ``x[i : i + 8]``: the places after its start, that start, and whether it lies inside the axis."""
    bounds = [_scalar_bound(it) for it in (item.start, item.stop) if it is not None]
    start, stop = bounds[0], bounds[-1]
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


def counts_from_the_end(item: Operand) -> bool:
    numbers = (item.start, item.stop, item.step) if isinstance(item, slice) else (item,)
    return any(type(it) is int and it < 0 for it in numbers)

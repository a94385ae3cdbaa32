"""Arrays that are made from numbers, or after the pattern of another."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gpuflow.compute import dtypes, values
from gpuflow.compute.functions.elementwise import astype
from gpuflow.compute.functions.layout import changed, reshape, stack
from gpuflow.compute.functions.table import choice, dtype_of, function, number, whole, wholes
from gpuflow.compute.values import Operand, Value, apply, as_value, broadcast, common, positions, spell, where
from gpuflow.errors import SpecError
from gpuflow.spec import limits
from gpuflow.tensor import DType, Shape

_WEAK = dtypes.DEFAULTS[dtypes.FLOAT]
_PRESET = dtypes.marked(dtypes.FLOAT32, "preset")


@function()
def array(x: Operand, dtype: Operand = None) -> Value:
    if not any(isinstance(it, Value) for it in values.leaves(x)):
        return as_value(x) if dtype is None else astype(x, dtype)
    return _nested(x, common(*values.leaves(x)) if dtype is None else dtype_of(dtype))


def _nested(x: Operand, dtype: DType) -> Value:
    return stack(tuple(_nested(it, dtype) for it in x)) if isinstance(x, tuple) else astype(x, dtype)


@function()
def full(shape: Operand, fill_value: Operand, dtype: Operand = None) -> Value:
    return broadcast(array(fill_value, dtype), wholes(shape, "a length", 0))


@function()
def zeros(shape: Operand, dtype: Operand = None) -> Value:
    return full(shape, False, _PRESET if dtype is None else dtype)


@function()
def ones(shape: Operand, dtype: Operand = None) -> Value:
    return full(shape, True, _PRESET if dtype is None else dtype)


@function()
def full_like(x: Operand, fill_value: Operand, dtype: Operand = None) -> Value:
    like = as_value(x)
    filled = full(like.shape, fill_value, like.dtype if dtype is None else dtype)
    return replace(filled, counts=values.joint_counts(like.shape, like, filled))


function("zeros_like")(lambda x, dtype=None: full_like(x, False, dtype))
function("ones_like")(lambda x, dtype=None: full_like(x, True, dtype))


@function()
def eye(N: Operand, M: Operand = None, k: Operand = 0, dtype: Operand = None) -> Value:
    rows = positions(whole(N, "N", 0), 1, dtypes.INT64)
    columns = positions(whole(N if M is None else M, "M", 0), 0, dtypes.INT64)
    return astype(apply("equal", columns - rows, whole(k, "k")), _WEAK if dtype is None else dtype)


@function()
def meshgrid(*axes: Operand, indexing: Operand = "xy", sparse: Operand = False) -> tuple[Value, ...]:
    places = list(range(len(axes)))
    if choice(indexing, "indexing", ("xy", "ij")) == "xy":
        places[:2] = places[1::-1]
    lines = [
        reshape(line, changed([1] * len(axes), place, as_value(line).size))
        for line, place in zip(axes, places, strict=True)
    ]
    if number(sparse, "sparse") or not lines:
        return tuple(lines)
    shape = values.joint_shape(*lines)
    return tuple(Value(shape, it.dtype, it.element, values.joint_counts(shape, *lines)) for it in lines)


@function()
def arange(start: Operand, stop: Operand = None, step: Operand = 1, dtype: Operand = None) -> Value:
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [number(it, "a bound of arange") for it in (start, stop, step)]
    if not step or not all(abs(it) < 2**63 for it in (*bounds, (stop - start) / step)):
        raise SpecError("arange needs finite bounds, and a step that is not 0")
    dtype = common(0, *bounds) if dtype is None else dtype_of(dtype)
    if common(*bounds).kind == "f":  # with all their digits, and rounded once
        length, exact = math.ceil((stop - start) / step), dtypes.FLOAT64
    else:
        length, exact = -((start - stop) // step), dtypes.INT64
    counted = positions(max(length, 0), dtype=exact)
    return astype(counted if (start, step) == (0, 1) else counted * step + start, dtype)


@function()
def range_(*bounds: Operand) -> Shape:
    if not 1 <= len(bounds) <= 3 or bounds[2:] == (0,):
        raise SpecError("range takes 1 to 3 arguments, with a step that is not 0")
    if (numbers := range(*wholes(bounds, "a bound of range")))[limits.LIST_ITEMS :]:
        raise SpecError(f"a list is limited to {limits.LIST_ITEMS:,} items; use arange")
    return tuple(numbers)


@function()
def linspace(
    start: Operand, stop: Operand, num: Operand = 50, endpoint: Operand = True, *, dtype: Operand = None
) -> Value:
    first, last = (as_value(it, dtypes.promote([common(start, stop)], dtypes.FLOAT)) for it in (start, stop))
    count, is_closed = whole(num, "num", 0), bool(number(endpoint, "endpoint"))
    places = positions(count, len(values.joint_shape(first, last)), dtypes.INT64)
    line = as_value(places, _WEAK) * ((last - first) / max(count - is_closed, 1)) + first
    if is_closed and count > 1:
        line = where(places < count - 1, line, last)
    if dtype is None:
        return line
    return astype(apply("floor", line) if dtypes.kind(dtype_of(dtype)) == dtypes.INTEGER else line, dtype)


def _raised_cosine(level: float, swing: float) -> Callable[..., Value]:
    def window(M: Operand) -> Value:
        if (length := max(whole(M, "M"), 0)) <= 1:
            return ones(length, _WEAK)
        return as_value(level + swing * apply("cos", math.pi * arange(1 - length, length, 2) / (length - 1)))

    return window


function("hanning")(_raised_cosine(0.5, 0.5))
function("hamming")(_raised_cosine(0.54, 0.46))


def _frequencies(bins: Value, n: int, spacing: Operand) -> Value:
    if spacing == 0:
        raise SpecError(f"the spacing of the samples cannot be {spell(spacing)}")
    return as_value(bins * apply("divide", 1.0, apply("multiply", float(n), spacing)))


@function()
def fftfreq(n: Operand, d: Operand = 1.0) -> Value:
    bins = arange(n := whole(n, "n", 1))
    return _frequencies(where(bins < (n + 1) // 2, bins, bins - n), n, d)


@function()
def rfftfreq(n: Operand, d: Operand = 1.0) -> Value:
    return _frequencies(arange(whole(n, "n", 1) // 2 + 1), n, d)

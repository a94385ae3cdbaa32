"""Random numbers, by NumPy's names. ``draws.py`` says what they follow from."""

from __future__ import annotations

import dataclasses
import math

import ml_dtypes
import numpy as np

from gpuflow.compute import dtypes, expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import FLOAT32, FLOAT64, INT64, UINT64
from gpuflow.compute.functions.indexing import gather, gather_along
from gpuflow.compute.functions.layout import along, reshape
from gpuflow.compute.functions.order import sorted_rows
from gpuflow.compute.functions.reductions import reduced, require_order, shaped
from gpuflow.compute.functions.scans import running
from gpuflow.compute.functions.searching import places_among
from gpuflow.compute.functions.selection import topk
from gpuflow.compute.functions.table import axis_of, call, dtype_of, function, integers, number, whole, wholes
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    joint_shape,
    leaves,
    spell,
    where,
)
from gpuflow.errors import SpecError
from gpuflow.tensor import DType, Shape


def _drawn(build: Builder, name: str, shape: Shape, dtype: DType) -> Value:
    """By a function of ``random.cu``, from as many bits as the dtype has."""
    if not math.prod(shape):
        return broadcast(as_value(0, dtype), shape)
    inner = dtypes.computing(dtype)
    block, lane = build.random_blocks(shape, expr.BLOCK.itemsize // inner.itemsize)
    return Value(shape, dtype, expr.call(f"random::{name}", inner, block, lane))


def _shape(size: Operand, *settings: Operand) -> Shape:
    given = [as_value(it) for it in settings]
    shape = joint_shape(*given, as_value(0)) if size is None else wholes(size, "a length", 0)
    for setting in given:
        require_order(broadcast(setting, shape), ())
    return shape


def _float(dtype: Operand) -> DType:
    if dtypes.kind(own := FLOAT32 if dtype is None else dtype_of(dtype)) != dtypes.FLOAT:
        raise SpecError(f"the dtype must be a float, not {own.name}")
    return own


def _require(build: Builder, holds: Operand, problem: str) -> None:
    if isinstance(holds, Value):
        build.require(holds, problem)
    elif not all(leaves(holds)):
        raise SpecError(problem)


@function("random.random")
def random(build: Builder, size: Operand = None, dtype: Operand = None) -> Value:
    digits = ml_dtypes.finfo(dtype := _float(dtype)).nmant + 1  # with more, one could be rounded up to 1
    return _drawn(build, f"uniform<{dtypes.computing(dtype).name}, {digits}>", _shape(size), dtype)


@function("random.uniform")
def uniform(
    build: Builder, low: Operand = 0.0, high: Operand = 1.0, size: Operand = None, *, dtype: Operand = None
) -> Value:
    shares = random(build, _shape(size, low, high), dtype)
    return as_value(shares * apply("subtract", high, low) + low, shares.dtype)


@function("random.standard_normal")
def standard_normal(build: Builder, size: Operand = None, dtype: Operand = None) -> Value:
    dtype = _float(dtype)
    return _drawn(build, f"normal<{dtypes.computing(dtype).name}>", _shape(size), dtype)


@function("random.normal")
def normal(
    build: Builder, loc: Operand = 0.0, scale: Operand = 1.0, size: Operand = None, *, dtype: Operand = None
) -> Value:
    drawn = standard_normal(build, _shape(size, loc, scale), dtype)
    _require(build, apply("invert", apply("less", scale, 0)), "the scale cannot be negative")
    return as_value(drawn * scale + loc, drawn.dtype)


def _below(build: Builder, bound: Operand, shape: Shape) -> Value:
    bounds = broadcast(as_value(bound, UINT64), shape)
    if not bounds.size:
        return bounds
    block, _ = build.random_blocks(shape, 1)
    return dataclasses.replace(bounds, element=expr.call("random::below", UINT64, block, bounds.element))


@function("random.randint")
def randint(
    build: Builder, low: Operand, high: Operand = None, size: Operand = None, dtype: Operand = None
) -> Value:
    low, high = (0, low) if high is None else (low, high)
    if dtypes.kind(dtype := INT64 if dtype is None else dtype_of(dtype)) > dtypes.INTEGER:
        raise SpecError(f"the dtype must be an integer, not {dtype.name}")
    least, most = (int(dtypes.extreme(dtype, it)) for it in (False, True))
    problem = f"randint needs low < high, with all between them in the range of {dtype.name}"
    span: Operand
    if type(low) is int and type(high) is int:
        _require(build, least <= low < high <= most + 1, problem)
        start, span, shape = as_value(low % 2**64, UINT64), (high - low) % 2**64, _shape(size)
    else:
        low, high = (integers(it, "a bound of randint") for it in (low, high))
        _require(build, (low >= least) & (low < high) & (high <= most + 1), problem)
        start, shape = as_value(low, UINT64), _shape(size, low, high)
        span = as_value(high, UINT64) - start
    return as_value(_below(build, span, shape) + start, dtype)


@function("random.choice")
def choice(
    build: Builder, a: Operand, size: Operand = None, replace: Operand = True, p: Operand = None
) -> Value:
    pool = None if isinstance(a, int) else as_value(a)
    if pool and pool.rank != 1:
        raise SpecError(
            f"choice takes a number or a list, not {pool}; draw indexes, as in x[random.choice(len(x), 5)]"
        )
    length, shape = whole(pool.size if pool else a, "the number of things to choose from", 1), _shape(size)
    if pool and pool.counts:
        _require(
            build,
            pool.real_length(0) >= (1 if replace else math.prod(shape[build.drawn_rows :])),
            "there is too little to choose from",
        )
    if number(replace, "replace") and p is None:
        places = _below(build, reshape(pool.real_length(0), ()) if pool else length, shape)
    else:
        rows = shape[: build.drawn_rows]
        weights = _weights(build, p, pool, rows, length)
        flat = (*rows, math.prod(shape[len(rows) :]))
        if replace:
            places = _with_replacement(build, weights, flat)
        else:
            places = _without_replacement(build, weights, flat, is_weighted=p is not None)
        places = reshape(places, shape)
    return gather(pool.uncounted(), [places]) if pool else as_value(places, INT64)


def _weights(build: Builder, p: Operand, pool: Value | None, rows: Shape, length: int) -> Value:
    """With zeros past a count."""
    given = broadcast(as_value(1.0), (length,)) if p is None else as_value(p)
    if given.shape not in ((length,), (*rows, length)):
        raise SpecError(f"p needs a probability for each of {length} things, not {spell(p)}")
    require_order(given, ())
    weights = as_value(given.with_counts_of(pool, {0: given.rank - 1}) if pool else given, FLOAT64)
    weights = weights.zero_padded(weights.rank - 1)
    if p is not None:
        weights = build.keep(weights)
        total = reduced(build, "add", where(weights >= 0, weights, math.nan), (weights.rank - 1,))
        tolerance = 1e-2 if dtypes.is_narrow(given.dtype) else math.sqrt(np.finfo(FLOAT32).eps)
        _require(
            build,
            apply("absolute", total - 1) <= tolerance,
            "the probabilities must add up to 1, and none be negative",
        )
    return weights.uncounted()


def _with_replacement(build: Builder, weights: Value, shape: Shape) -> Value:
    # Whole numbers, whose running sums never fall, and stand still at a weight of 0.
    ends = build.keep(running(build, as_value(weights * 2.0**62, UINT64)))
    total = along(ends, ends.rank - 1, 1, ends.shape[-1] - 1)
    return places_among(build, ends, build.keep(_below(build, total, shape)), "right")


def _without_replacement(build: Builder, weights: Value, shape: Shape, is_weighted: bool) -> Value:
    """A race of exponential times, in the order of arrival."""
    (*rows, wanted), length = shape, weights.shape[-1]
    problem = f"without replacement, {wanted} cannot be chosen from so few"
    _require(build, wanted <= length, problem)
    if is_weighted:
        _require(build, call(build, "sum", [weights > 0, -1], {}) >= wanted, f"{problem} whose p is not 0")
    times = _drawn(build, "waited<float64>", (*rows, length), FLOAT64) / weights
    return along(sorted_rows(build, times, gives_places=True), len(rows), wanted)


@function()
def sample(build: Builder, logits: Operand, temperature: Operand = 1, top_k: Operand = None) -> Value:
    value, order = as_value(logits), None
    require_order(value, (last := axis_of(value, -1),))
    broadcast(as_value(temperature), value.shape)
    _require(build, apply("greater_equal", temperature, 0), "the temperature cannot be negative")
    value = as_value(value, FLOAT32 if value.element.dtype.itemsize <= 4 else FLOAT64)
    is_drawn = isinstance(temperature, Value | tuple) or bool(temperature)
    if is_drawn and top_k is not None and whole(top_k, "top_k", 1) < value.shape[-1]:
        value, order = topk(build, value, top_k)
    highest = reduced(build, "maximum", value, (last,), value.real_part([last]))
    if is_drawn:
        noise = _drawn(build, "gumbel", value.shape, FLOAT32) * temperature
        # From the highest, so that large logits do not round the noise away.
        value = build.keep(where(apply("equal", value, highest), 0, value - highest) + noise)
    _require(build, highest > -math.inf, "sample needs logits with no NaN, of which one is above -inf")
    place = call(build, "argmax", [value, -1], {"keepdims": True})
    return as_value(shaped(gather_along(order, place, last) if order else place, (last,), False), INT64)

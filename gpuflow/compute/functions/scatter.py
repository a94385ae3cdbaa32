"""Writes through index arrays, and what is added up by them. Results do not depend on the threads' order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuflow.compute import dtypes, expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import FLOAT64, INT64, UINT32, UINT64
from gpuflow.compute.expr import BOOL, Expr
from gpuflow.compute.functions.elementwise import imag, real
from gpuflow.compute.functions.indexing import Selection, gather, gather_along, names_each_once
from gpuflow.compute.functions.layout import along, moved, reshape, with_rank
from gpuflow.compute.functions.making import zeros
from gpuflow.compute.functions.reductions import keys_of, neutral, power_of_two, reduced, turned, widened
from gpuflow.compute.functions.table import axis_of, function, integers
from gpuflow.compute.stages import Scatter
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    called,
    joint_shape,
    positions,
    stored,
    where,
)
from gpuflow.errors import SpecError
from gpuflow.tensor import DType, Shape

#: Gives the element of an array that each value goes to.
Places = Callable[[Value], Value]
#: A sum of floats keeps so many binary digits more than its dtype has, below its largest term.
_SPARE_DIGITS = 6
#: About so many elements of a segment go to a thread.
_TURNS = 16


def _unsigned(most: int) -> DType:
    return UINT32 if most < 2**32 else UINT64


def _tally(build: Builder, how: Scatter, shape: Shape, places: Places, values: Value, taken: Value) -> Value:
    """Of unsigned integers, from zero."""
    tally = stored(build.copy(zeros(shape, values.dtype)))
    build.store(places(tally), values, taken.element, how)
    return tally


def counted_in(build: Builder, shape: Shape, places: Places, taken: Value) -> Value:
    """How often each element of that shape is named, where ``taken`` holds."""
    return as_value(_tally(build, "add", shape, places, as_value(1, _unsigned(taken.size)), taken), INT64)


def combined_in(
    build: Builder, name: str, shape: Shape, places: Places, values: Value, taken: Value
) -> Value:
    """The values that go to each element of that shape, combined by a ufunc. ``taken`` has their full shape.

    Sums are 64 bits wide, and as exact as the values' dtype asks for.
    """
    values = values.uncounted()
    if not (taken.size and math.prod(shape)):
        return broadcast(as_value(neutral(name, values.dtype), values.dtype), shape)
    if name == "minimum":
        return turned(combined_in(build, "maximum", shape, places, turned(values), taken))
    if name == "maximum":
        dtype = values.element.dtype
        highest = _tally(build, "maximum", shape, places, keys_of(values), taken)
        return as_value(called(f"tally::of_key<{dtype.name}>", dtype, highest), values.dtype)
    if values.dtype.kind == "c":
        one, other = (combined_in(build, name, shape, places, it(values), taken) for it in (real, imag))
        return called("joined", dtypes.DEFAULTS[dtypes.COMPLEX], one, other)
    if dtypes.kind(values.dtype) < dtypes.FLOAT:
        return as_value(_tally(build, "add", shape, places, as_value(values, UINT64), taken), INT64)
    values = build.keep(values)
    top = _tally(build, "maximum", shape, places, called("tally::exponent", UINT32, values), taken)
    bits, digits = 62 - taken.size.bit_length(), np.finfo(values.element.dtype).nmant + 1 + _SPARE_DIGITS
    parts = (
        called(f"tally::fixed<{bits}, {it}>", UINT64, values, places(top)) for it in range(-(-digits // bits))
    )
    sums = [_tally(build, "add", shape, places, it, taken) for it in parts]
    return called(f"tally::total<{bits}>", dtypes.DEFAULTS[dtypes.FLOAT], top, *sums)


def real_and_inside(selection: Selection) -> Value:
    """Where a selection may be written. An index past a count names nothing."""
    value = selection.value
    counted = [it for it in range(value.rank) if _is_of_arrays(selection, it - value.rank)]
    real_part = value.real_part(counted)
    return Value(
        value.shape, BOOL, expr.both(selection.inside, real_part.element if real_part else expr.TRUE)
    )


def _is_of_arrays(selection: Selection, axis: int) -> bool:
    return any(
        it.rank >= -axis and it.shape[axis] == selection.value.shape[axis] for it in selection.arrays.values()
    )


def last_writers(build: Builder, x: Value, selection: Selection) -> Expr:
    """Where a selection of ``x`` is written: for each element, at the last place that names it."""
    taken, arrays = real_and_inside(selection), list(selection.arrays.values())
    if not taken.size or names_each_once(arrays):
        return taken.element
    shape = joint_shape(*arrays)
    dtype = _unsigned(math.prod(shape))
    order = reshape(positions(math.prod(shape), dtype=dtype), shape) + 1

    def places(tally: Value) -> Value:
        return gather(tally, arrays)

    lengths = tuple(x.shape[axis] for axis in selection.arrays)
    last = places(_tally(build, "maximum", lengths, places, order, taken))
    return expr.both(taken.element, apply("equal", last, order).element)


def updated(build: Builder, name: str, x: Value, selection: Selection, values: Operand) -> Value:
    """What ``x`` is after the ufunc's ``at``. The selection has an array for each of the leading axes."""
    taken, arrays = real_and_inside(selection), list(selection.arrays.values())
    arrays += [positions(x.shape[it], x.rank - it - 1, INT64) for it in range(len(arrays), x.rank)]

    def places(tally: Value) -> Value:
        return broadcast(gather(tally, arrays), taken.shape)

    if name == "subtract":
        name, values = "add", apply("negative", as_value(values, x.dtype))
    given = as_value(values, x.dtype)
    if name != "add":
        given = widened(name, given, None)
    given = broadcast(given, taken.shape)
    if real_part := given.real_part(range(given.rank)):
        taken = taken & real_part
    if name == "add" and not given.element.free and dtypes.kind(x.dtype) < dtypes.FLOAT:
        change = counted_in(build, x.shape, places, taken) * as_value(
            replace(given, shape=(), counts={}), INT64
        )
    else:
        change = combined_in(build, name, x.shape, places, given, taken)
    wide = dtypes.bare(change.dtype) if name == "add" and dtypes.kind(x.dtype) >= dtypes.FLOAT else x.dtype
    return as_value(apply(name, as_value(x, wide), as_value(change, wide)), x.dtype)


def _reduceat(name: str) -> Callable[..., Value]:
    def reduceat(
        build: Builder, x: Operand, indices: Operand, axis: Operand = 0, dtype: Operand = None
    ) -> Value:
        value, given = widened(name, as_value(x), dtype), integers(indices, "an index")
        value = moved(value, axis := axis_of(value, axis), -1)
        last, length = value.rank - 1, value.shape[-1]
        if not 1 <= given.rank <= value.rank or (given.size and not length) or length >= 2**31:
            raise SpecError(
                f"{name}.reduceat needs a list of indexes into an axis of {as_value(x)}, not {given}"
            )
        given = with_rank(given, value.rank)
        outside = (given < 0) | (given >= value.real_length(last))
        build.fail_if(outside, given, "the index ", f" is outside axis {axis} of {as_value(x)}")
        starts, count = build.keep(as_value(given.uncounted(), dtypes.INT32)), given.shape[-1]
        has_next = positions(count) + 1 < given.real_length(last)
        ends = where(has_next, along(starts, last, count, 1), as_value(value.real_length(last), dtypes.INT32))
        result = _segments(build, name, value.uncounted(), starts, apply("maximum", ends - starts, 1))
        result = result.with_counts_of(value, value.other_axes(last)).with_counts_of(
            given, given.other_axes()
        )
        return moved(result, -1, axis)

    return reduceat


def _segments(build: Builder, name: str, x: Value, starts: Value, lengths: Value) -> Value:
    """Along the last axis. The threads that share a segment take neighbouring elements."""
    *rows, length = x.shape
    shape = joint_shape(zeros((*rows, 1)), starts, lengths)
    if not math.prod(shape):
        return zeros(shape, x.dtype)
    lanes = power_of_two(length // (shape[-1] * _TURNS))
    wide = (
        dtypes.promote([x.dtype, FLOAT64])
        if name == "add" and dtypes.kind(x.dtype) >= dtypes.FLOAT
        else x.dtype
    )
    terms = reshape(as_value(x, wide), (*rows, 1, length))
    first, room = (reshape(it, (*it.shape, 1)) for it in (starts, lengths))
    first, turns = first + positions(lanes), (room - positions(lanes) + (lanes - 1)) // lanes

    def term(turn: Operand) -> Value:
        return gather_along(terms, first + turn * lanes, terms.rank - 1)

    partial = build.loop(name, turns, -(-length // lanes), term, neutral(name, wide))
    total = reduced(build, name, broadcast(partial, (*shape, lanes)), (len(shape),))
    return as_value(reshape(total, shape), x.dtype)


def _as_statement(name: str) -> Callable[..., Value]:
    def at(*arguments: Operand) -> Value:
        raise SpecError(
            f"{name}.at changes its first argument and gives nothing; put it on a line of its own"
        )

    return at


#: The ufuncs whose ``at`` is a statement.
WITH_AT = ("add", "subtract", "maximum", "minimum")
for _name in WITH_AT:
    function(f"{_name}.at")(_as_statement(_name))
for _name in ("add", "maximum", "minimum"):
    function(f"{_name}.reduceat")(_reduceat(_name))

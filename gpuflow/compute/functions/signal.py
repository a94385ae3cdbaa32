"""SciPy's ``lfilter``."""

from __future__ import annotations

import math
from dataclasses import replace

from gpuflow.compute import dtypes
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import INT32
from gpuflow.compute.functions.indexing import gather_along
from gpuflow.compute.functions.layout import along, changed, moved, padded, reshape, stack, with_rank
from gpuflow.compute.functions.making import array, zeros
from gpuflow.compute.functions.reductions import power_of_two
from gpuflow.compute.functions.table import axis_of, fixed, function
from gpuflow.compute.functions.windows import convolved
from gpuflow.compute.stages import Template
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    common,
    leaves,
    positions,
    stored,
)
from gpuflow.errors import SpecError

#: Up to this order a row is cut into chunks. Above it, carrying the state across one loses too many digits.
_CHUNKED_ORDER = 2
_MOST_ORDER, _SHORTEST_CHUNK, _THREADS = 64, 64, 32


@function("signal.lfilter")
def lfilter(
    build: Builder, b: Operand, a: Operand, x: Operand, axis: Operand = -1, zi: Operand = None
) -> Value | tuple[Value, Value]:
    dtype = dtypes.inexact(common(x, *leaves(b), *leaves(a), *([] if zi is None else [zi])))
    wide = dtypes.bare(dtypes.DEFAULTS[dtypes.kind(dtype)])
    forward, back = (fixed(with_rank(array(it, wide), 1), name) for it, name in ((b, "b"), (a, "a")))
    if max(forward.rank, back.rank) > 1 or not forward.size * back.size:
        raise SpecError(f"b and a are lists of coefficients, not {forward} and {back}")
    lead = along(back, 0, 1)
    if next(leaves(a)) == 0:
        raise SpecError("a[0] cannot be 0")
    if any(isinstance(it, Value) for it in leaves(a)):
        build.fail_if(apply("equal", lead, 0), as_value(1), "a[0] cannot be 0", "")
    given = as_value(x, dtype)
    rows, order = moved(given, axis := axis_of(given, axis), -1), max(forward.size, back.size) - 1
    if not rows.size or rows.shape[-1] >= 2**30:
        raise SpecError(f"lfilter needs rows of 1 to 2 ** 30 elements, not {given}")
    shape = changed(given.shape, axis, order)
    if zi is not None and (as_value(zi).rank != given.rank or as_value(zi).shape[axis] != order):
        raise SpecError(f"zi must be {list(shape)}, with {order} values for each row; it is {as_value(zi)}")
    first = moved(broadcast(as_value(0 if zi is None else zi, wide), shape), axis, -1).uncounted()
    if back.size == 1:
        y, last = _without_feedback(build, as_value(forward / lead, dtype), rows, as_value(first, dtype))
    else:
        taps = stack(tuple(padded(it, 0, 0, order + 1 - it.size) for it in (forward, back))) / lead
        y, last = _with_feedback(build, taps, rows, first)
    y = moved(replace(as_value(y, dtype), counts=rows.counts), -1, axis)
    last = as_value(last, dtype).with_counts_of(rows, rows.other_axes(rows.rank - 1))
    return y if zi is None else (y, moved(last, -1, axis))


def _without_feedback(build: Builder, taps: Value, x: Value, first: Value) -> tuple[Value, Value]:
    last, length, order = x.rank - 1, x.shape[-1], first.shape[-1]
    full = build.keep(
        convolved(build, x, taps, 0, length + order).uncounted() + padded(first, last, 0, length)
    )
    return along(full, last, length), gather_along(full, x.real_length(last) + positions(order), last)


def _with_feedback(build: Builder, taps: Value, x: Value, first: Value) -> tuple[Value, Value]:
    (*rows, length), order = x.shape, first.shape[-1]
    if order > _MOST_ORDER:
        raise SpecError(f"a filter with feedback is limited to {_MOST_ORDER + 1} coefficients")
    count, wide, narrow = math.prod(rows), taps.dtype, x.element.dtype
    chunk = max(power_of_two(math.isqrt(length)) // 2, _SHORTEST_CHUNK) if order <= _CHUNKED_ORDER else length
    chunks = -(-length // chunk)
    lengths = broadcast(x.real_length(len(rows)), (*rows, 1))
    given = [build.dense(taps, wide), build.dense(x.uncounted(), narrow), build.dense(lengths, INT32)]
    starts, states = build.dense(first, wide), (*rows, chunks, order)

    def run(writes: bool) -> Template:
        name = f"recurrence::run<{count}, {length}, {chunk}, {order}, {str(writes).lower()}>"
        return Template("recurrence.cu", name, -(-count * chunks // _THREADS), _THREADS, count)

    if chunks > 1:
        build.run(
            run(False), [*given, build.copy(zeros(states, wide))], [left := build.temporary(states, wide)]
        )
        name = f"recurrence::carry<{count}, {chunks}, {chunk}, {order}>"
        work = Template("recurrence.cu", name, -(-count // _THREADS), _THREADS, count)
        build.run(work, [given[0], starts, left], [starts := build.temporary(states, wide)])
    ends, y = build.temporary(states, wide), build.temporary(x.shape, narrow)
    build.run(run(True), [*given, starts], [ends, y])
    final = reshape((lengths - 1) // chunk, (*rows, 1, 1))
    return stored(y), reshape(gather_along(stored(ends), final, len(rows)), (*rows, order))

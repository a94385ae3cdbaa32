"""Sorting, and the values at given ranks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpuflow.compute import dtypes, values
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import INT32, INT64
from gpuflow.compute.functions.arranging import ravel
from gpuflow.compute.functions.indexing import gather_along
from gpuflow.compute.functions.layout import along, merged, moved, reshape, with_rank
from gpuflow.compute.functions.making import zeros
from gpuflow.compute.functions.reductions import (
    keys_of,
    power_of_two,
    require_order,
    shaped,
    sum_,
    taking_part,
)
from gpuflow.compute.functions.scans import running
from gpuflow.compute.functions.table import axis_of, choice, function
from gpuflow.compute.stages import Template
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    called,
    positions,
    spell,
    stored,
)
from gpuflow.errors import SpecError
from gpuflow.tensor import Shape

#: Up to so long, a row is sorted by counting the elements that come before each.
_SHORT_ROW = 64
#: A block of 256 threads holds 16 keys for each.
_EACH, _TILE = 16, 4096
_LONGEST = 2**31 - 1 - _TILE
#: Of so many values, a thread finds that of one rank in its registers.
FEW = 128
_METHODS = ("linear", "lower", "higher", "nearest", "midpoint")


def sorted_rows(build: Builder, x: Value, gives_places: bool) -> Value:
    """Along the last axis, with no regard for counts. It is stable, and NaN comes last. Places are int32."""
    x, (*rows, length) = x.uncounted(), x.shape
    if length > _LONGEST:
        raise SpecError(f"at most {_LONGEST:,} elements can be sorted, but this is {x}")
    if length < 2 or not x.size:
        return zeros(x.shape, INT32) if gives_places else x
    dtype, count = x.element.dtype, math.prod(rows)
    if length <= _SHORT_ROW:
        return _by_counting(build, build.keep(x), gives_places)
    source, flag = build.dense(x, dtype), str(gives_places).lower()
    if length <= _TILE:
        threads = min(max(power_of_two(length) // _EACH, 32), 256)
        name = f"sort::whole<{length}, {threads}, {-(-length // threads)}, {flag}>"
        result = build.temporary(x.shape, INT32 if gives_places else dtype)
        build.run(Template("sort.cu", name, count, threads, count), [source], [result])
        return stored(result) if gives_places else as_value(stored(result), x.dtype)
    tiles = -(-length // _TILE)
    places = None
    for byte in range(dtype.itemsize):
        form, seen = f"{length}, {_EACH}, {byte}", build.temporary((count, 256 * tiles), INT32)
        build.run(Template("sort.cu", f"sort::count<{form}>", count * tiles, 256, count), [source], [seen])
        ends = build.dense(running(build, stored(seen)), INT32)
        results = [build.temporary(x.shape, it) for it in [dtype, INT32][: 1 + gives_places]]
        work = Template("sort.cu", f"sort::spread<{form}, {flag}>", count * tiles, 256, count)
        build.run(work, [source, ends, places or ends], results)
        source, places = results[0], results[-1] if gives_places else None
    return stored(places) if places else as_value(stored(source), x.dtype)


def _by_counting(build: Builder, x: Value, gives_places: bool) -> Value:
    last, length = x.rank - 1, x.shape[-1]
    keys = keys_of(x)

    def comes_before(turn: Operand) -> Value:
        other = gather_along(keys, with_rank(as_value(turn), x.rank), last)
        return as_value((other < keys) | apply("equal", other, keys) & (positions(length) > turn), INT32)

    given = broadcast(positions(length), x.shape) if gives_places else x
    result = stored(build.copy(zeros(x.shape, given.element.dtype)))
    build.store(
        gather_along(result, build.loop("add", length, length, comes_before), last), given, scatter="set"
    )
    return as_value(result, given.dtype)


def _with_rest_last(x: Value, taken: Value | None) -> Value:
    highest = math.nan if dtypes.kind(x.dtype) == dtypes.FLOAT else dtypes.extreme(x.dtype, highest=True)
    return x if taken is None else values.where(taken, x, highest)


def _sorting(gives_places: bool) -> Callable[..., Value]:
    def sort(
        build: Builder, x: Operand, axis: Operand = -1, kind: Operand = None, *, stable: Operand = None
    ) -> Value:
        choice(kind or "stable", "kind", ("stable", "quicksort", "mergesort", "heapsort"))
        value = as_value(x)
        require_order(value, ())
        if axis is None and value.rank > 1 and value.counts:
            raise SpecError("with axis=None, padding would be sorted among the real elements; name an axis")
        value = ravel(value) if axis is None else value
        rows = moved(value, axis := axis_of(value, -1 if axis is None else axis), -1)
        result = sorted_rows(build, _with_rest_last(rows, rows.real_part([rows.rank - 1])), gives_places)
        result = replace(result, counts=rows.counts)
        return moved(as_value(result, INT64) if gives_places else result.zero_padded(rows.rank - 1), -1, axis)

    return sort


function("sort")(_sorting(gives_places=False))
function("argsort", method=True)(_sorting(gives_places=True))


def ranked(few: Sequence[Value], rank: int) -> Value:
    """Element by element. It is NaN where any of them is."""
    if len(few) == 1:
        return few[0]
    name = f"sort::ranked<{rank}, {power_of_two(len(few)) // 2}>"
    return as_value(called(name, few[0].element.dtype, *few), few[0].dtype)


def _in_order(
    build: Builder, x: Value, axes: Shape, taken: Value | None
) -> tuple[Callable[[Value], Value], Value]:
    """Gives the value at any rank, which is NaN if any value is; and the number of values, in a last axis."""
    require_order(x, ())
    rows = merged(_with_rest_last(x, taken), axes)
    count = as_value(rows.shape[-1])
    if taken is not None:
        count = build.keep(sum_(build, merged(broadcast(taken, x.shape), axes), -1, keepdims=True))
    ordered, dtype = sorted_rows(build, rows, False), dtypes.inexact(x.dtype)
    if not rows.shape[-1]:
        ordered = zeros((*rows.shape[:-1], 1), x.dtype)

    def at(rank: Value) -> Value:
        return as_value(gather_along(ordered, with_rank(rank.uncounted(), rows.rank), rows.rank - 1), dtype)

    spoilt = apply("isnan", at(count - 1)) | (count < 1)
    return (lambda rank: values.where(spoilt, math.nan, at(rank))), count


def _spread_over(result: Value, x: Value, axes: Shape, keepdims: Operand) -> Value:
    """From the axes that `merged` has left, and a last one of length 1."""
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return shaped(reshape(result.uncounted(), shape).with_counts_of(x, x.other_axes(*axes)), axes, keepdims)


@function()
def median(
    build: Builder, x: Operand, axis: Operand = None, *, keepdims: Operand = False, where: Operand = None
) -> Value:
    value, axes, taken = taking_part(x, axis, where)
    require_order(value, ())
    rows = merged(value, axes)
    if taken is None and 0 < (length := rows.shape[-1]) <= FEW // 4:
        rows = build.keep(rows)
        few = [along(rows, rows.rank - 1, 1, at) for at in range(length)]
        low, high = (
            as_value(ranked(few, it // 2), dtypes.inexact(value.dtype)) for it in (length - 1, length)
        )
        return _spread_over(low if length % 2 else (low + high) / 2, value, axes, keepdims)
    at, count = _in_order(build, value, axes, taken)
    low, high = at((count - 1) // 2), at(count // 2)
    return _spread_over(
        values.where(apply("remainder", count, 2), low, (low + high) / 2), value, axes, keepdims
    )


def _between(at: Callable[[Value], Value], place: Value, method: str) -> Value:
    below, above = (apply(it, place) for it in ("floor", "ceil"))
    if method in ("lower", "higher", "nearest"):
        return at(as_value({"lower": below, "higher": above, "nearest": apply("rint", place)}[method], INT64))
    low, high = at(as_value(below, INT64)), at(as_value(above, INT64))
    share = place - below if method == "linear" else (above - below) / 2
    line = values.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return as_value(values.where(apply("equal", low, high), low, line))


def _quantiles(whole: int) -> Callable[..., Value]:
    def quantile(
        build: Builder,
        x: Operand,
        q: Operand,
        axis: Operand = None,
        *,
        method: Operand = "linear",
        keepdims: Operand = False,
        where: Operand = None,
    ) -> Value:
        value, axes, taken = taking_part(x, axis, where)
        method, shares = choice(method, "method", _METHODS), as_value(q, dtypes.DEFAULTS[dtypes.FLOAT])
        problem = f"q must lie between 0 and {whole}"
        if shares.rank > 1 or values.kind_of(q) == dtypes.COMPLEX:
            raise SpecError(f"q is a number or a list of them, not {spell(q)}")
        if isinstance(q, Value):
            build.require((shares >= 0) & (shares <= whole), problem)
        elif not np.all((np.array(q) >= 0) & (np.array(q) <= whole)):
            raise SpecError(f"{problem}, but is {spell(q)}")
        at, count = _in_order(build, value, axes, taken)
        found = _between(at, (count - 1) * (reshape(shares, shares.size) / whole), method)
        if not shares.rank:
            return _spread_over(found, value, axes, keepdims)
        one = _spread_over(along(found, found.rank - 1, 1), value, axes, keepdims)
        result = reshape(moved(found.uncounted(), -1, 0), (shares.size, *one.shape))
        return result.with_counts_of(one, {it: it + 1 for it in range(one.rank)}).with_counts_of(
            shares, {0: 0}
        )

    return quantile


function("quantile")(_quantiles(1))
function("percentile")(_quantiles(100))

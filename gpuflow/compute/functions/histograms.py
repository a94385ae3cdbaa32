"""How many values fall in each bin."""

from __future__ import annotations

import math

from gpuflow.compute import dtypes
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import FLOAT64, INT32, INT64
from gpuflow.compute.expr import BOOL
from gpuflow.compute.functions.indexing import gather_along
from gpuflow.compute.functions.layout import along, merged, reshape, with_rank
from gpuflow.compute.functions.reductions import reduced, require_order, sum_, taking_part
from gpuflow.compute.functions.scatter import combined_in, counted_in
from gpuflow.compute.functions.searching import places_among, require_rising
from gpuflow.compute.functions.table import fixed, function, integers, number, whole
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    common,
    kind_of,
    positions,
    spell,
    where,
)
from gpuflow.errors import SpecError
from gpuflow.tensor import DTYPES

_WEAK = dtypes.DEFAULTS[dtypes.FLOAT]


def _binned(build: Builder, index: Value, bins: int, weights: Value | None, taken: Value) -> Value:
    """Along the last axis."""
    shape, index = (*index.shape[:-1], bins), index.uncounted()
    taken = broadcast(taken, index.shape)

    def places(tally: Value) -> Value:
        return gather_along(tally, index, index.rank - 1)

    if weights is None:
        return counted_in(build, shape, places, taken)
    return combined_in(build, "add", shape, places, weights, taken)


def _weights(given: Operand, x: Value) -> Value | None:
    if given is not None and as_value(given).shape != x.shape[x.rank - as_value(given).rank :]:
        raise SpecError(f"{x} needs weights of its own shape, not {spell(given)}")
    return None if given is None else broadcast(as_value(given), x.shape)


@function()
def bincount(build: Builder, x: Operand, weights: Operand = None, minlength: Operand = None) -> Value:
    index = as_value(x, INT32) if kind_of(x) == dtypes.BOOLEAN else integers(x, "what bincount counts")
    if minlength is None or not index.rank:
        raise SpecError("bincount needs an array and the number of bins, as in bincount(x, minlength=256)")
    bins, own = whole(minlength, "minlength", 1), _weights(weights, index)
    if own:
        require_order(own, ())
        index, own = index.with_counts_of(own, own.other_axes()), as_value(own, _WEAK)
    taken = (index >= 0) & (index < bins)
    build.fail_if(
        apply("invert", taken), index, "bincount got ", f", but minlength makes room for 0 to {bins - 1}"
    )
    real = index.real_part([index.rank - 1])
    result = _binned(build, index, bins, own, taken & real if real else taken)
    return result.with_counts_of(index, index.other_axes(index.rank - 1))


@function()
def histogram(
    build: Builder,
    x: Operand,
    bins: Operand = 10,
    range: Operand = None,
    density: Operand = False,
    weights: Operand = None,
    *,
    axis: Operand = None,
) -> tuple[Value, Value]:
    given = as_value(x, DTYPES["uint8"]) if kind_of(x) == dtypes.BOOLEAN else as_value(x)
    require_order(given, ())
    own = _weights(weights, given)
    given, axes, real = taking_part(given.with_counts_of(own, own.other_axes()) if own else given, axis, None)
    value, taken = (merged(it, axes) for it in (given, broadcast(real or as_value(True), given.shape)))
    value, last = build.keep(value), value.rank - 1
    if isinstance(bins, str):
        raise SpecError(f"bins={spell(bins)} is not built; give their number, or their edges")
    if isinstance(bins, tuple) or (isinstance(bins, Value) and bins.rank):
        edges = build.keep(fixed(as_value(bins), "the edges"))
        if edges.shape[-1] < 2:
            raise SpecError(f"bins need two edges or more, not {edges}")
        require_rising(build, edges, "the edges of the bins")
        index, count = places_among(build, edges, value, "right") - 1, edges.shape[-1] - 1
        ends = [along(edges, edges.rank - 1, 1, at) for at in (0, count)]
    else:
        edges, ends = _even_edges(build, value, count := whole(bins, "bins", 1), range, taken)
        index = _even_index(value, edges, *ends)
    taken = taken & (value >= ends[0]) & (value <= ends[1])
    own = own and merged(own, axes)
    counts = _binned(build, broadcast(apply("minimum", index, count - 1), value.shape), count, own, taken)
    counts = as_value(counts, own.dtype if own and own.dtype != BOOL else INT64)
    counts = counts.with_counts_of(value, value.other_axes(last))
    if number(density, "density"):
        widths = as_value(along(edges, edges.rank - 1, count, 1) - along(edges, edges.rank - 1, count), _WEAK)
        counts = as_value(counts, _WEAK) / widths / as_value(sum_(build, counts, -1, keepdims=True), _WEAK)
    return counts, edges


def _even_edges(
    build: Builder, x: Value, bins: int, given: Operand, taken: Value
) -> tuple[Value, list[Value]]:
    """NumPy's, to the bit: a value on an edge goes by that. Also gives the two outer ones."""
    dtype = dtypes.computing(x.dtype) if dtypes.kind(x.dtype) == dtypes.FLOAT else _WEAK
    if given is None:
        low, high = (
            reduced(build, it, as_value(x, dtype), (x.rank - 1,), taken) for it in ("minimum", "maximum")
        )
        low, high = where(low > high, 0, low), where(low > high, 1, high)
    elif not (isinstance(given, tuple) and len(given) == 2 and all(as_value(it).size == 1 for it in given)):
        raise SpecError(f"range is a least and a greatest value, not {spell(given)}")
    else:
        own = common(*given) if dtypes.kind(common(*given)) == dtypes.FLOAT else _WEAK
        low, high = (reshape(as_value(it, own), 1) for it in given)
        dtype = dtypes.promote([dtype, own])
    problem = "a histogram's range must be finite, and must not fall" + "; the data is not finite" * (
        not given
    )
    if given and not any(isinstance(it, Value) for it in given):
        if not -math.inf < given[0] <= given[1] < math.inf:
            raise SpecError(problem)
    else:
        is_fine = apply("isfinite", low) & apply("isfinite", high) & (low <= high)
        build.require(is_fine, problem)
    half = where(low < high, 0.0, 0.5)
    low, high, steps = low - half, high + half, as_value(positions(bins + 1), low.dtype)
    edges = build.keep(
        as_value(where(positions(bins + 1) < bins, steps * ((high - low) / bins) + low, high), dtype)
    )
    last = edges.rank - 1
    too_close = along(edges, last, bins) >= along(edges, last, bins, 1)
    build.fail_if(too_close, as_value(1), f"the range is too narrow for {bins} bins of {dtype.name}", "")
    return edges, [along(edges, last, 1, at) for at in (0, bins)]


def _even_index(x: Value, edges: Value, low: Value, high: Value) -> Value:
    """A guess, and a step to either side where rounding has spoilt it."""
    bins = edges.shape[-1] - 1
    x = as_value(x, edges.dtype)
    wide = as_value(x, FLOAT64) if bins > 2**20 else x
    guess = apply("minimum", as_value((wide - low) * (bins / (high - low)), INT32), bins - 1)
    table = with_rank(edges, x.rank).uncounted()
    left, right = (gather_along(table, guess + it, x.rank - 1) for it in (0, 1))
    return as_value(guess - as_value(x < left, INT32) + as_value(x >= right, INT32))

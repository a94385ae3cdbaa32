"""SciPy's filters for images and volumes. Each result has the shape and dtype of its input."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpuflow.compute import dtypes, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.dtypes import FLOAT64, INT32
from gpuflow.compute.expr import Expr
from gpuflow.compute.functions.indexing import gather_along
from gpuflow.compute.functions.layout import along, changed, reshape, with_rank
from gpuflow.compute.functions.order import FEW, ranked, sorted_rows
from gpuflow.compute.functions.reductions import require_order
from gpuflow.compute.functions.table import axes_of, choice, fixed, function, number, whole
from gpuflow.compute.functions.windows import UNROLLED_TAPS, backwards, weighted_sums, windows_of
from gpuflow.compute.values import Operand, Value, apply, as_value, common, positions, spell, where
from gpuflow.errors import SpecError
from gpuflow.tensor import DType, Shape

_MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
_MOST_RADIUS, _MOST_ORDER = 2**16, 8


def _each(given: Operand, axes: Shape, what: str) -> tuple[Operand, ...]:
    if isinstance(given, tuple) and len(given) != len(axes):
        raise SpecError(f"{what} needs one value, or one for each of {len(axes)} axes, not {spell(given)}")
    return given if isinstance(given, tuple) else (given,) * len(axes)


def _extended(x: Value, axis: int, before: int, after: int, mode: Operand, cval: Operand) -> Value:
    """Beyond the ends of its real part. The result has no count along the axis."""
    mode, length = choice(mode, "mode", _MODES), x.shape[axis]
    if mode != "constant" and axis - x.rank not in x.counts and max(before, after) < length:

        def source(at: list[Expr]) -> Sequence[Expr]:
            return changed(at, axis, _near_place(indexes.scaled(at[axis], 1, -before), length, mode))

        return x.view(changed(x.shape, axis, before + length + after), source, x.other_axes(axis))
    place = with_rank(positions(before + length + after, x.rank - axis - 1), x.rank) - before
    end = as_value(x.real_length(axis), INT32)
    if mode == "constant":
        inside = (place >= 0) & (place < end)
        return as_value(where(inside, along(x, axis, place.shape[axis], -before), as_value(cval, x.dtype)))
    if mode == "nearest":
        place = apply("minimum", place, end - 1)
    elif mode == "wrap":
        place = apply("remainder", place, end)
    else:
        period = 2 * (end - int(mode == "mirror"))
        place = apply("remainder", place, period)
        place = where(place < end, place, period - place - int(mode == "reflect"))
    return gather_along(x, place, axis)


def _near_place(place: Expr, length: int, mode: str) -> Expr:
    """For one that is less than the length outside. It takes no division."""
    nearest = indexes.clamp(place, length)
    # -1 before the start, and 1 past the end.
    side = indexes.affine([(indexes.clamp(indexes.scaled(place, 1, 1), length + 2), 1), (nearest, -1)], -1)
    terms = {
        "nearest": [(nearest, 1)],
        "mirror": [(nearest, 2), (place, -1)],
        "reflect": [(nearest, 2), (place, -1), (side, 1)],
        "wrap": [(place, 1), (side, -length)],
    }
    return indexes.clamp(indexes.affine(terms[mode]), length)


def _windows(
    build: Builder, x: Value, sizes: Shape, axes: Shape, mode: Operand, cval: Operand, turned: bool
) -> Value:
    """That round each element, along one more axis. If ``turned``, an even one reaches further ahead."""
    for size, axis in zip(sizes, axes, strict=True):
        x = _extended(x, axis, (size - turned) // 2, (size - 1 + turned) // 2, mode, cval)
    windows = windows_of(build.keep(x.uncounted()), sizes, axes)
    return reshape(windows, (*windows.shape[: x.rank], math.prod(sizes)))


def _computing(x: Value, *others: Operand) -> DType:
    """Integers are filtered in float64, and then cut off, as in SciPy."""
    return (
        FLOAT64
        if dtypes.kind(x.dtype) < dtypes.FLOAT
        else dtypes.promote([x.dtype], dtypes.kind(common(x, *others)))
    )


def _like(result: Value, x: Value) -> Value:
    keeps = dtypes.kind(result.dtype) == dtypes.COMPLEX > dtypes.kind(x.dtype)
    return replace(result if keeps else as_value(result, x.dtype), counts=x.counts)


@function("ndimage.convolve")
def convolve(
    build: Builder,
    input: Operand,
    weights: Operand,
    *,
    mode: Operand = "reflect",
    cval: Operand = 0.0,
    axes: Operand = None,
) -> Value:
    value, given = as_value(input), fixed(as_value(weights), "the weights")
    axes = axes_of(value, axes)
    if given.rank != len(axes) or not given.size:
        raise SpecError(
            f"the weights {given} need an axis for each of {len(axes)} of {value}; name those in 'axes'"
        )
    dtype = (
        dtypes.DEFAULTS[dtypes.COMPLEX]
        if given.dtype.kind == "c" and value.dtype.kind in "biu"
        else _computing(value, given)
    )
    if not value.size:
        return value
    flat = reshape(as_value(given.uncounted(), dtype), given.size)
    flat = build.keep(backwards(flat))
    windows = _windows(build, as_value(value, dtype), given.shape, axes, mode, cval, turned=True)
    # SciPy leaves out the weights that are zero, so NaN does not spread through them.
    return _like(weighted_sums(build, where(apply("equal", flat, 0), 0, windows), flat), value)


def _bell(sigma: float, order: int, radius: int) -> list[float]:
    """The Gaussian or its derivative, from its middle outwards."""
    steps = np.arange(-radius, radius + 1)
    bell = np.exp(-0.5 / (sigma * sigma) * steps**2)
    factor = np.polynomial.Polynomial([1])
    for _ in range(order):
        factor = factor.deriv() - factor * np.polynomial.Polynomial([0, 1 / (sigma * sigma)])
    return list(map(float, (factor(steps) * (bell / bell.sum()))[radius:]))


def _blurred(
    build: Builder, x: Value, axis: int, weights: list[float], sign: str, mode: Operand, cval: Operand
) -> Value:
    """It adds in SciPy's order, pair by pair from outside, on which the integers that are cut off depend."""
    radius, dtype = len(weights) - 1, _computing(x)
    windows = _windows(build, as_value(x, dtype), (2 * radius + 1,), (axis,), mode, cval, turned=False)

    def at(place: Operand) -> Value:
        return gather_along(windows, with_rank(as_value(place), windows.rank), x.rank)

    if radius < UNROLLED_TAPS:
        pairs = (apply(sign, at(it), at(2 * radius - it)) * weights[radius - it] for it in range(radius))
        total = functools.reduce(Value.__add__, pairs, at(radius) * weights[0])
    else:
        table = with_rank(as_value((weights[0] / 2, *weights[:0:-1]), dtypes.real(dtype)), windows.rank)

        def pair(turn: Operand) -> Value:
            near = where(turn < 1, radius, turn - 1)
            return as_value(
                apply(sign, at(near), at(2 * radius - near))
                * gather_along(table, with_rank(turn, table.rank), x.rank)
            )

        total = build.loop("add", radius + 1, radius + 1, pair)
    return _like(reshape(total, x.shape), x)


@function("ndimage.gaussian_filter")
def gaussian_filter(
    build: Builder,
    input: Operand,
    sigma: Operand,
    order: Operand = 0,
    *,
    mode: Operand = "reflect",
    cval: Operand = 0.0,
    truncate: Operand = 4.0,
    radius: Operand = None,
    axes: Operand = None,
) -> Value:
    value = as_value(input)
    axes = axes_of(value, axes)
    settings = (
        _each(it, axes, what)
        for it, what in ((sigma, "sigma"), (order, "order"), (mode, "mode"), (radius, "radius"))
    )
    for axis, width, times, own_mode, reach in zip(axes, *settings, strict=True):
        extent = (
            number(truncate, "truncate") * number(width, "sigma") + 0.5
            if reach is None
            else whole(reach, "radius", 0)
        )
        if not (
            number(width, "sigma") >= 0
            and 0 <= extent <= _MOST_RADIUS
            and whole(times, "order", 0) <= _MOST_ORDER
        ):
            raise SpecError(
                f"sigma and truncate cannot be negative, the radius is limited to {_MOST_RADIUS:,}, "
                f"and the order to {_MOST_ORDER}"
            )
        choice(own_mode, "mode", _MODES)
        if width > 1e-15 and value.size:
            sign = "subtract" if times % 2 else "add"
            value = _blurred(build, value, axis, _bell(width, times, int(extent)), sign, own_mode, cval)
    return value


@function("ndimage.median_filter")
def median_filter(
    build: Builder,
    input: Operand,
    size: Operand,
    *,
    mode: Operand = "reflect",
    cval: Operand = 0.0,
    axes: Operand = None,
) -> Value:
    value = as_value(input)
    require_order(value, ())
    axes = axes_of(value, axes)
    sizes = tuple(whole(it, "a size", 1) for it in _each(size, axes, "size"))
    if not value.size:
        return value
    windows, count = _windows(build, value, sizes, axes, mode, cval, turned=False), math.prod(sizes)
    if count <= FEW:
        middle = ranked([along(windows, value.rank, 1, at) for at in range(count)], count // 2)
    else:
        ordered = sorted_rows(build, windows, gives_places=False)
        middle, last = (along(ordered, value.rank, 1, at) for at in (count // 2, count - 1))
        middle = where(apply("isnan", last), last, middle)
    return _like(reshape(middle, value.shape), value)

"""Matrix products and Fourier transforms. Their operands are put in order here; a library does the rest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gpuflow.compute import dtypes
from gpuflow.compute.builder import Builder, in_place
from gpuflow.compute.functions.elementwise import real
from gpuflow.compute.functions.layout import along, moved, padded, reshape, transpose
from gpuflow.compute.functions.making import zeros
from gpuflow.compute.functions.reductions import sum_
from gpuflow.compute.functions.table import axes_of, axis_of, choice, function, whole, wholes
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    common,
    joint_shape,
    positions,
    stored,
    where,
)
from gpuflow.engines.math.routines import WORKSPACE_BYTES, Product, Transform
from gpuflow.errors import SpecError
from gpuflow.tensor import DType, Region, Shape

#: A product over so few terms, as with a colour matrix, is cheaper within a fused kernel.
_FEW_TERMS = 4
_LONGEST = 2**31 - 1


def _matrices(build: Builder, x: Value, dtype: DType) -> tuple[Region, bool]:
    """Also says whether each is stored transposed."""
    turned = None if in_place(x, dtype) else in_place(moved(x, -1, -2), dtype)
    return turned or build.dense(x, dtype), turned is not None


def matmul(build: Builder, left: Operand, right: Operand) -> Value:
    dtype, a, b = common(left, right), as_value(left), as_value(right)
    if a.rank and b.rank:
        build.require_equal_lengths(_line(a, a.rank - 1), _line(b, max(b.rank - 2, 0)))
    product = _product(build, _real_terms(a, a.rank - 1), _real_terms(b, max(b.rank - 2, 0)), dtype)
    stacks = product.rank - (a.rank > 1) - (b.rank > 1)
    for side, axis, place in ((a, a.rank - 2, stacks), (b, b.rank - 1, product.rank - 1)):
        if side.rank > 1:
            leading = dict(enumerate(range(stacks - side.rank + 2, stacks)))
            product = product.with_counts_of(side, leading | {axis: place})
    return product


def _line(x: Value, axis: int) -> Value:
    """With that axis last, and only its count."""
    rows = moved(x, axis, -1)
    return replace(rows, counts={-1: rows.counts[-1]} if -1 in rows.counts else {})


def _real_terms(x: Value, axis: int) -> Value:
    return x.zero_padded(axis).uncounted() if x.rank else x


def _product(build: Builder, left: Value, right: Value, dtype: DType) -> Value:
    given = left, right
    if not (given[0].rank and given[1].rank):
        raise SpecError(f"@ needs vectors or matrices, not {given[0]} and {given[1]}; scale with *")
    a, b = as_value(left, dtype), as_value(right, dtype)
    a, b = a if a.rank > 1 else reshape(a, 1, a.size), b if b.rank > 1 else reshape(b, b.size, 1)
    (rows, terms), (other_terms, columns) = a.shape[-2:], b.shape[-2:]
    if terms != other_terms:
        raise SpecError(
            f"{given[0]} @ {given[1]} needs as many columns on the left ({terms}) as rows on the right "
            f"({other_terms}); transpose with .T"
        )
    batch = joint_shape(zeros(a.shape[:-2]), zeros(b.shape[:-2]))
    shape = (*batch, *[rows] * (given[0].rank > 1), *[columns] * (given[1].rank > 1))
    if math.prod(b.shape[:-2]) == 1:  # one tall matrix
        rows, batch = math.prod(a.shape[:-1]), ()
        a, b = reshape(a, rows, terms), reshape(b, terms, columns)
    count = math.prod(batch)
    by_library = dtypes.kind(dtype) >= dtypes.FLOAT and terms > _FEW_TERMS and rows * columns > 1
    if not (by_library and count) or max(rows, terms, columns, count) > _LONGEST:
        products = reshape(a, (*a.shape, 1)) * reshape(b, (*b.shape[:-2], 1, terms, columns))
        return reshape(as_value(sum_(build, products, -2, products.element.dtype), dtype), shape)
    a, b = (reshape(broadcast(it, (*batch, *it.shape[-2:])), count, *it.shape[-2:]) for it in (a, b))
    as_stored = dtype.itemsize == 2 and all(
        in_place(it, dtype) or in_place(moved(it, -1, -2), dtype) for it in (a, b)
    )
    inner = dtypes.computing(dtype)
    (first, turn_first), (second, turn_second) = (
        _matrices(build, it, dtype if as_stored else inner) for it in (a, b)
    )
    result = build.temporary((count, rows, columns), inner)
    workspace = build.temporary((WORKSPACE_BYTES // 8,), dtypes.UINT64)
    build.run(Product(turn_first, turn_second), [first, second], [result, workspace])
    return reshape(as_value(stored(result), dtype), shape)


def _resized(x: Value, axis: int, length: int) -> Value:
    return along(x, axis, length) if length <= x.shape[axis] else padded(x, axis, 0, length - x.shape[axis])


def _transform(build: Builder, x: Value, axes: Shape, lengths: Shape, inverse: bool, half: bool) -> Value:
    """Not scaled. With ``half``, the signal is real, and its spectrum has only half of the last axis."""
    complex_type = dtypes.promote([dtypes.computing(dtypes.inexact(x.dtype))], dtypes.COMPLEX)
    order = (*(axis for axis in range(x.rank) if axis not in axes), *axes)
    x, spectrum = transpose(x, order), (*lengths[:-1], lengths[-1] // 2 + 1) if half else lengths
    for axis, length in enumerate(spectrum if inverse else lengths, x.rank - len(axes)):
        x = _resized(x, axis, length)
    real_type = dtypes.real(complex_type) if half else complex_type
    before, after = (complex_type, real_type) if inverse else (real_type, complex_type)
    x, shape = as_value(x, before), (*x.shape[: -len(axes)], *(lengths if inverse else spectrum))
    if not x.size or math.prod(lengths) == 1:
        result = Value(shape, after, as_value(x, after).element)
    else:
        result = stored(region := build.temporary(shape, after))
        if half and inverse:
            # cuFFT needs the ends to be real, where NumPy takes them so, and it spoils its input.
            place = positions(spectrum[-1], dtype=dtypes.INT64)
            ends = apply("equal", place, 0) | apply("equal", 2 * place, lengths[-1])
            source = build.copy(where(ends, real(x), x))
            build.run(Transform(lengths, inverse), [source], [region, source])
        else:
            build.run(Transform(lengths, inverse), [build.dense(x, before)], [region])
    return transpose(result, tuple(order.index(axis) for axis in range(len(order))))


def _fourier(build: Builder, name: str, x: Value, axes: Shape, given: Shape | None, norm: Operand) -> Value:
    inverse, half = name.startswith("i"), "r" in name
    if name.startswith("r") and x.dtype.kind == "c":
        raise SpecError(f"{name} needs real numbers, not {x}; use {name[1:]}")
    lengths = tuple(x.shape[axis] for axis in axes)
    lengths = given or ((*lengths[:-1], 2 * (lengths[-1] - 1)) if inverse and half else lengths)
    if min(lengths) < 1:
        raise SpecError(f"{x} is too short for {name}")
    norm = choice("backward" if norm is None else norm, "norm", ("backward", "ortho", "forward"))
    if inverse and half and len(axes) > 1:
        result = _transform(build, x, axes[:1], lengths[:1], inverse, half=False)
        result = _transform(build, result, axes[1:], lengths[1:], inverse, half)
    else:
        result = _transform(build, x, axes, lengths, inverse, half)
    result = result.with_counts_of(x, x.other_axes(*axes))
    if norm == "ortho":
        return result * (1 / math.sqrt(math.prod(lengths)))
    return result * (1 / math.prod(lengths)) if inverse == (norm == "backward") else result


def _along_one(name: str) -> Callable[..., Value]:
    def transform(
        build: Builder, x: Operand, n: Operand = None, axis: Operand = -1, norm: Operand = None
    ) -> Value:
        value = as_value(x)
        return _fourier(
            build, name, value, (axis_of(value, axis),), None if n is None else (whole(n, "n", 1),), norm
        )

    return transform


def _along_two(name: str) -> Callable[..., Value]:
    def transform(
        build: Builder, x: Operand, s: Operand = None, axes: Operand = (-2, -1), norm: Operand = None
    ) -> Value:
        value, lengths = as_value(x), None if s is None else wholes(s, "a length", 1)
        if len(axes := axes_of(value, axes)) != 2 or len(axes if lengths is None else lengths) != 2:
            raise SpecError(f"{name} takes two axes, and a length for each")
        return _fourier(build, name, value, axes, lengths, norm)

    return transform


for _name in ("fft", "ifft", "rfft", "irfft"):
    function(_name)(_along_one(_name))
    function(f"{_name}2")(_along_two(f"{_name}2"))

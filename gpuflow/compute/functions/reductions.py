"""Sums, extremes, and what is built from them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from gpuflow.compute import dtypes, expr, indexes, values
from gpuflow.compute.builder import Builder
from gpuflow.compute.functions.elementwise import as_inexact, astype, squared_length
from gpuflow.compute.functions.layout import along, padded, reshape, transpose
from gpuflow.compute.functions.table import axes_of, axis_of, dtype_of, function, number
from gpuflow.compute.stages import Reduction, Team
from gpuflow.compute.values import Operand, Value, apply, as_value, broadcast, positions
from gpuflow.errors import SpecError
from gpuflow.tensor import DType, Shape, align

#: So few elements are combined where they are used, while that takes at most so many primitives.
#: Twice as many are, if there is a result for each of `_THREADS`.
_UNROLLED, _UNROLLED_SIZE = 8, 256
#: Enough to fill any GPU. It is no property of the device, so that all devices add in the same order.
_THREADS = 2**18
#: Along the last axis, and along others.
_BLOCK, _STRIDED_BLOCK = 512, 256
#: A thread takes this many loads if there is work for all; with more than the second, an axis is split.
_TURNS, _MOST_TURNS = 4, 32
#: Unsplit, so few leave the GPU nearly idle.
_FEW_RESULTS = 4


def power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def neutral(name: str, dtype: DType) -> float:
    """What the ufunc of that name leaves any value alone with."""
    return name == "multiply" if name in ("add", "multiply") else dtypes.extreme(dtype, name == "minimum")


def _lanes(outer: int, length: int, inner: int) -> Team:
    stride, width = min(power_of_two(inner + 1) // 2, 32), 4 if inner == 1 and not length % 4 else 1
    wanted = max(length // (width * _TURNS), min(length // width, _THREADS // 8 // (outer * inner)))
    most = _BLOCK if inner == 1 else _STRIDED_BLOCK // stride
    return Team(min(power_of_two(wanted), most), width, stride)


def _pairs_two_arrays(x: Value) -> bool:
    """As distances from points to centres do. A thread then keeps its point, and all read the same centre."""
    row, column = (indexes.axis_name(it, 3) for it in (0, 1))
    return not any({row, column} <= it.free for it in expr.find("load", [x.element]))


def _middle(build: Builder, name: str, x: Value, start: Operand, may_split: bool = True) -> Value:
    """Of three axes."""
    outer, length, inner = x.shape
    first = as_value(start, x.dtype).element
    if not x.size:
        return Value((outer, 1, inner), x.dtype, first)
    few = _UNROLLED * (2 if outer * inner >= _THREADS else 1)
    if length == 1 or (length <= few and length * len(expr.walk([x.element])) <= _UNROLLED_SIZE):
        parts = (along(x, 1, 1, place).element for place in range(length))
        total = functools.reduce(lambda one, other: expr.call(name, one.dtype, one, other), parts)
        return Value((outer, 1, inner), x.dtype, total)
    lanes = _lanes(*x.shape)
    if inner == 1 and outer >= _THREADS and _pairs_two_arrays(x):
        lanes = lanes._replace(many=1)
    turns = length // (lanes.many * lanes.width)
    wanted = min(_THREADS * (4 if inner == 1 else 2) // (outer * inner * lanes.many), turns // _TURNS)
    most = _MOST_TURNS if outer * inner > _FEW_RESULTS else 2 * _TURNS
    if not may_split or turns <= most or wanted < 2:
        return build.reduce(x, Reduction(name, first, lanes))
    even = (count for count in range(wanted, wanted // 2, -1) if not length % (count * lanes.width))
    chunks = next(even, wanted)
    x = padded(x, 1, 0, align(length, chunks) - length, (start, start))
    partial = _middle(build, name, reshape(x, outer * chunks, -1, inner), start, may_split=False)
    return _middle(build, name, reshape(partial, outer, chunks, inner), start, may_split=False)


def reduced(build: Builder, name: str, x: Value, axes: Shape, mask: Value | None = None) -> Value:
    """The axes stay, with length 1."""
    start = neutral(name, x.dtype)
    if mask is not None:
        x = values.where(mask, x, start)
    last = max(axes, default=-1)
    before = [axis for axis in range(last) if axis not in axes]
    groups = before, sorted(axes), list(range(last + 1, x.rank))
    lengths = tuple(math.prod(x.shape[axis] for axis in group) for group in groups)
    ordered = reshape(transpose(x.uncounted(), tuple(axis for group in groups for axis in group)), lengths)
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    return reshape(_middle(build, name, ordered, start), shape).with_counts_of(x, x.other_axes(*axes))


def taking_part(x: Operand, axis: Operand, mask: Operand) -> tuple[Value, Shape, Value | None]:
    """Also gives the elements that take part, unless all do: those that are real, and that the mask takes."""
    value = as_value(x)
    axes = axes_of(value, axis)
    if mask is None:
        return value, axes, value.real_part(axes)
    if values.kind_of(mask) != dtypes.BOOLEAN:
        raise SpecError(f"'where' needs booleans, not {values.spell(mask)}; compare it, as in mask != 0")
    taken = broadcast(as_value(mask), value.shape)
    value = value.with_counts_of(taken, taken.other_axes())
    return value, axes, taken & inside if (inside := value.real_part(axes)) else taken


def shaped(result: Value, axes: Shape, keepdims: Operand) -> Value:
    if number(keepdims, "keepdims"):
        return result
    left = list(result.other_axes(*axes))
    smaller = reshape(result.uncounted(), tuple(result.shape[axis] for axis in left))
    return smaller.with_counts_of(result, {axis: place for place, axis in enumerate(left)})


def _for_sum(x: Value, dtype: Operand) -> Value:
    if dtype is not None:
        return astype(x, dtype)
    return (
        x
        if values.kind_of(x) >= dtypes.FLOAT
        else as_value(x, dtypes.UINT64 if x.dtype.kind == "u" else dtypes.INT64)
    )


def widened(name: str, x: Value, dtype: Operand) -> Value:
    """In the dtype that NumPy reduces it in, by the ufunc of that name."""
    if name in ("add", "multiply"):
        return _for_sum(x, dtype)
    require_order(x, ())
    return x if dtype is None else astype(x, dtype)


@function(method=True)
def sum_(
    build: Builder,
    x: Operand,
    axis: Operand = None,
    dtype: Operand = None,
    *,
    keepdims: Operand = False,
    where: Operand = None,
) -> Value:
    value, axes, where = taking_part(x, axis, where)
    return shaped(reduced(build, "add", _for_sum(value, dtype), axes, where), axes, keepdims)


@function(method=True)
def prod(
    build: Builder,
    x: Operand,
    axis: Operand = None,
    dtype: Operand = None,
    *,
    keepdims: Operand = False,
    where: Operand = None,
) -> Operand:
    is_bare = keepdims is False and all(it is None for it in (axis, dtype, where))
    if is_bare and isinstance(x, tuple) and all(type(it) is int for it in x):
        return math.prod(x)  # of a shape, for a shape
    value, axes, where = taking_part(x, axis, where)
    return shaped(reduced(build, "multiply", _for_sum(value, dtype), axes, where), axes, keepdims)


def _mean(build: Builder, x: Value, axes: Shape, mask: Value | None, fewer: float = 0) -> Value:
    dtype = dtypes.inexact(x.dtype)
    exact = _for_sum(x, None) if x.dtype.itemsize < 8 else as_value(x, dtype)
    count: Operand = math.prod(x.shape[axis] for axis in axes)
    if mask is not None:
        count = as_value(reduced(build, "add", _for_sum(mask, None), axes), dtypes.real(dtype))
    total = as_value(reduced(build, "add", exact, axes, mask), dtype)
    return as_value(total / (apply("maximum", count - fewer, 0) if fewer else count))


def _floats(x: Value, dtype: Operand) -> Value:
    if dtype is not None and dtypes.kind(dtype_of(dtype)) < dtypes.FLOAT:
        raise SpecError(f"the dtype must be a float, not {dtype}; convert the result with astype")
    return x if dtype is None else astype(x, dtype)


@function(method=True)
def mean(
    build: Builder,
    x: Operand,
    axis: Operand = None,
    dtype: Operand = None,
    *,
    keepdims: Operand = False,
    where: Operand = None,
) -> Value:
    value, axes, where = taking_part(x, axis, where)
    return shaped(_mean(build, _floats(value, dtype), axes, where), axes, keepdims)


def _spread(root: bool) -> Callable[..., Value]:
    def spread(
        build: Builder,
        x: Operand,
        axis: Operand = None,
        dtype: Operand = None,
        *,
        ddof: Operand = 0,
        keepdims: Operand = False,
        where: Operand = None,
    ) -> Value:
        value, axes, where = taking_part(x, axis, where)
        value = _floats(value, dtype)
        squares = squared_length(value - _mean(build, value, axes, where))
        variance = shaped(_mean(build, squares, axes, where, number(ddof, "ddof")), axes, keepdims)
        return as_value(apply("sqrt", variance)) if root else variance

    return spread


def require_order(x: Value, axes: Shape, may_be_empty: bool = False) -> None:
    if x.dtype.kind == "c":
        raise SpecError(f"{x} has no order; use abs, real or imag")
    if not may_be_empty and not all(x.shape[axis] for axis in axes):
        raise SpecError(f"{x} is empty along the axis, so it has no least or greatest element")


def _extreme(name: str) -> Callable[..., Operand]:
    def extreme(
        build: Builder,
        x: Operand,
        *others: Operand,
        axis: Operand = None,
        keepdims: Operand = False,
        where: Operand = None,
        initial: Operand = None,
    ) -> Operand:
        if others:
            if keepdims is not False or any(it is not None for it in (axis, where, initial)):
                raise SpecError("with two arguments it compares them, and takes no keywords; write axis=")
            return functools.reduce(functools.partial(apply, name), others, x)
        value, axes, where = taking_part(x, axis, where)
        require_order(value, axes, initial is not None)
        result = shaped(reduced(build, name, value, axes, where), axes, keepdims)
        return (
            result
            if initial is None
            else apply(name, result, astype(number(initial, "initial"), value.dtype))
        )

    return extreme


def _truth(name: str) -> Callable[..., Value]:
    def truth(
        build: Builder, x: Operand, axis: Operand = None, *, keepdims: Operand = False, where: Operand = None
    ) -> Value:
        value, axes, where = taking_part(x, axis, where)
        return shaped(reduced(build, name, as_value(value, expr.BOOL), axes, where), axes, keepdims)

    return truth


def turned(x: Value) -> Value:
    """With the order of its values turned round, so that a maximum stands for a minimum."""
    return as_value(apply("negative" if dtypes.kind(x.dtype) == dtypes.FLOAT else "invert", x))


def keys_of(x: Value) -> Value:
    """Unsigned integers in the order of the values, with NaN as the largest."""
    return values.called("key_of", dtypes.UINT64 if x.element.dtype.itemsize == 8 else dtypes.UINT32, x)


def _key(x: Value, name: str) -> Value:
    """32 bits of a uint64, which are the larger the more that extreme prefers the value. NaN comes first."""
    x = turned(x) if name == "minimum" else x
    wide = x if x.element.dtype.itemsize == 4 else as_value(x, dtypes.INT32)
    return as_value(keys_of(wide), dtypes.UINT64)


def _place_of(name: str) -> Callable[..., Value]:
    def place(
        build: Builder, x: Operand, axis: Operand = None, *, keepdims: Operand = False, where: Operand = None
    ) -> Value:
        value, axes, where = taking_part(x, axis if axis is None else axis_of(as_value(x), axis), where)
        require_order(value, axes)
        if set(axes[1:]) & set(value.strict_axes):
            raise SpecError(f"the length of the rows of {value} depends on the data; name an axis")
        shape = tuple(length if own in axes else 1 for own, length in enumerate(value.shape))
        count = math.prod(shape)
        order = reshape(positions(count, dtype=dtypes.INT32 if count < 2**31 else dtypes.INT64), shape)
        if value.element.dtype.itemsize <= 4 and count < 2**31:
            keys = _key(value, name) * 2**32 + as_value(as_value(count - order, dtypes.UINT32), dtypes.UINT64)
            rest = as_value(
                as_value(reduced(build, "maximum", keys, axes, where), dtypes.INT32), dtypes.INT64
            )
            return shaped(as_value(values.where(rest > 0, count - rest, 0)), axes, keepdims)
        hits = apply("equal", value, reduced(build, name, value, axes, where)) | apply("isnan", value)
        hits = hits if where is None else hits & where
        first = reduced(build, "minimum", broadcast(order, value.shape), axes, hits)
        return shaped(as_value(values.where(first < count, first, 0), dtypes.INT64), axes, keepdims)

    return place


for _name, _function in {
    "var": _spread(root=False), "std": _spread(root=True),
    "min": _extreme("minimum"), "max": _extreme("maximum"),
    "all": _truth("minimum"), "any": _truth("maximum"),
    "argmin": _place_of("minimum"), "argmax": _place_of("maximum"),
}.items():  # fmt: skip
    function(_name, method=True)(_function)


@function()
def softmax(build: Builder, x: Operand, axis: Operand = -1, *, where: Operand = None) -> Value:
    value, axes, where = taking_part(x, axis, where)
    value = as_inexact(value)
    require_order(value, axes, may_be_empty=True)
    powers = apply("exp", value - reduced(build, "maximum", value, axes, where))
    shares: Value = powers / reduced(build, "add", powers, axes, where)
    return shares if where is None else as_value(values.where(where, shares, 0))

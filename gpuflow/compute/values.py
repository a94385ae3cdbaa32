"""Arrays that are not computed yet, and NumPy's rules for combining them element by element."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gpuflow.compute import counts, dtypes, expr, indexes
from gpuflow.compute.counts import Counts
from gpuflow.compute.expr import BOOL, Expr
from gpuflow.errors import Location, SpecError
from gpuflow.spec import limits
from gpuflow.tensor import Buffer, DType, Region, Shape, describe

#: A `Value`, a plain number or a tuple of them. Where a user gave it, it may be anything else too.
Operand: TypeAlias = Any
#: A longer list of numbers is kept in memory, not in the kernel's code.
_INLINE_NUMBERS = 16
_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_FOR_COMPLEX = (
    *("add", "subtract", "multiply", "divide", "power", "negative", "positive", "equal", "not_equal"),
    *("absolute", "sign", "conjugate", "sqrt", "exp", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "expm1", "isnan", "isfinite", "rint"),
)


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return as_value(apply(name, other, self) if reflected else apply(name, self, other))

    return method


@dataclass(frozen=True, eq=False)
class Value:
    shape: Shape
    dtype: DType
    #: In terms of ``indexes.axes(shape)``. For a narrow float it is float32, and may hold more digits.
    element: Expr
    counts: Counts = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_size(self.shape)

    def __str__(self) -> str:
        return describe(self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def at(self, position: Sequence[Expr]) -> Expr:
        return indexes.at([self.element], position)[0]

    def view(
        self,
        shape: Shape,
        source: Callable[[list[Expr]], Sequence[Expr]],
        kept: Mapping[int, int] | None = None,
    ) -> Value:
        """Its elements in another order: ``source`` says where each position of the result comes from.

        ``kept`` has the new place of each axis that keeps its count.
        """
        require_size(shape)
        if 0 in shape:
            return Value(shape, self.dtype, self.element)
        position = source(indexes.axes(shape))
        own = counts.moved(self.counts, position, kept or {}, len(shape))
        return Value(shape, self.dtype, self.at(position), own)

    def other_axes(self, *axes: int) -> dict[int, int]:
        """Each axis but these, in its place."""
        return {axis: axis for axis in range(self.rank) if axis not in axes}

    def with_counts_of(self, source: Value, kept: Mapping[int, int]) -> Value:
        """Beside its own. ``kept`` has the place here of each axis of the source that is carried over."""
        if not source.counts:
            return self
        kept = {old: new for old, new in kept.items() if source.shape[old] == self.shape[new]}
        here = indexes.axes(self.shape)
        position = [here[kept[axis]] if axis in kept else counts.LOST for axis in range(source.rank)]
        taken = counts.moved(source.counts, position, kept, self.rank)
        return replace(self, counts=counts.smaller(self.counts, taken))

    def uncounted(self) -> Value:
        return replace(self, counts={})

    def real_length(self, axis: int) -> Value:
        """As int64. It broadcasts to the value, and has length 1 along the axis."""
        if not (count := self.counts.get(axis - self.rank)):
            return broadcast(as_value(self.shape[axis]), (1,) * self.rank)
        own = expr.length(counts.at_most(count, self.shape[axis]))
        return Value(counts.shape_of(count, self.shape), dtypes.INT64, expr.cast(own, dtypes.INT64))

    @property
    def strict_axes(self) -> list[int]:
        """Those whose count is where the array ends."""
        return sorted(axis + self.rank for axis, count in self.counts.items() if counts.is_strict(count))

    def end_of(self, axis: int) -> Length | None:
        """The length of a strict axis."""
        if axis not in self.strict_axes:
            return None
        if (length := self.real_length(axis)).size > 1:
            raise SpecError(f"the rows of {self} differ in length along axis {axis}; use take_along_axis")
        return Length((), length.dtype, length.element, room=self.shape[axis])

    def zero_padded(self, *axes: int) -> Value:
        """With zeros past the counts of these axes."""
        return where(real, self, False) if (real := self.real_part(axes)) else self

    def real_part(self, axes: Iterable[int]) -> Value | None:
        """True within the counts of these axes, if they have any."""
        inside = counts.is_real(self.counts, self.shape, axes)
        return None if inside == expr.TRUE else Value(self.shape, BOOL, inside)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")


@dataclass(frozen=True, eq=False)
class Length(Value):
    """Of a strict axis. A new array can be made so long."""

    room: int = 0


@dataclass(frozen=True)
class Cut:
    """``x[:found]``. Its length is not its shape's, so only what ``masks.py`` allows can take it."""

    value: Value
    axis: int
    count: Value


@dataclass(frozen=True)
class Masked:
    """``x[mask]``, with the axes of the mask merged into ``axis``. The same holds for it."""

    value: Value
    axis: int
    #: It broadcasts to the value.
    mask: Value


def require_size(shape: Shape) -> None:
    if len(shape) > limits.AXES:
        raise SpecError(f"a value is limited to {limits.AXES} axes")
    if math.prod(filter(None, shape)) > limits.VALUE_ELEMENTS:
        raise SpecError(f"a value is limited to {limits.VALUE_ELEMENTS:,} elements, not {list(shape)}")


def spell(operand: Operand) -> str:
    """For messages."""
    if isinstance(operand, Cut | Masked):
        example = "x[:found]" if isinstance(operand, Cut) else "x[mask]"
        raise SpecError(f"the length of {example} depends on the data, so it cannot stand here")
    if isinstance(operand, tuple):
        return f"[{', '.join(map(spell, operand[:8]))}{', ...' * (len(operand) > 8)}]"
    return repr(operand) if isinstance(operand, str) else str(operand)


def leaves(operand: Operand) -> Iterator[Operand]:
    if isinstance(operand, tuple):
        for item in operand:
            yield from leaves(item)
    else:
        yield operand


def kind_of(operand: Operand) -> int:
    if isinstance(operand, Value):
        return dtypes.kind(operand.dtype)
    kinds, found = (bool, int, float, complex), []
    for leaf in leaves(operand):
        if type(leaf) not in kinds:
            hint = "; join arrays with stack" if isinstance(leaf, Value) else ""
            raise SpecError(f"an array or a number is needed, not {spell(operand)}{hint}")
        found.append(kinds.index(type(leaf)))
    return max(found, default=dtypes.FLOAT)


def common(*operands: Operand) -> DType:
    """Numbers and lists of floats are weak: they take the width of the arrays beside them."""
    kinds = [kind_of(operand) for operand in operands]
    strong = [
        operand.dtype if isinstance(operand, Value) else dtypes.DEFAULTS[kind]
        for operand, kind in zip(operands, kinds, strict=True)
        if isinstance(operand, Value) or (isinstance(operand, tuple) and kind < dtypes.FLOAT)
    ]
    return dtypes.promote(strong, max(kinds))


def stored(region: Region) -> Value:
    element = expr.load(region, indexes.axes(region.shape))
    dtype, buffer = region.dtype, region.buffer
    dtype = (
        dtypes.marked(dtype, buffer.width) if buffer.width != "chosen" and dtype == buffer.dtype else dtype
    )
    return Value(region.shape, dtype, expr.cast(element, dtypes.computing(region.dtype)))


def new_buffer(name: str, shape: Shape, dtype: DType, location: Location | None) -> Buffer:
    """Scratch, from which `stored` gives a value of this dtype again."""
    return Buffer(name, shape, dtypes.bare(dtype), shape, location=location, width=dtypes.width_of(dtype))


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    """A narrow ``dtype`` does not round."""
    dtype = common(operand) if dtype is None else dtype
    inner = dtypes.bare(dtypes.computing(dtype))
    if isinstance(operand, Value):
        return Value(operand.shape, dtype, expr.cast(operand.element, inner), operand.counts)
    if kind_of(operand) > dtypes.kind(dtype):
        return as_value(as_value(operand, dtypes.promote([dtypes.FLOAT64], kind_of(operand))), dtype)
    try:
        with np.errstate(over="ignore"):
            data = np.array(operand, inner)
    except OverflowError:
        raise SpecError(
            f"{spell(operand)} does not fit {dtype.name}; widen the other side with astype"
        ) from None
    except ValueError:
        raise SpecError(f"the rows of {spell(operand)} differ in length") from None
    if data.size > _INLINE_NUMBERS:
        buffer = Buffer(
            f"list of {data.size} numbers", data.shape, inner, data.shape, role="state", init=data.copy
        )
        return Value(data.shape, dtype, stored(buffer.region()).element)
    position, element = indexes.flatten(indexes.axes(data.shape), data.shape), None
    for place, number in reversed(list(enumerate(data.flat))):
        own = expr.constant(number, inner)
        element = own if element is None else expr.select(indexes.below(position, place + 1), own, element)
    return Value(data.shape, dtype, element or expr.constant(0, inner))


def called(function: str, dtype: DType, *parts: Value) -> Value:
    """A function of the kernels' own, element by element."""
    shape, element = (
        joint_shape(*parts),
        expr.call(function, dtypes.bare(dtype), *(it.element for it in parts)),
    )
    return Value(shape, dtype, element, joint_counts(shape, *parts))


def as_length(value: Value) -> Value:
    return Value(value.shape, value.dtype, expr.length(value.element))


def positions(length: int, trailing: int = 0, dtype: DType = dtypes.INT32) -> Value:
    """0, 1, 2 ... along an axis that has so many after it."""
    shape = (length, *[1] * trailing)
    return Value(shape, dtype, expr.cast(indexes.axes(shape)[0], dtype))


def joint_shape(*values: Value) -> Shape:
    rank = max(value.rank for value in values)
    shape = []
    for lengths in zip(*((1,) * (rank - value.rank) + value.shape for value in values), strict=True):
        if len(longer := set(lengths) - {1}) > 1:
            raise SpecError(
                f"{' and '.join(map(str, values))} do not broadcast: shapes are matched from the last axis, "
                "and each pair must be equal or hold a 1; add axes as in x[:, None], or transpose"
            )
        shape.append(longer.pop() if longer else 1)
    return tuple(shape)


def joint_counts(shape: Shape, *operands: Operand) -> Counts:
    """Of operands that broadcast to the shape. An axis of length 1 that is repeated loses its count."""
    each = (it for it in operands if isinstance(it, Value) and it.counts)
    return counts.smaller(
        *(
            {
                axis: count
                for axis, count in it.counts.items()
                if -axis <= len(shape) and it.shape[axis] == shape[axis]
            }
            for it in each
        )
    )


def broadcast(value: Value, shape: Shape) -> Value:
    extra = max(value.rank - len(shape), 0)
    if any(
        own not in (1, wanted)
        for own, wanted in zip(value.shape[::-1], (*shape[::-1], *[1] * extra), strict=False)
    ):
        raise SpecError(f"{value} does not broadcast to {list(shape)}; shapes are matched from the last axis")
    return Value(shape, value.dtype, value.element, joint_counts(shape, value))


def where(condition: Operand, x: Operand, y: Operand) -> Operand:
    if all(isinstance(it, int | float | complex) for it in (condition, x, y)):
        return type(x + y)(x if condition else y) if type(x) is not type(y) else x if condition else y
    dtype = common(x, y)
    parts = as_value(condition, BOOL), as_value(x, dtype), as_value(y, dtype)
    shape = joint_shape(*parts)
    return Value(shape, dtype, expr.select(*(part.element for part in parts)), joint_counts(shape, *parts))


def apply(name: str, *operands: Operand) -> Operand:
    """NumPy's ufunc of that name. On plain numbers it is done now, and they stay weak."""
    ufunc, shared = getattr(np, name), common(*operands)
    refusal = f"{name} is not defined for {' and '.join(map(spell, operands))}"
    if not any(isinstance(operand, Value) for operand in operands):
        try:
            with np.errstate(all="ignore"):
                return _plain(np.asarray(ufunc(*map(np.array, operands))).tolist())
        except (TypeError, ValueError, ArithmeticError, AttributeError):
            raise SpecError(refusal) from None
    if name in _COMPARISONS and (exact := _across_ranges(name, *operands)):
        return replace(exact, counts=joint_counts(exact.shape, *operands))
    if dtypes.is_weak(shared) and (choice := _by_flag(name, operands)):
        return choice
    try:
        inner, *_, result = ufunc.resolve_dtypes((*[dtypes.computing(shared)] * len(operands), None))
    except TypeError:
        hint = "; use ^ or ~, or astype" if shared == BOOL else "; convert it with astype"
        hint += ", or put comparisons in parentheses" * (name in ("bitwise_and", "bitwise_or"))
        raise SpecError(refusal + hint) from None
    if inner.kind == "c" and name not in _FOR_COMPLEX:
        reason = "compute has it only for real numbers" if "arc" in name else "complex numbers have no order"
        raise SpecError(f"{refusal}; {reason}, so use abs, real or imag")
    if dtypes.kind(inner) >= dtypes.FLOAT > dtypes.kind(shared):
        # A quotient of pixels has no more digits than they have, whatever they are divided by.
        few = name == "divide" and dtypes.is_small_integer(common(operands[0]))
        inner = shared = dtypes.FLOAT32 if few else dtypes.inexact(shared)
        result = result if result == BOOL else inner
    parts = [as_value(operand, inner) for operand in operands]
    shape = joint_shape(
        *(own if isinstance(own, Value) else part for own, part in zip(operands, parts, strict=True))
    )
    elements = [part.element for part in parts]
    element = expr.call(name, result := dtypes.bare(result), *elements)
    if name == "bitwise_or" and result == BOOL:  # as a choice, which a constant decides at once
        element = expr.select(elements[0], expr.TRUE, elements[1])
    like = (own for own in (shared, dtypes.real(shared)) if result == dtypes.computing(own))
    return Value(shape, next(like, result), element, joint_counts(shape, *operands))


def _by_flag(name: str, operands: Sequence[Operand]) -> Value | None:
    """Booleans and a plain number give one of two numbers, which are worked out now."""
    flag, *others = (it for it in operands if not isinstance(it, int | float | complex))
    if others or flag.dtype != BOOL:
        return None
    yes, no = (apply(name, *(own if it is flag else it for it in operands)) for own in (True, False))
    return as_value(where(flag, yes, no))


def _plain(data: Any) -> Operand:
    return tuple(map(_plain, data)) if isinstance(data, list) else data


def _across_ranges(name: str, left: Operand, right: Operand) -> Value | None:
    """Integers compare exactly, even if no one type holds both."""
    if max(kind_of(left), kind_of(right)) != dtypes.INTEGER:
        return None
    shared, compare = common(left, right), getattr(np, name)
    for side, (own, other) in enumerate(((left, right), (right, left))):
        if dtypes.kind(shared) == dtypes.INTEGER:
            if type(own) is int and not np.iinfo(shared).min <= own <= np.iinfo(shared).max:
                sign = 1 if own > 0 else -1
                return broadcast(as_value(bool(compare(*((0, sign) if side else (sign, 0))))), other.shape)
        elif (signed := as_value(own)).dtype.kind == "i":
            unsigned = apply(name, *(as_value(as_value(it), dtypes.UINT64) for it in (left, right)))
            return as_value(where(signed < 0, bool(compare(*((0, -1) if side else (-1, 0)))), unsigned))
    return None

"""How much of an axis is real, and what becomes of that when elements are combined or moved.

Behind a declared count lies padding that a statement can see. A count that comes from a mask is *strict*: the
array ends there, as in NumPy. The mark lies in the count's expression, so it follows wherever that does.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from gpuflow.compute import expr, indexes
from gpuflow.compute.dtypes import INT32, INT64
from gpuflow.compute.expr import BOOL, Expr
from gpuflow.tensor import DType, Shape

#: By axis, numbered from the end as -1, -2 and so on: an int32, in terms of the other axes.
Counts: TypeAlias = Mapping[int, Expr]
#: Stands where an axis has a count on some paths through a pipeline, and none on this one.
ABSENT = expr.constant(2**31 - 1, INT32)
#: A position along an axis that is gone.
LOST = expr.variable("lost", 2)


def _call(function: str, count: Expr, number: int, dtype: DType = INT32) -> Expr:
    return expr.call(function, dtype, count, expr.constant(min(number, ABSENT.param), INT32))


def strict(count: Expr) -> Expr:
    return count if is_strict(count) else Expr("length", INT32, (count,), "strict")


def is_strict(count: Expr) -> bool:
    return any(it.param for it in expr.find("length", [count]))


def smaller(*each: Counts) -> Counts:
    joint: dict[int, Expr] = {}
    for counts in each:
        for axis, count in counts.items():
            if (other := joint.setdefault(axis, count)) != count:
                joint[axis] = expr.call("minimum", INT32, other, count)
    return joint


def at_most(count: Expr, length: int) -> Expr:
    return _call("minimum", count, length)


def otherwise(count: Expr, substitute: Expr) -> Expr:
    """The substitute, where the count is absent."""
    return expr.select(expr.call("equal", BOOL, count, ABSENT), substitute, count)


def sliced(count: Expr, places: range, offset: Expr) -> Expr:
    """How many of the rising ``places`` are real, with an index added to each."""
    rest = expr.call("subtract", INT32, count, expr.cast(offset, INT32)) if offset.high else count
    past = _call("subtract", _call("maximum", rest, places.start), places.start + 1)
    taken = at_most(_call("add", _call("floor_divide", past, places.step), 1), len(places))
    return expr.select(expr.call("equal", BOOL, count, ABSENT), ABSENT, taken)


def changed(count: Expr, by: int) -> Expr:
    """Longer or shorter by so much, if it is not 0."""
    new = expr.select(_call("greater", count, 0, BOOL), _call("maximum", _call("add", count, by), 0), count)
    return expr.select(expr.call("equal", BOOL, count, ABSENT), ABSENT, new)


def repeated(count: Expr, times: int) -> Expr:
    return expr.select(expr.call("equal", BOOL, count, ABSENT), ABSENT, _call("multiply", count, times))


def moved(counts: Counts, source: Sequence[Expr], axes: Mapping[int, int], rank: int) -> Counts:
    """For a result of that rank, whose elements come from ``source``. ``axes`` maps the old to the new."""
    found = {}
    for axis, count in counts.items():
        if (new := axes.get(axis + len(source))) is not None:
            (own,) = indexes.at([count], source)
            if own.free.isdisjoint([*LOST.free, indexes.axis_name(new, rank)]):
                found[new - rank] = own
    return found


def shape_of(count: Expr, shape: Shape) -> Shape:
    """Of an array that holds the count of a value with that shape."""
    names = (indexes.axis_name(axis, len(shape)) for axis in range(len(shape)))
    return tuple(length if name in count.free else 1 for name, length in zip(names, shape, strict=True))


def is_real(counts: Counts, shape: Shape, axes: Iterable[int]) -> Expr:
    """Whether an element lies within the counts of these axes."""
    tests = []
    for axis in axes:
        if count := counts.get(axis - len(shape)):
            dtype = INT32 if shape[axis] <= ABSENT.param else INT64
            sides = indexes.axes(shape)[axis], expr.length(count)
            tests.append(expr.call("less", BOOL, *(expr.cast(it, dtype) for it in sides)))
    return functools.reduce(expr.both, tests, expr.TRUE)

"""Arithmetic on indexes, simplified by their bounds, so that a reshape of dense data costs nothing."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from gpuflow.compute.expr import BOOL, FALSE, INDEX, TRUE, Expr, cast, constant, loop, select, variable, walk
from gpuflow.tensor import Shape, dense_strides

Terms = dict[Expr, int]


def terms_of(index: Expr) -> tuple[Terms, int]:
    """An index as a sum of multiples, plus a number."""
    if index.op == "affine":
        return dict(zip(index.args, index.param[0], strict=True)), index.param[1]
    return ({}, index.param) if index.op == "constant" else ({index: 1}, 0)


def affine(parts: Iterable[tuple[Expr, int]], number: int = 0) -> Expr:
    terms: Terms = {}
    for part, factor in parts:
        inner, offset = terms_of(part)
        number += factor * offset
        for term, own in inner.items():
            terms[term] = terms.get(term, 0) + factor * own
    terms = {term: factor for term, factor in terms.items() if factor}
    for term, factor in terms.items():
        if term.op == "remainder":  # x % n + n * (x // n) is x
            quotient = _quotient(term.args[0], term.param)
            if terms.get(quotient) == factor * term.param:
                others = (pair for pair in terms.items() if pair[0] not in (term, quotient))
                return affine([*others, (term.args[0], factor)], number)
    if not terms:
        return constant(number, INDEX)
    args = tuple(sorted(terms, key=lambda term: (-abs(terms[term]), term.digest, term.buffers)))
    factors = tuple(terms[term] for term in args)
    if (factors, number) == ((1,), 0):
        return args[0]
    ends = [sorted((term.low * factor, term.high * factor)) for term, factor in terms.items()]
    bounds = number + sum(low for low, _ in ends), number + sum(high for _, high in ends)
    return Expr("affine", INDEX, args, (factors, number), bounds)


def scaled(index: Expr, factor: int = 1, plus: int = 0) -> Expr:
    return affine([(index, factor)], plus)


def _quotient(index: Expr, divisor: int) -> Expr:
    return Expr("quotient", INDEX, (index,), divisor, (index.low // divisor, index.high // divisor))


def _split(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """As ``divisor * whole + rest``, where ``rest`` is not negative."""
    terms, number = terms_of(index)
    rest = affine((pair for pair in terms.items() if pair[1] % divisor), number)
    shift = rest.low // divisor
    whole = affine(
        ((term, factor // divisor) for term, factor in terms.items() if not factor % divisor), shift
    )
    return whole, scaled(rest, 1, -shift * divisor)


def divide(index: Expr, divisor: int) -> tuple[Expr, Expr]:
    """As ``divmod``."""
    whole, rest = _split(index, divisor)
    if rest.high < divisor:
        return whole, rest
    common = divisor
    for factor in terms_of(rest)[0].values():  # (4 * x + 1) % 12 is 4 * (x % 3) + 1
        if (common := math.gcd(common, factor)) > 1 and (parts := _split(rest, common))[1].high < common:
            quotient, remainder = divide(parts[0], divisor // common)
            return affine([(whole, 1), (quotient, 1)]), affine([(remainder, common), (parts[1], 1)])
    remainder = Expr("remainder", INDEX, (rest,), divisor, (0, divisor - 1))
    return affine([(whole, 1), (_quotient(rest, divisor), 1)]), remainder


def clamp(value: Expr, length: int) -> Expr:
    """The index below ``length`` that is nearest to any integer."""
    if value.op == "cast" and value.args[0].dtype == INDEX and value.args[0].high < 2**31:
        value = value.args[0] if value.dtype.kind == "i" and value.dtype.itemsize >= 4 else value
    if value.op == "constant":
        value = constant(int(value.param), INDEX)
    low, high = (value.low, value.high) if value.dtype == INDEX else (-1, length)
    if low >= 0 and high < length:
        return value
    low, high = (min(max(bound, 0), length - 1) for bound in (low, high))
    return constant(low, INDEX) if low == high else Expr("clamp", INDEX, (value,), length, (low, high))


def below(index: Expr, limit: int) -> Expr:
    return (
        TRUE if index.high < limit else FALSE if index.low >= limit else Expr("below", BOOL, (index,), limit)
    )


def axis_name(axis: int, rank: int) -> str:
    """Axes are counted from the last, so that broadcasting changes no expression."""
    return f"axis{rank - axis}"


def axes(shape: Shape) -> list[Expr]:
    return [variable(axis_name(axis, len(shape)), length) for axis, length in enumerate(shape)]


def flatten(indexes: Sequence[Expr], shape: Shape) -> Expr:
    return affine(zip(indexes, dense_strides(shape, 1), strict=True))


def unflatten(position: Expr, shape: Shape) -> list[Expr]:
    indexes = []
    for length in reversed(shape):
        position, index = divide(position, length)
        indexes.append(index)
    return indexes[::-1]


def offset(load: Expr) -> Expr:
    """In elements from the start of the region."""
    return affine(zip(load.args, (step // load.dtype.itemsize for step in load.param.strides), strict=True))


def rewrite(
    roots: Sequence[Expr],
    op: str,
    change: Callable[[Expr], Expr],
    enter: Callable[[Expr], bool] = lambda _: True,
) -> list[Expr]:
    """Builds the roots anew from the bottom, with ``change`` applied to each part that was an ``op``."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots, enter):
        rebuilt = with_args(expr, tuple(new.get(arg, arg) for arg in expr.args))
        new[expr] = change(rebuilt) if expr.op == op else rebuilt
    return [new.get(root, root) for root in roots]


def substitute(roots: Sequence[Expr], values: Mapping[str, Expr]) -> list[Expr]:
    return rewrite(
        roots,
        "variable",
        lambda expr: values[expr.param],
        lambda expr: not expr.free.isdisjoint(values),
    )


def at(roots: Sequence[Expr], indexes: Sequence[Expr]) -> list[Expr]:
    """With an index in place of each axis."""
    return substitute(roots, {axis_name(axis, len(indexes)): index for axis, index in enumerate(indexes)})


def with_args(expr: Expr, args: tuple[Expr, ...]) -> Expr:
    if args == expr.args:
        return expr
    match expr.op:
        case "affine":
            return affine(zip(args, expr.param[0], strict=True), expr.param[1])
        case "quotient" | "remainder":
            return divide(args[0], expr.param)[expr.op == "remainder"]
        case "clamp":
            return clamp(args[0], expr.param)
        case "below":
            return below(args[0], expr.param)
        case "select":
            return select(*args)
        case "cast":
            return cast(args[0], expr.dtype)
        case "loop":
            return loop(expr.param[0], expr.param[1], *args)
    return Expr(expr.op, expr.dtype, args, expr.param, binds=expr.param[0] if expr.op == "reduce" else "")

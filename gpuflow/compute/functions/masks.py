"""``x[mask]`` and ``x[:found]``, whose lengths depend on the data, and what may be done with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gpuflow.compute import dtypes, expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.functions import table
from gpuflow.compute.functions.indexing import cut_at, gather_along
from gpuflow.compute.functions.layout import reshape, with_rank
from gpuflow.compute.functions.selection import find
from gpuflow.compute.values import (
    Cut,
    Masked,
    Operand,
    Value,
    as_value,
    kind_of,
    leaves,
    spell,
)
from gpuflow.errors import SpecError

Uneven = Cut | Masked
_ALL = slice(None)
_ELEMENTWISE = {
    "abs", "sign", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "hypot", "sigmoid", "sin", "cos",
    "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arctan2", "erf", "erfc", "floor", "ceil",
    "round", "minimum", "maximum", "clip", "where", "isnan", "isfinite", "isinf", "real", "imag", "conj",
    "angle", "astype", "copy", "square", "power", "mod", "rint", "sinc", "isclose", "nan_to_num",
    "logical_and", "logical_or", "logical_xor", "logical_not",
}  # fmt: skip
#: The reductions that take the mask as it is, and those that need the elements side by side.
_WITH_WHERE = {
    "sum", "prod", "mean", "var", "std", "min", "max", "any", "all", "median", "quantile", "percentile",
}  # fmt: skip
_BY_COUNT = {
    "argmin", "argmax", "nansum", "nanmean", "count_nonzero", "linalg.norm", "allclose", "bincount",
    "histogram",
}  # fmt: skip
#: These give as many elements as they take.
_ALONG = ("sort", "argsort", "cumsum", "cumprod")
_NOT_EMPTY = ("min", "max", "argmin", "argmax")


def mask_among(x: Value, items: Sequence[Operand]) -> tuple[int, Value] | None:
    """For ``x[mask]`` and ``x[:, mask]``: its first axis, and the mask, which broadcasts to ``x``."""
    others = [it for it in items if it is not ... and it != _ALL]
    if len(others) != 1 or not isinstance(others[0], Value | tuple) or kind_of(others[0]) != dtypes.BOOLEAN:
        return None
    mask, place = as_value(others[0]), next(at for at, it in enumerate(items) if it is others[0])
    axis = x.rank - mask.rank - len(items[place + 1 :]) if ... in items[:place] else place
    if axis < 0 or not mask.rank or mask.shape != x.shape[axis : axis + mask.rank] or items.count(...) > 1:
        raise SpecError(f"the mask {mask} must have the shape of the axes of {x} that it stands for")
    if len(items) - items.count(...) - 1 + mask.rank > x.rank:
        raise SpecError(f"too many indexes for {x}, which has {x.rank} axes")
    wide = reshape(mask.uncounted(), (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
    return axis, with_rank(wide.with_counts_of(mask, mask.other_axes()), x.rank)


def masked(x: Value, items: Sequence[Operand]) -> Masked | None:
    if not (found := mask_among(x, items)):
        return None
    (axis, mask), rank = found, next(as_value(it).rank for it in items if isinstance(it, Value | tuple))
    own = range(axis, axis + rank)
    if real := x.with_counts_of(mask, mask.other_axes()).real_part(own):
        mask = mask & real

    def flat(part: Value) -> Value:
        shape = (*part.shape[:axis], math.prod(x.shape[axis : own.stop]), *part.shape[own.stop :])
        kept = {it: it if it < axis else it - rank + 1 for it in part.other_axes(*own)}
        return reshape(part.uncounted(), shape).with_counts_of(part, kept)

    return Masked(flat(x), axis, flat(mask.uncounted()))


def gathered(build: Builder, x: Uneven) -> Cut:
    """With the elements that are taken side by side."""
    if isinstance(x, Cut):
        return x
    length = x.value.shape[x.axis]
    if x.mask.size != length:
        raise SpecError(
            "the mask differs from row to row by a count; reduce with where=, as in sum(x, 1, where=mask)"
        )
    places, found = find(build, reshape(x.mask, length), length)
    index = with_rank(reshape(places, (length, *[1] * (x.value.rank - x.axis - 1))), x.value.rank)
    return cut_at(gather_along(x.value, index, x.axis), x.axis, found)


def counted(build: Builder, x: Operand) -> Operand:
    """For what takes an array with a count, and leaves its padding out."""
    return gathered(build, x).value if isinstance(x, Cut | Masked) else x


def _extent(x: Uneven) -> tuple[object, ...]:
    own = x.mask if isinstance(x, Masked) else x.count
    return type(x), x.axis - x.value.rank, x.value.shape[x.axis], own.element


def elementwise(build: Builder, work: Callable[..., Operand], *operands: Operand) -> Operand:
    """On operands that may have been taken by one and the same mask or count."""
    if not (uneven := [it for it in operands if isinstance(it, Cut | Masked)]):
        return work(*operands)
    first, axis = uneven[0], uneven[0].axis - uneven[0].value.rank
    others = (as_value(it) for it in operands if isinstance(it, Value | tuple))
    if len(set(map(_extent, uneven))) > 1 or any(it.rank >= -axis and it.shape[axis] != 1 for it in others):
        raise SpecError(
            "the length of x[mask] or x[:found] depends on the data, so beside it stands a scalar, "
            "or another array with the same mask or end"
        )
    taken = first.mask if isinstance(first, Masked) else first.value.real_part([first.axis])
    reached, build.reached = build.reached, expr.both(build.reached, taken.element if taken else expr.TRUE)
    result = as_value(work(*(it.value if isinstance(it, Cut | Masked) else it for it in operands)))
    build.reached = reached
    if isinstance(first, Cut):
        return cut_at(result, axis + result.rank, first.count)
    return replace(first, value=result, axis=axis + result.rank)


def call(build: Builder, name: str, args: Sequence[Operand], keywords: Mapping[str, Operand]) -> Operand:
    """As `table.call`, with arguments of either kind."""
    given = [*args, *keywords.values()]

    def work(*own: Operand) -> Operand:
        return table.call(build, name, own[: len(args)], dict(zip(keywords, own[len(args) :], strict=True)))

    if not any(isinstance(it, Cut | Masked) for it in given):
        return work(*given)
    if name in _ELEMENTWISE or (name in ("min", "max") and len(args) > 1):
        return elementwise(build, work, *given)
    if name == "len" and len(given) == 1:
        return given[0].value.shape[0] if given[0].axis else length_of(build, given[0])
    first = given[0]
    if name in _ALONG and args and isinstance(first, Cut | Masked) and first.value.rank == 1:
        taken = gathered(build, first)
        return cut_at(as_value(work(taken.value, *given[1:])), 0, taken.count)
    if (
        not (args and isinstance(first, Cut | Masked) and name in _WITH_WHERE | _BY_COUNT)
        or "where" in keywords
    ):
        spell(tuple(it for it in leaves(tuple(given)) if isinstance(it, Cut | Masked)))
    if isinstance(first, Masked) and name in _WITH_WHERE:
        result = table.call(build, name, [first.value, *args[1:]], {**keywords, "where": first.mask})
    else:
        result = work(*(counted(build, it) for it in given))
    if not _takes_axis(first, name, args, keywords):
        raise SpecError(f"{name} must reduce axis {first.axis} here, since its length depends on the data")
    if name in _NOT_EMPTY and keywords.get("initial") is None:
        problem = f"{name} has no value, since no element is taken" + "; give it initial=" * (
            name in ("min", "max")
        )
        build.fail_if(length_of(build, first) < 1, as_value(1), problem, "")
    return result


def _takes_axis(x: Uneven, name: str, args: Sequence[Operand], keywords: Mapping[str, Operand]) -> bool:
    place = {"quantile": 2, "percentile": 2, "linalg.norm": 2, "histogram": 9, "allclose": 9}.get(name, 1)
    axis = -1 if name == "bincount" else keywords.get("axis", args[place] if len(args) > place else None)
    return x.axis in table.axes_of(x.value, axis)


def length_of(build: Builder, x: Uneven) -> Value:
    """Along its uneven axis."""
    if isinstance(x, Cut):
        return as_value(x.count, dtypes.INT64)
    total = table.call(build, "sum", [x.mask, x.axis], {})
    return reshape(total, ()) if total.size == 1 else as_value(total)

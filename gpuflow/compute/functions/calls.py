"""Calls a function of the table with arguments whose lengths may depend on the data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gpuflow.compute import counts, dtypes
from gpuflow.compute.builder import Builder
from gpuflow.compute.functions import table
from gpuflow.compute.functions.layout import changed
from gpuflow.compute.functions.masks import counted, elementwise, length_of
from gpuflow.compute.values import (
    Cut,
    Length,
    Masked,
    Operand,
    Value,
    apply,
    as_value,
    leaves,
)

_ELEMENTWISE = {
    "abs", "sign", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "hypot", "sigmoid", "sin", "cos",
    "tan", "sinh", "cosh", "tanh", "arcsin", "arccos", "arctan", "arctan2", "erf", "erfc", "floor", "ceil",
    "round", "minimum", "maximum", "clip", "where", "isnan", "isfinite", "isinf", "real", "imag", "conj",
    "angle", "astype", "copy", "square", "power", "mod", "rint", "sinc", "isclose", "nan_to_num",
    "logical_and", "logical_or", "logical_xor", "logical_not",
}  # fmt: skip
#: The reductions that take the mask as it is.
_WITH_WHERE = {
    "sum", "prod", "mean", "var", "std", "min", "max", "any", "all", "median", "quantile", "percentile",
}  # fmt: skip
#: These leave out what lies behind a count, so their result may have none.
_USE_COUNTS = _WITH_WHERE | {
    "argmin", "argmax", "nansum", "nanmean", "nanstd", "nanmin", "nanmax", "nanmedian", "count_nonzero",
    "linalg.norm", "allclose", "bincount", "histogram", "len", "dot", "matmul", "take", "take_along_axis",
    "searchsorted", "interp", "find", "flatnonzero", "nms", "sample", "random.choice", "add.reduceat",
    "maximum.reduceat", "minimum.reduceat",
}  # fmt: skip
_STACKS = ("stack", "array")
_NOT_EMPTY = ("min", "max", "argmin", "argmax", "nanmin", "nanmax")
#: The place of the shape among the arguments of those that make an array.
_SHAPE_AT = {
    "arange": 0, "zeros": 0, "ones": 0, "full": 0, "random.random": 0, "random.standard_normal": 0,
    "random.choice": 1, "random.uniform": 2, "random.normal": 2, "random.randint": 2,
}  # fmt: skip


def call(build: Builder, name: str, args: Sequence[Operand], keywords: Mapping[str, Operand]) -> Operand:
    """As `table.call`."""
    given = [*args, *keywords.values()]

    def work(*own: Operand) -> Operand:
        return table.call(build, name, own[: len(args)], dict(zip(keywords, own[len(args) :], strict=True)))

    if name in _ELEMENTWISE or (name in ("min", "max") and len(args) > 1):
        return elementwise(build, work, *given)
    if (made := _made_to_length(build, name, args, keywords)) is not None:
        return made
    first = given[0] if args else None
    if isinstance(first, Masked) and name in _WITH_WHERE and _is_reduced_whole(first, name, args, keywords):
        result = table.call(build, name, [first.value, *args[1:]], {**keywords, "where": first.mask})
        lengths = [length_of(build, first)] if name in _NOT_EMPTY else []
    else:
        result, lengths = work(*(given := counted(build, tuple(given)))), []
        named = dict(zip(keywords, given[len(args) :], strict=True))
        beside = [named.get("where"), named.get("weights"), *given[1:2] * (name in ("bincount", "allclose"))]
        build.require_equal_lengths(*given[:1], *beside)
        if name in _STACKS and args and isinstance(given[0], tuple):
            build.require_equal_lengths(*given[0])
        if name not in _USE_COUNTS:
            table.require_ends_kept(name, given, result)
        elif name in _NOT_EMPTY and isinstance(own := given[0], Value):
            axes = table.axes_of(own, keywords.get("axis", args[1] if len(args) > 1 else None))
            lengths = [own.real_length(it) for it in own.strict_axes if it in axes]
    for length in lengths if keywords.get("initial") is None else ():
        remedy = "; give it initial=" * (name in ("min", "max"))
        build.require(length > 0, f"{name} has no value, since no element is taken{remedy}")
    return result


def _is_reduced_whole(x: Masked, name: str, args: Sequence[Operand], keywords: Mapping[str, Operand]) -> bool:
    place = 2 if name in ("quantile", "percentile") else 1
    axis = keywords.get("axis", args[place] if len(args) > place else None)
    others = leaves((*args[1:], *keywords.values()))
    is_alone = "where" not in keywords and not any(isinstance(it, Cut | Masked) for it in others)
    return is_alone and x.axis in table.axes_of(x.value, axis)


def _made_to_length(
    build: Builder, name: str, args: Sequence[Operand], keywords: Mapping[str, Operand]
) -> Value | None:
    """For ``zeros(len(z))`` and the like: an array with the room of ``z``, and its count."""
    if name == "arange" and len(args) == 2 and type(args[0]) is int and isinstance(end := args[1], Length):
        length = Length((), end.dtype, (end - args[0]).element, room=max(end.room - args[0], 0))
        return as_value(call(build, name, [length], keywords) + args[0])
    place, key = _SHAPE_AT.get(name, len(args)), "size" if name.startswith("random") else "shape"
    shape = args[place] if place < len(args) else keywords.get(key) if name in _SHAPE_AT else None
    lengths = shape if isinstance(shape, tuple) else (shape,)
    if not any(isinstance(it, Length) for it in lengths) or (name == "arange" and len(args) > 1):
        return None
    if name == "random.choice" and not keywords.get("replace", args[2] if len(args) > 2 else True):
        return None
    rooms = tuple(it.room if isinstance(it, Length) else it for it in lengths)
    if place < len(args):
        made = call(build, name, changed(args, place, rooms if lengths is shape else rooms[0]), keywords)
    else:
        made = call(build, name, args, {**keywords, key: rooms})
    ends = enumerate(lengths, -len(lengths))
    own = {
        axis: as_value(apply("maximum", it, 0), dtypes.INT32).element
        for axis, it in ends
        if isinstance(it, Length)
    }
    return replace(as_value(made), counts=counts.smaller(made.counts, own))

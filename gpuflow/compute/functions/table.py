"""The table of functions, and the checks that their arguments share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpuflow.compute import dtypes
from gpuflow.compute.builder import Builder
from gpuflow.compute.values import Operand, Value, as_value, kind_of, leaves, spell
from gpuflow.errors import SpecError, suggest
from gpuflow.tensor import DType, Shape, dtype_named

F = TypeVar("F", bound=Callable[..., Any])


class Entry(NamedTuple):
    function: Callable[..., Any]
    #: ``x.name(...)`` means ``name(x, ...)``.
    method: bool


FUNCTIONS: dict[str, Entry] = {}


def function(name: str = "", method: bool = False) -> Callable[[F], F]:
    """Its signature is the one that users call, but for a first parameter ``build``."""

    def register(given: F) -> F:
        FUNCTIONS[name or given.__name__.rstrip("_")] = Entry(given, method)
        return given

    return register


def call(build: Builder, name: str, args: Sequence[Operand], keywords: Mapping[str, Operand]) -> Operand:
    given = FUNCTIONS[name].function
    parameters = list(inspect.signature(given).parameters.values())
    first = [build] if parameters[0].name == "build" else []
    shown = inspect.Signature([it.replace(annotation=it.empty) for it in parameters[len(first) :]])
    for key in keywords:
        if key not in shown.parameters:
            raise SpecError(f"{name}{shown} has no keyword '{key}'{suggest(key, shown.parameters)}")
    try:
        shown.bind(*args, **keywords)
    except TypeError as error:
        raise SpecError(f"{name}{shown}: {error}") from None
    return given(*first, *args, **keywords)


def require_ends_kept(name: str, given: Sequence[Operand], result: Operand) -> None:
    """A function that drops a strict count has taken what lies behind it for data."""

    def most(operand: Operand) -> int:
        return max((len(it.strict_axes) for it in leaves(operand) if isinstance(it, Value)), default=0)

    if most(result) < most(tuple(given)):
        raise SpecError(
            f"{name} needs a length that is known before the run, but this one depends on the data; "
            "keep the full size, as in where(mask, x, 0)"
        )


def whole(operand: Operand, what: str, least: int | None = None) -> int:
    """A number that is known before the run."""
    if isinstance(operand, Value):
        raise SpecError(
            f"{what} must be known before the run, but this is {operand}; use a number or a param"
        )
    if type(operand) is not int:
        hint = "; divide with //, or write int(...)" if isinstance(operand, float) else ""
        raise SpecError(f"{what} must be a whole number, not {spell(operand)}{hint}")
    if least is not None and operand < least:
        raise SpecError(f"{what} must be {least} or more, not {operand}")
    return operand


def wholes(operand: Operand, what: str, least: int | None = None) -> Shape:
    return tuple(whole(it, what, least) for it in (operand if isinstance(operand, tuple) else [operand]))


def integers(operand: Operand, what: str) -> Value:
    if kind_of(operand) != dtypes.INTEGER:
        is_mask = kind_of(operand) == dtypes.BOOLEAN
        hint = "a mask stands alone, as in x[mask] or x[:, mask]" if is_mask else "convert it with astype"
        raise SpecError(f"{what} must be an integer, not {spell(operand)}; {hint}")
    return as_value(operand)


def fixed(value: Value, what: str) -> Value:
    """For an array whose count a function could not follow."""
    if -1 in value.counts or value.strict_axes:
        raise SpecError(f"the length of {what} must be known before the run, but it depends on the data")
    return value


def number(operand: Operand, what: str) -> float:
    if not isinstance(operand, int | float):
        raise SpecError(f"{what} must be a number or a param, not {spell(operand)}")
    return operand


def choice(operand: Operand, what: str, known: Sequence[str]) -> str:
    if not isinstance(operand, str) or operand not in known:
        raise SpecError(f"unknown {what} {spell(operand)}{suggest(operand, known)}")
    return operand


def axis_of(value: Value, axis: Operand, extra: int = 0) -> int:
    """``extra`` axes are about to be added."""
    rank = value.rank + extra
    if not -rank <= (axis := whole(axis, "an axis")) < rank:
        remedy = f"choose from {-rank} to {rank - 1}" if rank else "it is a scalar"
        raise SpecError(f"{value} has no axis {axis}; {remedy}")
    return int(axis % rank)


def axes_of(value: Value, axis: Operand) -> Shape:
    """None stands for all."""
    axes = (
        tuple(range(value.rank))
        if axis is None
        else tuple(axis_of(value, it) for it in wholes(axis, "an axis"))
    )
    if len(set(axes)) < len(axes):
        raise SpecError(f"{spell(axis)} names an axis of {value} twice")
    return axes


def dtype_of(operand: Operand) -> DType:
    if isinstance(operand, np.dtype):
        return operand
    if not isinstance(operand, str):
        raise SpecError(f"a dtype such as float32 is needed, not {spell(operand)}")
    return dtype_named(operand)

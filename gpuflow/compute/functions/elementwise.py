"""Functions of one element at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpuflow.compute import dtypes, expr, values
from gpuflow.compute.builder import Builder
from gpuflow.compute.functions.table import dtype_of, function, number, whole
from gpuflow.compute.values import Operand, Value, apply, as_value, kind_of, spell
from gpuflow.errors import SpecError
from gpuflow.spec import limits

function()(values.where)


def _ufunc(name: str) -> Callable[..., Operand]:
    return (lambda x: apply(name, x)) if getattr(np, name).nin == 1 else (lambda x, y: apply(name, x, y))


for _name in (
    "sign", "sqrt", "exp", "expm1", "log", "log2", "log10", "log1p", "sin", "cos", "tan", "arcsin", "arccos",
    "arctan", "sinh", "cosh", "tanh", "arctan2", "hypot", "floor", "ceil", "minimum", "maximum", "isnan",
    "isfinite",
):  # fmt: skip
    function(_name)(_ufunc(_name))
function("abs")(_ufunc("absolute"))
function("conj", method=True)(_ufunc("conjugate"))


@function(method=True)
def astype(x: Operand, dtype: Operand) -> Value:
    dtype = dtype_of(dtype)
    if not isinstance(x, Value):
        x = as_value(x, dtypes.FLOAT64 if kind_of(x) == dtypes.FLOAT else dtype)
    return Value(x.shape, dtype, expr.cast(expr.cast(x.element, dtype), dtypes.computing(dtype)), x.counts)


@function(method=True)
def copy(x: Operand) -> Operand:
    """Every name is a value already. This says so where NumPy would make a view."""
    return x


def power(build: Builder, x: Operand, y: Operand) -> Operand:
    if isinstance(x, Value) and type(y) in (int, float) and y in (2, 0.5, -1):  # exact, as in NumPy
        x = as_value(x, values.common(x, y))
        if y != -1 or kind_of(x) >= dtypes.FLOAT:
            return x * x if y == 2 else 1 / x if y == -1 else apply("sqrt", x)
    if values.common(x, y).kind == "i":
        remedy = " is negative; convert the base to a float with astype"
        if isinstance(y, Value):
            build.fail_if(y < 0, y, "an integer's exponent ", remedy)
        elif as_value(y).size and np.min(y) < 0:
            raise SpecError(f"an integer's exponent {spell(y)}{remedy}")
    return apply("power", x, y)


@function(method=True)
def round_(x: Operand, decimals: Operand = 0) -> Operand:
    if abs(decimals := whole(decimals, "decimals")) > limits.DECIMALS:
        raise SpecError(f"decimals must lie between -{limits.DECIMALS} and {limits.DECIMALS}, not {decimals}")
    scale = 10.0 ** abs(decimals)
    if kind_of(x) <= dtypes.INTEGER:
        return x if decimals >= 0 else astype(round_(as_value(x, dtypes.FLOAT64), decimals), values.common(x))
    if not decimals:
        return round(x) if isinstance(x, float) and math.isfinite(x) else apply("rint", x)
    there, back = ("multiply", "divide") if decimals > 0 else ("divide", "multiply")
    return apply(back, apply("rint", apply(there, x, scale)), scale)


@function(method=True)
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Operand:
    for name, bound in (("maximum", min), ("minimum", max)):
        if type(bound) is int and kind_of(x) == dtypes.INTEGER:  # one beyond the type's range cuts nothing
            end = dtypes.extreme(values.common(x), highest=name == "minimum")
            bound = None if (bound > end if name == "minimum" else bound < end) else bound
        x = x if bound is None else apply(name, x, bound)
    return x


def _part(name: str, x: Value) -> Value:
    return Value(x.shape, dtypes.real(x.dtype), expr.call(name, dtypes.real(x.dtype), x.element), x.counts)


@function()
def real(x: Operand) -> Operand:
    if isinstance(x, complex):
        return x.real
    return _part("real", as_value(x)) if kind_of(x) == dtypes.COMPLEX else x


@function()
def imag(x: Operand) -> Operand:
    if isinstance(x, int | float | complex):
        return x.imag
    x = as_value(x)
    return _part("imag", x) if x.dtype.kind == "c" else replace(x, element=as_value(False, x.dtype).element)


@function()
def angle(x: Operand) -> Operand:
    return apply("arctan2", imag(x), real(x))


def as_inexact(x: Operand) -> Value:
    return as_value(x, dtypes.inexact(values.common(x)))


def squared_length(x: Value) -> Value:
    return as_value(real(x) * real(x) + imag(x) * imag(x)) if x.dtype.kind == "c" else x * x


def _special(name: str) -> Callable[..., Operand]:
    def special(x: Operand) -> Operand:
        if isinstance(x, int | float):
            return getattr(math, name)(x)
        x = as_inexact(x)
        if x.dtype.kind == "c":
            raise SpecError(f"{name} is not defined for {x}; use abs, real or imag")
        return replace(x, element=expr.call(name, x.element.dtype, x.element))

    return special


function("erf")(_special("erf"))
function("erfc")(_special("erfc"))


@function()
def sigmoid(x: Operand) -> Operand:
    return apply("divide", 1, apply("add", 1, apply("exp", apply("multiply", x, -1.0))))


@function()
def ceil_div(x: Operand, y: Operand) -> int:
    return -(-whole(x, "a dividend") // whole(y, "a divisor", 1))


@function()
def int_(x: Operand) -> Operand:
    if isinstance(x, Value):
        return astype(x, dtypes.INT64)
    if not abs(number(x, "the argument of int")) < 2**63:
        raise SpecError(f"{x} does not fit int64")
    return int(x)


@function()
def float_(x: Operand) -> Operand:
    return as_inexact(x) if isinstance(x, Value) else float(number(x, "the argument of float"))

"""NumPy's functions that are short formulas of others."""

from __future__ import annotations

import math

import ml_dtypes

from gpuflow.compute import dtypes, values
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import BOOL
from gpuflow.compute.functions import reductions
from gpuflow.compute.functions.arranging import expand_dims, ravel, squeeze, take
from gpuflow.compute.functions.elementwise import as_inexact, astype, imag, power, real, squared_length
from gpuflow.compute.functions.layout import moved, stack
from gpuflow.compute.functions.libraries import matmul
from gpuflow.compute.functions.table import axes_of, axis_of, call, function, number
from gpuflow.compute.values import Operand, Value, apply, as_value, common, spell, where
from gpuflow.errors import SpecError

function("power")(lambda build, x, y: power(build, x, y))
function("matmul")(matmul)
function("square")(lambda build, x: power(build, x, 2))
function("mod")(lambda x, y: apply("remainder", x, y))
function("rint")(lambda x: apply("rint", x))


def _truth(x: Operand) -> Operand:
    return apply("not_equal", x, False)


function("logical_not")(lambda x: apply("equal", x, False))
function("logical_and")(lambda x, y: apply("bitwise_and", _truth(x), _truth(y)))
function("logical_or")(lambda x, y: apply("bitwise_or", _truth(x), _truth(y)))
function("logical_xor")(lambda x, y: apply("not_equal", _truth(x), _truth(y)))


@function()
def isinf(x: Operand) -> Operand:
    if values.kind_of(x) == dtypes.COMPLEX:
        return apply("bitwise_or", isinf(real(x)), isinf(imag(x)))
    return apply("equal", apply("absolute", x), math.inf)


@function()
def sinc(x: Operand) -> Operand:
    angle = apply("multiply", x, math.pi)
    return where(apply("equal", angle, 0), 1, apply("divide", apply("sin", angle), angle))


@function()
def nan_to_num(x: Operand, *, nan: Operand = 0.0, posinf: Operand = None, neginf: Operand = None) -> Operand:
    if (kind := values.kind_of(x)) < dtypes.FLOAT:
        return x
    if kind == dtypes.COMPLEX:
        one, other = (nan_to_num(it(x), nan=nan, posinf=posinf, neginf=neginf) for it in (real, imag))
        return one + other * 1j
    value = astype(x, common(x))  # a narrow float may overflow only as it is rounded
    most = float(ml_dtypes.finfo(dtypes.bare(value.dtype)).max)
    for found, substitute, what in (
        (apply("isnan", value), nan, "nan"),
        (apply("equal", value, math.inf), most if posinf is None else posinf, "posinf"),
        (apply("equal", value, -math.inf), -most if neginf is None else neginf, "neginf"),
    ):
        value = where(found, number(substitute, what), value)
    return value


@function()
def isclose(
    a: Operand, b: Operand, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: Operand = False
) -> Operand:
    a, b = (as_value(it, dtypes.inexact(common(a, b))) for it in (a, b))
    is_near = apply("absolute", a - b) <= apply("absolute", b) * rtol + atol
    close = is_near & apply("isfinite", b) | apply("equal", a, b)
    return close | apply("isnan", a) & apply("isnan", b) if number(equal_nan, "equal_nan") else close


@function()
def allclose(
    build: Builder,
    a: Operand,
    b: Operand,
    rtol: Operand = 1e-5,
    atol: Operand = 1e-8,
    equal_nan: Operand = False,
) -> Operand:
    return call(build, "all", [isclose(a, b, rtol, atol, equal_nan)], {})


@function()
def count_nonzero(build: Builder, x: Operand, axis: Operand = None, *, keepdims: Operand = False) -> Value:
    return reductions.sum_(build, as_value(x, BOOL), axis, keepdims=keepdims)


def _known(x: Operand) -> Operand:
    return apply("invert", apply("isnan", as_value(x)))


def _without_nan(name: str) -> None:
    @function(f"nan{name}")
    def reduce(
        build: Builder, x: Operand, axis: Operand = None, dtype: Operand = None, *, keepdims: Operand = False
    ) -> Operand:
        known = _known(x)
        return call(build, name, [x, axis, dtype], {"keepdims": keepdims, "where": known})


_without_nan("sum")
_without_nan("mean")


def _ranked_without_nan(name: str) -> None:
    @function(f"nan{name}")
    def reduce(build: Builder, x: Operand, axis: Operand = None, *, keepdims: Operand = False) -> Operand:
        known, over = _known(x), {"axis": axis, "keepdims": keepdims}
        result = call(build, name, [x], {**over, "where": known})
        if values.kind_of(x) < dtypes.FLOAT:
            return result
        return where(call(build, "any", [known], over), result, math.nan)


for _name in ("min", "max", "median"):
    _ranked_without_nan(_name)


@function()
def nanstd(
    build: Builder, x: Operand, axis: Operand = None, *, ddof: Operand = 0, keepdims: Operand = False
) -> Operand:
    known = _known(x)
    spread = call(build, "std", [x, axis], {"ddof": ddof, "keepdims": keepdims, "where": known})
    return where(count_nonzero(build, known, axis, keepdims=keepdims) > ddof, spread, math.nan)


@function(method=True)
def dot(build: Builder, a: Operand, b: Operand) -> Operand:
    left, right = as_value(a), as_value(b)
    if not (left.rank and right.rank):
        return apply("multiply", a, b)
    if left.rank == 1 or right.rank <= 2:
        return matmul(build, a, b)
    rows = expand_dims(left, tuple(range(left.rank - 1, left.rank + right.rank - 2)))
    return squeeze(matmul(build, rows, b), -2)


@function()
def outer(a: Operand, b: Operand) -> Value:
    return expand_dims(ravel(a), 1) * ravel(b)


@function()
def cross(build: Builder, a: Operand, b: Operand, *, axis: Operand = -1) -> Value:
    left, right = (moved(it, axis_of(it, axis), -1) for it in map(as_value, (a, b)))
    if left.shape[-1] != 3 or right.shape[-1] != 3:
        raise SpecError(f"cross needs vectors of length 3 along axis {axis}, not {spell(a)} and {spell(b)}")
    u, v = ([take(build, side, at, -1) for at in range(3)] for side in (left, right))
    return stack(tuple(u[at - 2] * v[at - 1] - u[at - 1] * v[at - 2] for at in range(3)), axis)


@function("linalg.norm")
def norm(
    build: Builder, x: Operand, ord: Operand = None, axis: Operand = None, keepdims: Operand = False
) -> Operand:
    value = as_inexact(x)
    axes = axes_of(value, axis)
    over = {"axis": axes, "keepdims": keepdims}
    if len(axes) not in (1, 2) and (ord, axis) != (None, None):
        raise SpecError(f"a norm is over one axis or two, not {len(axes)} of {value}")
    if ord in (None, 2 if len(axes) == 1 else "fro"):
        return apply("sqrt", call(build, "sum", [squared_length(value)], over))
    if len(axes) == 2:
        raise SpecError(f"of the norms of a matrix there is only 'fro', not {spell(ord)}; name one axis")
    sizes = apply("absolute", value)
    if abs(ord := number(ord, "the ord of a vector's norm")) == math.inf:
        return (
            call(build, "max", [sizes], {**over, "initial": 0})
            if ord > 0
            else call(build, "min", [sizes], over)
        )
    if ord in (0, 1):
        return call(build, "sum", [sizes if ord else as_value(_truth(sizes), sizes.dtype)], over)
    return power(build, call(build, "sum", [power(build, sizes, ord)], over), 1 / ord)

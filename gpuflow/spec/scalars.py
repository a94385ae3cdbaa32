"""What can be done with plain numbers. ``compute`` knows all of it too, and gives the same results."""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuflow.spec import limits

CONSTANTS = {"true": True, "false": False, "pi": math.pi, "inf": math.inf, "nan": math.nan}


class Function(NamedTuple):
    call: Callable[..., Any]
    #: Of its arguments.
    fewest: int = 1
    most: float = 1


def _whole(number: Any) -> int:
    if isinstance(number, float) and not number.is_integer():
        raise ValueError(f"a whole number is needed, not {number}")
    return int(number) if isinstance(number, float) else number


def _power(base: Any, exponent: Any) -> Any:
    if (
        isinstance(base, int)
        and isinstance(exponent, int)
        and abs(base) > 1
        and exponent > limits.INTEGER_BITS
    ):
        raise OverflowError
    if isinstance(result := base**exponent, complex):
        raise ValueError("a negative number has no real root")
    return result


def _shifted_left(number: Any, bits: Any) -> int:
    if bits > limits.INTEGER_BITS:
        raise OverflowError
    return _whole(number) << _whole(bits)


def _bitwise(function: Callable[..., int]) -> Callable[..., int]:
    return lambda *numbers: function(*map(_whole, numbers))


def _widest(number: Any, *others: Any) -> Any:
    """As a float, if one of the others is."""
    return float(number) if any(isinstance(it, float) for it in others) else number


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: (
        math.nan if any(it != it for it in numbers) else _widest(choose(numbers), *numbers)
    )


def _to_whole(function: Callable[[Any], int]) -> Callable[[Any], Any]:
    """A float stays one, as in NumPy."""
    return lambda x: _widest(function(x), x) if math.isfinite(x) else x


def _round(x: Any, decimals: Any = 0) -> Any:
    if abs(decimals := _whole(decimals)) > limits.DECIMALS:
        raise ValueError(f"decimals must lie between -{limits.DECIMALS} and {limits.DECIMALS}")
    if not decimals or isinstance(x, int):
        return round(x, decimals or None) if math.isfinite(x) else x
    scale, nearest = 10.0 ** abs(decimals), _to_whole(round)
    return nearest(x * scale) / scale if decimals > 0 else nearest(x / scale) * scale


ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: _power,
    ast.LShift: _shifted_left, ast.RShift: _bitwise(operator.rshift), ast.BitAnd: _bitwise(operator.and_),
    ast.BitOr: _bitwise(operator.or_), ast.BitXor: _bitwise(operator.xor),
    ast.USub: operator.neg, ast.UAdd: operator.pos,
    ast.Invert: _bitwise(lambda it: not it if isinstance(it, bool) else ~it),
}  # fmt: skip
_least, _greatest = _extreme(min), _extreme(max)
_AS_IN_MATH = "sqrt exp expm1 log log2 log10 log1p sin cos tan sinh cosh tanh erf erfc isnan isfinite"
FUNCTIONS: dict[str, Function] = {
    **{name: Function(getattr(math, name)) for name in _AS_IN_MATH.split()},
    **{f"arc{name}": Function(getattr(math, f"a{name}")) for name in ("sin", "cos", "tan")},
    "min": Function(_least, 2, math.inf),
    "max": Function(_greatest, 2, math.inf),
    "minimum": Function(_least, 2, 2),
    "maximum": Function(_greatest, 2, 2),
    "clip": Function(lambda x, low, high: _least(_greatest(x, low), high), 3, 3),
    "where": Function(lambda test, yes, no: _widest(yes if test else no, yes, no), 3, 3),
    "abs": Function(abs),
    "sign": Function(lambda x: _widest((x > 0) - (x < 0), x) if x == x else x),
    "floor": Function(_to_whole(math.floor)),
    "ceil": Function(_to_whole(math.ceil)),
    "round": Function(_round, 1, 2),
    "int": Function(int),
    "float": Function(float),
    "ceil_div": Function(lambda dividend, divisor: int(-(-dividend // divisor)), 2, 2),
    "arctan2": Function(math.atan2, 2, 2),
    "hypot": Function(math.hypot, 2, 2),
    "sigmoid": Function(lambda x: 0.0 if x < -709 else 1 / (1 + math.exp(-x))),
    "range": Function(_bitwise(range), 1, 3),  # type: ignore[arg-type]
}

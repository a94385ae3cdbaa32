"""The primitives. An ``Expr`` gives one element, in terms of variables such as a position along each axis.

| op | gives |
|---|---|
| ``constant``, ``variable`` | themselves |
| ``load`` | an element of a region, by an index for each axis |
| ``call`` | a function of ``prelude.cuh``; or as ``name::function``, one of ``functions/name.cu`` |
| ``cast``, ``select`` | another type; one of two values |
| ``length`` | its argument, marked as the used length of an axis |
| ``loop`` | a combination of values that one thread takes in turn |
| ``affine``, ``quotient``, ``remainder``, ``clamp``, ``below`` | arithmetic on indexes (``indexes.py``) |
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gpuflow.tensor import DTYPES, DType, Region

#: Never overflows: a kernel gives it 32 or 64 bits, by the bounds of its indexes.
INDEX = np.dtype([("index", np.int64)])
#: 128 random bits.
BLOCK = np.dtype([("block", np.uint32, 4)])
BOOL = DTYPES["bool"]
_HALVED = (("float64", "float32"), ("complex128", "complex64"))


class Expr:
    """Equal when built alike. ``low`` and ``high`` bound an index.

    ``digest`` is the same in every process, so that what is sorted by it finds its kernel in the cache.
    It knows a buffer by its name. ``buffers`` tells those of one name apart.
    """

    __slots__ = ("args", "buffers", "digest", "dtype", "free", "high", "low", "op", "param")

    def __init__(
        self,
        op: str,
        dtype: DType,
        args: tuple[Expr, ...] = (),
        param: Any = None,
        bounds: tuple[int, int] = (0, 0),
        binds: str = "",
    ) -> None:
        self.op, self.dtype, self.args, self.param = op, dtype, args, param
        self.low, self.high = bounds
        #: The names of the variables that it depends on.
        self.free: frozenset[str] = (
            frozenset([param]) if op == "variable" else frozenset().union(*(it.free for it in args)) - {binds}
        )
        buffer = None
        if isinstance(param, Region):
            buffer, param = param.buffer, (param.buffer.name, param.offset, param.shape, param.strides)
        self.buffers: int = hash((id(buffer), *[it.buffers for it in args]))
        # Comparing arguments instead would take exponential time where they are shared.
        own = repr((op, dtype.type, param, bounds)).encode()
        self.digest: bytes = hashlib.blake2b(
            own + b"".join(it.digest for it in args), digest_size=16
        ).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.digest == other.digest and self.buffers == other.buffers

    def __hash__(self) -> int:
        return hash(self.digest)


def constant(value: Any, dtype: DType) -> Expr:
    if dtype == INDEX:
        return Expr("constant", INDEX, (), value, (value, value))
    return Expr("constant", dtype, (), np.array(value, dtype).item())


TRUE, FALSE = constant(True, BOOL), constant(False, BOOL)


def variable(name: str, length: int) -> Expr:
    return Expr("variable", INDEX, (), name, (0, length - 1)) if length > 1 else constant(0, INDEX)


def load(region: Region, indexes: Iterable[Expr]) -> Expr:
    return Expr("load", region.dtype, tuple(indexes), region)


def call(function: str, dtype: DType, *args: Expr) -> Expr:
    return Expr("call", dtype, args, function)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.op == "cast" and value.args[0].dtype == dtype and "float" in dtype.name and dtype.itemsize < 4:
        return value.args[0]  # it was widened without loss
    if (value.dtype.name, dtype.name) in _HALVED and _is_table(value):
        if value.op == "select":
            return select(value.args[0], *(cast(it, dtype) for it in value.args[1:]))
        with np.errstate(over="ignore"):
            return constant(value.param, dtype)
    return value if value.dtype == dtype else Expr("cast", dtype, (value,))


def _is_table(value: Expr, most: int = 16) -> bool:
    """A choice among constants. Rounding those beforehand keeps 64-bit arithmetic out of a kernel."""
    if value.op == "select" and most:
        return value.args[1].op == "constant" and _is_table(value.args[2], most - 1)
    return value.op == "constant"


def length(value: Expr) -> Expr:
    return Expr("length", value.dtype, (value,)) if find("load", [value]) else value


def select(condition: Expr, yes: Expr, no: Expr) -> Expr:
    if condition.op == "constant":
        return yes if condition.param else no
    return yes if yes == no else Expr("select", yes.dtype, (condition, yes, no))


def both(first: Expr, second: Expr) -> Expr:
    return first if second == TRUE else select(first, second, FALSE)


def loop(name: str, function: str, count: Expr, start: Expr, body: Expr) -> Expr:
    """``start``, combined by ``function`` with ``body`` for each value of the variable below ``count``."""
    return Expr("loop", body.dtype, (count, start, body), (name, function), binds=name)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = lambda _: True) -> list[Expr]:
    """Each part once, after its arguments. What ``enter`` refuses is left out, with all below it."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:
        expr, finished = pending.pop()
        if finished:
            order.append(expr)
        elif expr not in seen:
            seen.add(expr)
            if enter(expr):
                pending += [(expr, True), *((arg, False) for arg in reversed(expr.args))]
    return order


def find(op: str, roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op == op]

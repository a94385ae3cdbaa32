"""Turns the syntax tree of an expression into a value. Only names in gpuflow's own tables are ever called."""

from __future__ import annotations

import ast
import functools
import itertools
import math
import operator
from collections.abc import Callable

from gpuflow.compute import dtypes, expr, naming, values
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import BOOL
from gpuflow.compute.functions import (
    FUNCTIONS,
    calls,
    elementwise,
    indexing,
    layout,
    libraries,
    making,
    masks,
)
from gpuflow.compute.text import Text
from gpuflow.compute.values import Cut, Length, Masked, Operand, Value, apply, as_value, spell
from gpuflow.errors import SpecError, did_you_mean, located, suggest
from gpuflow.spec import expressions, limits, scalars
from gpuflow.tensor import DTYPES, usual_spelling

_UFUNCS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Mod: "remainder",
    ast.FloorDiv: "floor_divide", ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or",
    ast.BitXor: "bitwise_xor", ast.LShift: "left_shift", ast.RShift: "right_shift",
    ast.USub: "negative", ast.UAdd: "positive", ast.Invert: "invert",
    ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater",
    ast.GtE: "greater_equal",
}  # fmt: skip
CONSTANTS: dict[str, Operand] = {
    **scalars.CONSTANTS,
    "e": math.e, "None": None, "newaxis": None, "int": DTYPES["int64"], "float": DTYPES["float64"], **DTYPES,
}  # fmt: skip


def _shape(x: Value) -> tuple[Operand, ...]:
    return tuple(x.end_of(axis) or length for axis, length in enumerate(x.shape))


def _size(x: Value) -> Operand:
    return functools.reduce(operator.mul, _shape(x) or (1,))


ATTRIBUTES: dict[str, Callable[[Value], Operand]] = {
    "shape": _shape, "size": _size, "ndim": lambda x: x.rank,
    "nbytes": lambda x: _size(x) * x.dtype.itemsize, "dtype": lambda x: dtypes.bare(x.dtype),
    "T": layout.transpose, "real": elementwise.real, "imag": elementwise.imag,
}  # fmt: skip
_METHODS = [name for name, entry in FUNCTIONS.items() if entry.method]


class Reader:
    """``look_up`` gives the value of one of the pipeline's ``names``. Others go in ``constants_read``."""

    def __init__(
        self,
        text: Text,
        build: Builder,
        names: expressions.Names,
        look_up: Callable[[str], Operand],
        constants_read: set[str],
    ) -> None:
        self._text, self._build, self._names, self._look_up = text, build, names, look_up
        self._constants_read, self._depth = constants_read, 0
        #: The subscripts so far that have an array among their indexes.
        self.gathers: set[ast.Subscript] = set()

    def read(self, node: ast.expr) -> Operand:
        outer, self._build.location = self._build.location, self._text.locate(node)
        with located(self._build.location):
            if self._depth >= limits.EXPRESSION_DEPTH:
                raise SpecError(
                    f"a statement is limited to {limits.EXPRESSION_DEPTH} levels; give a part a name"
                )
            self._depth += 1
            result = self._read(node)
            if (
                isinstance(result, tuple)
                and not isinstance(node, ast.Name)
                and _weight(result) > limits.LIST_ITEMS
            ):
                raise SpecError(f"a list is limited to {limits.LIST_ITEMS:,} items; give a buffer an 'init'")
            if type(result) is int:
                expressions.as_number(result)  # within the limit on integers
            elif isinstance(result, Value):
                result = self._build.bounded(result)
        self._depth, self._build.location = self._depth - 1, outer
        return result

    def _read(self, node: ast.expr) -> Operand:
        match node:
            case ast.Constant(value) if not isinstance(value, bytes):
                return value
            case ast.Name():
                name = self._text.name(node)
                if name in self._names:
                    return self._look_up(name)
                self._constants_read.add(name)
                return self._constant(name)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.read, items))
            case ast.BinOp(left, op, right):
                return self.binary(op, self.read(left), self.read(right))
            case ast.UnaryOp(ast.Not(), operand):
                return apply("invert", self._truth(self.read(operand)))
            case ast.UnaryOp(op, operand):
                own = self.read(operand)
                return -own if type(own) is int and isinstance(op, ast.USub) else self._apply(op, own)
            case ast.BoolOp(op, operands):
                return self._chain(isinstance(op, ast.And), operands)
            case ast.IfExp(test, yes, no):
                return self._either(self.read(test), lambda: self.read(yes), lambda: self.read(no))
            case ast.Compare(left, comparisons, others) if all(type(op) in _UFUNCS for op in comparisons):
                return self._compare(comparisons, [self.read(it) for it in (left, *others)])
            case ast.Subscript(owner):
                return self._subscript(self.read(owner), node)
            case ast.Attribute(ast.Name() as owner, "stride") if isinstance(
                sized := self._names.get(self._text.name(owner)), expressions.Sized
            ):
                return sized.stride
            case ast.Attribute(owner, name):
                return (
                    self._constant(name, naming.SEE_MANUAL)
                    if self._is_numpy(owner, name)
                    else self._attribute(self.read(owner), name)
                )
            case ast.Call():
                return self._call(node)
        raise SpecError(f"'{self._text.source(node)}' is not supported{naming.SEE_MANUAL}")

    def _constant(self, name: str, remedy: str = "; allocate it, or assign to it, above") -> Operand:
        if name in CONSTANTS:
            return CONSTANTS[name]
        if name in FUNCTIONS:
            raise SpecError(f"'{name}' is a function; call it, as in {name}(x)")
        hint = did_you_mean(name, self._names) or did_you_mean(usual_spelling(name), CONSTANTS)
        raise SpecError(f"unknown name '{name}'{hint or remedy}")

    def _is_numpy(self, owner: ast.expr, member: str) -> bool:
        """Or one of its modules. In ``signal.sum()``, an array is meant."""
        if f"{self._text.source(owner)}.{member}" in FUNCTIONS:
            return True
        may_be_array = member in _METHODS or member in ATTRIBUTES
        return naming.is_module(self._text.source(owner), self._names, CONSTANTS, may_be_array)

    def _attribute(self, owner: Operand, name: str) -> Operand:
        if name not in ATTRIBUTES:
            hint = f"; call it, as in x.{name}()" if name in _METHODS else suggest(name, ATTRIBUTES)
            raise SpecError(f"an array has no attribute '{name}'{hint}")
        if isinstance(owner, Cut | Masked) and name in ("real", "imag"):
            return calls.call(self._build, name, [owner], {})
        is_part = name in ("real", "imag") and isinstance(owner, int | float | complex)
        return ATTRIBUTES[name](owner if is_part else as_value(masks.counted(self._build, owner)))

    def callee(self, node: ast.Call) -> tuple[str, list[Operand]]:
        """The function's name, and the array that it is a method of, if any."""
        args, known = [], [*FUNCTIONS, *DTYPES]
        match node.func:
            case ast.Name():
                name = naming.function_named(self._text.name(node.func), known)
            case ast.Attribute(owner, name) if self._is_numpy(owner, name):
                name = naming.function_named(f"{self._text.source(owner)}.{name}", known)
            case ast.Attribute(owner, name):
                args = [self.read(owner)]
                if name in FUNCTIONS and name not in _METHODS:
                    raise SpecError(f"an array has no method '{name}'; write {name}(x)")
                name = naming.function_named(name, _METHODS)
            case _:
                raise SpecError("only a function's name can be called")
        return name, args

    def _call(self, node: ast.Call) -> Operand:
        name, args = self.callee(node)
        args += map(self.read, node.args)
        if name in ("min", "max") and isinstance(node.func, ast.Attribute) and len(args) == 2:
            # x.max(0) and np.max(x, 0) name an axis.
            return calls.call(self._build, name, args[:1], {"axis": args[1], **self._keywords(node)})
        if name == "where" and len(args) == 1 and not node.keywords:
            raise SpecError("where needs three arguments; for the places of a mask, write flatnonzero(mask)")
        if name in DTYPES:
            name, args = "astype", [*args, name]
        return calls.call(self._build, name, args, self._keywords(node))

    def _keywords(self, node: ast.Call) -> dict[str, Operand]:
        return {keyword.arg or "**": self.read(keyword.value) for keyword in node.keywords}

    def items(self, node: ast.Subscript) -> list[Operand]:
        """What stands between its brackets."""
        items = [
            slice(*(bound and self.read(bound) for bound in (part.lower, part.upper, part.step)))
            if isinstance(part, ast.Slice)
            else masks.counted(self._build, self.read(part))
            for part in (node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice])
        ]
        if isinstance(node.slice, ast.Call) and isinstance(items[0], tuple):  # as from unravel_index
            items = list(items[0]) if any(isinstance(it, Value) for it in items[0]) else items
        if any(isinstance(it, tuple) or (isinstance(it, Value) and it.rank) for it in items):
            self.gathers.add(node)
        return items

    def _subscript(self, owner: Operand, node: ast.Subscript) -> Operand:
        items = self.items(node)
        if isinstance(owner, tuple) and len(items) == 1 and isinstance(items[0], int | slice):
            places = indexing.picked(making.arange(len(owner)), 0, items[0])
            return tuple(owner[at] for at in places) if isinstance(places, range) else owner[places]
        value = as_value(masks.counted(self._build, owner))
        uneven = masks.masked(self._build, value, items) or indexing.cut(self._build, value, items)
        return uneven or indexing.subscript(self._build, value, items)

    def rows(self, value: Value) -> tuple[Operand, ...]:
        return tuple(indexing.subscript(self._build, value, [at]) for at in range(value.shape[0]))

    def _apply(self, op: ast.unaryop | ast.cmpop, *operands: Operand) -> Operand:
        return masks.elementwise(self._build, functools.partial(apply, _UFUNCS[type(op)]), *operands)

    def binary(self, op: ast.operator, left: Operand, right: Operand) -> Operand:
        if isinstance(op, ast.MatMult):
            return libraries.matmul(self._build, *masks.counted(self._build, (left, right)))
        return masks.elementwise(self._build, functools.partial(self._arithmetic, op), left, right)

    def _arithmetic(self, op: ast.operator, left: Operand, right: Operand) -> Operand:
        kinds = {type(left), type(right)}
        if kinds <= {bool, int, float} and type(op) in scalars.ARITHMETIC:
            try:
                return scalars.ARITHMETIC[type(op)](left, right)
            except ZeroDivisionError:
                raise SpecError("this divides by zero; for infinity, write inf") from None
            except (OverflowError, ValueError):
                raise SpecError("this is too large, or has no real value") from None
        if kinds == {tuple} and isinstance(op, ast.Add) and _is_sequence(left) and _is_sequence(right):
            return left + right
        if kinds == {tuple, int} and isinstance(op, ast.Mult):
            items, times = (left, right) if isinstance(left, tuple) else (right, left)
            if _is_sequence(items):
                if _weight(items) * times > limits.LIST_ITEMS:
                    raise SpecError(
                        "this repeats the list too often; use zeros or ones, or multiply by a float"
                    )
                return items * max(times, 0) if items else ()
        if isinstance(op, ast.Pow):
            return elementwise.power(self._build, left, right)
        result = apply(_UFUNCS[type(op)], left, right)
        if isinstance(left, Length) and type(right) is int and isinstance(op, ast.Add | ast.Sub):
            room = left.room + (right if isinstance(op, ast.Add) else -right)
            return Length((), result.dtype, result.element, room=max(room, 0))
        if isinstance(op, ast.Sub) and isinstance(result, Value) and result.dtype.kind == "u":
            self._build.hint(
                f"a difference of {result.dtype.name} values wraps round below 0; use astype first"
            )
        return result

    def _compare(self, comparisons: list[ast.cmpop], operands: list[Operand]) -> Operand:
        results = [
            (left == right) == isinstance(op, ast.Eq)
            if isinstance(op, ast.Eq | ast.NotEq) and not any(map(_is_numeric, (left, right)))
            else self._apply(op, left, right)
            for op, (left, right) in zip(comparisons, itertools.pairwise(operands), strict=True)
        ]
        while len(results) > 1:
            results.append(apply("bitwise_and", self._truth(results.pop()), self._truth(results.pop())))
        return results[0]

    def _scalar(self, operand: Operand) -> Operand:
        if not isinstance(operand, int | float) and as_value(operand).size != 1:
            raise SpecError(f"one value is needed, not {spell(operand)}; for arrays, use & | ~ or where")
        return operand

    def _truth(self, operand: Operand) -> Operand:
        if isinstance(self._scalar(operand), int | float):
            return bool(operand)
        return layout.reshape(as_value(operand, BOOL), ())

    def _chain(self, all_needed: bool, operands: list[ast.expr]) -> Operand:
        result = self.read(operands[0])
        for operand in operands[1:]:
            sides = (lambda own=operand: self._scalar(self.read(own))), (lambda own=result: own)
            result = self._either(result, *(sides if all_needed else sides[::-1]))
        return result

    def _either(self, test: Operand, yes: Callable[[], Operand], no: Callable[[], Operand]) -> Operand:
        """A bad index on the side that is not taken does not fail the item."""
        if isinstance(test := self._truth(test), bool):
            return yes() if test else no()
        reached, sides = self._build.reached, []
        for side, taken in ((yes, test), (no, apply("invert", test))):
            self._build.reached = expr.both(reached, taken.element)
            sides.append(side())
        self._build.reached = reached
        return masks.either(self._build, test, *sides)


def _is_sequence(items: tuple[Operand, ...]) -> bool:
    """A list with floats stands for an array. Any other is Python's, as a shape is."""
    return not any(isinstance(leaf, float | complex) for leaf in values.leaves(items))


def _weight(operand: Operand) -> int:
    return 1 + sum(map(_weight, operand)) if isinstance(operand, tuple) else 1


def _is_numeric(operand: Operand) -> bool:
    """Text, dtypes and shapes are compared as wholes."""
    return any(
        isinstance(leaf, Value | Cut | Masked | float | complex) for leaf in values.leaves(operand)
    ) or isinstance(operand, int)

"""Expressions: Python's syntax, evaluated by a walker that knows only numbers, text and buffer sizes."""

from __future__ import annotations

import ast
import functools
import keyword
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpuflow import syntax
from gpuflow.errors import SpecError, abridged, did_you_mean, suggest
from gpuflow.spec import limits
from gpuflow.spec.document import scalar
from gpuflow.spec.scalars import ARITHMETIC, CONSTANTS, FUNCTIONS, Function

Names = Mapping[str, Any]


@dataclass(frozen=True)
class Sized:
    """What an expression may ask of a buffer."""

    name: str
    size: int
    nbytes: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    #: Gives the plain number that a statement has named so, unless something writes it again.
    number: Callable[[], int | float | complex | None] = lambda: None

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _length(value: Any) -> int:
    if isinstance(value, Sized) and value.shape:
        return value.shape[0]
    if not isinstance(value, tuple | range):
        raise SpecError("len takes a list, or a buffer with an axis")
    return len(value)


_COMPARISONS: dict[type, Callable[[Any, Any], bool]] = {
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge,
}  # fmt: skip
_FUNCTIONS = FUNCTIONS | {"len": Function(_length)}
_ATTRIBUTES = ("size", "nbytes", "shape", "ndim", "stride")

# Python's other keywords are ordinary names here: `in` is a fine name for a buffer.
_FREE_KEYWORDS = set(keyword.kwlist) - {"and", "or", "not", "if", "else", "True", "False"}
_KEYWORD = re.compile(rf"""("[^"]*"|'[^']*')|\b({"|".join(sorted(_FREE_KEYWORDS))})\b""")
_KEYWORD_PREFIX = "_keyword_"
TEMPLATE = re.compile(r"\{([^{}]*)\}")
#: By their identity: large lists, which are kept so that none passes it on, with their sizes.
_SIZES: dict[int, tuple[tuple[Any, ...], tuple[int, int]]] = {}
_SMALL_LIST, _SIZES_KEPT = 64, 4096


def evaluate(expression: Any, names: Names) -> Any:
    """A number, boolean, text, range or tuple. What is not text stands for itself."""
    if not isinstance(expression, str):
        return _bounded(expression)
    expression = fill_in(expression, names)
    return _evaluate(_parse(expression, "{}"), names, expression)


def value_of(expression: Any, names: Names) -> Any:
    """Of an expression, or of a list of them. A buffer stands for its name."""
    if isinstance(expression, tuple):
        return _listed(value_of(item, names) for item in expression)
    value = evaluate(expression, names)
    return value.name if isinstance(value, Sized) else value


def is_expression(text: str) -> bool:
    """Whether it has the form of one, whatever its names are."""
    try:
        _parse(text, "{}")
    except SpecError:
        return False
    return True


def number(expression: Any, names: Names) -> Any:
    return as_number(evaluate(expression, names))


def integer(expression: Any, names: Names, least: int | None = None) -> int:
    return as_integer(evaluate(expression, names), least)


def truth(expression: Any, names: Names) -> bool:
    value = evaluate(expression, names)
    if isinstance(value, str) and not isinstance(value := scalar(value), int | float):
        raise SpecError(f"'{expression}' is text, not true or false; compare it: {expression} == '...'")
    return bool(as_number(value))


def as_number(value: Any) -> Any:
    """``value`` as a number. Text that spells one, such as a quoted param, counts."""
    found = scalar(value.strip()) if isinstance(value, str) else value
    if isinstance(found, int | float):
        return _bounded(found)
    if isinstance(value, Sized) and value.size == 1:
        raise SpecError(_unknown_content(value))
    if isinstance(value, Sized):
        raise SpecError(
            f"'{value.name}' is a buffer, but a number is needed; did you mean {value.name}.size?"
        )
    derived = isinstance(value, str) and re.search(r"[-+*/%(]", value) and is_expression(value)
    hint = f'; a param that is computed is written {{expr: "{value}"}}' if derived else ""
    raise SpecError(f"a number is needed, not {value!r}{hint}")


def _unknown_content(buffer: Sized) -> str:
    return (
        f"the content of '{buffer.name}' is not known before the run; use a param. Only 'compute', "
        "conditions, a kernel's scalar arguments and the end of a model's input can depend on it"
    )


def as_integer(value: Any, least: int | None = None) -> int:
    value = as_number(value)
    if isinstance(value, float) and not value.is_integer():
        raise SpecError(f"a whole number is needed, not {value}; divide with // or ceil_div")
    if least is not None and value < least:
        raise SpecError(f"{least} or more is needed, not {int(value)}")
    return int(value)


def spell(value: Any) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | str):
        return str(value)
    raise SpecError(f"a number, a boolean or text is needed, not {getattr(value, 'name', value)!r}")


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def without_keywords(text: str) -> str:
    """With a name of the same length in place of each keyword that is a name here."""
    return _KEYWORD.sub(lambda match: match[1] or "_" * len(match[2]), text)


def fill_in(template: str, names: Names) -> str:
    """Replaces each ``{EXPR}`` by its value."""
    if "{" not in template:
        return template
    parts, length = TEMPLATE.split(template), 0
    for position, part in enumerate(parts):
        if position % 2:
            parts[position] = text = spell(evaluate(part, names))
            if text.startswith("-") and parts[position + 1].lstrip().startswith("**"):
                parts[position] = f"({text})"
        if (length := length + len(parts[position])) > limits.FILLED_CHARACTERS:
            raise limits.Excess(f"text with {{...}} is limited to {limits.FILLED_CHARACTERS:,} characters")
    return "".join(parts)


def subscripts(text: str, names: Names) -> list[list[Any]]:
    """The indexes in ``[2, 0:n][1]``: for each bracket, its integers, slices, ``...`` and None."""
    tree = _parse(text, "_{}")
    brackets = []
    while isinstance(tree, ast.Subscript):
        parts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
        brackets.append([_index(part, names, text) for part in parts])
        tree = tree.value
    if not isinstance(tree, ast.Name):
        raise SpecError(f"'{text}' is not an index such as [2] or [8:72, :, 0]")
    return brackets[::-1]


def open_end(text: str, names: Names) -> tuple[str, str, int] | None:
    """Takes apart brackets with a slice that ends at a buffer's content, such as ``[None, :n]``.

    Gives them with that end left out, the end's own text, and how many axes come before the slice's.
    """
    tree = _parse.__wrapped__(text, "_{}")  # not the cached one, as it is changed below
    if not isinstance(tree, ast.Subscript):
        return None
    parts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
    for position, part in enumerate(parts):
        if isinstance(part, ast.Slice) and (end := part.upper) and needs_content(end, names):
            before = [_index(other, names, text) for other in parts[:position]]
            if ... in before or part.step or (part.lower and _index(part.lower, names, text)):
                raise SpecError("a slice that ends at a buffer has no start, no step and no '...' before it")
            part.upper = None
            brackets, source = (ast.unparse(it).replace(_KEYWORD_PREFIX, "") for it in (tree, end))
            return brackets[1:], source, sum(not isinstance(index, int) for index in before)
    return None


def needs_content(expression: ast.expr | str, names: Names) -> bool:
    """Whether it asks a buffer for more than its size."""
    tree = _parse(fill_in(expression, names), "{}") if isinstance(expression, str) else expression
    sized: list[ast.AST] = []
    for part in ast.walk(tree):  # outer parts come first
        match part:
            case ast.Attribute(owner, name) if name in _ATTRIBUTES:
                sized.append(owner)
            case ast.Call(ast.Name("len") as function, arguments):
                sized += [function, *arguments]
            case ast.Call(function):
                sized.append(function)
            case ast.Name(name) if part not in sized:
                if isinstance(_content(names.get(name.removeprefix(_KEYWORD_PREFIX))), Sized):
                    return True
    return False


def _content(value: Any) -> Any:
    """The number that a buffer's name stands for, if it is a real one."""
    number = value.number() if isinstance(value, Sized) else None
    return number if isinstance(number, int | float) else value


def _index(part: ast.expr, names: Names, text: str) -> Any:
    if isinstance(part, ast.Slice):
        bounds = (part.lower, part.upper, part.step)
        return slice(*(bound and as_integer(_evaluate(bound, names, text)) for bound in bounds))
    if isinstance(part, ast.Constant) and part.value is ...:
        return ...
    if isinstance(part, ast.Name) and part.id == f"{_KEYWORD_PREFIX}None":
        return None
    return as_integer(_evaluate(part, names, text))


@functools.lru_cache(maxsize=4096)
def _parse(text: str, frame: str) -> ast.expr:
    if len(text) > limits.EXPRESSION_CHARACTERS:
        raise SpecError(f"an expression is limited to {limits.EXPRESSION_CHARACTERS:,} characters")
    source = _KEYWORD.sub(
        lambda match: match[1] or _KEYWORD_PREFIX + match[2], text.replace("\n", " ").strip()
    )
    try:
        return syntax.expression(frame.format(source))
    except SyntaxError as error:
        hint = "; write and, or, not" if re.search(r"&&|\|\||!(?!=)", text) else ""
        raise SpecError(
            f"cannot read the expression '{text}': {error.msg.partition('. ')[0]}{hint}"
        ) from None
    except (ValueError, RecursionError, MemoryError):
        raise SpecError(f"cannot read the expression '{text}'") from None


def _evaluate(tree: ast.expr, names: Names, text: str) -> Any:
    try:
        return _Walker(names, text).walk(tree, 0)
    except ZeroDivisionError:
        raise SpecError(f"'{text}' divides by zero") from None
    except OverflowError:
        raise SpecError(
            f"'{text}' is too large for a float, or an integer of {limits.INTEGER_BITS} bits"
        ) from None
    except ValueError as error:
        raise SpecError(f"cannot evaluate '{text}': {error}") from None


def _listed(items: Iterable[Any]) -> tuple[Any, ...]:
    values, depth = _size(made := tuple(items))
    if values > limits.VALUES or depth > limits.NESTING:
        raise limits.Excess(
            f"a list is limited to {limits.VALUES:,} values, counting those of the lists in it, "
            f"and to {limits.NESTING} levels"
        )
    return made


def _size(listed: tuple[Any, ...]) -> tuple[int, int]:
    """Its values and its depth. It may hold one list many times over, so each is measured once."""
    if not (known := _SIZES.get(id(listed))):
        inner = [_size(it) for it in listed if isinstance(it, tuple)]
        size = len(listed) + sum(it[0] for it in inner), 1 + max((it[1] for it in inner), default=0)
        if size[0] < _SMALL_LIST:
            return size
        if len(_SIZES) >= _SIZES_KEPT:
            _SIZES.clear()
        known = _SIZES[id(listed)] = listed, size
    return known[1]


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(it, int) for it in value)


def _bounded(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > limits.INTEGER_BITS:
        raise SpecError(f"the number is too large; integers are limited to {limits.INTEGER_BITS} bits")
    return value


@dataclass(slots=True)
class _Walker:
    names: Names
    text: str

    def walk(self, tree: ast.expr, depth: int) -> Any:
        if depth > limits.EXPRESSION_DEPTH:
            raise SpecError(f"an expression is limited to {limits.EXPRESSION_DEPTH} levels")
        depth += 1
        match tree:
            case ast.Name(name):
                return _content(self.look_up(name))
            case ast.Constant(value) if isinstance(value, int | float | str):
                return _bounded(value)
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
                return self.binary(op, self.walk(left, depth), self.walk(right, depth))
            case ast.UnaryOp(ast.Not(), operand):
                return not as_number(self.walk(operand, depth))
            case ast.UnaryOp(op, operand) if type(op) in ARITHMETIC:
                return ARITHMETIC[type(op)](as_number(self.walk(operand, depth)))
            case ast.BoolOp(op, operands):
                for operand in operands[:-1]:
                    if bool(result := as_number(self.walk(operand, depth))) == isinstance(op, ast.Or):
                        return result
                return self.walk(operands[-1], depth)
            case ast.IfExp(test, body, otherwise):
                return self.walk(body if as_number(self.walk(test, depth)) else otherwise, depth)
            case ast.Compare(_, ops) if all(type(op) in _COMPARISONS for op in ops):
                return self.compare(tree, depth)
            case ast.Call(
                ast.Name(name) | ast.Attribute(ast.Name("np" | "numpy" | "math"), name), arguments, []
            ):
                return self.call(name, [self.walk(argument, depth) for argument in arguments])
            case ast.Call(ast.Attribute(owner, "index"), [argument], []):
                return self.index(self.walk(owner, depth), self.walk(argument, depth), ast.unparse(owner))
            case ast.Attribute(ast.Name("np" | "numpy" | "math" as module), name) if module not in self.names:
                return _Walker({}, self.text).look_up(name)
            case ast.Attribute(ast.Name(name), attribute):
                return self.attribute(self.look_up(name), attribute)
            case ast.Attribute(owner, attribute):
                return self.attribute(self.walk(owner, depth), attribute)
            case ast.Subscript(owner, ast.Slice(start, stop, step)):
                bounds = (it and as_integer(self.walk(it, depth)) for it in (start, stop, step))
                return self.element(self.walk(owner, depth), slice(*bounds))
            case ast.Subscript(owner, index) if not isinstance(index, ast.Tuple):
                return self.element(self.walk(owner, depth), as_integer(self.walk(index, depth)))
            case ast.Tuple(elements) | ast.List(elements):
                return _listed(self.walk(element, depth) for element in elements)
        raise SpecError(
            f"'{self.text}' is not supported: expressions have + - * / // % ** << >> & | ^ ~, comparisons, "
            f"and, or, not, 'a if c else b', "
            f"{', '.join(_FUNCTIONS)}, and a buffer's .{', .'.join(_ATTRIBUTES)}"
        )

    def look_up(self, name: str) -> Any:
        if (name := name.removeprefix(_KEYWORD_PREFIX)) in self.names:
            return self.names[name]
        if name in CONSTANTS:
            return CONSTANTS[name]
        raise SpecError(f"unknown name '{name}'{suggest(name, self.names)}")

    def binary(self, op: ast.operator, left: Any, right: Any) -> Any:
        """Lists of whole numbers, such as shapes, are joined and repeated as in Python."""
        if isinstance(op, ast.Add) and _is_shape(left) and _is_shape(right):
            return _listed(left + right)
        for items, times in ((left, right), (right, left)) if isinstance(op, ast.Mult) else ():
            if _is_shape(items) and type(times) is int:
                return _listed(items * min(max(times, 0), limits.VALUES // (len(items) or 1) + 1))
        return _bounded(ARITHMETIC[type(op)](as_number(left), as_number(right)))

    def compare(self, tree: ast.Compare, depth: int) -> bool:
        left = self.walk(tree.left, depth)
        for op, operand in zip(tree.ops, tree.comparators, strict=True):
            right = self.walk(operand, depth)
            equality = isinstance(op, ast.Eq | ast.NotEq)
            as_they_are = equality and type(left) is type(right) and isinstance(left, str | tuple)
            pair = (left, right) if as_they_are else (as_number(left), as_number(right))
            if not _COMPARISONS[type(op)](*pair):
                return False
            left = right
        return True

    def call(self, name: str, arguments: list[Any]) -> Any:
        if name not in _FUNCTIONS:
            raise SpecError(f"unknown function '{name}'{suggest(name, _FUNCTIONS)}")
        function, fewest, most = _FUNCTIONS[name]
        if name in ("min", "max") and len(arguments) == 1 and isinstance(arguments[0], tuple):
            arguments = list(arguments[0] * 2)
        if not fewest <= len(arguments) <= most:
            wanted = (
                f"{fewest}" if fewest == most else f"{fewest} or more" if most > 3 else f"{fewest} to {most}"
            )
            raise SpecError(f"{name} takes {wanted} arguments, not {len(arguments)}")
        if name != "len":
            arguments = list(map(as_number, arguments))
        return _bounded(function(*arguments))

    def attribute(self, owner: Any, attribute: str) -> Any:
        if not isinstance(owner, Sized):
            raise SpecError(f"in '{self.text}', only a buffer has .{', .'.join(_ATTRIBUTES)}")
        if attribute not in _ATTRIBUTES:
            raise SpecError(f"a buffer has no .{attribute}{suggest(attribute, _ATTRIBUTES)}")
        return getattr(owner, attribute)

    def index(self, owner: Any, wanted: Any, name: str) -> int:
        if not isinstance(owner, tuple):
            raise SpecError(f"in '{self.text}', only a list has .index")
        if wanted not in owner:
            known = list(map(str, owner))
            hint = did_you_mean(wanted, known) or f", which has {abridged(known, 12)}"
            raise SpecError(f"{getattr(wanted, 'name', wanted)!r} is not in the list {name}{hint}")
        return owner.index(wanted)

    def element(self, owner: Any, index: int | slice) -> Any:
        if isinstance(owner, Sized):
            raise SpecError(_unknown_content(owner))
        if not isinstance(owner, tuple):
            raise SpecError(f"in '{self.text}', only a list, .shape and .stride can be indexed")
        if isinstance(index, int) and not -len(owner) <= index < len(owner):
            raise SpecError(f"in '{self.text}', index {index} is outside {list(owner)}")
        return owner[index]

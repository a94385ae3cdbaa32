"""The values of ``for`` loops, and a count of what they unroll to before any of it is built."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from gpuflow.errors import SpecError
from gpuflow.spec import expressions, limits
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import For, Node, Repeat

_WORD = re.compile(r"[\w./-]+")


class TooManyNodes(SpecError):
    pass


def _value(expression: Any, names: dict[str, Any]) -> Any:
    """In a list, a bare word that is no param is text, such as a buffer's or a file's name."""
    if isinstance(expression, list):
        return tuple(_value(item, names) for item in expression)
    if not isinstance(expression, int | float | str):
        raise SpecError("a loop's value is a number, an expression or text")
    try:
        value = expressions.evaluate(expression, names)
    except SpecError:
        if isinstance(expression, str) and _WORD.fullmatch(expression):
            return expression
        raise
    return value.name if isinstance(value, expressions.Sized) else value


def _values(expression: Any, where: Cursor, names: dict[str, Any]) -> Sequence[Any]:
    with where:
        listed = isinstance(expression, list)
        values = _value(expression, names) if listed else expressions.evaluate(expression, names)
        if not isinstance(values, range | tuple):
            raise SpecError(f"a loop runs over range(...) or a list, not {expression!r}")
        if values[limits.NODES :]:
            raise TooManyNodes(limits.TOO_MANY_NODES)
        return values


def passes(node: For, where: Cursor, names: dict[str, Any], first: int = 0) -> Iterator[None]:
    """Sets the loop's variables in ``names`` for each pass. Several variables nest, the first outermost."""
    if first == len(node.variables):
        yield
        return
    name, expression = next(itertools.islice(node.variables.items(), first, None))
    place = where["for"][name]
    if name in names or not name.isidentifier():
        problem = "is taken" if name in names else "must be made of letters, digits and _"
        raise SpecError(f"the loop variable '{name}' {problem}", place.key_location)
    try:
        for value in _values(expression, place, names):
            names[name] = value
            yield from passes(node, where, names, first + 1)
    finally:
        names.pop(name, None)


def refuse_too_many(nodes: Sequence[Node], where: Cursor, names: dict[str, Any], room: int) -> int:
    """Returns the room that is left. What depends on buffers that do not exist yet is not counted."""
    for position, node in enumerate(nodes):
        if not isinstance(node, For | Repeat):
            room -= 1
            continue
        place = where[position]
        try:
            if not expressions.truth(node.when, names):
                continue
            with contextlib.closing(each_pass(node, place, names)) as each:
                for _ in each:
                    left = refuse_too_many(node.nodes, place["nodes"], names, room)
                    if (room := min(left, room - 1)) < 0:
                        raise TooManyNodes(limits.TOO_MANY_NODES, place.location)
        except TooManyNodes:
            raise
        except SpecError:
            continue
    if room < 0:
        raise TooManyNodes(limits.TOO_MANY_NODES, where.location)
    return room


def each_pass(node: For | Repeat, where: Cursor, names: dict[str, Any]) -> Any:
    return passes(node, where, names) if isinstance(node, For) else (None for _ in range(1))

"""The values of ``for`` loops, and a count of what they unroll to before any of it is built."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Generator, Sequence
from typing import Any

from gpuflow.errors import SpecError
from gpuflow.spec import expressions, limits
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.limits import Excess, Tally
from gpuflow.spec.models import Allocate, Block, Compute, For, Node

_WORD = re.compile(r"[\w./-]+")
_STATEMENT = re.compile(r"(?:^|;)[^#;=\n]*=", re.MULTILINE)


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


def _values(expression: Any, names: dict[str, Any]) -> Sequence[Any]:
    listed = isinstance(expression, list)
    values = _value(expression, names) if listed else expressions.evaluate(expression, names)
    if not isinstance(values, range | tuple):
        raise SpecError(f"a loop runs over range(...) or a list, not {expression!r}")
    if values[limits.NODES :]:
        raise Excess(limits.TOO_MANY_NODES)
    return values


def _size(value: Any) -> tuple[int, int]:
    """How many scalars a part of the document holds, and how many characters."""
    values = characters = 0
    pending = [value]
    while pending:
        if isinstance(value := pending.pop(), dict):
            pending += value.values()
            characters += sum(len(key) for key in value if isinstance(key, str))
        elif isinstance(value, list | tuple):
            pending += value
            values += not value
        else:
            values += 1
            characters += len(value) if isinstance(value, str) else 1
    return values, characters


class Unroller:
    """Runs loops over ``names``, and keeps the tally of the work."""

    def __init__(self, names: dict[str, Any], tally: Tally) -> None:
        self._names, self._tally = names, tally
        #: By the identity of a part of the spec, which outlives this.
        self._sizes: dict[int, tuple[int, int]] = {}

    def passes(self, node: Block, where: Cursor, tally: Tally) -> Generator[None, None, None]:
        """Sets the block's names for each pass. Only ``for`` has several; its first variable is outermost."""
        names = (
            [(it, where["for"][it[0]], True) for it in node.variables.items()]
            if isinstance(node, For)
            else []
        )
        names += ((it, where["let"][it[0]], False) for it in node.let.items())
        if len(names) > limits.NESTING:
            raise Excess(f"a block is limited to {limits.NESTING} variables", names[-1][1].key_location)
        return self._passes(names, tally)

    def count(self, node: Node, where: Cursor, after: int, tally: Tally) -> None:
        """Of a node that is no loop, with how many names it gets in ``after`` from the loops around it."""
        values, characters = self._size_of(node, where.value)
        if isinstance(node, Allocate) and isinstance(node.init, list):  # a table is converted all at once
            values -= self._size_of(node.init, node.init)[0]
        if isinstance(node, Compute):
            tally.add("statements", len(_STATEMENT.findall(node.do)))
            tally.add("statement text", len(node.do))
        tally.add("nodes", 1)
        tally.add("values", values + after)
        tally.add("characters", characters)

    def count_loop(self, node: Block, tally: Tally) -> None:
        tally.add("passes", 1)
        tally.add("loop text", self._size_of(node, [node.when, node.after, node.stream])[1])

    def refuse_excess(self, nodes: Sequence[Node], where: Cursor) -> None:
        """Counts ahead. What depends on buffers that do not exist yet is left out."""
        self._count_all(nodes, where, 0, self._tally.copy())

    def refuse_excess_in(self, node: For, where: Cursor) -> None:
        """As `refuse_excess`, once the buffers above a loop exist."""
        self._count_inside(node, where, 0, self._tally.copy())

    def _passes(
        self, variables: list[tuple[tuple[str, Any], Cursor, bool]], tally: Tally
    ) -> Generator[None, None, None]:
        if not variables:
            yield
            return
        ((name, expression), place, varies), *inner = variables
        with place:
            if name in self._names or not name.isidentifier():
                problem = "is taken" if name in self._names else "must be made of letters, digits and _"
                raise SpecError(
                    f"the {'loop variable' if varies else 'name'} '{name}' {problem}", place.key_location
                )
            tally.add("loop text", self._size_of(expression, expression)[1])
            values = (
                _values(expression, self._names)
                if varies
                else [expressions.value_of(expression, self._names)]
            )
            tally.add("passes", len(values))
        try:
            for self._names[name] in values:
                yield from self._passes(inner, tally)
        finally:
            self._names.pop(name, None)

    def _count_all(self, nodes: Sequence[Node], where: Cursor, after: int, tally: Tally) -> None:
        for position, node in enumerate(nodes):
            with where[position] as place:
                if isinstance(node, Block):
                    self._count_inside(node, place, after + len(node.after), tally)
                else:
                    self.count(node, place, after, tally)

    def _count_inside(self, node: Block, where: Cursor, after: int, tally: Tally) -> None:
        self.count_loop(node, tally)
        if id(node) in tally.uncounted:
            return
        try:
            if not expressions.truth(node.when, self._names):
                return
            with contextlib.closing(self.passes(node, where, tally)) as each:
                for _ in each:
                    for key, body in node.bodies.items():
                        self._count_all(body, where[key], after, tally)
        except Excess:
            raise
        except SpecError:
            # It will be counted when it is reached. Trying again in each pass of an outer loop would be slow.
            tally.uncounted.add(id(node))

    def _size_of(self, part: object, value: Any) -> tuple[int, int]:
        if id(part) not in self._sizes:
            self._sizes[id(part)] = _size(value)
        return self._sizes[id(part)]

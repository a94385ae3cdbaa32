"""Parses a node's statements, and finds the place of each part in the pipeline file."""

from __future__ import annotations

import ast
import re
from dataclasses import replace

from gpuflow import syntax
from gpuflow.errors import Location, SpecError, located
from gpuflow.spec import expressions, limits
from gpuflow.spec.document import Code

_OTHER_STATEMENT = re.compile(r"^\s*(while|if|def|import|from|with|return|del)\s+[\w(]|\bfor\s.*\sin\s")
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|#.*""")
#: Where the word starts a statement, and is not a name that is assigned to.
_ASSERT = re.compile(r"(?:^|;)\s*(assert)\b(?!\[|\s*(?:,|[-+*/%&|^@<>]*=))")
ONLY_ASSIGNMENTS = "a statement is an assignment, as in y = x + 1, or an assert"


class Text:
    """``location`` is that of the whole text."""

    def __init__(self, text: str, location: Location, names: expressions.Names) -> None:
        if len(text) > limits.COMPUTE_CHARACTERS:
            raise SpecError(f"'do' is limited to {limits.COMPUTE_CHARACTERS:,} characters", location)
        self._location, self._names = location, names
        self._start = text.start if isinstance(text, Code) else None
        self._written = re.sub(r"[\r\f]", " ", _COMMENT.sub(r"\1", text)).split("\n")
        self._lines: list[str] = []
        for row, line in enumerate(self._written):
            with located(self._place(row, line.find("{"))):
                self._lines.append(re.sub(r"[\n\r\f]", " ", expressions.fill_in(line, names)))
        self.length = sum(map(len, self._lines))
        if self.length > limits.COMPUTE_CHARACTERS:
            raise SpecError(f"'do' is limited to {limits.COMPUTE_CHARACTERS:,} characters", location)

    def statements(self) -> list[ast.stmt]:
        # Most of Python's keywords are ordinary names here. `name` reads them back from the text.
        source = "\n".join(map(_without_keywords, self._lines))
        try:
            body = syntax.module(source).body
        except SyntaxError as error:
            raise self._unreadable(error) from None
        except (ValueError, RecursionError, MemoryError):
            raise SpecError("cannot read the statements", self._location) from None
        for statement in body:
            if len(self.source(statement)) > limits.EXPRESSION_CHARACTERS:
                message = f"a statement is limited to {limits.EXPRESSION_CHARACTERS:,} characters"
                raise SpecError(f"{message}; give a part of it a name", self.locate(statement))
        return body

    def expression(self) -> ast.expr:
        match self.statements():
            case [ast.Expr(value)]:
                return value
            case [ast.Assign()]:
                raise SpecError("this is an assignment; to compare, write ==", self._location)
        raise SpecError("one expression is needed, such as count > 0", self._location)

    def _unreadable(self, error: SyntaxError) -> SpecError:
        row = min(max(error.lineno or 1, 1), len(self._lines)) - 1
        line, hint = self._lines[row], ""
        if _OTHER_STATEMENT.search(line):
            hint = f"; {ONLY_ASSIGNMENTS}. Loops are 'for' and 'repeat' nodes, and a choice is where(...)"
        elif re.search(r"&&|\|\||!(?!=)", line):
            hint = "; write &, | and ~ for arrays, or and, or, not for scalars"
        elif len(self._lines) - (not self._lines[-1]) == 1 and len(re.findall(r"\s[-+*/]?=\s", line)) > 1:
            hint = "; for one statement a line, start with 'do: |'"
        message = f"cannot read this statement: {error.msg.partition('. ')[0]}{hint}"
        return SpecError(message, self._unfilled(row, (error.offset or 1) - 1))

    def source(self, node: ast.stmt | ast.expr) -> str:
        lines = [line.encode() for line in self._lines[node.lineno - 1 : node.end_lineno]]
        lines[-1] = lines[-1][: node.end_col_offset]
        return b"\n".join(lines)[node.col_offset :].decode()

    def name(self, node: ast.Name) -> str:
        return self.source(node)

    def locate(self, node: ast.stmt | ast.expr) -> Location:
        row = node.lineno - 1
        return self._unfilled(row, len(self._lines[row].encode()[: node.col_offset].decode()))

    def _unfilled(self, row: int, column: int) -> Location:
        """From a column after each ``{EXPR}`` was replaced."""
        for found in expressions.TEMPLATE.finditer(self._written[row]):
            if column > found.start():
                grown = len(expressions.fill_in(found[0], self._names)) - len(found[0])
                column = max(column - grown, found.start())
        return self._place(row, column)

    def _place(self, row: int, column: int) -> Location:
        if self._start is None:
            return self._location
        return replace(self._location, line=self._start[0] + row, column=self._start[1] + max(column, 0))


def _without_keywords(line: str) -> str:
    masked = expressions.without_keywords(line)
    for found in _ASSERT.finditer(line):
        masked = masked[: found.start(1)] + found[1] + masked[found.end(1) :]
    return masked

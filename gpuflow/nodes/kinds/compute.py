"""``compute``: a node's statements, each an assignment or an ``assert``."""

from __future__ import annotations

import ast

from gpuflow.compute import expr
from gpuflow.compute.stages import Statement
from gpuflow.compute.text import ONLY_ASSIGNMENTS, Text
from gpuflow.compute.values import (
    Value,
    apply,
    as_value,
)
from gpuflow.errors import SpecError, located
from gpuflow.nodes.scope import OpFields, Scope
from gpuflow.nodes.statements import StatementMaker
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Compute


def lower(node: Compute, where: Cursor, scope: Scope, fields: OpFields) -> list[Statement]:
    from gpuflow.nodes.assignment import Assignment  # with every function, which other pipelines do without

    text = Text(where["do"].value, where["do"].location, scope.names)
    scope.tally.add("statement text", max(text.length - len(node.do), 0))
    statements = []
    for number, tree in enumerate(text.statements()):
        with located(location := text.locate(tree)):
            own = fields | {"location": location}
            scope.tally.add("statements", isinstance(tree, ast.Assert | ast.Expr))
            if isinstance(tree, ast.Assert):
                statements.append(_assertion(tree, text, StatementMaker(scope, own, number)))
            else:
                statements.append(Assignment(text, scope, own, number, where).read(tree))
    if not statements:
        raise SpecError(f"'do' is empty; {ONLY_ASSIGNMENTS}", where["do"].location)
    return statements


def _assertion(tree: ast.Assert, text: Text, maker: StatementMaker) -> Statement:
    reader = maker.reader(text)
    message = reader.read(tree.msg) if tree.msg else f"this does not hold: {text.source(tree.test)}"
    condition = reader.read(tree.test)
    if not isinstance(message, str) or isinstance(condition, tuple):
        raise SpecError('write it as in: assert x > 0, "x must be positive"')
    wrong: Value = apply("invert", as_value(as_value(condition), expr.BOOL))
    maker.build.fail_if(wrong, as_value(1), " ".join(message.split()) or "an assert has failed", "")
    return maker.statement()

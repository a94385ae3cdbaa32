"""Python's parser, for use on any thread."""

from __future__ import annotations

import ast
import threading
import warnings
from typing import cast

from gpuflow import garbage

#: Threads that overlap in `catch_warnings` would leave its filter in place.
_filters = threading.RLock()


def module(source: str | bytes, filename: str = "<unknown>") -> ast.Module:
    return cast(ast.Module, _parse(source, filename, "exec"))


def expression(source: str) -> ast.expr:
    return cast(ast.Expression, _parse(source, "<unknown>", "eval")).body


def _parse(source: str | bytes, filename: str, mode: str) -> ast.AST:
    """Without the parser's warnings.

    On Python 3.11, all threads may share the depth of the tree that is being built. A collection lets
    another one in, and the result is a SystemError (python/cpython#106905).
    """
    with _filters, warnings.catch_warnings(action="ignore"), garbage.collection_paused():
        return ast.parse(source, filename, mode)  # noqa: TID251

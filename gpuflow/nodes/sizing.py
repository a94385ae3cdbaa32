"""The params that set nothing but the size of the batch, and so change no result."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator
from typing import Any

from gpuflow import ops, syntax
from gpuflow.spec import expressions

#: Keys that say how work is laid out, which regions it touches, or nothing about results.
_LAYOUT_KEYS = frozenset({
    "pad_to", "view", "like", "buckets", "threads", "grid", "block", "shared", "args", "defines", "tune",
    "reads", "writes", "inputs", "outputs", "from", "to", "for", "params", "require", "description", "name",
    "allocate", "copy", "compute", "kernel", "infer", "call", "use", "after", "stream", "function", "code",
    "source", "model", "pipeline", "count", "size", "dtype", "expect",
})  # fmt: skip
#: Functions whose numbers are lengths.
_SIZED = frozenset({"reshape", "zeros", "ones", "arange", "find"})


def batch_params(program: ops.Program, document: dict[str, Any]) -> set[str]:
    """Those that reach the leading axis of the inputs, and are used as a value nowhere."""
    if not program.batch:
        return set()
    derived = {name: _words(it) for name, it in document.get("params", {}).items() if isinstance(it, dict)}
    ends = {*program.inputs, *program.outputs}
    leading = {
        word for node in _mappings(document) if node.get("allocate") in ends for word in _words(_first(node))
    }
    values = set(_used_as_values(document))
    for name, sources in reversed(derived.items()):
        leading |= sources if name in leading else set()
        values |= sources if name in values else set()
    return (leading - values) & set(program.params)


def _used_as_values(part: Any) -> Iterator[str]:
    for node in _mappings(part):
        for key, value in node.items():
            if key == "do":
                yield from _in_statements(value)
            elif key == "shape":
                yield from _words(value[1:]) if isinstance(value, list) else ()
            elif (
                key not in _LAYOUT_KEYS and key not in ("nodes", "else", "setup") and not key.startswith("x-")
            ):
                yield from _words(value)


def _mappings(node: Any) -> Iterator[dict[str, Any]]:
    """The top level, and every node below it."""
    yield node
    for key in ("setup", "nodes", "else"):
        for inner in node.get(key) or ():
            yield from _mappings(inner)


def _in_statements(text: str) -> Iterator[str]:
    """Outside indexes and lengths. Text that cannot be parsed before it is filled in counts whole."""
    pending: list[ast.AST] = []
    with contextlib.suppress(SyntaxError):
        pending.append(syntax.module(expressions.without_keywords(text)))
    if not pending:
        yield from _words(text)
    while pending:
        match pending.pop():
            case ast.Name(name):
                yield name
            case ast.Subscript(owner):
                pending.append(owner)
            case ast.Call(ast.Attribute(owner, name)) if name in _SIZED:
                pending.append(owner)
            case ast.Call(ast.Name(name), arguments) if name in _SIZED:
                pending += arguments[: name in ("reshape", "find")]
            case other:
                pending += ast.iter_child_nodes(other)


def _first(node: dict[str, Any]) -> Any:
    return shape[:1] if isinstance(shape := node.get("shape"), list) else shape


def _words(value: Any) -> set[str]:
    if isinstance(value, dict | list | tuple):
        return {word for it in (value.values() if isinstance(value, dict) else value) for word in _words(it)}
    return set(expressions.words(value)) if isinstance(value, str) else set()

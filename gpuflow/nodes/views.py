"""Which names would be views in NumPy. Here they are values, so a write into one changes nothing else."""

from __future__ import annotations

import ast
from collections.abc import Collection

from gpuflow.compute import expr, indexes
from gpuflow.compute.stages import overlap, reach
from gpuflow.compute.text import Text
from gpuflow.compute.values import Cut, Operand, Value
from gpuflow.nodes.scope import Scope
from gpuflow.tensor import Region

_FUNCTIONS = (
    "transpose", "reshape", "real", "imag", "ravel", "squeeze", "expand_dims", "swapaxes", "moveaxis", "flip",
    "sliding_window_view",
)  # fmt: skip


def viewed(
    source: ast.expr, result: Operand, text: Text, gathers: Collection[ast.expr], scope: Scope
) -> tuple[Region, ...]:
    """The regions that the result of this expression would share its memory with."""
    value = result.value if isinstance(result, Cut) else result
    if not (isinstance(value, Value) and value.rank) or (name := _base(source, text, gathers, scope)) is None:
        return ()
    buffer = scope.buffers[name].region.buffer
    loads = [it for it in expr.find("load", [value.element]) if it.param.buffer is buffer]
    steps = (step for load in loads for step in indexes.terms_of(indexes.offset(load))[0])
    if any(step.op in ("quotient", "remainder") for step in steps):  # a reshape that has to copy
        return ()
    return (*map(reach, loads), *scope.views.get(name, ()))


def detach(name: str, scope: Scope) -> None:
    """The name gets a new value in its old buffer, so it is no view now, and nothing is a view of it."""
    buffer = scope.buffers[name].region.buffer
    scope.views.pop(name, None)
    for other, regions in scope.views.items():
        scope.views[other] = tuple(it for it in regions if it.buffer is not buffer)


def changed_by(name: str, scope: Scope) -> tuple[Region, ...]:
    """What else a write into the name would change."""
    if not (own := scope.views.get(name)):
        return ()
    others = (it for it, regions in scope.views.items() if it != name and overlap(own, regions[:1]))
    return (*own, *(scope.buffers[it].region for it in others))


def _base(node: ast.expr, text: Text, gathers: Collection[ast.expr], scope: Scope) -> str | None:
    match node:
        case ast.Name():
            return name if (name := text.name(node)) in scope.buffers else None
        case ast.Subscript(owner) if node not in gathers:
            return _base(owner, text, gathers, scope)
        case ast.Attribute(owner, "T" | "real" | "imag"):
            return _base(owner, text, gathers, scope)
        case ast.Call(ast.Attribute(owner, name), arguments) if name in _FUNCTIONS:
            is_method = text.source(owner) not in ("np", "numpy")
            return _base(owner if is_method or not arguments else arguments[0], text, gathers, scope)
        case ast.Call(ast.Name(name), [owner, *_]) if name in _FUNCTIONS:
            return _base(owner, text, gathers, scope)
    return None

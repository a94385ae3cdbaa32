"""``call``: a Python function over regions."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from gpuflow import ops
from gpuflow.engines.python.functions import check_function, function_file
from gpuflow.errors import SpecError
from gpuflow.nodes.kinds.copy import uses_of
from gpuflow.nodes.scope import OpFields, Scope, Unaddressable
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Call
from gpuflow.tensor import Access, Buffer, Region


def function_named(template: str, where: Cursor, scope: Scope) -> str:
    """Checks a ``file.py:name`` without running it."""
    reference = scope.text(template, where)
    if ("function", reference) not in scope.memo:
        with where:
            check_function(reference, scope.folder)
        scope.memo["function", reference] = True
        if file := function_file(reference, scope.folder):
            scope.files[file] = None
    return reference


def lower(node: Call, where: Cursor, scope: Scope, fields: OpFields) -> list[ops.Op]:
    function = function_named(node.function, where["function"], scope)
    capture = scope.truth(node.capture, where["capture"])
    if capture and node.arrays == "numpy":
        raise SpecError(
            "'capture' needs 'arrays: cupy' or 'torch': NumPy runs on the host", where["capture"].location
        )
    values = [_argument(value, where["args"][position], scope) for position, value in enumerate(node.args)]
    regions = [value for value in values if isinstance(value, Region)]
    written = [scope.region(text, where["writes"][position]) for position, text in enumerate(node.writes)]
    for position, region in enumerate(written):
        if region.size and not any(region.overlaps(other) for other in regions):
            raise SpecError(
                f"'{region.label}' is in 'writes' but not in 'args'", where["writes"][position].location
            )

    arguments = []
    for position, value in enumerate(values):
        if isinstance(value, Region):
            if node.arrays != "numpy" and value.buffer.memory == "host":
                message = (
                    f"'{value.label}' is pageable host memory, which {node.arrays} cannot use on the GPU"
                )
                raise Unaddressable(
                    value, f"{message}; use 'arrays: numpy'", where["args"][position].location
                )
            value = ops.Use(
                value, Access.BOTH if any(value.overlaps(other) for other in written) else Access.READ
            )
        arguments.append(value)

    before: list[ops.Op] = []
    after: list[ops.Op] = []
    if node.arrays == "numpy":
        arguments, before, after = _staged_on_host(arguments, fields)
    uses = tuple(value for value in arguments if isinstance(value, ops.Use) and value.region.size)
    call = ops.Call(
        **fields,
        uses=uses,
        function=function,
        folder=scope.folder,
        arrays=node.arrays,
        arguments=tuple(arguments),
        capture=capture,
    )
    return [*before, call, *after]


def _argument(value: Any, where: Cursor, scope: Scope, nested: bool = False) -> Any:
    if isinstance(value, list):
        return [_argument(item, where[position], scope, nested=True) for position, item in enumerate(value)]
    if isinstance(value, dict):
        raise SpecError(
            "an argument is a region, an expression, null, or a list of expressions", where.location
        )
    if not isinstance(value, str):
        return value
    text = scope.text(value, where).strip()
    with where:
        if not (scope.is_region(text) or text in scope.left_out):
            return expressions.evaluate(text, scope.names)
        if nested:
            raise SpecError(f"a list cannot hold the buffer '{text}'; pass it as an argument of its own")
        return scope.region(text, where)


def _staged_on_host(arguments: list[Any], fields: OpFields) -> tuple[list[Any], list[ops.Op], list[ops.Op]]:
    """Gives each region in device memory a pinned stand-in, with copies to it and back."""
    stand_ins: dict[Region, Region] = {}
    inward: list[ops.Pair] = []
    outward: list[ops.Pair] = []
    for use in arguments:
        if not isinstance(use, ops.Use) or use.region.buffer.on_host or use.region in stand_ins:
            continue
        region = use.region
        name = f"{region.label} for {fields['name']}"
        stand_in = stand_ins[region] = Buffer(
            name, region.shape, region.dtype, region.shape, "pinned"
        ).region()
        if region.size:
            inward.append(ops.Pair(region, stand_in))
        if use.access.writes:
            if other := next(
                (pair.destination for pair in outward if pair.destination.overlaps(region)), None
            ):
                raise SpecError(
                    f"'{region.label}' and '{other.label}' overlap and are both written; pass one"
                )
            outward.append(ops.Pair(stand_in, region))

    def copies(pairs: list[ops.Pair], direction: str) -> list[ops.Op]:
        name, uses = f"{fields['name']} ({direction})", uses_of(tuple(pairs))
        op = replace(
            ops.Copy(**fields, uses=uses, pairs=tuple(pairs)), name=name, node=None, stages=fields["name"]
        )
        return [op] if pairs else []

    staged = [
        ops.Use(stand_ins.get(use.region, use.region), use.access) if isinstance(use, ops.Use) else use
        for use in arguments
    ]
    return staged, copies(inward, "to host"), copies(outward, "to device")

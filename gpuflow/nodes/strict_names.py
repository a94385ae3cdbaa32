"""What a name gets when it is assigned an array whose length depends on the data."""

from __future__ import annotations

from gpuflow.compute.builder import Builder
from gpuflow.compute.functions import indexing, masks
from gpuflow.compute.values import Masked, Operand, Value, apply, as_value
from gpuflow.errors import SpecError
from gpuflow.nodes import counts
from gpuflow.nodes.findings import CountedAxis
from gpuflow.nodes.scope import Scope


def side_by_side(name: str, result: Operand, build: Builder, scope: Scope) -> Operand:
    """The elements that are taken. They are a `Cut` where the name has a count, or needs one as an output."""
    result = masks.counted(build, result) if isinstance(result, Masked) else result
    if not isinstance(result, Value):
        return result
    axis, symbol = int(scope.batched), scope.buffers.get(name)
    result, outputs = _refitted(name, result, axis, build, scope), f"{scope.prefix}outputs"
    key = CountedAxis(name, result.shape, axis - result.rank)
    if key in scope.findings.strict.get(outputs, ()):  # it is cut on another path
        result = masks.with_room(build, result, axis, result.shape[axis])
    if not (strict := result.strict_axes):
        return result
    has_count, is_output = bool(symbol and symbol.count), name in scope.outputs
    is_state = scope.in_setup or bool(symbol and symbol.region.buffer.role == "state")
    if is_state and not has_count and (is_output or name in scope.final):
        raise SpecError(
            f"the state '{name}' is cut to a length that depends on the data, so it needs a count: allocate "
            "it with a 'count' that names an int32 scalar, whose 'init' is the first length"
        )
    if (scope.blocks or is_state) and not (is_output or has_count):
        return result  # the count that follows it holds on every path, and for every item
    if strict == [axis] and (end := counts.leading(result.counts[key.axis], result.shape, axis)):
        if scope.blocks and not has_count:
            scope.findings.add_strict(outputs, key)
        return indexing.cut_at(result, axis, as_value(apply("minimum", end, result.shape[axis])))
    if is_output:
        problem = (
            "under 'batch' this mask mixes the samples;"
            if strict[0] < axis
            else f"an output is cut only along axis {axis}; transpose it, or"
        )
        raise SpecError(
            f"the shape of {result} depends on the data, but {problem} keep the full size, "
            "as in where(mask, x, 0)"
        )
    return result


def _refitted(name: str, value: Value, axis: int, build: Builder, scope: Scope) -> Value:
    """A name that must keep its buffer keeps its room, as for ``z = z[1:]`` inside a loop."""
    if name not in scope.buffers or (name in scope.created and not scope.is_from_outside(name)):
        return value
    shape = scope.buffers[name].region.shape
    is_alike = len(shape) == value.rank > axis and shape[axis + 1 :] == value.shape[axis + 1 :]
    is_strict = axis in value.strict_axes or CountedAxis(name, shape, axis - len(shape)) in scope.strict
    if is_alike and is_strict and shape != value.shape:
        return masks.with_room(build, value, axis, shape[axis])
    return value

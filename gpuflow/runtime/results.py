"""Turns what a slot holds into an item's results: without padding, trimmed, and sample by sample."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from gpuflow import ops
from gpuflow.dlpack import DeviceArray
from gpuflow.errors import RunError
from gpuflow.tensor import Array, Shape, Tensor

#: NumPy arrays, or with ``outputs_on="device"`` DLPack producers.
Result: TypeAlias = dict[str, Any]
Outcome: TypeAlias = Result | Exception


def part(data: Array | DeviceArray, index: tuple[Any, ...]) -> Array | DeviceArray:
    if isinstance(data, DeviceArray):
        return type(data)(Tensor.of(data.tensor.numpy()[index]), data.device, data.owner)
    view: Array = data[index]
    return view if view.flags.c_contiguous else view.copy()


def trimmed(endpoint: ops.Endpoint, shape: Shape, data: Array | DeviceArray, count: Any) -> Any:
    """``data`` is ``shape`` with padding; ``count`` holds its used length, if it has one."""
    if count is not None:
        if not 0 <= (length := int(count.item())) <= shape[0]:
            raise RunError(
                f"'{endpoint.count}' says that '{endpoint.port.name}' has {length} rows, but it has room for "
                f"{shape[0]}; the count must lie between 0 and that",
                endpoint.region.buffer.location,
            )
        shape = (length, *shape[1:])
    return data if shape == data.shape else part(data, tuple(map(slice, shape)))


def needs_trimming(program: ops.Program) -> bool:
    outputs = (program.endpoints[name] for name in program.outputs)
    return bool(program.failures) or any(end.storage is not end.region or end.count for end in outputs)


def outcome_of(program: ops.Program, fetched: Mapping[str, Any], told: set[ops.Failure]) -> Outcome:
    """From all that was fetched for an item or a sample, in its padded shapes."""
    if program.failures and (failure := program.failure_in(fetched[ops.FAILURES], told)):
        return failure
    outputs = ((name, program.endpoints[name]) for name in program.outputs)
    try:
        return {
            name: trimmed(end, end.port.shape, fetched[name], fetched.get(end.count or ""))
            for name, end in outputs
        }
    except RunError as error:
        return error

"""Turns what a slot holds into an item's results: without padding, trimmed, and sample by sample."""

from __future__ import annotations

from typing import Any, TypeAlias

from gpuflow import ops
from gpuflow.backends.protocol import Slot
from gpuflow.dlpack import DeviceArray
from gpuflow.errors import RunError
from gpuflow.tensor import Array, Tensor

#: NumPy arrays, or with ``outputs_on="device"`` DLPack producers.
Result: TypeAlias = dict[str, Any]


def _part(data: Array | DeviceArray, index: tuple[Any, ...]) -> Array | DeviceArray:
    if isinstance(data, DeviceArray):
        return DeviceArray(Tensor.of(data.tensor.numpy()[index]), data.device, data.owner)
    part: Array = data[index]
    return part if part.flags.c_contiguous else part.copy()


def trimmed(endpoint: ops.Endpoint, data: Array | DeviceArray, count: Any) -> Any:
    """``data`` is in the padded shape; ``count`` is the array that holds its used length, if it has one."""
    shape = endpoint.region.shape
    if count is not None:
        if not 0 <= (length := int(count.item())) <= shape[0]:
            raise RunError(
                f"'{endpoint.count}' says that '{endpoint.port.name}' has {length} rows, but it has room for "
                f"{shape[0]}; the count must lie between 0 and that",
                endpoint.region.buffer.location,
            )
        shape = (length, *shape[1:])
    return data if shape == data.shape else _part(data, tuple(map(slice, shape)))


class Collector:
    def __init__(self, program: ops.Program) -> None:
        self._fetched = program.fetched
        self._outputs = {name: program.endpoints[name] for name in program.outputs}
        self._plain = all(e.storage is e.region and not e.count for e in self._outputs.values())

    def whole(self, slot: Slot) -> Result:
        taken = {}
        for name in self._fetched:
            taken[name] = slot.take(name)
        if self._plain:
            return taken
        return {name: trimmed(e, taken[name], taken.get(e.count or "")) for name, e in self._outputs.items()}

    def samples(self, slot: Slot, count: int) -> list[Result]:
        batch = self.whole(slot).items()
        return [{name: _part(data, (row, ...)) for name, data in batch} for row in range(count)]

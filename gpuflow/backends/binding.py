"""What both back ends do once memory exists: turn regions into addresses, and ops into arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.engines import calls, math_libraries, registry
from gpuflow.engines.protocol import Model, Runner
from gpuflow.errors import GpuflowError, located
from gpuflow.plan.model import Arena, Layout, Plan
from gpuflow.tensor import Array, Buffer, Region, Tensor


@dataclass(frozen=True)
class Addresses:
    """Where every buffer is, for one item in flight."""

    layout: Layout
    arenas: Mapping[Arena, int]
    variables: Mapping[Buffer, int]

    def of(self, region: Region) -> Tensor:
        buffer = region.buffer
        if buffer.memory == "module":
            return region.at(self.variables[buffer])
        if not region.size and buffer not in self.layout.places:
            return region.at(0)
        arena, offset = self.layout.places[buffer]
        return region.at(self.arenas[arena] + offset)

    def fill_in(self, argument: ops.Packed) -> bytes:
        data = bytearray(argument.data)
        for offset, region in argument.pointers:
            data[offset : offset + 8] = self.of(region).address.to_bytes(8, "little")
        return bytes(data)


@contextlib.contextmanager
def blaming(op: ops.Op) -> Iterator[None]:
    try:
        yield
    except GpuflowError as error:
        blame(error, op)
        raise


def blame(error: GpuflowError, op: ops.Op) -> None:
    """Makes an error name the op that it came from, unless it names a place already."""
    if error.location is None:
        error.location = op.location
        if f"'{op.name}'" not in error.message:
            error.message = f"{op.kind} '{op.name}': {error.message}"


def load_models(plan: Plan, device: int | None, cleanup: contextlib.ExitStack) -> dict[str, Model]:
    """Nodes that ask for the same model with the same shapes share its weights."""
    loaded: dict[str, Model] = {}
    models = {}
    for op in plan.program.find(ops.Infer):
        if (key := repr(op.request)) not in loaded:
            with blaming(op):
                loaded[key] = registry.load_model(op.request, device)
            cleanup.callback(loaded[key].close)
        models[op.name] = loaded[key]
    return models


def bind_runner(
    op: ops.Infer | ops.Call | ops.Library,
    addresses: Addresses,
    models: Mapping[str, Model],
    device: int | None,
    stream: int,
) -> Runner:
    if isinstance(op, ops.Library):
        return math_libraries.bind(op.routine, list(map(addresses.of, op.arrays)), device, stream)
    if isinstance(op, ops.Infer):
        inputs, outputs, counts = (
            {key: addresses.of(region) for key, region in regions.items()}
            for regions in (op.inputs, op.outputs, op.counts)
        )
        return models[op.name].bind(inputs, outputs, counts, stream)
    arguments: list[Any] = [addresses.of(it.region) if isinstance(it, ops.Use) else it for it in op.arguments]
    writable = [isinstance(it, ops.Use) and it.access.writes for it in op.arguments]
    function = calls.load_function(op.function, op.folder)
    return calls.bind_call(function, op.arrays, arguments, writable, device, stream, op.capture, op.name)


class InitialState:
    """Gives the state buffers that a machine must set, with their first values in their padded shapes.

    A file is read once, as it may change: state that nothing writes is not given again, and the rest is kept.
    """

    def __init__(self, plan: Plan) -> None:
        self._buffers = [it for it in plan.layout.places if it.role == "state" and it.init and it.nbytes]
        self._written = set(plan.program.written_state)
        self._kept: dict[Buffer, Array] = {}

    def __iter__(self) -> Iterator[tuple[Buffer, Array]]:
        for buffer in self._buffers:
            data = self._kept[buffer] if buffer in self._kept else _padded_init(buffer)
            if buffer.from_file and buffer in self._written:
                self._kept[buffer] = data
            yield buffer, data
        self._buffers = [it for it in self._buffers if not it.from_file or it in self._kept]


def _padded_init(buffer: Buffer) -> Array:
    assert buffer.init
    with located(buffer.location):
        data = buffer.init()
    if buffer.shape == buffer.storage_shape:
        return data
    padded = np.zeros(buffer.storage_shape, buffer.dtype)
    padded[tuple(map(slice, buffer.shape))] = data
    return padded

"""What both back ends do once memory exists: turn regions into addresses, and ops into arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpuflow import ops
from gpuflow.engines import registry
from gpuflow.engines.math import routines
from gpuflow.engines.protocol import Model, Request, Runner
from gpuflow.engines.python import calls
from gpuflow.engines.python.functions import load_function
from gpuflow.errors import GpuflowError, SpecError, notice
from gpuflow.plan.model import Arena, Layout, Plan
from gpuflow.tensor import Array, Buffer, Region, Tensor


@dataclass(frozen=True)
class Addresses:
    """Where every buffer is, for one item in flight."""

    layout: Layout
    arenas: Mapping[Arena, int]
    variables: Mapping[Buffer, int]
    #: Buffers that are at another's address, in every second pass of a loop that swaps them.
    moved: Mapping[Buffer, Buffer] = field(default_factory=dict)

    def for_passes(self, op: ops.Repeat, alternates: bool) -> list[Addresses]:
        """Which the passes take in turn."""
        pairs = (*op.swaps, *(pair[::-1] for pair in op.swaps))
        moved = {**self.moved, **{one: self.moved.get(other, other) for one, other in pairs}}
        return [self, replace(self, moved=moved)] if alternates else [self]

    def of(self, region: Region) -> Tensor:
        buffer = self.moved.get(region.buffer, region.buffer)
        if buffer.memory == "module":
            return region.at(self.variables[buffer])
        if not region.size and buffer not in self.layout.places:
            return region.at(0)
        arena, offset = self.layout.places[buffer]
        return region.at(self.arenas[arena] + offset)

    def fill_in(self, argument: ops.Packed, read: Callable[[Tensor], Array] | None = None) -> bytes:
        """Without ``read``, the scalars that it takes from buffers stay zero."""
        data = bytearray(argument.data)
        if read:
            for offset, region in argument.scalars:
                data[offset : offset + region.nbytes] = read(self.of(region)).tobytes()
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


@dataclass
class Shared:
    """What the machines of a pipeline's buckets share on one device.

    Each thing belongs to the machine that made it, so they are closed in the reverse order. The same slot of
    two such machines must never be in use at once.
    """

    #: By node, the request that serves all of them.
    requests: Mapping[str, Request] = field(default_factory=dict)
    #: None for one that could not be loaded for all.
    models: dict[str, Model | None] = field(default_factory=dict)
    streams: dict[tuple[str, int], Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def adding(self) -> Iterator[Shared]:
        """What a machine has made is shared only once it is built."""
        yield (own := Shared(self.requests, dict(self.models), dict(self.streams)))
        self.models, self.streams = own.models, own.streams


def load_models(
    plan: Plan, device: int | None, cleanup: contextlib.ExitStack, shared: Shared
) -> dict[str, Model]:
    """Nodes that ask for the same model with the same shapes share its weights."""

    def load(request: Request) -> Model | None:
        if (key := repr(request)) not in shared.models:
            shared.models[key] = None
            shared.models[key] = model = registry.load_model(request, device)
            cleanup.callback(model.close)
        return shared.models[key]

    models = {}
    for op in plan.program.find(ops.Infer):
        with blaming(op):
            model = None
            if for_all := shared.requests.get(op.name):
                with contextlib.suppress(SpecError):  # if it is not due to the buckets, it comes again below
                    model = load(for_all)
            if not (model and model.takes(op.request)):
                model = load(op.request)
                assert model
                if for_all:
                    notice(f"{op.request.name} cannot take every bucket's shapes, so it is loaded for each")
        models[op.name] = model
    return models


def engines_of(plan: Plan, models: Mapping[str, Model]) -> dict[str, str]:
    return {op.node or op.name: models[op.name].engine for op in plan.program.find(ops.Infer)}


def bind_runner(
    op: ops.Infer | ops.Call | ops.Library,
    addresses: Addresses,
    models: Mapping[str, Model],
    device: int | None,
    stream: int,
) -> Runner:
    if isinstance(op, ops.Library):
        return routines.bind(op.routine, list(map(addresses.of, op.arrays)), device, stream)
    if isinstance(op, ops.Infer):
        inputs, outputs, counts, lengths = (
            {key: addresses.of(region) for key, region in regions.items()}
            for regions in (op.inputs, op.outputs, op.counts, op.lengths)
        )
        return models[op.name].bind(inputs, outputs, counts, stream, lengths)
    arguments: list[Any] = [addresses.of(it.region) if isinstance(it, ops.Use) else it for it in op.arguments]
    writable = [isinstance(it, ops.Use) and it.access.writes for it in op.arguments]
    function = load_function(op.function, op.folder)
    return calls.bind_call(function, op.arrays, arguments, writable, device, stream, op.capture, op.name)

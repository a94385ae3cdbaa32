"""What ``check`` knows of a transformers model. Asked again, it imports nothing."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from gpuflow import cache
from gpuflow.engines.guards import broken_guard
from gpuflow.engines.modules.source import Source
from gpuflow.engines.protocol import TensorInfo
from gpuflow.engines.torch.cached import own_version
from gpuflow.tensor import DTYPES, DType, Shape

Inputs: TypeAlias = Mapping[str | int, tuple[Shape, DType]]


def outputs_of(source: Source, inputs: Inputs, others_follow: bool = False) -> tuple[TensorInfo, ...]:
    """With ``others_follow``, other sizes will be asked for too, so one trace had better serve them all."""
    found = _of_any_size(source, inputs) if others_follow else None
    if found is None:
        found = _traced(source, dict(inputs), lambda exporting: exporting.trace(source, inputs))
    return tuple(TensorInfo(name, DTYPES[dtype], tuple(shape)) for name, dtype, shape in found)


def _of_any_size(source: Source, inputs: Inputs) -> list[Any] | None:
    outline = {key: (len(shape), dtype) for key, (shape, dtype) in inputs.items()}
    found = _traced(source, (outline,), lambda exporting: exporting.trace_open(source, inputs))
    shapes = [shape for shape, _ in inputs.values()]
    if not found or broken_guard(found["guards"], shapes):
        return None
    return [
        (name, dtype, [it if isinstance(it, int) else shapes[it[0]][it[1]] for it in axes])
        for name, dtype, axes in found["outputs"]
    ]


def _traced(source: Source, usage: object, trace: Callable[[Any], object]) -> Any:
    def make() -> bytes:
        from gpuflow.engines.modules import exporting

        return json.dumps(trace(exporting)).encode()

    return json.loads(cache.cached("shapes", cache.digest(source.key(), usage, own_version()), make))

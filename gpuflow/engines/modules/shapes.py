"""What ``check`` knows of a transformers model. Asked again, it imports nothing."""

from __future__ import annotations

import json
from collections.abc import Mapping

from gpuflow import cache
from gpuflow.engines.modules.source import Source
from gpuflow.engines.protocol import TensorInfo
from gpuflow.engines.torch.cached import own_version
from gpuflow.tensor import DTYPES, DType, Shape


def outputs_of(source: Source, inputs: Mapping[str | int, tuple[Shape, DType]]) -> tuple[TensorInfo, ...]:
    def trace() -> bytes:
        from gpuflow.engines.modules import exporting

        return json.dumps(exporting.trace(source, inputs)).encode()

    found = json.loads(cache.cached("shapes", cache.digest(source.key(), dict(inputs), own_version()), trace))
    return tuple(TensorInfo(name, DTYPES[dtype], tuple(shape)) for name, dtype, shape in found)

"""Makes what the cache lacks: a script, a compiled package or an ONNX file. It imports all of PyTorch."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from gpuflow import cache
from gpuflow.engines.binding import by_name
from gpuflow.engines.modules import exporting
from gpuflow.engines.protocol import FAILED, ModelInfo, Request
from gpuflow.engines.torch import archive, converting, reading
from gpuflow.engines.torch.preparing import Runtime, Usage, prepare


def _example(request: Request, key: str | int) -> list[int]:
    """An export takes an axis of length 1 to be fixed."""
    sizes = zip(request.inputs[key][0], request.open_shape(key), strict=True)
    return [max(size, 2) if fixed is None else size for size, fixed in sizes]


class Maker:
    def __init__(self, request: Request, info: ModelInfo, runtime: Runtime, on_gpu: bool) -> None:
        self._name = name = request.name
        bound = by_name({key: key for key in request.inputs}, info.inputs, "input", name)
        keys = [bound[it.name] for it in info.inputs]
        self._shapes = [request.open_shape(key) for key in keys]
        self._examples = {
            tensor.name: torch.zeros(_example(request, key), dtype=getattr(torch, tensor.dtype.name))
            for tensor, key in zip(info.inputs, keys, strict=True)
        }
        self._outputs = [it for it in by_name(request.outputs, info.outputs, "output", name) if it != FAILED]
        writes = [keys.index(key) for key in request.writes]
        usage = Usage(name, self._shapes, range(len(self._outputs)), writes, FAILED in request.outputs)
        if request.source:
            program, missing = exporting.export(request, list(self._examples.values()), self._shapes, on_gpu)
            usage = replace(usage, missing=missing, is_users=bool(request.source.function))
        else:
            program, positions = archive.load(request.model), reading.read(request.model).output_positions
            usage = replace(usage, outputs=[positions[it] for it in self._outputs])
        with converting.attempting(f"{name} cannot be prepared", "convert it to ONNX"):
            self.script = prepare(program, usage, runtime)

    def digest(self) -> str:
        script = self.script
        values = (
            cache.digest(it.dtype, it.shape, it.reshape(-1).clone().view(torch.uint8).numpy().tobytes())
            for it in script.constants
        )
        return cache.digest(script.source, script.guards, *values)

    def write_script(self, path: Path) -> None:
        with converting.attempting(f"cannot write {path}", "make room there, or set GPUFLOW_CACHE_DIR"):
            self.script.save(path)

    def write_package(self, path: Path, device: Any) -> None:
        """The script beside it has no weights, and only says how the package may be used."""
        remedy = "it needs a C++ compiler, and on a GPU the CUDA toolkit; or leave 'compile' out"
        with converting.attempting(f"Inductor cannot compile {self._name}", remedy):
            examples = list(self._examples.values())
            converting.compile_package(self.script, examples, self._shapes, device, path.with_suffix(".pt2"))
        replace(self.script, source="", constants=[]).save(path)

    def write_onnx(self, path: Path) -> None:
        outputs = [*self._outputs, *[FAILED] * self.script.flags_failures]
        with converting.attempting(f"{self._name} cannot be exported to ONNX", "use engine torch"):
            converting.write_onnx(self.script, self._examples, self._shapes, outputs, path)
            path.with_suffix(".json").write_text(json.dumps(self.script.guards))

"""What is made from a PyTorch model for one node, once. Finding it again imports nothing."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gpuflow import cache
from gpuflow.engines import libraries
from gpuflow.engines.protocol import FAILED, ModelInfo, Request, TensorInfo
from gpuflow.engines.torch import reading
from gpuflow.errors import working
from gpuflow.tensor import DTYPES

if TYPE_CHECKING:
    from gpuflow.engines.torch.making import Maker
    from gpuflow.engines.torch.preparing import Runtime

_FLAG = TensorInfo(FAILED, DTYPES["int32"], ())


def tensors_of(request: Request) -> ModelInfo:
    """A module is exported with just the tensors that are bound."""
    if not request.source:
        info = reading.describe(request.model)
        return ModelInfo(info.inputs, (*info.outputs, *[_FLAG] * (FAILED in request.outputs)))
    inputs, outputs = (
        [
            TensorInfo(key if isinstance(key, str) else f"{side}_{key}", it[1], None)
            for key, it in bound.items()
        ]
        for side, bound in (("input", request.inputs), ("output", request.outputs))
    )
    return ModelInfo(tuple(inputs), tuple(outputs))


def maker(request: Request, runtime: Runtime, on_gpu: bool) -> Maker:
    libraries.require("torch", f"exporting {request.name}")
    if runtime == "onnx":
        libraries.require("onnxscript", f"exporting {request.name} to ONNX")
    from gpuflow.engines.torch.making import Maker

    return Maker(request, tensors_of(request), runtime, on_gpu)


def file(
    request: Request,
    runtime: Runtime,
    on_gpu: bool,
    name: str,
    write: Callable[[Maker, Path], None],
    *settings: object,
) -> Path:
    """``settings`` are all else that the file depends on."""
    source, made = request.source, functools.cache(lambda: maker(request, runtime, on_gpu))
    if source and source.function:  # it may read any file, so only what it returns can tell
        model: object = made().digest()
    else:
        model = source.key() if source else cache.remembered_digest(request.model)
    usage = (
        dict(request.inputs),
        dict(request.outputs),
        dict(request.varying),
        request.buckets,
        request.writes,
        [request.open_shape(key) for key in request.inputs],
    )
    key = cache.digest(
        model, usage, runtime, on_gpu, name, libraries.version("torch"), own_version(), *settings
    )
    verb = {"inductor": "compiling", "onnx": "exporting"}.get(runtime, "preparing")

    def fill(folder: Path) -> None:
        with working(f"{verb} {request.name}; later runs take it from the cache"):
            write(made(), folder / name)

    return cache.folder("models", key, fill) / name


def onnx_file(request: Request, on_gpu: bool) -> tuple[Path, list[str]]:
    """With its guards, which the format cannot hold."""
    name, version = f"{request.name.replace('/', '_')}.onnx", libraries.version("onnxscript")
    path = file(request, "onnx", on_gpu, name, lambda made, path: made.write_onnx(path), version)
    return path, json.loads(path.with_suffix(".json").read_bytes())


@functools.cache
def own_version() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.with_name("modules").glob("*.py")])
    return cache.digest(*map(Path.read_bytes, sources))

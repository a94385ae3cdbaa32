"""Finds, describes and loads models. An engine's library is imported only when a model is loaded on it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow.engines import libraries
from gpuflow.engines import options as engine_options
from gpuflow.engines.model import NamedModel
from gpuflow.engines.protocol import Model, ModelInfo, OutputShape, Request
from gpuflow.engines.resolve import Format, format_of, locate, model_files
from gpuflow.errors import GpuflowError, SpecError, UsageError, notice, suggest
from gpuflow.tensor import Shape

__all__ = [
    "check_engine",
    "check_options",
    "describe",
    "load_model",
    "locate",
    "model_files",
    "output_shapes",
    "versions",
]


class _Engine(NamedTuple):
    formats: tuple[Format, ...]
    #: Any one of these will do.
    modules: tuple[str, ...]
    runs_on_cpu: bool
    #: The option that adds operators to it: a model that needs those runs on no other engine.
    extension: str | None = None
    starts_side_by_side: bool = False


#: In order of preference. The engine NAME is in ``NAME_engine.py``.
_ENGINES = {
    "tensorrt": _Engine(
        ("onnx", "serialized"), ("tensorrt", "tensorrt_rtx"), runs_on_cpu=False, extension="plugins"
    ),
    "onnxruntime": _Engine(
        ("onnx",), ("onnxruntime",), runs_on_cpu=True, extension="custom_ops", starts_side_by_side=True
    ),
    "torch": _Engine(("pt2",), ("torch",), runs_on_cpu=True),
}


def describe(path: Path, engine: str) -> ModelInfo | None:
    """The model's tensors, read with no GPU and without running anything in it. None where that cannot be."""
    _candidates(path, engine)
    if format_of(path) == "serialized":
        return None
    model_files(path)
    info: ModelInfo = _reader(path).describe(path)
    return info


def output_shapes(path: Path, info: ModelInfo, input_shapes: Mapping[str, Shape]) -> dict[str, OutputShape]:
    """Each output's shape for these inputs."""
    reader = _reader(path)
    if format_of(path) == "pt2":  # an exported program's shapes follow from its inputs'
        shapes = reader.output_shapes(path, info, input_shapes)
        return {name: OutputShape(it, it, it is None or it[:1] == (None,)) for name, it in shapes.items()}
    from gpuflow.engines.onnx.shapes import output_shapes as inferred

    return inferred(path, info, input_shapes)


def check_engine(engine: str) -> None:
    if engine not in (known := ["auto", *_ENGINES]):
        raise SpecError(f"unknown engine '{engine}'{suggest(engine, known)}")


def check_options(path: Path, engine: str, options: Mapping[str, Any]) -> None:
    engine_options.check(options, _candidates(path, engine), serialized=format_of(path) == "serialized")


def load_model(request: Request, device: int | None) -> Model:
    """Loads the model on a GPU whose primary context is current, or with None on the CPU."""
    check_options(request.model, request.engine, request.options)
    first, *others = _choices(request, device)
    try:
        return _load(first, request, device)
    except GpuflowError as refusal:
        for engine in others:
            with contextlib.suppress(GpuflowError):
                model = _load(engine, request, device)
                notice(f"{engine} runs {request.model.name}, because {refusal.message}")
                return model
        raise


def versions() -> dict[str, str]:
    """The engines that are installed. Imports none of them."""
    modules = (module for engine in _ENGINES.values() for module in engine.modules)
    return {module: libraries.version(module) for module in modules if libraries.installed(module)}


def _candidates(path: Path, engine: str) -> list[str]:
    able = [name for name, entry in _ENGINES.items() if format_of(path) in entry.formats]
    if engine == "auto":
        return able
    check_engine(engine)
    if engine not in able:
        raise SpecError(f"{engine} cannot run '{path.name}': use engine {' or '.join(able)}")
    return [engine]


def _choices(request: Request, device: int | None) -> list[str]:
    """The engines to try, in order. When none is installed, the one to ask the user for."""
    name = request.model.name
    if device is None:
        able = [engine for engine in _candidates(request.model, "auto") if _ENGINES[engine].runs_on_cpu]
        if not able:
            raise UsageError(f"{name} is a TensorRT engine, which runs only on a GPU: use its ONNX model")
        if request.engine not in ("auto", able[0]):
            notice(f"{request.engine} needs a GPU: on the CPU, {able[0]} runs {name}")
        return able[:1]
    able = _candidates(request.model, request.engine)
    able = [engine for engine in able if _ENGINES[engine].extension in request.options] or able
    return [engine for engine in able if any(map(libraries.installed, _ENGINES[engine].modules))] or able[-1:]


def _load(engine: str, request: Request, device: int | None) -> Model:
    own = {name: value for name, value in request.options.items() if name in engine_options.OPTIONS[engine]}
    module = importlib.import_module(f"gpuflow.engines.{engine}.engine")
    loaded = module.load(dataclasses.replace(request, options=own), device)
    if unused := [name for name in request.options if name not in own]:
        notice(f"{engine} runs {request.model.name}, and has no use for the option {', '.join(unused)}")
    return NamedModel(loaded, request, device, _ENGINES[engine].starts_side_by_side)


def _reader(path: Path) -> Any:
    if is_onnx := format_of(path) == "onnx":
        libraries.require("onnx", f"reading {path.name}")
    return importlib.import_module(f"gpuflow.engines.{'onnx' if is_onnx else 'torch'}.reading")

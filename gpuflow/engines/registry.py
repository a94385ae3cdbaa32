"""Finds, describes and loads models. An engine's library is imported only when a model is loaded on it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow.engines import libraries
from gpuflow.engines import options as engine_options
from gpuflow.engines.binding import require_room
from gpuflow.engines.model import NamedModel
from gpuflow.engines.protocol import FAILED, Model, ModelInfo, OutputShape, Request
from gpuflow.engines.resolve import Format, Located, format_of, model_files
from gpuflow.errors import GpuflowError, SpecError, UsageError, notice, suggest
from gpuflow.tensor import Shape


class _Engine(NamedTuple):
    formats: tuple[Format, ...]
    #: Any one of these will do.
    modules: tuple[str, ...]
    runs_on_cpu: bool
    #: The option that adds operators to it: a model that needs those runs on no other engine.
    extension: str | None = None
    starts_side_by_side: bool = False


_MODULES: tuple[Format, ...] = ("transformers", "function")
#: In order of preference. The engine NAME is in ``NAME/engine.py``.
_ENGINES = {
    "torch": _Engine(("pt2", *_MODULES), ("torch",), runs_on_cpu=True),
    "tensorrt": _Engine(
        ("onnx", "serialized", *_MODULES),
        ("tensorrt", "tensorrt_rtx"),
        runs_on_cpu=False,
        extension="plugins",
    ),
    "onnxruntime": _Engine(
        ("onnx", *_MODULES),
        ("onnxruntime",),
        runs_on_cpu=True,
        extension="custom_ops",
        starts_side_by_side=True,
    ),
}


def describe(path: Path, engine: str) -> ModelInfo | None:
    """A file's tensors, read with no GPU and without running anything in it. None where that cannot be."""
    candidates = _candidates(Located(path), engine)
    if format_of(path) == "serialized":
        return None
    model_files(path)
    info: ModelInfo = _reader(path).describe(path)
    if [it for it in candidates if _is_installed(it)] == ["onnxruntime"]:
        from gpuflow.engines.onnxruntime.versions import check_versions

        check_versions(path)
    return info


def output_shapes(path: Path, info: ModelInfo, input_shapes: Mapping[str, Shape]) -> dict[str, OutputShape]:
    """Each output's shape for these inputs."""
    reader = _reader(path)
    if format_of(path) == "pt2":
        shapes = reader.output_shapes(path, info, input_shapes)
        return {name: OutputShape.exactly(it) for name, it in shapes.items()}
    from gpuflow.engines.onnx.shapes import output_shapes as inferred

    return inferred(path, info, input_shapes)


def check_engine(engine: str) -> None:
    if engine not in (known := ["auto", *_ENGINES]):
        raise SpecError(f"unknown engine '{engine}'{suggest(engine, known)}")


def check_options(model: Located, engine: str, options: Mapping[str, Any]) -> None:
    engine_options.check(options, _candidates(model, engine), model.format)


def load_model(request: Request, device: int | None) -> Model:
    """Loads the model on a GPU whose primary context is current, or with None on the CPU."""
    check_options(Located(request.model, request.source), request.engine, request.options)
    first, *others = _choices(request, device)
    try:
        return _load(first, request, device)
    except GpuflowError as refusal:
        for engine in () if request.source else others:  # each would need the export that has failed
            with contextlib.suppress(GpuflowError):
                model = _load(engine, request, device)
                notice(f"{engine} runs {request.name}, because {refusal.message}")
                return model
        raise


def installed_for(request: Request, device: int | None) -> list[str]:
    """The engines that could run it, in order of preference."""
    able = _candidates(Located(request.model, request.source), request.engine)
    able = [it for it in able if _is_installed(it) and (device is not None or _ENGINES[it].runs_on_cpu)]
    return [it for it in able if it == "torch" or not request.writes]


def versions() -> dict[str, str]:
    """The engines that are installed. Imports none of them."""
    modules = (module for engine in _ENGINES.values() for module in engine.modules)
    return {module: libraries.version(module) for module in modules if libraries.installed(module)}


def _is_installed(engine: str) -> bool:
    return any(map(libraries.installed, _ENGINES[engine].modules))


def _candidates(model: Located, engine: str) -> list[str]:
    able = [name for name, entry in _ENGINES.items() if model.format in entry.formats]
    if engine == "auto":
        return able
    check_engine(engine)
    if engine not in able:
        raise SpecError(f"{engine} cannot run '{model.name}': use engine {' or '.join(able)}")
    return [engine]


def _choices(request: Request, device: int | None) -> list[str]:
    """The engines to try, in order. When none is installed, the one to ask the user for."""
    name, model = request.name, Located(request.model, request.source)
    if device is None:
        able = [engine for engine in _candidates(model, "auto") if _ENGINES[engine].runs_on_cpu]
        if not able:
            raise UsageError(f"{name} is a TensorRT engine, which runs only on a GPU: use its ONNX model")
        if request.engine not in ("auto", *able):
            notice(f"{request.engine} needs a GPU: on the CPU, {able[-1]} runs {name}")
        return able[:1] if request.engine in ("auto", able[0]) else able[-1:]
    able = _candidates(model, request.engine)
    able = [engine for engine in able if _ENGINES[engine].extension in request.options] or able
    return list(filter(_is_installed, able)) or able[-1:]


def _load(engine: str, request: Request, device: int | None) -> Model:
    known = {*engine_options.OPTIONS[engine], *(request.source.options if request.source else ())}
    unused = [name for name in request.options if name not in known]
    own = {name: value for name, value in request.options.items() if name in engine_options.OPTIONS[engine]}
    guards: Sequence[str] = ()
    if request.source and engine != "torch":
        if not _is_installed(engine):
            libraries.require(engine, f"running {request.name}", device is not None)
        request, guards = _as_onnx(request, device)
    module = importlib.import_module(f"gpuflow.engines.{engine}.engine")
    loaded = module.load(dataclasses.replace(request, options=own), device)
    if unused:
        notice(f"{engine} runs {request.name}, and has no use for the option {', '.join(unused)}")
    guards = loaded.guards if engine == "torch" else guards
    return NamedModel(loaded, request, device, _ENGINES[engine].starts_side_by_side, guards)


def _as_onnx(request: Request, device: int | None) -> tuple[Request, list[str]]:
    from gpuflow.engines.torch.cached import onnx_file

    path, guards = onnx_file(request, device is not None)
    require_room(request.name, sum(it.stat().st_size for it in model_files(path)), device)
    can_fail = any(it.name == FAILED for it in _reader(path).describe(path).outputs)
    outputs = {key: it for key, it in request.outputs.items() if can_fail or key != FAILED}
    return dataclasses.replace(request, model=path, source=None, outputs=outputs), guards


def _reader(path: Path) -> Any:
    if is_onnx := format_of(path) == "onnx":
        libraries.require("onnx", f"reading {path.name}")
    return importlib.import_module(f"gpuflow.engines.{'onnx' if is_onnx else 'torch'}.reading")

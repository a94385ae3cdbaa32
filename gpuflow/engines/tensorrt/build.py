"""TensorRT's library, and engines built from ONNX. TensorRT 10, 11 and TensorRT-RTX take the same calls."""

from __future__ import annotations

import collections
import ctypes
import functools
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuflow import cache
from gpuflow.driver.api import call, cu
from gpuflow.engines import libraries
from gpuflow.engines.options import BUILD_OPTIONS
from gpuflow.engines.protocol import Request, with_length
from gpuflow.engines.resolve import model_files
from gpuflow.errors import SpecError, log, notice
from gpuflow.tensor import Shape

#: Part of the cache's key. Raise it when the same model and options come to give another engine.
_REVISION = 2


class Library:
    """TensorRT and its logger, of which a process has one. Only the log says why a call failed."""

    def __init__(self, module: str) -> None:
        self.trt = trt = libraries.require(module, "the engine tensorrt")
        self.name = f"{module} {trt.__version__}"
        self.is_rtx = module == "tensorrt_rtx"
        errors = self._errors = collections.deque[str](maxlen=4)

        class Logger(trt.ILogger):  # type: ignore[misc,name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    errors.append(message.strip())
                elif severity == trt.ILogger.Severity.WARNING:
                    log.debug("%s: %s", module, message)

        self.logger = Logger()
        self._plugins: dict[Path, object] = {}
        trt.init_libnvinfer_plugins(self.logger, "")

    def take_errors(self) -> str:
        """What TensorRT has complained of since the last call."""
        text = "; ".join(self._errors) or "it gave no reason"
        self._errors.clear()
        return text

    def attempt(self, function: Callable[..., Any], *arguments: object) -> Any:
        """None or False for a failure. The bindings raise for some: TypeError for a constructor."""
        try:
            return function(*arguments)
        except (RuntimeError, TypeError) as error:
            if not self._errors:
                self._errors.append(str(error))
            return None

    def start(self, part: str) -> Any:
        """A ``Builder`` or a ``Runtime``."""
        self.take_errors()
        if (started := self.attempt(getattr(self.trt, part), self.logger)) is None:
            raise SpecError(f"{self.name} cannot start: {self.take_errors()}")
        return started

    def load_plugin(self, path: Path) -> None:
        if path in self._plugins:
            return
        try:
            # Older plugins register themselves as they load; newer ones list their creators when asked.
            plugin = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise SpecError(f"cannot load the plugin library: {error}") from None
        lists_creators = hasattr(plugin, "getCreators") or hasattr(plugin, "getPluginCreators")
        if lists_creators and not self.trt.get_plugin_registry().load_library(str(path)):
            raise SpecError(f"{self.name} refuses the plugin library {path}: {self.take_errors()}")
        self._plugins[path] = plugin


@functools.cache
def library() -> Library:
    only_rtx = libraries.installed("tensorrt_rtx") and not libraries.installed("tensorrt")
    return Library("tensorrt_rtx" if only_rtx else "tensorrt")


def built_engine(
    request: Request,
    shapes: Mapping[str, Shape],
    varying: Mapping[str, int],
    each: Sequence[Mapping[str, Shape]],
    plugins: Sequence[Path],
    device: int,
) -> bytes:
    """The engine for these input shapes, with ``varying`` axes or for ``each`` of several, cached."""
    options = {name: request.options[name] for name in BUILD_OPTIONS if name in request.options}
    contents = [cache.file_digest(file) for file in (*model_files(request.model), *plugins)]
    form = [*sorted(shapes.items()), *sorted(varying.items()), *request.buckets, *each]
    key = cache.digest(_REVISION, contents, form, options, gpu_traits(device), library().name)
    return cache.cached("tensorrt", key, lambda: _build(request, shapes, varying, each, options))


def gpu_traits(ordinal: int) -> tuple[object, ...]:
    device = call(cu.cuDeviceGet, ordinal)
    traits = ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    attributes = (getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{trait}") for trait in traits)
    name = call(cu.cuDeviceGetName, 256, device).split(b"\0")[0]
    return name, *(call(cu.cuDeviceGetAttribute, attribute, device) for attribute in attributes)


def _build(
    request: Request,
    shapes: Mapping[str, Shape],
    varying: Mapping[str, int],
    each: Sequence[Mapping[str, Shape]],
    options: Mapping[str, Any],
) -> bytes:
    from gpuflow.engines.tensorrt import rewrites

    tensorrt, path = library(), request.model
    trt = tensorrt.trt
    builder = tensorrt.start("Builder")
    # Strong typing keeps the model's own precision, and is all that TensorRT 11 has.
    strongly_typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
    network = builder.create_network(0 if strongly_typed is None else 1 << int(strongly_typed))
    parser = trt.OnnxParser(network, tensorrt.logger)
    open_axes = {(name, axis) for name, axis in varying.items()}
    open_axes |= {
        (name, axis)
        for own in each
        for name in own
        for axis, size in enumerate(own[name])
        if size != shapes[name][axis]
    }
    if not parser.parse(rewrites.for_parser(path, shapes, open_axes), str(path)):
        faults = dict.fromkeys(parser.get_error(index).desc() for index in range(parser.num_errors))
        reason = "; ".join(faults) or tensorrt.take_errors()
        raise SpecError(
            f"{tensorrt.name} cannot read {path.name}, which may need engine onnxruntime: {reason}"
        )
    for tensor in map(network.get_input, range(network.num_inputs)):
        name = declared_name(tensor.name, shapes)
        if tensor.is_shape_tensor:
            raise SpecError(shape_input_refusal(name, path.name))
        if name not in shapes:
            raise SpecError(f"{tensorrt.name} needs a buffer for '{name}' of {path.name}")
    config = builder.create_builder_config()
    inputs = [network.get_input(index).name for index in range(network.num_inputs)]
    for sizes in each:
        profile = builder.create_optimization_profile()
        for own in inputs:
            if any((name := declared_name(own, shapes)) == it for it, _ in open_axes):
                profile.set_shape(own, *[sizes[name]] * 3)
        config.add_optimization_profile(profile)
    for bucket in request.buckets or [None] * bool(varying):
        profile = builder.create_optimization_profile()
        for own in inputs:
            if (name := declared_name(own, shapes)) in varying:
                most = bucket or shapes[name][varying[name]]
                least = bucket or min(options.get("min_length", 1), most)
                profile.set_shape(
                    own, *(with_length(shapes[name], varying[name], n) for n in (least, most, most))
                )
        config.add_optimization_profile(profile)
    if tensorrt.is_rtx:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    if "workspace" in options:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace"])
    if "optimization_level" in options:
        config.builder_optimization_level = options["optimization_level"]
    if not options.get("tf32", True):
        config.clear_flag(trt.BuilderFlag.TF32)
    notice(f"building {path.name} with {tensorrt.name}; later runs take it from the cache")
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        remedy = "; if it cannot take the shortest lengths, set 'options: {min_length: N}'"
        remedy *= bool(varying and not request.buckets)
        raise SpecError(f"{tensorrt.name} cannot build {path.name}: {tensorrt.take_errors()}{remedy}")
    return bytes(engine)


def declared_name(name: str, inputs: Container[str]) -> str:
    """The parser puts two underscores before the name of an input that is also an output."""
    return name if name in inputs else name.removeprefix("__")


def shape_input_refusal(name: str, model: str) -> str:
    return (
        f"input '{name}' of {model} decides a shape, so TensorRT would read it on the host: "
        "make it a constant of the model, or use engine onnxruntime"
    )

"""TensorRT: one engine holds the weights, and each runner has an execution context."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpuflow import cache
from gpuflow.driver.device import driver_version
from gpuflow.engines.binding import Binding, by_name, check_request, packed_info, unpacked_shape
from gpuflow.engines.options import shared_libraries
from gpuflow.engines.protocol import ModelInfo, Request, TensorInfo
from gpuflow.engines.resolve import format_of, model_files
from gpuflow.engines.tensorrt.build import (
    built_engine,
    declared_name,
    gpu_traits,
    library,
    shape_input_refusal,
)
from gpuflow.engines.tensorrt.runner import TensorRtRunner
from gpuflow.errors import OutOfMemoryError, RunError, SpecError, notice
from gpuflow.tensor import DTYPES, Shape

_DTYPE_NAMES = {
    "FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn", "INT8": "int8",
    "UINT8": "uint8", "INT32": "int32", "INT64": "int64", "BOOL": "bool",
}  # fmt: skip
_FOUR_BIT = ("INT4", "FP4")


def load(request: Request, device: int) -> TensorRtModel:
    return TensorRtModel(request, device)


class TensorRtModel:
    _runtime: Any
    _engine: Any
    #: TensorRT-RTX's compiled kernels; their key in the cache; and the size that they had there.
    _kernels: Any = None
    _kernels_key: str
    _cached_bytes: int
    _context_arguments: tuple[Any, ...]

    def __init__(self, request: Request, device: int) -> None:
        self.library = library()
        self.engine = self.library.name
        self._name, self._device = request.model.name, device
        plugins = shared_libraries(request, "plugins")
        for plugin in plugins:
            self.library.load_plugin(plugin)
        declared = None
        if format_of(request.model) == "onnx":
            model_files(request.model)
            from gpuflow.engines.onnx import reading
            from gpuflow.engines.tensorrt import rewrites

            if part := rewrites.misread(request.model):
                doubt = f"{self._name} has {part}, for which TensorRT can give wrong results"
                if request.engine == "auto":
                    raise SpecError(f"{doubt}; it needs onnxruntime, or 'engine: tensorrt' to go ahead")
                notice(f"{doubt}; compare them with onnxruntime's")
            declared = reading.describe(request.model)
            bound = check_request(request, declared)
            shapes = _fixed_inputs(declared, bound, self._name)
            varying = by_name(request.varying, declared.inputs, "input", self._name)
            each = [
                _fixed_inputs(declared, by_name(it, declared.inputs, "input", self._name), self._name)
                for it in request.each_shape
            ]
            self._deserialize(built_engine(request, shapes, varying, each, plugins, device), trusted=False)
        else:
            self._deserialize(_plan_in(request.model), request.options.get("trust_host_code", False))
        #: The engine's own tensors. They may come in another order than an ONNX model's.
        self.tensors = self._describe()
        self.info = declared or self.tensors
        if declared:
            self._check_types_kept(declared)
        self._wanted_profile = request.options.get("profile")
        self._choose_profile(check_request(request, self.info))

    def open(self, binding: Binding) -> TensorRtRunner:
        profile = self._choose_profile({name: tensor.shape for name, tensor in binding.inputs.items()})
        context = self.library.attempt(self._engine.create_execution_context, *self._context_arguments)
        if context is None:
            reason = self.library.take_errors()
            kind = OutOfMemoryError if "memory" in reason.lower() else RunError
            raise kind(f"{self.engine} cannot make a context for {self._name}: {reason}")
        return TensorRtRunner(context, profile, self.tensors, binding)

    def close(self) -> None:
        if self._kernels and len(kernels := bytes(self._kernels.serialize() or b"")) > self._cached_bytes:
            cache.put("tensorrt", self._kernels_key, kernels)
        self._context_arguments = ()
        self._kernels = self._engine = self._runtime = None

    def _deserialize(self, plan: bytes | memoryview, trusted: bool) -> None:
        trt = self.library.trt
        self._runtime = self.library.start("Runtime")
        self._runtime.engine_host_code_allowed = trusted
        self._engine = self.library.attempt(self._runtime.deserialize_cuda_engine, plan)
        if self._engine is None:
            reason = self.library.take_errors()
            raise SpecError(f"{self.engine} cannot load {self._name}: {_remedy(reason)} ({reason})")
        self._context_arguments = ()
        if self.library.is_rtx:
            # It compiles kernels for each context: share them, and have the final ones before any recording.
            config = self._engine.create_runtime_config()
            self._kernels = config.create_runtime_cache()
            self._kernels_key = cache.digest(
                bytes(plan), self.engine, gpu_traits(self._device), driver_version()
            )
            kernels = cache.get("tensorrt", self._kernels_key)
            self._cached_bytes = len(kernels) if kernels and self._kernels.deserialize(kernels) else 0
            config.set_runtime_cache(self._kernels)
            eager = trt.DynamicShapesKernelSpecializationStrategy.EAGER
            config.dynamic_shapes_kernel_specialization_strategy = eager
            self._context_arguments = (config,)

    def _describe(self) -> ModelInfo:
        engine = self._engine
        tensors: dict[str, list[TensorInfo]] = {"INPUT": [], "OUTPUT": []}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if engine.get_tensor_location(name).name != "DEVICE":
                raise SpecError(shape_input_refusal(name, self._name))
            if engine.get_tensor_format(name).name != "LINEAR":
                layout = engine.get_tensor_format_desc(name)
                raise SpecError(
                    f"'{name}' of {self._name} is laid out as {layout}: build it with linear formats"
                )
            shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
            dtype = engine.get_tensor_dtype(name).name
            if dtype in _FOUR_BIT:
                info = packed_info(name, shape)
            elif dtype in _DTYPE_NAMES:
                info = TensorInfo(name, DTYPES[_DTYPE_NAMES[dtype]], shape)
            else:
                raise SpecError(f"'{name}' of {self._name} is of type {dtype}, which no buffer can hold")
            tensors[engine.get_tensor_mode(name).name].append(info)
        return ModelInfo(tuple(tensors["INPUT"]), tuple(tensors["OUTPUT"]))

    def _check_types_kept(self, declared: ModelInfo) -> None:
        """The parser quietly narrows a type that TensorRT lacks, float64 for one."""
        wanted = {tensor.name: tensor.dtype for tensor in (*declared.inputs, *declared.outputs)}
        for tensor in (*self.tensors.inputs, *self.tensors.outputs):
            if wanted.get(tensor.name, tensor.dtype) != tensor.dtype:
                raise SpecError(
                    f"'{tensor.name}' of {self._name} is {wanted[tensor.name].name}, which {self.engine} "
                    f"turns into {tensor.dtype.name}: export it so, or use engine onnxruntime"
                )

    def _choose_profile(self, shapes: Mapping[str, Shape]) -> int:
        """Of the profiles that take these shapes, the one that was optimised for the nearest."""
        count, wanted = self._engine.num_optimization_profiles, self._wanted_profile
        if wanted is not None and wanted >= count:
            raise SpecError(f"option 'profile' is {wanted}, but {self._name} has profiles 0 to {count - 1}")
        dynamic = [tensor for tensor in self.tensors.inputs if None in (tensor.shape or ())]
        distances, refusals = {}, []
        for profile in range(count) if wanted is None else (wanted,):
            distance = 0
            for tensor in dynamic:
                shape = unpacked_shape(tensor, shapes[declared_name(tensor.name, shapes)])
                low, best, high = map(list, self._engine.get_tensor_profile_shape(tensor.name, profile))
                if not all(least <= size <= most for least, size, most in zip(low, shape, high, strict=True)):
                    refusals.append(
                        f"profile {profile} takes '{tensor.name}' from {low} to {high}, not {list(shape)}"
                    )
                    break
                distance += sum(abs(size - tuned) for size, tuned in zip(shape, best, strict=True))
            else:
                distances[profile] = distance
        if not distances:
            raise SpecError(f"the inputs do not fit {self._name}: {'; '.join(refusals)}")
        return min(distances, key=distances.__getitem__)


def _plan_in(path: Path) -> memoryview:
    """Ultralytics puts a JSON object before the plan, and its length in four bytes before that."""
    data = path.read_bytes()
    end = 4 + int.from_bytes(data[:4], "little")
    prefixed = data.startswith(b"{", 4) and data.startswith(b"}", end - 1)
    return memoryview(data)[end if prefixed else 0 :]


def _remedy(reason: str) -> str:
    if "hostcodeallowed" in reason.lower():
        return (
            "it holds code that runs on the host, as a version-compatible engine does. If you trust it as "
            "you would a program, set 'options: {trust_host_code: true}'"
        )
    return (
        "it is damaged, is no engine, or is for another TensorRT version or kind of GPU, so build it again "
        "or name its ONNX model"
    )


def _fixed_inputs(declared: ModelInfo, bound: Mapping[str, Shape], model: str) -> dict[str, Shape]:
    """The parser makes a constant of an input that has a default, so it would ignore its buffer."""
    given = [tensor for tensor in declared.inputs if tensor.name in bound]
    for tensor in given:
        if tensor.optional:
            raise SpecError(f"'{tensor.name}' of {model} is optional, and only onnxruntime can be given it")
    return {tensor.name: unpacked_shape(tensor, bound[tensor.name]) for tensor in given}

"""What an ONNX file says of itself. Nothing here runs the model or opens its external weights."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from gpuflow.engines.binding import packed_info, unpacked_shape
from gpuflow.engines.protocol import ModelInfo, TensorInfo
from gpuflow.errors import SpecError
from gpuflow.tensor import DTYPES, Shape

_TYPES = onnx.TensorProto
_FOUR_BIT = ("INT4", "UINT4", "FLOAT4E2M1")
#: Shape inference reads the values of small constants, and of integers.
_LARGEST_KEPT = 1024
#: With one of these, what is launched depends on the data or on how often the model has run.
_UNREPEATABLE = frozenset({
    "NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop", "Scan", "Bernoulli", "Multinomial",
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})  # fmt: skip


def describe(path: Path) -> ModelInfo:
    """Outputs that no buffer can hold (text, sequences, maps) are left out."""
    graph = _outline(path).graph
    inputs = []
    for value in _fed_inputs(graph):
        info = _tensor_info(value)
        if info is None:
            kind = onnx.helper.printable_type(value.type) if value.type.HasField("tensor_type") else "a list"
            raise SpecError(f"input '{value.name}' of {path.name} is {kind}, which no buffer can hold")
        inputs.append(info)
    return ModelInfo(tuple(inputs), tuple(filter(None, map(_tensor_info, graph.output))))


def output_shapes(
    path: Path, info: ModelInfo, input_shapes: Mapping[str, Shape]
) -> dict[str, tuple[int | None, ...] | None]:
    model = onnx.ModelProto()
    model.CopyFrom(_outline(path))
    bound = {tensor.name: tensor for tensor in info.inputs if tensor.name in input_shapes}
    for value in model.graph.input:
        if value.name in bound:
            sizes = unpacked_shape(bound[value.name], input_shapes[value.name])
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, sizes))
    del model.graph.value_info[:]
    for value in model.graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    # Engines run models that this refuses, which are left with the shapes that they declare.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    inferred = {found.name: found.shape for found in map(_tensor_info, model.graph.output) if found}
    named = axis_sizes(info, input_shapes)
    return {output.name: _merge(inferred.get(output.name), output.shape, named) for output in info.outputs}


def axis_sizes(info: ModelInfo, input_shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size of each named input axis. A name that was given two sizes stays free."""
    seen: dict[str, set[int]] = {}
    for tensor in info.inputs:
        for axis, size in zip(tensor.shape or (), input_shapes.get(tensor.name, ()), strict=False):
            if isinstance(axis, str):
                seen.setdefault(axis, set()).add(size)
    return {name: sizes.pop() for name, sizes in seen.items() if len(sizes) == 1}


def element_types(path: Path) -> dict[str, int]:
    graph = _outline(path).graph
    return {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}


def is_repeatable(path: Path) -> bool:
    """False when an operator rules out replaying one recording of the model."""
    return not any(node.op_type in _UNREPEATABLE for node in _nodes(_outline(path)))


def constant_outputs(path: Path) -> set[str]:
    """Outputs that follow from weights and shapes alone, which a runtime may fold into constants."""
    graph = _outline(path).graph
    varying = {value.name for value in _fed_inputs(graph)}
    for node in graph.node:
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        if has_body or (node.op_type not in ("Shape", "Size") and varying.intersection(node.input)):
            varying.update(node.output)
    return {value.name for value in graph.output} - varying


def external_files(path: Path) -> list[str]:
    """Files of weights, relative to the model's folder."""
    places = [{entry.key: entry.value for entry in each.external_data} for each in _tensors(_outline(path))]
    names = sorted({place["location"] for place in places if "location" in place})
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise SpecError(f"{path.name} keeps weights in '{name}', outside its folder: save it again")
    for place in places:
        end = sum(int(value) for key in ("offset", "length") if (value := place.get(key, "")).isdecimal())
        if end and (file := path.parent / place.get("location", "")).is_file() and file.stat().st_size < end:
            raise SpecError(f"{file} is too short for the weights of {path.name}: copy it again")
    return names


def _outline(path: Path) -> Any:
    """The model without its large weights. It is shared: copy it before changing it."""
    try:
        status = path.stat()
        return _read_outline(path, status.st_mtime_ns, status.st_size)
    except OSError as error:
        raise SpecError(f"cannot read the model {path}: {error.strerror}") from None


@functools.lru_cache(maxsize=16)
def _read_outline(path: Path, *_stamp: int) -> Any:
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    if not model.graph.output or not model.opset_import:
        raise SpecError(f"{path} is not an ONNX model, or is cut short: export or download it again")
    for tensor in _tensors(model):
        if math.prod(tensor.dims) > _LARGEST_KEPT and tensor.data_type not in (_TYPES.INT32, _TYPES.INT64):
            for field in ("raw_data", "float_data", "int32_data", "double_data"):
                tensor.ClearField(field)
    # Protobuf frees a cleared field only with its whole message.
    return onnx.load_model_from_string(model.SerializeToString())


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                yield from _graphs(inner)


def _nodes(model: Any) -> Iterator[Any]:
    for root in (model.graph, *model.functions):
        for graph in _graphs(root):
            yield from graph.node


def _tensors(model: Any) -> Iterator[Any]:
    for graph in _graphs(model.graph):
        yield from graph.initializer
    for node in _nodes(model):
        for attribute in node.attribute:
            yield from (attribute.t,) if attribute.HasField("t") else attribute.tensors


def _fed_inputs(graph: Any) -> list[Any]:
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def _tensor_info(value: Any) -> TensorInfo | None:
    tensor = value.type.tensor_type
    if tensor.elem_type == _TYPES.UNDEFINED or tensor.elem_type not in _TYPES.DataType.values():
        return None
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    if _TYPES.DataType.Name(tensor.elem_type) in _FOUR_BIT:
        return packed_info(value.name, shape)
    dtype = DTYPES.get(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
    return None if dtype is None else TensorInfo(value.name, dtype, shape)


def _axis(dimension: Any) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    # Some exporters give every free axis the same placeholder for a name.
    return None if dimension.dim_param in ("", "?", "None", "-1") else str(dimension.dim_param)


def _merge(
    inferred: tuple[int | str | None, ...] | None,
    declared: tuple[int | str | None, ...] | None,
    named: Mapping[str, int],
) -> tuple[int | None, ...] | None:
    """What inference found, completed by what the file declares."""
    if inferred is None:
        if declared is None:
            return None
        inferred = (None,) * len(declared)
    if declared is None or len(declared) != len(inferred):
        declared = (None,) * len(inferred)
    stated = (named.get(axis) if isinstance(axis, str) else axis for axis in declared)
    return tuple(
        found if isinstance(found, int) else size for found, size in zip(inferred, stated, strict=True)
    )

"""What an ONNX file says of itself. Nothing here runs the model or opens its external weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from gpuflow.engines.binding import packed_info
from gpuflow.engines.protocol import ModelInfo, TensorInfo
from gpuflow.errors import SpecError
from gpuflow.tensor import DTYPES, Shape

_TYPES = onnx.TensorProto
_FOUR_BIT = ("INT4", "UINT4", "FLOAT4E2M1")
_NOT_TENSORS = {
    "sequence_type": "a sequence", "map_type": "a map", "optional_type": "an optional value",
    "sparse_tensor_type": "a sparse tensor",
}  # fmt: skip
#: Before this version of the format, every weight is listed as an input, and none can be given.
_DEFAULTS_SINCE = 4
#: Shape inference reads the values of small constants, and of integers.
_LARGEST_KEPT = 1024
_SELECTING = frozenset({"NonZero", "NonMaxSuppression", "Unique", "Compress"})
#: With one of these, what is launched depends on the data or on how often the model has run.
_UNREPEATABLE = _SELECTING | {
    "Loop", "Scan", "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
}  # fmt: skip


def describe(path: Path) -> ModelInfo:
    """Inputs that have a default come last, so that a list binds the others first."""
    model = outline(path)
    inputs = list(map(tensor_info, _fed_inputs(model.graph)))
    for info in inputs:
        if info.unbindable and not info.optional:
            raise SpecError(
                f"input '{info.name}' of {path.name} is {info.unbindable}, which no buffer can hold"
            )
    if model.ir_version >= _DEFAULTS_SINCE:
        weights = _weight_names(model.graph)
        inputs += (replace(tensor_info(it), optional=True) for it in model.graph.input if it.name in weights)
    outputs = (tensor_info(value, may_be_optional=False) for value in model.graph.output)
    return ModelInfo(tuple(inputs), tuple(outputs), loose_shapes=True)


def element_types(path: Path) -> dict[str, int]:
    graph = outline(path).graph
    return {value.name: tensor_type(value).elem_type for value in (*graph.input, *graph.output)}


def is_repeatable(path: Path) -> bool:
    """False when an operator rules out replaying one recording of the model."""
    model = outline(path)
    return not any(node.op_type in _UNREPEATABLE or _may_drop(node, model) for node in nodes(model))


def _may_drop(node: Any, model: Any) -> bool:
    """Dropout draws a mask unless its ``training_mode``, the last input, is left out or a constant false."""
    modes = node.input[
        {"Dropout": 2, "BiasDropout": 4}.get(node.op_type.replace("Bitmask", ""), len(node.input)) :
    ]
    if not any(modes):
        return False
    constants = {it.name: it for it in model.graph.initializer}
    constants |= {it.output[0]: it.attribute[0].t for it in model.graph.node if it.op_type == "Constant"}
    is_fixed = modes[0] in constants and all(it.name != modes[0] for it in model.graph.input)
    return not is_fixed or bool(onnx.numpy_helper.to_array(constants[modes[0]]).any())


def selects_by_data(path: Path) -> bool:
    return any(node.op_type in _SELECTING for node in nodes(outline(path)))


def constant_outputs(path: Path) -> set[str]:
    """Outputs that follow from weights and shapes alone, which a runtime may fold into constants."""
    graph = outline(path).graph
    varying = {value.name for value in _fed_inputs(graph)}
    for node in graph.node:
        has_body = any(attribute.HasField("g") for attribute in node.attribute)
        if has_body or (node.op_type not in ("Shape", "Size") and varying.intersection(node.input)):
            varying.update(node.output)
    return {value.name for value in graph.output} - varying


def external_files(path: Path) -> list[str]:
    """Files of weights, relative to the model's folder."""
    places = [{entry.key: entry.value for entry in each.external_data} for each in _tensors(outline(path))]
    names = sorted({place["location"] for place in places if "location" in place})
    for name in names:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise SpecError(f"{path.name} keeps weights in '{name}', outside its folder: save it again")
    for place in places:
        end = sum(int(value) for key in ("offset", "length") if (value := place.get(key, "")).isdecimal())
        if end and (file := path.parent / place.get("location", "")).is_file() and file.stat().st_size < end:
            raise SpecError(f"{file} is too short for the weights of {path.name}: copy it again")
    return names


def outline(path: Path) -> Any:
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


def graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in (attribute.g,) if attribute.HasField("g") else attribute.graphs:
                yield from graphs(inner)


def nodes(model: Any) -> Iterator[Any]:
    for root in (model.graph, *model.functions):
        for graph in graphs(root):
            yield from graph.node


def _tensors(model: Any) -> Iterator[Any]:
    for graph in graphs(model.graph):
        yield from graph.initializer
    for node in nodes(model):
        for attribute in node.attribute:
            yield from (attribute.t,) if attribute.HasField("t") else attribute.tensors


def _fed_inputs(graph: Any) -> list[Any]:
    weights = _weight_names(graph)
    return [value for value in graph.input if value.name not in weights]


def _weight_names(graph: Any) -> set[str]:
    return {tensor.name for tensor in (*graph.initializer, *(it.values for it in graph.sparse_initializer))}


def tensor_type(value: Any) -> Any:
    optional = value.type.HasField("optional_type")
    return (value.type.optional_type.elem_type if optional else value.type).tensor_type


def set_shapes(values: Iterable[Any], shapes: Mapping[str, Shape]) -> None:
    """Replaces the declared shape of each of ``values`` that is named."""
    for value in values:
        if value.name in shapes:
            tensor = tensor_type(value)
            tensor.CopyFrom(
                onnx.helper.make_tensor_type_proto(tensor.elem_type, shapes[value.name]).tensor_type
            )


def tensor_info(value: Any, may_be_optional: bool = True) -> TensorInfo:
    optional, tensor = value.type.HasField("optional_type"), tensor_type(value)
    kind = (value.type.optional_type.elem_type if optional and may_be_optional else value.type).WhichOneof(
        "value"
    )
    element = _TYPES.DataType.Name(tensor.elem_type) if tensor.elem_type in _TYPES.DataType.values() else ""
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    if kind != "tensor_type" or element in ("", "UNDEFINED", "STRING"):
        unbindable = _NOT_TENSORS.get(kind) or ("text" if element == "STRING" else "of an unknown type")
    elif element in _FOUR_BIT:
        return replace(packed_info(value.name, shape), optional=optional)
    elif (dtype := DTYPES.get(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)) is not None:
        return TensorInfo(value.name, dtype, shape, optional=optional)
    else:
        unbindable = f"of type {element.lower()}"
    return TensorInfo(value.name, DTYPES["uint8"], None, optional=optional, unbindable=unbindable)


def _axis(dimension: Any) -> int | str | None:
    if dimension.HasField("dim_value") and dimension.dim_value >= 0:
        return int(dimension.dim_value)
    # Some exporters give every free axis the same placeholder for a name.
    return None if dimension.dim_param in ("", "?", "None", "-1") else str(dimension.dim_param)

"""The shapes of an ONNX model for given inputs. Declared and inferred ones are hints, and can be wrong."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from gpuflow.engines.binding import unpacked_shape
from gpuflow.engines.onnx import reading
from gpuflow.engines.protocol import ModelInfo, OpenShape, OutputShape, TensorInfo
from gpuflow.tensor import Shape

#: Scales that are multiples of this give the same size in float32 as in float64.
_EXACT_STEP = 2.0**-6


def output_shapes(path: Path, info: ModelInfo, input_shapes: Mapping[str, Shape]) -> dict[str, OutputShape]:
    inferred, named = _inferred(path, info, input_shapes), axis_sizes(info, input_shapes)
    exact, selects = inference_is_exact(path), reading.selects_by_data(path)
    shapes = {}
    for output in info.outputs:
        shapes[output.name] = _merge(inferred[output.name], _sized(output, named), exact, selects)
    return shapes


def axis_sizes(info: ModelInfo, input_shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size of each named input axis. A name that was given two sizes stays free."""
    seen: dict[str, set[int]] = {}
    for tensor in info.inputs:
        for axis, size in zip(tensor.shape or (), input_shapes.get(tensor.name, ()), strict=False):
            if isinstance(axis, str):
                seen.setdefault(axis, set()).add(size)
    return {name: sizes.pop() for name, sizes in seen.items() if len(sizes) == 1}


def inference_is_exact(path: Path) -> bool:
    """False with an operator whose size the runtime may find in another way, as by rounding or padding."""
    model = reading.outline(path)
    if any(not it.domain and it.version > onnx.defs.onnx_opset_version() for it in model.opset_import):
        return False  # it would be inferred by the rules of older operators
    constants = collections.defaultdict(list)
    for graph in reading.graphs(model.graph):
        for tensor in graph.initializer:
            constants[tensor.name].append(tensor)
    for node in reading.nodes(model):
        if node.op_type == "Constant":
            constants[node.output[0]].append(node.attribute[0].t)
    return not any(_may_differ(node, constants) for node in reading.nodes(model))


def _may_differ(node: Any, constants: Mapping[str, list[Any]]) -> bool:
    attributes = {attribute.name: attribute for attribute in node.attribute}
    if "ceil_mode" in attributes and (attributes["ceil_mode"].i or attributes["ceil_mode"].ref_attr_name):
        return True
    if "auto_pad" in attributes and "dilations" in attributes:
        return (
            attributes["auto_pad"].s.startswith(b"SAME") and max(attributes["dilations"].ints, default=1) > 1
        )
    if node.op_type == "STFT":  # before 1.24, inference has another default than the operator
        return "onesided" not in attributes
    if node.op_type == "Range":
        return any(it.data_type in (it.FLOAT, it.DOUBLE) for name in node.input for it in constants[name])
    if node.op_type not in ("Resize", "Upsample"):
        return False
    if "".join(node.input[3:]):  # it is given sizes
        return (
            "keep_aspect_ratio_policy" in attributes
            and attributes["keep_aspect_ratio_policy"].s != b"stretch"
        )
    scales = constants[node.input[:3][-1]]
    crops = any(attribute.s == b"tf_crop_and_resize" for attribute in node.attribute)
    return crops or not scales or not all(map(_is_exact, scales))


def _is_exact(scales: Any) -> bool:
    readable = scales.data_type == scales.FLOAT and not scales.external_data and len(scales.dims) == 1
    return readable and scales.dims[0] <= 64 and not (onnx.numpy_helper.to_array(scales) % _EXACT_STEP).any()


def _inferred(path: Path, info: ModelInfo, input_shapes: Mapping[str, Shape]) -> dict[str, OpenShape]:
    model = onnx.ModelProto()
    model.CopyFrom(reading.outline(path))
    graph = model.graph
    bound = {
        it.name: unpacked_shape(it, input_shapes[it.name]) for it in info.inputs if it.name in input_shapes
    }
    for position in reversed(range(len(graph.initializer))):
        if graph.initializer[position].name in bound:  # a default, whose values no longer hold
            del graph.initializer[position]
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    reading.set_shapes((*graph.input, *graph.output), bound)
    # Engines run models that this refuses, which are left with the shapes that they declare.
    with contextlib.suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
    return {found.name: _sized(found, {}) for found in map(reading.tensor_info, model.graph.output)}


def _sized(tensor: TensorInfo, named: Mapping[str, int]) -> OpenShape:
    if tensor.shape is None:
        return None
    return tuple(named.get(axis) if isinstance(axis, str) else axis for axis in tensor.shape)


def _merge(inferred: OpenShape, declared: OpenShape, exact: bool, selects: bool) -> OutputShape:
    """A declared size alone is never sure: it may be that of the traced example, or a name used twice."""
    if inferred is None:
        return OutputShape(declared, None, selects or declared is None or declared[:1] == (None,))
    if declared is None or len(declared) != len(inferred):
        declared = (None,) * len(inferred)
    pairs = list(zip(inferred, declared, strict=True))
    likely = tuple(stated if found is None else found for found, stated in pairs)
    sure = tuple(found if exact and stated in (None, found) else None for found, stated in pairs)
    return OutputShape(likely, sure, (inferred if selects else likely)[:1] == (None,))

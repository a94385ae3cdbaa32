"""ONNX models as TensorRT's parser needs them. It gives wrong results, in silence, for some valid ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx

from gpuflow.engines.onnx import reading
from gpuflow.tensor import Shape

#: A parser that does not know the names of opset 20 samples the nearest pixel. All know the older ones.
_SAMPLING_MODES = {b"linear": b"bilinear", b"cubic": b"bicubic"}


def for_parser(
    path: Path, input_shapes: Mapping[str, Shape], open_axes: Collection[tuple[str, int]]
) -> bytes:
    """The same computation, without its external weights. The parser crashes on some inputs of open size."""
    model = onnx.load(path, load_external_data=False)
    reading.set_shapes(model.graph.input, input_shapes)
    for value in model.graph.input:
        for axis in (axis for name, axis in open_axes if name == value.name):
            reading.tensor_type(value).shape.dim[axis].ClearField("dim_value")
    for node in reading.nodes(model):
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Trilu" and "upper" not in attributes:  # it has the other default
            node.attribute.append(onnx.helper.make_attribute("upper", 1))
        elif node.op_type == "GridSample" and (mode := attributes.get("mode")) and mode.s in _SAMPLING_MODES:
            mode.s = _SAMPLING_MODES[mode.s]
    return bytes(model.SerializeToString())


def misread(path: Path) -> str | None:
    """A part of the model that TensorRT has been seen to get wrong, and that has no other spelling."""
    for node in reading.nodes(reading.outline(path)):
        if node.op_type == "SpaceToDepth" and any(attribute.s == b"CRD" for attribute in node.attribute):
            return "SpaceToDepth in CRD mode"
        if node.op_type == "Attention" and not node.domain and any(node.input[6:]):
            return "Attention with nonpad_kv_seqlen"
    return None

"""Float16 convolutions as ONNX Runtime's CUDA provider runs them fastest."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_node

from gpuflow.engines.onnx import reading

#: Channels-last, the first aborts the process unless its input has four axes; the others may too.
_FRAGILE = ("BatchNormalization", "GridSample", "LRN")
_TRIED_SINCE = [1, 32]
#: Each hands a bias to a kernel that adds it more slowly than ``Add`` does.
SLOWING_FUSIONS = {"optimization.disable_specified_optimizers": "ConvAddFusion;MatMulAddFusion"}


def suits_channels_last(path: Path, version: str) -> bool:
    """Whether the model convolves, only in two dimensions, and only with fixed float16 weights."""
    model = reading.outline(path)
    nodes = list(reading.nodes(model))
    fixed = {
        tensor.name
        for tensor in model.graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT16 and len(tensor.dims) == 4
    } - {value.name for value in model.graph.input}
    weights = {
        name for node in nodes if node.op_type in ("Conv", "ConvTranspose") for name in node.input[1:2]
    }
    return (
        set() < weights <= fixed
        and len(nodes) == len(model.graph.node)  # no subgraphs or functions
        and not any(node.op_type in _FRAGILE for node in nodes)
        and [int(part) for part in version.split(".")[:2]] >= _TRIED_SINCE
    )


def with_biases_apart(path: Path) -> bytes:
    """The same bits: an ``Add`` takes half as long as cuDNN does for the bias of a 2-D ``Conv``."""
    model = onnx.load(path)
    nodes = model.graph.node
    for position, node in reversed(list(enumerate(nodes))):
        if node.op_type == "Conv" and not node.domain and any(node.input[2:]):
            result = node.output[0]
            node.output[0], shape, bias = (f"gpuflow/{result}/{part}" for part in ("sum", "shape", "bias"))
            nodes.insert(position + 1, make_node("Add", [node.output[0], bias], [result]))
            nodes.insert(position, make_node("Reshape", [node.input.pop(), shape], [bias]))
            by_channel = onnx.numpy_helper.from_array(np.array([-1, 1, 1], np.int64))
            nodes.insert(position, make_node("Constant", [], [shape], value=by_channel))
    return bytes(model.SerializeToString())

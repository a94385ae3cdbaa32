"""Small seeded models for tests. Each builder writes ``path`` and returns it."""

import itertools

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper


def onnx_model(path, graph, weights=None, *, external=False, opset=21):
    """``graph`` is in ONNX's text syntax: ``(float[n] x) => (float[n] y) { y = Neg(x) }``."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {graph}')
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data", size_threshold=0)
    return path


def pt2_model(path, forward, examples, buffers=None, *, dynamic=True):
    """``forward(self, ...)`` names the inputs. ``dynamic`` is True for a free first axis, or its ``Dim``."""
    torch = pytest.importorskip("torch")
    module = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name, array in (buffers or {}).items():
        module.register_buffer(name, torch.tensor(array))
    arguments = tuple(torch.tensor(item) if isinstance(item, np.ndarray) else item for item in examples)
    axis = torch.export.Dim.DYNAMIC if dynamic is True else dynamic
    shapes = [{0: axis} if axis and torch.is_tensor(item) else None for item in arguments]
    torch.export.save(torch.export.export(module, arguments, dynamic_shapes=shapes), path)
    return path


def mlp_weights(widths=(16, 32, 4), seed=0):
    generator = np.random.default_rng(seed)
    return {
        f"w{index}": generator.normal(scale=(2 / rows) ** 0.5, size=(rows, columns)).astype(np.float32)
        for index, (rows, columns) in enumerate(itertools.pairwise(widths))
    }


def mlp_reference(x, widths=(16, 32, 4), seed=0):
    for weight in mlp_weights(widths, seed).values():
        x = np.maximum(x, x / 2) @ weight
    return x


def mlp(path, widths=(16, 32, 4), seed=0, *, external=False):
    """``x`` float32[batch, widths[0]] to ``y`` float32[batch, widths[-1]], as ``.onnx`` or ``.pt2``."""
    weights = mlp_weights(widths, seed)
    if path.suffix == ".pt2":

        def forward(self, x):
            for name in weights:
                x = x.maximum(x / 2) @ getattr(self, name)
            return {"y": x}

        return pt2_model(path, forward, [np.zeros((2, widths[0]), np.float32)], weights)
    values = ["x", *(f"h{index}" for index in range(1, len(weights))), "y"]
    layers = " ".join(
        f"a{name} = LeakyRelu<alpha = 0.5>({before}) {after} = MatMul(a{name}, {name})"
        for name, (before, after) in zip(weights, itertools.pairwise(values), strict=True)
    )
    graph = f"(float[batch, {widths[0]}] x) => (float[batch, {widths[-1]}] y) {{ {layers} }}"
    return onnx_model(path, graph, weights, external=external)


def positive_rows(path):
    """``x`` float32[n, 2] to ``y``, those of its rows that start above zero, as ``.onnx`` or ``.pt2``."""
    if path.suffix == ".pt2":
        return pt2_model(path, lambda self, x: {"y": x[x[:, 0] > 0]}, [np.ones((4, 2), np.float32)])
    graph = """(float[n, 2] x) => (float[kept, 2] y) <int64 first = {0}, float zero = {0}> {
        column = Gather<axis = 1>(x, first)
        above = Greater(column, zero)
        found = NonZero(above)
        rows = Gather(found, first)
        y = Gather(x, rows)
    }"""
    return onnx_model(path, graph)


def nms(path):
    """``boxes`` float32[1, n, 4] and ``scores`` float32[1, 1, n] to ``kept`` int64[found, 3]. ONNX only."""
    graph = """(float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[found, 3] kept)
        <int64[1] most = {100}, float[1] half = {0.5}>
        { kept = NonMaxSuppression(boxes, scores, most, half, half) }"""
    return onnx_model(path, graph)

"""Writes classifier.onnx and segmenter.onnx beside this file, with seeded random weights. Needs onnx."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

HEADER = '<ir_version: 9, opset_import: ["" : 17]>'
CLASSIFIER = """
classifier (float[batch, 3, height, width] pixels) => (float[batch, 10] logits) {
    filtered = Conv <pads = [1, 1, 1, 1]> (pixels, filters)
    features = Relu (filtered)
    pooled = GlobalAveragePool (features)
    flat = Flatten (pooled)
    logits = Gemm <transB = 1> (flat, head)
}"""
SEGMENTER = """
segmenter (float[batch, 3, height, width] pixels) => (float[batch, 1, height, width] masks) {
    filtered = Conv <pads = [1, 1, 1, 1]> (pixels, filters)
    features = Relu (filtered)
    mixed = Conv (features, head)
    masks = Sigmoid (mixed)
}"""


def write(graph, seed, **shapes):
    model = parser.parse_model(HEADER + graph)
    generator = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weights = generator.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    path = Path(__file__).with_name(f"{model.graph.name}.onnx")
    onnx.save(model, path)
    print(f"wrote {path}")


if __name__ == "__main__":
    write(CLASSIFIER, seed=1, filters=(16, 3, 3, 3), head=(10, 16))
    write(SEGMENTER, seed=2, filters=(8, 3, 3, 3), head=(1, 8, 1, 1))

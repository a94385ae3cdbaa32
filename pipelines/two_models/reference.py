"""Both networks in NumPy, for one photo. Only the weights come from the model files."""

from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import numpy_helper
from PIL import Image


def features_and_head(photo, file):
    model = onnx.load(Path(__file__).with_name(file))
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    padded = np.pad(photo / 127.5 - 1, [(1, 1), (1, 1), (0, 0)])
    windows = sliding_window_view(padded, (3, 3), axis=(0, 1))
    filtered = np.einsum("yxcij,fcij->yxf", windows, weights["filters"], optimize=True)
    return np.maximum(filtered, 0), weights["head"]


def logits(photos):
    features, head = features_and_head(photos, "classifier.onnx")
    return head @ features.mean(axis=(0, 1))


def masks(photos, size):
    features, head = features_and_head(photos, "segmenter.onnx")
    odds, side = np.float32(1 / (1 + np.exp(-features @ head.ravel()))), len(photos)
    height, width = np.maximum(np.floor(size * side / max(size) + 0.5), 1).astype(int)
    inner = odds[(side - height) // 2 :, (side - width) // 2 :][:height, :width]
    return np.rint(255 * np.asarray(Image.fromarray(inner).resize(size[::-1], Image.Resampling.BILINEAR)))

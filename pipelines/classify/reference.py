"""One photo at a time, on the host: Pillow resizes it, the model's own library runs it."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

SIZE = 224
MEAN = np.array([0.485, 0.456, 0.406])
DEVIATION = np.array([0.229, 0.224, 0.225])


def normalised(photo):
    # Unlike Image.resize, an affine transform samples without smoothing first, as the pipeline does.
    step = len(photo) / SIZE
    planes = [
        Image.fromarray(plane).transform((SIZE, SIZE), Image.AFFINE, (step, 0, 0, 0, step, 0), Image.BILINEAR)
        for plane in np.float32(photo / 255).transpose(2, 0, 1)
    ]
    return ((np.stack(planes) - MEAN[:, None, None]) / DEVIATION[:, None, None]).astype(np.float16)


@functools.cache
def network(model):
    path = Path(__file__).parent / Path(model).expanduser()
    if path.suffix == ".pt2":
        import torch

        module = torch.export.load(path).module().float().requires_grad_(False)
        return lambda pixels: module(torch.from_numpy(pixels).float())["logits"].numpy()

    import onnxruntime

    # A serialized TensorRT engine is compared with the ONNX file beside it.
    session = onnxruntime.InferenceSession(path.with_suffix(".onnx"), providers=["CPUExecutionProvider"])
    return lambda pixels: session.run(["logits"], {"pixels": pixels})[0]


def probabilities(photos, model):
    logits = network(model)(normalised(photos)[None])[0].astype(np.float64)
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()


def scores(photos, model):
    return np.sort(probabilities(photos, model))[:-6:-1]


def are_likeliest(classes, probabilities):
    best = np.sort(probabilities)[:-6:-1]
    return len(set(classes)) == 5 and np.allclose(probabilities[classes], best, rtol=0.05, atol=0)

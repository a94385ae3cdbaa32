"""``classify`` for Triton's Python back end: it decodes on the GPU, and replays a graph for each size."""

# ruff: noqa: E402
import os
import sys

# Triton's own Python may not look where PyTorch is.
sys.path[:0] = filter(None, os.environ.get("MODEL_PATH", "").split(":"))

import numpy as np
import torch
import triton_python_backend_utils as triton
from torch.nn.functional import interpolate
from torchvision.io import ImageReadMode, decode_jpeg

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64)


class TritonPythonModel:
    def initialize(self, arguments):
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        model = torch.jit.load(os.path.join(arguments["model_repository"], "../../frozen.pt"))
        mean, spread = (
            255 * torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).cuda()[..., None, None]
        )
        self.photos, self.graphs = torch.zeros(SIZES[-1], 3, 256, 256, device="cuda"), {}

        def run(size):
            pixels = (interpolate(self.photos[:size], (224, 224), mode="bilinear") - mean) / spread
            logits = model(pixels.to(torch.float16, memory_format=torch.channels_last))["logits"]
            scores, classes = logits.float().softmax(1).topk(5)
            return torch.stack([classes.float(), scores])

        self.run = run  # the graphs use its tensors
        with torch.jit.optimized_execution(False):
            for size in SIZES:
                run(size)
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    self.graphs[size] = graph, run(size)

    def execute(self, requests):
        files = [triton.get_input_tensor_by_name(it, "photos").as_numpy()[0, 0] for it in requests]
        data = [torch.frombuffer(it, dtype=torch.uint8) for it in files]
        images, by_shape = decode_jpeg(data, ImageReadMode.RGB, device="cuda"), {}
        for row, image in enumerate(images):
            by_shape.setdefault(image.shape, []).append(row)
        for (_, height, width), rows in by_shape.items():
            top, left = max(height - width, 0) // 2, max(width - height, 0) // 2
            crops = torch.stack([images[it] for it in rows])[..., top : height - top, left : width - left]
            place = slice(len(rows)) if len(by_shape) == 1 else rows
            self.photos[place] = interpolate(crops.float(), (256, 256), mode="bilinear", antialias=True)
        graph, result = self.graphs[next(it for it in SIZES if it >= len(files))]
        graph.replay()
        classes, scores = result.cpu().numpy()[:, : len(files), None]
        return [
            triton.InferenceResponse([triton.Tensor("classes", own), triton.Tensor("scores", other)])
            for own, other in zip(classes.astype(np.int32), scores, strict=True)
        ]

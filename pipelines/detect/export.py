"""Writes what pipeline.yaml runs: detr.onnx and resnet18.onnx in float16, their names, and sample.jpg.

detr.onnx takes `pixels`, normalised [batch, 3, side, side]. For each of its 100 queries it gives `logits`,
whose last class is "nothing", and `places`: a box's centre and size, as shares of the picture.
Needs onnx and huggingface-hub, and the example `classify` beside this one.
"""

import argparse
import json
import runpy
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import numpy_helper
from PIL import Image, ImageDraw
from safetensors.numpy import load_file

HERE = Path(__file__).parent
CLASSIFY = runpy.run_path(str(HERE.parent / "classify" / "export.py"))
REPOSITORY, BACKBONE = "facebook/detr-resnet-50", "model.backbone.conv_encoder.model."
WIDTH, HEADS, LAYERS, QUERIES, STRIDE = 256, 8, 6, 100, 32


class Detr(CLASSIFY["OnnxOperators"]):
    def __init__(self, weights, side):
        super().__init__(CLASSIFY["half_precision_layers"](weights, BACKBONE))
        self.weights, self.cells = weights, -(-side // STRIDE)

    def constant(self, value, dtype=np.float16):
        self.initializers.append(
            numpy_helper.from_array(np.array(value, dtype), f"c{len(self.initializers)}")
        )
        return self.initializers[-1].name

    def reshape(self, x, *shape):
        return self.node("Reshape", x, self.constant(shape, np.int64))

    def linear(self, name, x, scale=1, output=None):
        weight, bias = (scale * self.weights[f"{name}.{part}"] for part in ("weight", "bias"))
        product = self.node("MatMul", x, self.constant(weight.squeeze().T))
        return self.node("Add", product, self.constant(bias), output=output)

    def norm(self, name, x):
        gain, shift = (self.constant(self.weights[f"{name}.{part}"]) for part in ("weight", "bias"))
        return self.node("LayerNormalization", x, gain, shift)

    def attend(self, name, x, x_places, memory, memory_places):
        def heads(part, tokens, order, scale=1):
            split = self.reshape(self.linear(f"{name}.{part}_proj", tokens, scale), 0, 0, HEADS, -1)
            return self.node("Transpose", split, perm=order)

        queries = heads("q", self.add(x, x_places), [0, 2, 1, 3], (WIDTH / HEADS) ** -0.5)
        keys = heads("k", self.add(memory, memory_places), [0, 2, 3, 1])
        shares = self.node("Softmax", self.node("MatMul", queries, keys))
        mixed = self.node("MatMul", shares, heads("v", memory, [0, 2, 1, 3]))
        joined = self.reshape(self.node("Transpose", mixed, perm=[0, 2, 1, 3]), 0, 0, WIDTH)
        return self.norm(f"{name}_layer_norm", self.add(x, self.linear(f"{name}.out_proj", joined)))

    def feed_forward(self, name, x):
        y = self.linear(f"{name}.fc2", self.relu(self.linear(f"{name}.fc1", x)))
        return self.norm(f"{name}.final_layer_norm", self.add(x, y))

    def backbone(self, pixels):
        x = self.max_pool(self.relu(self.convolve("conv1", pixels, stride=2)))
        for stage, blocks in enumerate((3, 4, 6, 3), start=1):
            for block in range(blocks):
                name, stride = f"layer{stage}.{block}", 2 if stage > 1 and block == 0 else 1
                y = self.relu(self.convolve(f"{name}.conv1", x, stride=1))
                y = self.relu(self.convolve(f"{name}.conv2", y, stride))
                y = self.convolve(f"{name}.conv3", y, stride=1)
                if block == 0:
                    x = self.convolve(f"{name}.downsample.0", x, stride)
                x = self.relu(self.add(y, x))
        return self.node("Transpose", self.reshape(x, 0, 0, -1), perm=[0, 2, 1])

    def cell_places(self):
        """Sines and cosines of each cell's row, and then of its column."""
        turns = np.arange(1, self.cells + 1) / self.cells * 2 * np.pi
        angles = turns[:, None] / 10000 ** np.linspace(0, 1, WIDTH // 4, endpoint=False)
        waves = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(self.cells, -1)
        return np.concatenate(np.broadcast_arrays(waves[:, None], waves[None]), axis=-1).reshape(-1, WIDTH)

    def build(self, pixels):
        memory = self.linear("model.input_projection", self.backbone(pixels))
        cells = self.constant(self.cell_places())
        for name in (f"model.encoder.layers.{layer}" for layer in range(LAYERS)):
            memory = self.feed_forward(name, self.attend(f"{name}.self_attn", memory, cells, memory, cells))
        # The queries start as zeros, for each photo of the batch.
        batch = self.node("Shape", pixels, end=1)
        shape = self.node("Concat", batch, self.constant([QUERIES, WIDTH], np.int64), axis=0)
        x = self.node("Expand", self.constant(0), shape)
        queries = self.constant(self.weights["model.query_position_embeddings.weight"])
        for name in (f"model.decoder.layers.{layer}" for layer in range(LAYERS)):
            x = self.attend(f"{name}.self_attn", x, queries, x, queries)
            x = self.feed_forward(name, self.attend(f"{name}.encoder_attn", x, queries, memory, cells))
        x = self.norm("model.decoder.layernorm", x)
        self.linear("class_labels_classifier", x, output="logits")
        for layer in range(2):
            x = self.relu(self.linear(f"bbox_predictor.layers.{layer}", x))
        self.node("Sigmoid", self.linear("bbox_predictor.layers.2", x), output="places")


def sample():
    """A stop sign and a clock."""
    picture = Image.new("RGB", (640, 480), "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.rectangle((170, 280, 190, 480), "grey")
    pen.regular_polygon((180, 200, 120), 8, fill="firebrick", outline="white", width=6)
    pen.text((180, 200), "STOP", "white", anchor="mm", stroke_width=1, font_size=72)
    pen.circle((470, 260), 110, "white", "black", width=8)
    for hour in range(1, 13):
        place = 470 + 85 * np.sin(hour * np.pi / 6), 260 - 85 * np.cos(hour * np.pi / 6)
        pen.text(place, str(hour), "black", anchor="mm", font_size=24)
    pen.line([(430, 230), (470, 260), (525, 215)], "black", width=6)
    return picture


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--side", type=int, default=640, help="of what DETR sees; give the param `side` the same"
    )
    side = parser.parse_args().side
    CLASSIFY["main"](["--out", str(HERE)])

    names = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    (HERE / "objects.txt").write_text("".join(f"{names[str(n)]}\n" for n in range(len(names))), "utf-8")
    sample().save(HERE / "sample.jpg", quality=95)
    detr = Detr(load_file(hf_hub_download(REPOSITORY, "model.safetensors")), side)
    detr.build("pixels")
    shapes = {"pixels": [3, side, side], "logits": [QUERIES, len(names) + 1], "places": [QUERIES, 4]}
    onnx.save(detr.model("detr", shapes), HERE / "detr.onnx")
    print(f"wrote detr.onnx, objects.txt and sample.jpg in {HERE}")


if __name__ == "__main__":
    main()

"""Writes the pretrained ResNet-18 that pipeline.yaml runs: resnet18.onnx, and with --pt2 resnet18.pt2.

Both take `pixels`, normalised float16 [batch, 3, 224, 224], and give `logits`, float16 [batch, 1000].
Where it fetches the weights, it also writes labels.txt, with the name of each of ImageNet's classes.
Needs onnx and huggingface-hub; --pt2 also needs torch.
"""

import argparse
import importlib.util
import json
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from safetensors import SafetensorError
from safetensors.numpy import load_file

REPOSITORY = "timm/resnet18.a1_in1k"
NAMES_REPOSITORY = "microsoft/resnet-50"
EPSILON = 1e-5
SIZE = 224
CLASSES = 1000


def folded(weights, convolution, norm):
    """The weight and bias of one convolution that does the batch norm after it as well."""
    gain, shift, mean, variance = (
        weights[f"{norm}.{part}"].astype(np.float64)
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    scale = gain / np.sqrt(variance + EPSILON)
    weight = weights[f"{convolution}.weight"] * scale[:, None, None, None]
    return weight.astype(np.float16), (shift - mean * scale).astype(np.float16)


def half_precision_layers(weights, prefix=""):
    """Of the ResNet whose names start with the prefix."""
    weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
    layers = {}
    for key, weight in weights.items():
        name = key.removesuffix(".weight")
        if weight.ndim == 4:
            norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
            layers[name] = folded(weights, name, norm)
        elif weight.ndim == 2:
            layers[name] = weight.astype(np.float16), weights[f"{name}.bias"].astype(np.float16)
    return layers


def resnet18(operators, pixels):
    """The network, in terms of either set of operators below."""
    x = operators.max_pool(operators.relu(operators.convolve("conv1", pixels, stride=2)))
    for stage in (1, 2, 3, 4):
        for block in (0, 1):
            name = f"layer{stage}.{block}"
            stride = 2 if stage > 1 and block == 0 else 1
            y = operators.relu(operators.convolve(f"{name}.conv1", x, stride))
            y = operators.convolve(f"{name}.conv2", y, stride=1)
            if stride == 2:
                x = operators.convolve(f"{name}.downsample.0", x, stride)
            x = operators.relu(operators.add(y, x))
    return operators.classify("fc", x)


class OnnxOperators:
    """Each call appends a node, and returns the name of its result."""

    def __init__(self, layers):
        self.layers = layers
        self.nodes = []
        self.initializers = []

    def node(self, operator, *inputs, output=None, **attributes):
        output = output or f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], name=output, **attributes))
        return output

    def parameters(self, layer):
        names = f"{layer}.weight", f"{layer}.bias"
        self.initializers += map(numpy_helper.from_array, self.layers[layer], names)
        return names

    def convolve(self, layer, x, stride):
        side = self.layers[layer][0].shape[-1]
        geometry = {"kernel_shape": [side] * 2, "strides": [stride] * 2, "pads": [side // 2] * 4}
        return self.node("Conv", x, *self.parameters(layer), **geometry)

    def relu(self, x):
        return self.node("Relu", x)

    def add(self, x, y):
        return self.node("Add", x, y)

    def max_pool(self, x):
        return self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    def classify(self, layer, x):
        features = self.node("Flatten", self.node("GlobalAveragePool", x))
        return self.node("Gemm", features, *self.parameters(layer), transB=1, output="logits")

    def model(self, name, shapes):
        """The first of the shapes is the input's. None has the batch axis yet."""
        first, *others = (
            helper.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT16, ["batch", *shape])
            for tensor, shape in shapes.items()
        )
        graph = helper.make_graph(self.nodes, name, [first], others, self.initializers)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
        onnx.checker.check_model(model, full_check=True)
        return model


def write_onnx(layers, path):
    operators = OnnxOperators(layers)
    resnet18(operators, "pixels")
    onnx.save(operators.model("resnet18", {"pixels": [3, SIZE, SIZE], "logits": [CLASSES]}), path)


def write_pt2(layers, path):
    import torch
    from torch.nn import functional

    class TorchOperators(torch.nn.Module):
        relu = staticmethod(torch.relu)
        add = staticmethod(torch.add)

        def __init__(self):
            super().__init__()
            for layer, arrays in layers.items():
                for part, array in zip(("weight", "bias"), arrays, strict=True):
                    self.register_buffer(f"{layer.replace('.', '_')}_{part}", torch.from_numpy(array))

        def weight_and_bias(self, layer):
            return [getattr(self, f"{layer.replace('.', '_')}_{part}") for part in ("weight", "bias")]

        def convolve(self, layer, x, stride):
            weight, bias = self.weight_and_bias(layer)
            return functional.conv2d(x, weight, bias, stride, padding=weight.shape[-1] // 2)

        def max_pool(self, x):
            return functional.max_pool2d(x, kernel_size=3, stride=2, padding=1)

        def classify(self, layer, x):
            return functional.linear(x.mean((2, 3)), *self.weight_and_bias(layer))

        def forward(self, pixels):
            return {"logits": resnet18(self, pixels)}

    example = torch.zeros(2, 3, SIZE, SIZE, dtype=torch.float16)
    batch = {"pixels": {0: torch.export.Dim.DYNAMIC}}
    torch.export.save(torch.export.export(TorchOperators(), (example,), dynamic_shapes=batch), path)


def main(flags=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pt2", action="store_true", help="also write resnet18.pt2")
    parser.add_argument("--weights", type=Path, metavar="FILE", help=f"safetensors, instead of {REPOSITORY}")
    parser.add_argument(
        "--out", type=Path, metavar="DIR", default=Path(__file__).parent, help="where to write"
    )
    arguments = parser.parse_args(flags)
    if arguments.pt2 and not importlib.util.find_spec("torch"):
        parser.error("--pt2 needs PyTorch: pip install torch")
    if not arguments.weights:
        if not importlib.util.find_spec("huggingface_hub"):
            parser.error("fetching the weights needs the hub's client: pip install huggingface-hub")
        from huggingface_hub import hf_hub_download

        arguments.weights = hf_hub_download(REPOSITORY, "model.safetensors")
        config = json.loads(Path(hf_hub_download(NAMES_REPOSITORY, "config.json")).read_bytes())
        names = (config["id2label"][str(number)].partition(",")[0] for number in range(CLASSES))
        arguments.out.mkdir(parents=True, exist_ok=True)
        (labels := arguments.out / "labels.txt").write_text("".join(f"{name}\n" for name in names), "utf-8")
        print(f"wrote {labels}")
    try:
        layers = half_precision_layers(load_file(arguments.weights))
    except (OSError, KeyError, SafetensorError) as error:
        parser.error(f"cannot read a ResNet-18 from {arguments.weights}: {error!r}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    writers = {"onnx": write_onnx, "pt2": write_pt2} if arguments.pt2 else {"onnx": write_onnx}
    for suffix, write in writers.items():
        path = arguments.out / f"resnet18.{suffix}"
        unfinished = path.with_stem("resnet18-unfinished")
        write(layers, unfinished)
        unfinished.replace(path)
        print(f"wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()

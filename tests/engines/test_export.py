"""The classify example's export script, on made-up weights."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

SCRIPT = Path(__file__).parents[2] / "pipelines" / "classify" / "export.py"
WIDTH = 8


def narrow_resnet18():
    generator = np.random.default_rng(0)
    weights = {"fc.weight": generator.normal(size=(1000, WIDTH)) / 20, "fc.bias": generator.normal(size=1000)}
    layers = [("conv1", "bn1", 3, 7)]
    for stage in (1, 2, 3, 4):
        blocks = [(f"layer{stage}.{block}", index) for block in (0, 1) for index in (1, 2)]
        layers += [(f"{block}.conv{index}", f"{block}.bn{index}", WIDTH, 3) for block, index in blocks]
        if stage > 1:
            layers.append((f"layer{stage}.0.downsample.0", f"layer{stage}.0.downsample.1", WIDTH, 1))
    for convolution, norm, channels, side in layers:
        weights[f"{convolution}.weight"] = generator.normal(size=(WIDTH, channels, side, side)) / (3 * side)
        for part in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm}.{part}"] = generator.uniform(0.5, 1.5, WIDTH)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def unfolded(torch, weights, pixels):
    functional = torch.nn.functional
    tensors = {name: torch.from_numpy(array) for name, array in weights.items()}

    def layer(x, convolution, norm, stride, padding):
        x = functional.conv2d(x, tensors[f"{convolution}.weight"], None, stride, padding)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{part}"] for part in parts))

    x = functional.max_pool2d(layer(torch.from_numpy(pixels).float(), "conv1", "bn1", 2, 3).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        shrinks = f"{block}.downsample.0.weight" in tensors
        y = layer(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks, 1).relu()
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2, 0) if shrinks else x
        x = (layer(y, f"{block}.conv2", f"{block}.bn2", 1, 1) + shortcut).relu()
    return (x.mean((2, 3)) @ tensors["fc.weight"].T + tensors["fc.bias"]).numpy()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("exported")
    save_file(narrow_resnet18(), folder / "weights.safetensors")
    command = [sys.executable, SCRIPT, "--pt2", "--weights", folder / "weights.safetensors", "--out", folder]
    subprocess.run(command, check=True)
    return folder


def test_the_exports_match_the_network_with_its_batch_norms(bench, engine, model_path, exported):
    pixels, logits = bench.tensor((3, 3, 224, 224), "float16"), bench.tensor((3, 1000), "float16")
    launch = bench.infer(
        exported / f"resnet18{model_path.suffix}", engine, {"pixels": pixels}, {"logits": logits}
    )
    assert launch.runner.capturable == (bench.device is not None)
    values = np.random.default_rng(1).normal(size=pixels.shape).astype(np.float16)
    bench.write(pixels, values)
    launch()
    expected = unfolded(pytest.importorskip("torch"), narrow_resnet18(), values)
    np.testing.assert_allclose(bench.read(logits), expected, atol=0.01 * abs(expected).max())

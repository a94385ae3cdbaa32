"""The classify example on real photos, against the same weights in PyTorch."""

import importlib.util
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image, ImageOps

import gpuflow
from tests.examples.support import pipeline_file, run_command
from tests.support import need_engine

PIPELINE = pipeline_file("classify")
PHOTOS = [
    "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg", "astronaut.png", "camera.png",
    "coins.png", "brick.png", "hubble_deep_field.jpg", "retina.jpg", "motorcycle_right.png",
]  # fmt: skip
CATS, ESPRESSO = range(281, 286), 967


def logits_in_pytorch(torch, weights, pixels):
    if importlib.util.find_spec("torchvision"):
        from torchvision.models import resnet18

        network = resnet18().eval()
        network.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        with torch.no_grad():
            return network(pixels)

    from tests.engines.test_export import unfolded

    return torch.from_numpy(unfolded(torch, weights, pixels.numpy()))


@pytest.fixture(scope="module")
def probabilities(resnet_weights, photos):
    """Of each photo, in float32, with nothing of gpuflow's or of the example's."""
    torch = pytest.importorskip("torch")
    from safetensors.numpy import load_file

    weights = {name: array.astype(np.float32) for name, array in load_file(resnet_weights).items()}
    images = [Image.open(photos / name).convert("RGB") for name in PHOTOS]
    squares = [ImageOps.fit(image, (256, 256), Image.Resampling.BILINEAR) for image in images]
    planes = torch.from_numpy(np.stack(squares)).permute(0, 3, 1, 2) / 255
    resized = torch.nn.functional.interpolate(planes, 224, mode="bilinear")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return logits_in_pytorch(torch, weights, (resized - mean) / deviation).softmax(1).numpy()


def test_real_photos_get_pytorchs_classes(backend, engine, resnet, photos, probabilities, tmp_path):
    if (backend, engine) == ("cpu", "tensorrt"):
        pytest.skip("TensorRT runs only on a GPU")
    # PyTorch's float16 convolutions are slow on a CPU. Elsewhere, each slot is replayed on new photos.
    count, batch = (2, 1) if (backend, engine) == ("cpu", "torch") else (len(PHOTOS), 2)
    (tmp_path / "photos").mkdir()
    for index, name in enumerate(PHOTOS[:count]):
        shutil.copy(photos / name, tmp_path / "photos" / f"{index}_{name}")
    params = {"engine": engine, "batch": batch, "model": resnet("pt2" if engine == "torch" else "onnx")}
    flags = [f"--output={name}={tmp_path / name}.npy" for name in ("classes", "scores")]
    flags += ["--in-flight=2", f"--input=photos={tmp_path / 'photos'}"]

    summary = run_command(PIPELINE, backend, params, *flags)

    assert summary["engines"]["resnet"].startswith(engine)
    classes, scores = np.load(tmp_path / "classes.npy"), np.load(tmp_path / "scores.npy")
    assert classes[:, 0].tolist() == probabilities[:count].argmax(axis=1).tolist()
    np.testing.assert_allclose(scores, np.take_along_axis(probabilities[:count], classes, 1), atol=0.02)
    assert classes[0, 0] in CATS
    assert classes[1, 0] == ESPRESSO


def test_a_mixed_folder_gets_the_same_names_whoever_decodes(backend, resnet, photos, tmp_path):
    (folder := tmp_path / "photos").mkdir()
    kinds = [
        {}, {"subsampling": 0}, {"subsampling": 1}, {"progressive": True}, {"keep_rgb": True},
        {"mode": "CMYK"}, {"mode": "L"}, {"format": "PNG"}, {"exif": Image.Exif()},
    ]  # fmt: skip
    kinds[-1]["exif"][0x112] = 3
    for name in PHOTOS[:2]:
        for number, kind in enumerate(kinds):
            image = Image.open(photos / name).convert(kind.get("mode", "RGB")).rotate(180 * ("exif" in kind))
            image.save(path := folder / f"{name}{number}.{kind.get('format', 'jpg')}", quality=90, **kind)
        (folder / f"{name}-cut.jpg").write_bytes(path.read_bytes()[:9000])
    names = [f"class {number}" for number in range(1000)]
    names[ESPRESSO] = "espresso"
    (tmp_path / "labels.txt").write_text("\n".join(names))
    params = {"engine": "onnxruntime", "model": resnet("onnx"), "names": tmp_path / "labels.txt"}

    found = {}
    for decode in ("auto", "cpu"):
        flags = f"--input=photos={folder}", f"--output=classes={tmp_path / 'found.jsonl'}", "--on-error=skip"
        summary = run_command(PIPELINE, backend, params, *flags, f"--decode={decode}")
        on_gpu = 10 * (backend == "cuda" and decode == "auto")
        assert summary["decoded"] == {"gpu": on_gpu, "cpu": 18 - on_gpu} and len(summary["skipped"]) == 2
        lines = map(json.loads, (tmp_path / "found.jsonl").read_text().splitlines())
        found[decode] = {Path(line["source"]).name: line["classes"][0] for line in lines}
    assert found["auto"] == found["cpu"] and found["auto"]["coffee.png8.jpg"] == "espresso"


def test_the_top_five_order_ties_and_survive_large_logits(backend):
    logits = np.random.default_rng(0).normal(0, 3, (4, 1000)).astype(np.float16)
    logits[1] = 0
    logits[2, [999, 0, 32, 992, 31]] = [60000, 60000, 59968, 59936, 59904]
    logits[3] -= 1000
    nodes = [
        {"allocate": "logits", "shape": [4, 1000], "dtype": "float16"},
        {"allocate": "classes", "shape": [4, 5], "dtype": "int32"},
        {"allocate": "scores", "shape": [4, 5], "dtype": "float32"},
        next(node for node in yaml.safe_load(PIPELINE.read_text())["nodes"] if node.get("compute") == "top"),
    ]
    ports = {"inputs": ["logits"], "outputs": ["classes", "scores"]}
    pipeline = gpuflow.load({"version": 1, "params": {"batch": 4}, "nodes": nodes, **ports})
    with pipeline.compile(backend) as executor:
        result = executor.run({"logits": logits})
    odds = np.exp(logits.astype(float) - logits.max(axis=1, keepdims=True))
    order = np.argsort(-logits, axis=1, kind="stable")[:, :5]
    np.testing.assert_array_equal(result["classes"], order)
    expected = np.take_along_axis(odds / odds.sum(axis=1, keepdims=True), order, 1)
    np.testing.assert_allclose(result["scores"], expected, rtol=1e-4, atol=1e-12)


def test_a_missing_model_leads_to_the_export_script(tmp_path):
    shutil.copytree(PIPELINE.parent, tmp_path / "classify", ignore=shutil.ignore_patterns("resnet18*"))
    with pytest.raises(gpuflow.GpuflowError, match=r"resnet18\.onnx.*export\.py"):
        gpuflow.load(tmp_path / "classify" / "pipeline.yaml")


@pytest.mark.gpu
def test_batches_that_overlap_on_tensorrt_give_the_bits_of_serial_ones(resnet):
    need_engine("cuda", "tensorrt")
    pipeline = gpuflow.load(pipeline_file("classify"), {"model": str(resnet("onnx"))})
    coarse = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), np.uint8)
    items = [{"photos": frame} for frame in coarse.repeat(32, 1).repeat(32, 2)]
    with pipeline.compile("cuda", serial=True) as serial, pipeline.compile("cuda") as overlapping:
        expected = [result["scores"] for result in serial.stream(items)]
        got = [result["scores"] for result in overlapping.stream(items * 700)]
    np.testing.assert_array_equal(got, np.tile(expected, (700, 1)))

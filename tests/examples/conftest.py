import json
import os
import shutil
from pathlib import Path

import pytest

from tests.engines.conftest import engine  # noqa: F401
from tests.examples.support import PIPELINES, SMALL_SIDE, from_hub, pipeline_file, python


@pytest.fixture(scope="session")
def resnet_weights():
    """GPUFLOW_TEST_RESNET18 names a safetensors file, for machines that cannot reach the hub."""
    if given := os.environ.get("GPUFLOW_TEST_RESNET18"):
        return Path(given).absolute()
    return from_hub("timm/resnet18.a1_in1k", "model.safetensors")


@pytest.fixture(scope="session")
def resnet(resnet_weights, tmp_path_factory):
    """Gives the path of resnet18.onnx or resnet18.pt2, exported on first use."""
    pytest.importorskip("onnxscript"), pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("resnet")

    def exported(suffix):
        path = folder / f"resnet18.{suffix}"
        if not path.exists():
            python(
                PIPELINES / "classify" / "export.py", "--weights", resnet_weights, "--out", folder, "--pt2"
            )
        return path

    return exported


def exported(tmp_path_factory, name, *flags):
    """The pipeline in a copy of the examples, with its models."""
    root = tmp_path_factory.mktemp(name) / "pipelines"
    shutil.copytree(
        PIPELINES, root, ignore=shutil.ignore_patterns("*.onnx", "*.pt2", "*.txt", "detr", "resnet18")
    )
    python(root / name / "export.py", *flags)
    return root / name / "pipeline.yaml"


@pytest.fixture(scope="session")
def two_models(tmp_path_factory):
    pytest.importorskip("onnx")
    return exported(tmp_path_factory, "two_models")


@pytest.fixture(scope="session")
def detect(tmp_path_factory):
    pytest.importorskip("torch")
    from_hub("facebook/detr-resnet-50", "model.safetensors")
    return exported(tmp_path_factory, "detect", "--side", SMALL_SIDE)


@pytest.fixture(scope="session")
def generate(tmp_path_factory):
    pytest.importorskip("torch")
    from_hub("distilbert/distilgpt2", "model.safetensors")
    return exported(tmp_path_factory, "generate")


@pytest.fixture(scope="session")
def minilm():
    """The embeddings example, once its model is in the hub's cache."""
    from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return pipeline_file("embeddings")


@pytest.fixture(scope="session")
def small_wav2vec2(tmp_path_factory):
    """The params of the speech example for a narrow model with seeded weights."""
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    folder = tmp_path_factory.mktemp("wav2vec2")
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 2, "conv_dim": [16] * 7}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes)).save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({f"<{number}>": number for number in range(32)}))
    python(PIPELINES / "speech" / "export.py", "--source", folder, "--out", folder)
    files = {"source": folder, "model": folder / "wav2vec2.pt2", "letters": folder / "letters.txt"}
    return {"seconds": 1, "margin": 3200} | {name: str(path) for name, path in files.items()}


@pytest.fixture(scope="session")
def photos():
    """The folder of photos that comes with scikit-image."""
    return Path(pytest.importorskip("skimage.data").__file__).parent

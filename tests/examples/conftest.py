import os
import shutil
from pathlib import Path

import pytest

from tests.engines.conftest import engine  # noqa: F401
from tests.examples.support import PIPELINES, from_hub, pipeline_file, python


@pytest.fixture(scope="session")
def resnet_weights():
    """GPUFLOW_TEST_RESNET18 names a safetensors file, for machines that cannot reach the hub."""
    if given := os.environ.get("GPUFLOW_TEST_RESNET18"):
        return Path(given).absolute()
    return from_hub("timm/resnet18.a1_in1k", "model.safetensors")


@pytest.fixture(scope="session")
def resnet(resnet_weights, tmp_path_factory):
    """Gives the path of resnet18.onnx or resnet18.pt2, exported on first use."""
    pytest.importorskip("onnx")
    folder = tmp_path_factory.mktemp("resnet")

    def exported(suffix):
        path = folder / f"resnet18.{suffix}"
        if not path.exists():
            flags = ["--pt2"] if suffix == "pt2" else []
            python(PIPELINES / "classify" / "export.py", "--weights", resnet_weights, "--out", folder, *flags)
        return path

    return exported


@pytest.fixture(scope="session")
def two_models(tmp_path_factory):
    """A copy of the example, with its models."""
    pytest.importorskip("onnx")
    folder = tmp_path_factory.mktemp("examples") / "two_models"
    shutil.copytree(PIPELINES / "two_models", folder, ignore=shutil.ignore_patterns("*.onnx"))
    python(folder / "export.py")
    return folder / "pipeline.yaml"


@pytest.fixture(scope="session")
def minilm():
    """The embeddings example, once its model is in the hub's cache."""
    from_hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return pipeline_file("embeddings")


@pytest.fixture(scope="session")
def photos():
    """The folder of photos that comes with scikit-image."""
    return Path(pytest.importorskip("skimage.data").__file__).parent

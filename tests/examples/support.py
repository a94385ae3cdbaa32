import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuflow.engines import registry
from gpuflow.runtime.expect import Expectations

PIPELINES = Path(__file__).parents[2] / "pipelines"
#: Of what DETR sees in the tests.
SMALL_SIDE = 320


def pipeline_file(name):
    return PIPELINES / name / "pipeline.yaml"


def python(*arguments):
    finished = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def run_command(path, backend, params=None, *flags):
    """The summary of `gpuflow run`."""
    settings = [f"--param={name}={value}" for name, value in (params or {}).items()]
    return json.loads(python("-m", "gpuflow", "run", path, "--backend", backend, "--json", *settings, *flags))


def from_hub(repository, file):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(repository, file))
    except (hub.errors.LocalEntryNotFoundError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"cannot fetch {repository}: {type(error).__name__}")


def check(pipeline, results, given):
    """Applies the pipeline's `expect` to one item. `given` has its inputs and the state before it."""
    for name in pipeline.program.expect:
        Expectations(pipeline.program).check(name, results[name], lambda key: np.array(given[key]))


def require_onnx_engine(backend):
    on_gpu = "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers()
    if backend == "cuda" and not (on_gpu or any(name.startswith("tensorrt") for name in registry.versions())):
        pytest.skip("needs onnxruntime-gpu or TensorRT")

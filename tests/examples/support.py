import json
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import pytest

from gpuflow.engines import registry
from gpuflow.runtime.expect import Expectations

PIPELINES = Path(__file__).parents[2] / "pipelines"
#: Of what DETR sees in the tests.
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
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


def spoken(phonemes):
    """By a synthetic voice, with 16,000 samples a second and some silence around it."""
    onnxruntime, signal = map(pytest.importorskip, ("onnxruntime", "scipy.signal"))
    voice = onnxruntime.InferenceSession(from_hub(*VOICE), providers=["CPUExecutionProvider"])
    settings = json.loads(from_hub(VOICE[0], f"{VOICE[1]}.json").read_bytes())
    ids = [settings["phoneme_id_map"][sign][0] for sign in "_".join(f"^{phonemes}$")]
    given = {"input": [ids], "input_lengths": [len(ids)], "scales": np.float32([0, 1.1, 0])}
    sound = voice.run(None, {name: np.asarray(value) for name, value in given.items()})[0].ravel()
    return signal.resample_poly(np.pad(sound, 4000), 16000, settings["audio"]["sample_rate"])


def save(path, samples):
    """As a WAV. Gives the samples as the file has them."""
    with wave.open(str(path), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((whole := np.int16(samples * 32767)).tobytes())
    return np.float32(whole / 32768)

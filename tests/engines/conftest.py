import pytest

from gpuflow.engines import registry
from tests.engines.bench import Bench


@pytest.fixture
def bench(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path / "cache"))
    with Bench(None if backend == "cpu" else 0) as bench:
        yield bench


@pytest.fixture(params=["onnxruntime", "tensorrt", "torch"])
def engine(request, backend):
    """Runs a test on each engine that is installed for the back end."""
    name = request.param
    if not any(module.startswith(name) for module in registry.versions()):
        pytest.skip(f"needs {name}")
    if name == "onnxruntime" and backend == "cuda":
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("needs onnxruntime-gpu")
    return name


@pytest.fixture
def model_path(engine, tmp_path):
    return tmp_path / ("model.pt2" if engine == "torch" else "model.onnx")

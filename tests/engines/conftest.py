import pytest

from tests.engines.bench import Bench
from tests.support import need_engine


@pytest.fixture
def bench(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path / "cache"))
    with Bench(None if backend == "cpu" else 0) as bench:
        yield bench


@pytest.fixture(params=["onnxruntime", "tensorrt", "torch"])
def engine(request, backend):
    """Runs a test on each engine that is installed for the back end."""
    need_engine(backend, request.param)
    return request.param


@pytest.fixture
def model_path(engine, tmp_path):
    return tmp_path / ("model.pt2" if engine == "torch" else "model.onnx")

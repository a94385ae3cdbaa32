import pytest

from gpuflow.kernels import toolkit


@pytest.fixture(scope="module", autouse=True)
def private_cache(tmp_path_factory):
    """For the fixtures that compile once for a whole file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def with_nvcc():
    if not toolkit.find_nvcc():
        pytest.skip("needs nvcc")


@pytest.fixture(scope="session", params=["nvrtc", "nvcc"])
def compiler(request):
    if request.param == "nvcc" and not toolkit.find_nvcc():
        pytest.skip("needs nvcc")
    return request.param

import functools
import os

import pytest

# Parallel runs fill the cores already, and OpenMP's threads spin while they wait for one.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@functools.cache
def has_gpu():
    from cuda.bindings import driver

    try:
        return not driver.cuInit(0)[0] and driver.cuDeviceGetCount()[1] > 0
    except RuntimeError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("alone") and hasattr(item.config, "workerinput"):
        pytest.skip("needs the GPU to itself: run pytest -m alone")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    """Runs a test once on each back end."""
    return request.param

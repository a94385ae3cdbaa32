import functools

import pytest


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

"""What is refused before any cluster is reached."""

import importlib.util
import socket
import sys

import pytest

import gpuflow
from gpuflow.runtime.lanes.ray import connection
from tests.failures.support import copying, refusal


def test_a_missing_ray_gives_the_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(gpuflow.UsageError, match=r"pip install 'gpuflow\[ray\]'"):
        gpuflow.load(copying()).compile(ray="local")


@pytest.mark.parametrize("settings", [{"device": 0}, {"outputs_on": "device"}, {"backend": "gpu"}])
def test_settings_that_a_cluster_cannot_take(settings):
    with pytest.raises(gpuflow.UsageError, match=r"leave out|unknown back end"):
        gpuflow.load(copying()).compile(ray="local", **settings)


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
def test_an_address_with_no_cluster(monkeypatch):
    for name, value in connection.PRIVATE.items():
        monkeypatch.setenv(name, value)
    copying()
    assert "HOST:PORT" in refusal("--ray", "127.0.0.1")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Connection refused" in refusal("--ray", "{}:{}".format(*deaf.getsockname()))

"""A server in a process of its own, on loopback, and small pipelines whose results tell their requests."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT, buffer, hearing_ctrl_c, write

for module in ("aiohttp", "uvloop", "prometheus_client"):
    pytest.importorskip(module)

GATE = """
import pathlib, time

HERE = pathlib.Path(__file__).parent

def wait(x):
    with (HERE / "ran").open("a") as ran:
        ran.write(f"{x[0]}\\n")
    if x[0] == 13:
        open("/no/such/secret.txt")
    if x[0] == 14:
        raise SystemExit
    while x[0] < 0 and not (HERE / "open").exists():
        time.sleep(0.005)
"""


def spec(name, nodes, inputs, outputs, batch=True):
    return {"version": 1, "name": name, "batch": batch, "inputs": inputs, "outputs": outputs, "nodes": nodes}


def doubling():
    do = "assert x[:, 0] < 1000, 'too large'\ny = 2 * x"
    return spec("double", [buffer("x", [8, 3], "float32"), {"compute": "double", "do": do}], ["x"], ["y"])


def gated(folder):
    """A negative number waits until the file `open` is there. Each that runs is noted in `ran`."""
    (folder / "gate.py").write_text(GATE)
    nodes = [
        buffer("x", [1], "int32"),
        {"call": "wait", "function": "gate.py:wait", "args": ["x"], "writes": ["x"]},
    ]
    return spec("gated", nodes, ["x"], ["x"], batch=False)


def until(condition):
    due = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < due
        time.sleep(0.01)
    return found


def tensor(name, array, datatype):
    array = np.asarray(array)
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": array.ravel().tolist()}


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        found = until(lambda: re.search(r"http://\S+:(\d+)(?:, and for gRPC on (\S+))?;", self._said_alive()))
        self.port, self.grpc = int(found[1]), found[2]
        self.address = f"127.0.0.1:{self.port}"

    @property
    def said(self):
        return self._log.read_text()

    def await_ready(self):
        until(lambda: "ready: " in self._said_alive())

    def _said_alive(self):
        assert self.process.poll() is None, self.said
        return self.said

    def begin(self, path, body=None, **headers):
        """Sends a request, and gives its connection."""
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content_Type": "application/json"} | headers
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        named = {key.replace("_", "-"): it for key, it in headers.items()}
        connection.request("GET" if body is None else "POST", path, body, named)
        return connection

    def ask(self, path, body=None, **headers):
        return answer(self.begin(path, body, **headers))

    def raw(self, data):
        (connection := socket.create_connection(("127.0.0.1", self.port), 60)).sendall(data)
        return connection

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        samples = (
            it for family in text_string_to_metric_families(self.ask("/metrics")[1]) for it in family.samples
        )
        return sum(
            it.value for it in samples if it.name == f"gpuflow_{name}" and labels.items() <= it.labels.items()
        )

    def children(self, kind):
        psutil = pytest.importorskip("psutil")
        return [
            it
            for it in psutil.Process(self.process.pid).children(True)
            if f"gpuflow.serve.{kind}" in it.cmdline()
        ]

    def peak_bytes(self):
        pids = [self.process.pid, *(it.pid for it in self.children("worker"))]
        return sum(
            int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{it}/status").read_text())[1]) << 10 for it in pids
        )


def answer(connection):
    with contextlib.closing(connection):
        reply = connection.getresponse()
        data = reply.read()
    return reply.status, json.loads(
        data
    ) if reply.headers.get_content_type() == "application/json" else data.decode()


@contextlib.contextmanager
def serving(folder, specs, *flags, backend="cpu", ready=True, **variables):
    files = [write(folder, it, f"{it['name']}.yaml") for it in specs]
    command = [sys.executable, "-m", "gpuflow", "serve", *files, "--port", 0, "--backend", backend, *flags]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | variables
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            list(map(str, command)),
            stdout=log,
            stderr=log,
            cwd=folder,
            env=variables,
            preexec_fn=hearing_ctrl_c,
        ) as process,
    ):
        try:
            server = Server(process, folder / "log")
            if ready:
                server.await_ready()
            yield server
        finally:
            process.kill()

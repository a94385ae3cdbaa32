"""Runs of the command that a test can watch and stop. Files are in the current folder."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from tests.support import buffer, command, mix, visible, write

#: While the file "gate" exists, the item that starts with ``stop_at`` waits there and says who has it.
GATE = """
import os, time

def hold(x, stop_at, folder):
    gate = os.path.join(folder, "gate")
    if x.flat[0] == stop_at and os.path.exists(gate):
        with open(os.path.join(folder, "pid"), "w") as file:
            file.write(str(os.getpid()))
        os.replace(file.name, os.path.join(folder, "reached"))
        while os.path.exists(gate):
            time.sleep(0.01)
"""


def pipeline(*nodes, shape=(8,), dtype="uint32", **top):
    """From ``x`` to ``y``."""
    buffers = [buffer("x", shape, dtype, init=2), buffer("y", shape, dtype)]
    spec = {"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": [*buffers, *nodes], **top}
    return write(Path.cwd(), spec)


def quadrupling(*nodes, **top):
    return pipeline(mix("quadruple", "x", "x", "y"), *nodes, **top)


def copying(**keys):
    return pipeline({"copy": "move", "from": "x", "to": "y"}, **keys)


def gated(stop_at):
    Path("gate.py").write_text(GATE)
    Path("gate").touch()
    arguments = ["x", stop_at * 8, repr(os.getcwd())]
    return quadrupling({"call": "hold", "function": "gate.py:hold", "args": arguments})


def kernel(name, body):
    code = f"__global__ void {name}(const unsigned* x, unsigned* y) {{\n{body}\n}}"
    return {"kernel": name, "code": code, "grid": [1], "block": [1], "args": ["x", "y"]}


def ramp(count, width=8):
    """Also saved as x.npy."""
    items = np.arange(count * width, dtype=np.uint32).reshape(count, width)
    np.save("x.npy", items)
    return items


def one_file_each(items, folder="in"):
    os.mkdir(folder)
    for index, item in enumerate(items):
        np.save(f"{folder}/{index:06d}.npy", item)


def folder_items(folder="out"):
    """All that it holds, which must be items 0, 1, 2 and so on."""
    names = sorted(visible(folder))
    assert names == [f"{index:06d}.npy" for index in range(len(names))]
    return np.array([np.load(f"{folder}/{name}") for name in names])


def run(*flags, backend="cpu", status=0, **keywords):
    finished = command("run", "pipeline.yaml", "--backend", backend, *flags, **keywords)
    assert finished.returncode == status, f"status {finished.returncode}: {finished.stderr}"
    return finished


def refusal(*flags, status=2, **keywords):
    """The message of a run that must fail with one, and with nothing else."""
    finished = run(*flags, status=status, **keywords)
    assert finished.stdout == "" and len(finished.stderr.splitlines()) == 1, finished.stderr
    return finished.stderr


@contextlib.contextmanager
def started(*flags, backend="cpu", **keywords):
    line = [sys.executable, "-m", "gpuflow", "run", "pipeline.yaml", "--backend", backend, *map(str, flags)]
    keywords = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | keywords
    with subprocess.Popen(line, preexec_fn=_heed_ctrl_c, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def _heed_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_until(condition, process=None):
    due = time.monotonic() + 120
    while not condition():
        assert process is None or process.poll() is None, process.communicate()
        assert time.monotonic() < due
        time.sleep(0.01)


def holder(process=None):
    """The process whose item waits at the gate."""
    wait_until(Path("reached").exists, process)
    return int(Path("reached").read_text())

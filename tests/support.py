"""Small pipelines, written as Python values or as YAML text."""

import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import yaml

import gpuflow
from gpuflow.engines import registry

ROOT = Path(__file__).parents[1]
KERNELS = str(Path(__file__).with_name("kernels.cu"))


def need_engine(backend, name):
    installed = any(module.startswith(name) for module in registry.versions())
    if not installed or (name, backend) == ("tensorrt", "cpu"):
        pytest.skip(f"needs {name} on {backend}")
    if name == "onnxruntime" and backend == "cuda":
        import onnxruntime

        if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            pytest.skip("needs onnxruntime-gpu")


def buffer(name, shape=(8,), dtype="uint32", **keys):
    return {"allocate": name, "shape": list(shape), "dtype": dtype, **keys}


def mix(name, a, b, out, n=8, salt=0, delay=0, **keys):
    """``out = 3 * a + (b ^ salt)``, read after ``delay`` clock cycles."""
    launch = {"source": KERNELS, "function": "mix", "threads": [n], "block": [64], "writes": [out]}
    return {"kernel": name, **launch, "args": [a, b, out, salt, n, delay], **keys}


def fold(name, a, total, n=8, delay=0, **keys):
    """``total = 31 * total + a``, which no other order of items gives."""
    launch = {"source": KERNELS, "function": "fold", "threads": [n], "block": [64]}
    return {"kernel": name, **launch, "args": [a, total, n, delay], **keys}


def halving(batch=False):
    """A spec whose loop ends at its bound for an ``x`` of 16 or more."""
    loop = {"repeat": 3, "until": "all(x <= 1)", "nodes": [{"compute": "halve", "do": "x //= 2"}]}
    nodes = [buffer("x", (1, 1) if batch else (1,), "int32"), loop]
    return {"version": 1, "batch": batch, "inputs": ["x"], "outputs": ["x"], "nodes": nodes}


def noisy(batch=None, **top):
    """A spec that adds random numbers to three floats."""
    lead = [batch] if batch else []
    nodes = [
        buffer("x", [*lead, 3], "float32", init=0),
        {"compute": "draw", "do": "y = x + random.random(x.shape)"},
    ]
    return {"version": 1, "nodes": nodes, "inputs": ["x"], "outputs": ["y"], "batch": bool(batch), **top}


def first_draws(count, **top):
    with gpuflow.load(noisy(**top)).compile("cpu") as executor:
        return executor.map({"x": [[0.0] * 3] * count})["y"]


def load(*nodes, params=None, **top):
    return gpuflow.load({"version": 1, "nodes": list(nodes), "params": params or {}, **top})


def write(folder, text, name="pipeline.yaml"):
    path = folder / name
    path.write_text(
        textwrap.dedent(text).lstrip("\n") if isinstance(text, str) else yaml.safe_dump(text, sort_keys=False)
    )
    return path


def load_text(folder, text, **params):
    """YAML without its first line."""
    return gpuflow.load(write(folder, "version: 1\n" + textwrap.dedent(text)), params)


def run(backend, *nodes, given=None, settings=None, **top):
    with load(*nodes, **top).compile(backend, **(settings or {})) as executor:
        return executor.run(given or {})


def in_turns(executor, items):
    """Streams of one to three items, with one or two lone items after each."""
    items, chooser = list(items), random.Random(0)
    while items:
        streamed, alone = chooser.randint(1, 3), chooser.randint(1, 2)
        yield from executor.stream(items[:streamed])
        yield from map(executor.run, items[streamed : streamed + alone])
        del items[: streamed + alone]


def visible(folder="."):
    """The names in a folder but for the hidden ones, such as a job's journal."""
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def hearing_ctrl_c():
    """For ``preexec_fn``. Tests that run in the background would pass on that it is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def command(*arguments, **keywords):
    """``gpuflow`` in a process of its own."""
    line = [sys.executable, "-m", "gpuflow", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=300, **keywords)

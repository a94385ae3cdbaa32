"""Reads the manual's code blocks, and runs them as a user would."""

import ast
import asyncio
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import yaml

import gpuflow
from gpuflow.kernels.toolkit import wheel_roots
from gpuflow.tools.profile.nsight import find_nsys
from tests.support import ROOT, buffer, write

PAGES = {path.stem: path for path in (*(ROOT / "docs").glob("*.md"), ROOT / "README.md")}
PAGES["examples"] = ROOT / "pipelines/README.md"


def blocks(page):
    return re.findall(r"^```\w+\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


def shell(*scripts):
    """pip installs gpuflow itself, and finds all else in this environment."""
    Path("bin").mkdir(exist_ok=True)
    for name, words in {"python": "", "python3": "", "gpuflow": "-m gpuflow"}.items():
        Path("bin", name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {words} "$@"\n')
        Path("bin", name).chmod(0o755)
    places = [Path("bin").absolute(), Path(find_nsys() or "nsys").parent, os.environ["PATH"]]
    pip = {"PIP_NO_DEPS": "1", "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    paths = {"PATH": ":".join(map(str, places)), "PYTHONPATH": sysconfig.get_path("purelib")}
    paths["LD_LIBRARY_PATH"] = ":".join(str(it) for root in wheel_roots() for it in root.glob("*/lib"))
    line = ["bash", "-ec", "\n".join(scripts)]
    done = subprocess.run(
        line, env=os.environ | pip | paths | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def check_out():
    for folder in ("gpuflow", "pipelines"):
        shutil.copytree(
            ROOT / folder,
            folder,
            ignore=shutil.ignore_patterns("*.onnx", "*.pt2", "detr", "resnet18", "__pycache__"),
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, file)


def floats(name, shape, init=None, **keys):
    return buffer(name, shape, "float32", **keys, **({} if init is None else {"init": init}))


def results(block, before, outputs, backend="cpu", **top):
    """Of a block of nodes, after the given ones."""
    spec = {"version": 1, "nodes": [*before, *yaml.safe_load(block)], "outputs": outputs.split(), **top}
    with gpuflow.load(spec).compile(backend) as executor:
        return list(executor.run().values())


def doubling(name="pipeline.yaml"):
    nodes = [floats("x", ["n"]), {"compute": "double", "do": "y = 2 * x"}]
    return write(
        Path.cwd(),
        {"version": 1, "params": {"n": 4}, "inputs": ["x"], "outputs": ["y"], "nodes": nodes},
        name,
    )


def execute(block, **names):
    code = compile(block, "<manual>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    if waiting := eval(code, names):
        asyncio.run(waiting)
    return names

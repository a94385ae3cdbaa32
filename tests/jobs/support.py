"""A pipeline that scales one number, and folders of such numbers."""

import os
from pathlib import Path

import numpy as np

import gpuflow
from tests.media.support import lines
from tests.support import visible, write

SCALING = """
version: 1
params: {gain: 1, rows: 2}
batch: true
inputs: [x]
outputs: [y]
nodes:
  - {allocate: x, shape: [rows], dtype: int32}
  - {compute: scale, do: y = x * gain}
"""
PLACES = ["y.jsonl", "out/"]


def process(source, place, params=None, text=SCALING, **flags):
    pipeline = gpuflow.load(write(Path.cwd(), text), params)
    return pipeline.process(source, place, **{"backend": "cpu", **flags})


def numbers(folder="in", **files):
    """None makes a file that cannot be read."""
    for name, value in files.items():
        (path := Path(folder, f"{name}.npy")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text("broken") if value is None else np.save(path, np.int32(value))
    return folder


def results(place):
    """By the name of their source."""
    if place.endswith("/"):
        return {
            it.removesuffix(".npy"): np.load(place + it).item()
            for it in visible(place)
            if it.endswith(".npy")
        }
    return {Path(it.get("source", f"{it['item']:06d}")).stem: it["y"] for it in lines(place)}


def everything():
    """Every file but the pipeline, with its content."""
    paths = (Path(folder, name) for folder, _, names in os.walk(".") for name in names)
    return {path: path.read_bytes() for path in paths if path.suffix not in (".yaml", ".pyc")}

"""Whole commands with warm caches, from Python's start to its exit, against the scripts that they replace."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import files, jobs, measure
from benchmarks.measure import Comparison, Timed, compare_times, seconds
from benchmarks.models import MODELS, PHOTOS

FEW = 64


def bare() -> Iterator[Comparison]:
    context = "import ctypes, numpy; cuda = ctypes.CDLL('libcuda.so.1'); context = ctypes.c_void_p(); "
    context += "assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))"
    ours, theirs = (
        python("-m", "gpuflow", "run", files.PIPELINES / "vector_add/pipeline.yaml"),
        python("-c", context),
    )
    yield compare_times(
        "all of `gpuflow run vector_add`", "Python, NumPy and a CUDA context", 0.5, ours, theirs
    )


def few() -> Iterator[Comparison]:
    context = python("-c", "import torch; torch.zeros(1, device='cuda')")
    with files.scratch() as root:
        files.photos(folder := root / "photos", files.SMALL, ".jpg", FEW)
        lines = {name: _run(f"hf://{name}", folder) for name in MODELS}
        lines["`classify` on PyTorch"] = _run(files.CLASSIFY, folder, "-pmodel=resnet18.pt2")
        theirs, *ours = measure.in_turns(context, *lines.values())
        for name, times in zip(lines, ours, strict=True):
            yield Comparison(f"{name}, {FEW} photos", "PyTorch and a context", 1 / 2, times, theirs)
        name, on_onnx = (
            f"`classify` on ONNX Runtime, {FEW} photos",
            _run(files.CLASSIFY, folder, "-pengine=onnxruntime"),
        )
        yield compare_times(name, "a torchvision script", 1 / 0.35, on_onnx, _script("torchvision", folder))


def many() -> Iterator[Comparison]:
    """The baselines take up to a minute, so each runs once."""
    with files.scratch() as root:
        files.photos(folder := root / "photos", files.SMALL, ".jpg", PHOTOS)
        for name in MODELS:
            (ours,) = measure.in_turns(_run(f"hf://{name}", folder))
            theirs, target = _script("pipeline", folder, name)(), 1 / (0.4 if "dino" in name else 0.2)
            yield Comparison(f"{name}, {PHOTOS:,} photos", "`pipeline`", target, ours, [theirs] * len(ours))


def detect() -> Iterator[Comparison]:
    with files.scratch() as root:
        files.photos(folder := root / "photos", files.LARGE, ".jpg", jobs.PHOTOS, jobs.scene)
        ours, theirs = _run(files.PIPELINES / "detect/pipeline.yaml", folder), _script("detect", folder)
        yield compare_times(
            f"`detect`, {jobs.PHOTOS:,} photos", "PyTorch with a `DataLoader`", 2, ours, theirs
        )


def python(*arguments: object) -> Timed:
    line = [sys.executable, *map(str, arguments)]
    return lambda: seconds(lambda: subprocess.run(line, check=True, stdout=subprocess.DEVNULL))


def _counted(timed: Timed, folder: Path) -> Timed:
    def run() -> float:
        (results := folder.with_suffix(".jsonl")).unlink(missing_ok=True)
        spent = timed()
        assert results.read_bytes().count(b"\n") == len(os.listdir(folder))
        return spent

    return run


def _run(pipeline: object, folder: Path, *flags: str) -> Timed:
    return _counted(
        python("-m", "gpuflow", "run", pipeline, "-i", folder, "-o", f"{folder}.jsonl", *flags), folder
    )


def _script(name: str, folder: Path, *arguments: str) -> Timed:
    return _counted(python(Path(__file__).with_name("scripts.py"), name, folder, *arguments), folder)

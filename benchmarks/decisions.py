"""Loops, branches and buckets that the GPU decides, and the plan of a pipeline that uses another."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import cupy
import numpy as np
import yaml

import gpuflow
from benchmarks.examples import PIPELINES
from benchmarks.measure import Comparison, compare, repeated
from gpuflow.plan import render

ITEMS = 600
RESNET = str(PIPELINES / "classify/resnet18.onnx")


@cupy.fuse()
def _stencil(middle: Any, north: Any, south: Any, west: Any, east: Any) -> Any:
    return 4 * middle - north - south - west - east


def _solve(heat: Any, tolerance: float) -> tuple[Any, int]:
    """Only the test brings a number to the host."""
    x, r, wide = cupy.zeros_like(heat), heat.copy(), cupy.pad(heat, 1)
    p, around = wide[1:-1, 1:-1], (wide[:-2, 1:-1], wide[2:, 1:-1], wide[1:-1, :-2], wide[1:-1, 2:])
    rr, passes = (r * r).sum(), 0
    goal = tolerance**2 * float(rr)
    while float(rr) > goal:
        q = _stencil(p, *around)
        alpha = rr / (p * q).sum()
        x += alpha * p
        r -= alpha * q
        left = (r * r).sum()
        cupy.add(r, left / rr * p, out=p)
        rr, passes = left, passes + 1
    return x.get(), passes


def solver() -> Iterator[Comparison]:
    pipeline = gpuflow.load(PIPELINES / "conjugate_gradient/pipeline.yaml", {"size": 256})
    heat = np.random.default_rng(0).random((256, 256), np.float32)

    def by_cupy() -> tuple[Any, int]:
        return _solve(cupy.asarray(heat), pipeline.params["tolerance"])

    with pipeline.compile("cuda") as executor:
        result, (solution, passes) = executor.run({"heat": heat}), by_cupy()
        np.testing.assert_allclose(result["solution"], solution, 1e-3)
        assert abs(result["passes"] - passes) <= passes // 50
        both = repeated(executor.run, 3, {"heat": heat}), repeated(by_cupy, 3)
        yield compare(
            "conjugate gradient, 256 x 256, a pass", "CuPy, testing each pass", 5, *both, 3 * passes
        )


def _resnet(rows: int, source: str = "pixels", **keys: Any) -> list[dict[str, Any]]:
    """On resident data. Each item brings one number, ``n``, and takes ``best`` back."""
    return [
        {"allocate": "n", "shape": [], "dtype": "int32"},
        {
            "allocate": "pixels",
            "shape": [rows, 3, 224, 224],
            "dtype": "float16",
            "init": {"random": "normal"},
        },
        {"allocate": "best", "shape": [rows], "dtype": "int32"},
        {"infer": "resnet", "model": RESNET, "inputs": [source], "outputs": ["logits"], **keys},
        {"compute": "top", "do": "best = argmax(logits, 1)"},
    ]


@contextlib.contextmanager
def _streaming(nodes: list[Any], numbers: list[int]) -> Iterator[tuple[Callable[[], object], Any]]:
    """What streams the items, and their results."""
    items = [{"n": np.int32(n)} for n in numbers]
    with gpuflow.load({"version": 1, "inputs": ["n"], "outputs": ["best"], "nodes": nodes}).compile(
        "cuda"
    ) as run:
        yield lambda: deque(run.stream(items), maxlen=1), np.array([it["best"] for it in run.stream(items)])


def branch() -> Iterator[Comparison]:
    plain, taken = _resnet(8), np.arange(ITEMS) % 10 == 0
    skipped = [{"copy": "nothing", "fill": -1, "to": "best"}]
    guarded = [*plain[:3], {"if": "n", "nodes": plain[3:], "else": skipped}]
    with (
        _streaming(guarded, list(taken)) as (ours, found),
        _streaming(plain, list(taken)) as (theirs, expected),
    ):
        np.testing.assert_array_equal(found, np.where(taken[:, None], expected, -1))
        yield compare(
            "ResNet-18, a batch of 8, behind an `if` taken once in ten", "no `if`", 6, ours, theirs, ITEMS
        )


def buckets() -> Iterator[Comparison]:
    rounded, ones = _resnet(16, "pixels[:n]", buckets=[1, 4, 16]), [1] * ITEMS
    with _streaming(rounded, ones) as (ours, found), _streaming(_resnet(1), ones) as (theirs, expected):
        np.testing.assert_array_equal(found, np.pad(expected, ((0, 0), (0, 15))))
        yield compare(
            "ResNet-18, one real row, `buckets: [1, 4, 16]`", "built for one row", 0.8, ours, theirs, ITEMS
        )


def split() -> Iterator[str]:
    """The solver as it stands, and used by a pipeline that only hands its data on."""
    path = PIPELINES / "conjugate_gradient/pipeline.yaml"
    whole = yaml.safe_load(path.read_text())
    use = {"use": "part", "pipeline": str(path), "inputs": whole["inputs"], "outputs": whole["outputs"]}
    plans = [
        render.as_json(gpuflow.load(it).plan())
        for it in (path, whole | {"nodes": [whole["nodes"][0], use], "expect": {}})
    ]
    written, used = (str([plan["steps"], plan["memory"]]).replace("part.", "") for plan in plans)
    assert written == used
    yield f"The solver has the same {len(plans[0]['steps'])} steps and memory through `use` as written out."

"""How planning and race checking grow with the number of nodes. Needs no GPU."""

from __future__ import annotations

import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

import gpuflow
from benchmarks import measure
from benchmarks.measure import repeated

CODE = "__global__ void add(const float* a, const float* b, float* out) { *out = *a + *b; }"
Nodes = list[dict[str, Any]]


def _floats(name: str, *shape: int, **keys: Any) -> dict[str, Any]:
    return {"allocate": name, "shape": list(shape), "dtype": "float32", **keys}


def _add(index: int, *args: str) -> dict[str, Any]:
    return {"kernel": f"k{index}", "function": "add", "source": "add.cu", "threads": [64], "args": list(args)}


def _kernels(count: int, earlier: Callable[[int], int]) -> Nodes:
    nodes = [_floats("b0", 64, init=0)]
    for index in range(1, count // 2):
        nodes += [
            _floats(f"b{index}", 64),
            _add(index, f"b{earlier(index)}", f"b{earlier(index)}", f"b{index}"),
        ]
    return nodes


def _slices(count: int) -> Nodes:
    return [
        _floats("x", count, 64, init=0),
        *(_add(i, f"x[{i - 1}]", "x[0]", f"x[{i}]") for i in range(1, count)),
    ]


def _columns(count: int) -> Nodes:
    copies = ({"copy": f"c{i}", "from": f"x[:, {i - 1}]", "to": f"x[:, {i}]"} for i in range(1, count))
    return [_floats("x", 64, count, init=0), *copies]


SHAPES: dict[str, Callable[[int], Nodes]] = {
    "chain": lambda count: _kernels(count, lambda index: index - 1),
    "wide": lambda count: _kernels(count, lambda index: 0),
    "random": lambda count: _kernels(count, random.Random(0).randrange),
    "slices of one buffer": _slices,
    "columns of one buffer": _columns,
}


def _processor_seconds(work: Callable[[Path], object], path: Path, runs: int = 1) -> float:
    gc.collect()
    start = time.process_time()
    repeated(work, runs, path)()
    return (time.process_time() - start) / runs


def _parse(path: Path) -> None:
    yaml.load(path.read_text(), yaml.SafeLoader)


def _load_and_plan(path: Path) -> None:
    gpuflow.load(path).plan()


def run() -> Iterator[str]:
    yield "| pipeline | 1,000 nodes | 10,000 | growth (limit 15x) | PyYAML's parse | against it (limit 3x) |"
    yield "|---|---|---|---|---|---|"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "add.cu").write_text(CODE)
        paths = {count: Path(folder, f"{count}.yaml") for count in (1000, 10_000)}
        for name, make in SHAPES.items():
            for count, path in paths.items():
                path.write_text(yaml.safe_dump({"version": 1, "nodes": make(count)}, default_flow_style=None))
            # In turns, so that a machine whose speed drifts slows all three alike.
            rounds = [
                (
                    _processor_seconds(_load_and_plan, paths[1000], runs=10),
                    _processor_seconds(_load_and_plan, paths[10_000]),
                    _processor_seconds(_parse, paths[10_000]),
                )
                for _ in range(measure.ROUNDS)
            ]
            small, large, parse = map(statistics.median, zip(*rounds, strict=True))
            growth = statistics.median(large / small for small, large, _ in rounds)
            against = statistics.median(large / parse for _, large, parse in rounds)
            times = f"{small:.2f} s | {large:.2f} s"
            yield f"| {name} | {times} | {growth:.1f}x | {parse:.2f} s | {against:.2f}x |"

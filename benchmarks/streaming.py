"""16 MiB in, one elementwise kernel, 16 MiB out."""

from __future__ import annotations

import functools
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import cupy
import numpy as np
from cuda.bindings import driver as cu

import gpuflow
from benchmarks.by_hand import Graph, floats, kernel, node, pinned
from benchmarks.measure import Comparison, compare
from gpuflow.data.sources.opening import open_inputs

N = 4 * 2**20
DISTINCT = 48
PINNED_ITEMS = 400


def run() -> Iterator[Comparison]:
    nodes = [floats("x", N), floats("y", N), node("scale", "scale", "x", "y", N)]
    pipeline = gpuflow.load({"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": nodes})
    data = np.random.default_rng(0).random((DISTINCT, N), np.float32)
    scale = kernel("scale")
    # The plain loop allocates nothing, which makes it a fifth faster than cupy.asarray and get.
    (x, y), result = cupy.empty((2, N), np.float32), np.zeros(N, np.float32)

    with pipeline.compile("cuda") as executor, tempfile.TemporaryDirectory() as folder:

        def ours(items: Iterable[Any], last: Any) -> None:
            (outputs,) = deque(executor.stream(items), maxlen=1)
            assert outputs["y"][-1] == 2 * last[-1] + 1

        def plain_loop(rows: Iterable[Any]) -> None:
            for row in rows:
                x.set(row)
                scale(x, y)
                y.get(out=result)
            assert result[-1] == 2 * data[-1, -1] + 1

        for row, outputs in zip(data, executor.stream({"x": row} for row in data), strict=True):
            np.testing.assert_array_equal(outputs["y"], 2 * row + 1)

        locked = gpuflow.pinned_empty((4, N))
        locked[...] = data[:4]
        items = [{"x": locked[index % 4]} for index in range(PINNED_ITEMS)]
        graphs = _four_graphs(data[:4])
        yield compare(
            "stream, from pinned arrays",
            "four graphs on four streams",
            0.95,
            lambda: ours(items, locked[3]),
            graphs,
            PINNED_ITEMS,
        )
        yield compare(
            "stream, from NumPy arrays",
            "plain CuPy loop",
            5,
            lambda: ours(({"x": row} for row in data), data[-1]),
            lambda: plain_loop(data),
            DISTINCT,
        )

        np.save(file := Path(folder, "x.npy"), data)
        port = pipeline.program.endpoints["x"].port

        def from_file() -> None:
            with open_inputs({"x": str(file)}, {"x": port}, None) as inputs:  # as `gpuflow run -i` does
                ours(inputs.items(), data[-1])

        mapped = lambda: plain_loop(np.load(file, mmap_mode="r"))  # noqa: E731
        yield compare("stream, from a .npy file", "plain CuPy loop", 5, from_file, mapped, DISTINCT)


def _four_graphs(rows: Any) -> Any:
    scale = kernel("scale")

    def record(source: Any, x: Any, y: Any, result: Any, stream: Any) -> None:
        cu.cuMemcpyHtoDAsync(x.data.ptr, source.ctypes.data, x.nbytes, stream.ptr)
        scale(x, y)
        cu.cuMemcpyDtoHAsync(result.ctypes.data, y.data.ptr, y.nbytes, stream.ptr)

    lanes = [(pinned(N), cupy.empty(N, np.float32), cupy.empty(N, np.float32), pinned(N)) for _ in rows]
    for (source, *_), row in zip(lanes, rows, strict=True):
        source[...] = row
    graphs = [Graph(functools.partial(record, *lane)) for lane in lanes]

    def replay() -> None:
        for index in range(PINNED_ITEMS):
            graphs[index % 4].wait()
            graphs[index % 4].launch()
        for graph in graphs:
            graph.wait()
        assert lanes[3][3][-1] == 2 * rows[3][-1] + 1

    return replay

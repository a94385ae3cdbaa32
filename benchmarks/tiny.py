"""A stream of 4 KiB items, where the host's time is all that counts, against a loop in C++."""

from __future__ import annotations

import ctypes
import itertools
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cupy
import numpy as np

import gpuflow
from benchmarks.by_hand import BLOCK, KERNELS, Graph, floats, node, pinned
from benchmarks.measure import Comparison, compare, compare_times, seconds

N = 1024
DISTINCT = 256
ITEMS = 100_000
BASELINE = "C++ loop over four graphs on mapped memory"


def run() -> Iterator[Comparison]:
    nodes = [floats("x", N), floats("y", N), node("scale", "scale", "x", "y", N)]
    pipeline = gpuflow.load({"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": nodes})
    data = np.random.default_rng(0).random((DISTINCT, N), np.float32)
    rows, loop = list(data), _in_cpp(data)

    def items() -> Iterator[Any]:
        return ({"x": row} for row in itertools.islice(itertools.cycle(rows), ITEMS))

    with pipeline.compile("cuda") as executor:
        for result, expected in zip(executor.stream(items()), itertools.cycle(2 * data + 1), strict=False):
            assert result["y"].tobytes() == expected.tobytes()
        ours = lambda: deque(executor.stream(items()), maxlen=1)  # noqa: E731
        yield compare("4 KiB items through `stream`", BASELINE, 1 / 2, ours, loop, ITEMS)

    # In memory, since the baseline has no disk to wait for.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source, destination = Path(folder, "x.npy"), Path(folder, "y.npy")
        np.save(source, np.resize(data, (ITEMS, N)))

        def command() -> float:
            """All of ``gpuflow run`` once the pipeline is loaded: it compiles, runs, and commits the file."""
            destination.unlink(missing_ok=True)
            return seconds(lambda: pipeline.process(source, destination, backend="cuda")) / ITEMS

        name = "4 KiB items from one .npy to another"
        yield compare_times(name, BASELINE, 1 / 3, command, lambda: seconds(loop) / ITEMS)
        np.testing.assert_array_equal(np.load(destination), 2 * np.load(source) + 1)


def _in_cpp(data: Any) -> Callable[[], None]:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("four_graphs.cpp"), Path(folder, "loop.so")
        subprocess.run(["g++", "-O2", "-shared", "-fPIC", source, "-o", built], check=True)
        stream_items = ctypes.CDLL(str(built)).stream_items
    pointer, count = ctypes.c_void_p, ctypes.c_long
    stream_items.argtypes = [pointer, pointer, pointer, pointer, count, count, count, pointer]
    driver, scale = ctypes.CDLL("libcuda.so.1"), cupy.RawKernel(KERNELS.read_text(), "scale")

    def lane() -> tuple[Graph, Any, Any]:
        x, y = pinned(N), pinned(N)
        arguments = np.uint64(x.ctypes.data), np.uint64(y.ctypes.data), np.int32(N)
        return Graph(lambda _: scale((N // BLOCK,), (BLOCK,), arguments)), x, y

    lanes, result = [lane() for _ in range(4)], np.empty(N, np.float32)

    def loop() -> None:
        rows = [(int(it.runnable), int(it.handle), x.ctypes.data, y.ctypes.data) for it, x, y in lanes]
        table = np.array(rows, np.uint64)
        calls = driver.cuGraphLaunch, driver.cuStreamSynchronize
        sizes = len(data), ITEMS, result.nbytes
        assert not stream_items(*calls, table.ctypes.data, data.ctypes.data, *sizes, result.ctypes.data)
        np.testing.assert_array_equal(result, 2 * data[(ITEMS - 1) % len(data)] + 1)

    return loop

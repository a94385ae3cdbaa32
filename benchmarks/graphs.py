"""Kernels on resident data, one item at a time: a chain, and parallel branches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import gpuflow
from benchmarks.by_hand import Graph, floats, kernel, node
from benchmarks.measure import Comparison, compare, repeated

ITEMS = 300


def chain() -> Iterator[Comparison]:
    n, length = 4096, 100
    names = ["x", *(f"t{index}" for index in range(length - 1)), "y"]
    nodes = [
        floats("x", n, init={"random": "uniform"}),
        floats("y", n, init=0),
        *(floats(t, n) for t in names[1:-1]),
    ]
    nodes += [node(f"k{index}", "next", names[index], names[index + 1], n) for index in range(length)]
    with gpuflow.load({"version": 1, "nodes": nodes}).compile("cuda") as executor:
        step, x = kernel("next"), cupy.asarray(executor.read("x"))
        turns = cupy.empty((2, n), np.float32)

        def record(stream: Any) -> None:
            for index in range(length):
                step(turns[(index + 1) % 2] if index else x, turns[index % 2])

        graph = Graph(record)
        both = repeated(executor.run, ITEMS), repeated(graph.run, ITEMS)
        yield compare("chain of 100 kernels", "captured graph", 1.3, *both, ITEMS)
        np.testing.assert_array_equal(executor.read("y"), turns[1].get())


def wide() -> Iterator[Comparison]:
    n, branches, depth = 2048, 16, 4
    nodes = [floats("x", n, init={"random": "uniform"}), floats("y", branches, n, init=0)]
    for branch in range(branches):
        names = ["x", *(f"t{branch}_{index}" for index in range(depth - 1)), f"y[{branch}]"]
        nodes += [floats(name, n) for name in names[1:-1]]
        nodes += [
            node(f"k{branch}_{index}", "slow", names[index], names[index + 1], n) for index in range(depth)
        ]
    with gpuflow.load({"version": 1, "nodes": nodes}).compile("cuda") as executor:
        slow, x = kernel("slow"), cupy.asarray(executor.read("x"))
        stages = cupy.empty((branches, depth, n), np.float32)
        streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(branches)]

        def record(origin: Any) -> None:
            start = origin.record(cupy.cuda.Event(disable_timing=True))
            for stream, own in zip(streams, stages, strict=True):
                stream.wait_event(start)
                with stream:
                    for index in range(depth):
                        slow(own[index - 1] if index else x, own[index])
                origin.wait_event(stream.record(cupy.cuda.Event(disable_timing=True)))

        graph = Graph(record)
        both = repeated(executor.run, ITEMS), repeated(graph.run, ITEMS)
        yield compare("16 branches of 4 kernels", "forked graph", 0.95, *both, ITEMS)
        np.testing.assert_array_equal(executor.read("y"), stages[:, -1].get())

"""Two of the example pipelines: ResNet-18 against its engine alone, and a loop against one on the host."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

import gpuflow
from benchmarks.by_hand import Graph
from benchmarks.files import PIPELINES
from benchmarks.measure import Comparison, compare, repeated
from gpuflow import ops
from gpuflow.engines import registry
from gpuflow.tensor import Tensor

BATCHES = 300


def photos() -> list[Any]:
    """Frames for ``classify``, of coloured squares."""
    coarse = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), np.uint8)
    return list(coarse.repeat(32, 1).repeat(32, 2))


def classify() -> Iterator[Comparison]:
    pipeline, frames = gpuflow.load(PIPELINES / "classify/pipeline.yaml"), photos()
    items = [{"photos": frames[index % len(frames)]} for index in range(8 * BATCHES)]
    (request,) = (op.request for op in pipeline.program.ops if isinstance(op, ops.Infer))

    with contextlib.ExitStack() as stack:
        with pipeline.compile("cuda", serial=True) as serial:
            expected = [result["classes"][0] for result in serial.stream(items[: len(frames)])]
        executor = stack.enter_context(pipeline.compile("cuda"))
        found = [result["classes"][0] for result in executor.stream(items)]
        np.testing.assert_array_equal(found, np.resize(expected, len(items)))

        sides = request.inputs, request.outputs
        arrays = [{key: cupy.ones(*form) for key, form in side.items()} for side in sides]
        inputs, outputs = (
            {k: Tensor.dense(a.data.ptr, a.shape, a.dtype) for k, a in side.items()} for side in arrays
        )
        model = stack.enter_context(contextlib.closing(registry.load_model(request, 0)))
        stream = cupy.cuda.Stream(non_blocking=True)
        runner = stack.enter_context(contextlib.closing(model.bind(inputs, outputs, {}, stream.ptr)))
        runner.warm_up()
        graph = Graph(lambda _: runner.enqueue(), stream)

        def alone() -> None:
            repeated(graph.launch, BATCHES)()
            graph.wait()

        ours = lambda: deque(executor.stream(items), maxlen=1)  # noqa: E731
        yield compare(
            "classify, a batch of 8", f"{model.engine} alone, resident data", 0.95, ours, alone, BATCHES
        )


def jacobi() -> Iterator[Comparison]:
    pipeline = gpuflow.load(PIPELINES / "jacobi/pipeline.yaml")
    with pipeline.compile("cuda") as on_gpu, pipeline.compile("cuda", disable=["graph-loop"]) as on_host:
        result = on_gpu.run()
        np.testing.assert_equal(result, on_host.run())
        contenders = repeated(on_gpu.run, 5), repeated(on_host.run, 5)
        passes = 5 * result["passes"].item()
        yield compare(
            "Jacobi, a pass", "host loop over a graph (`--disable graph-loop`)", None, *contenders, passes
        )

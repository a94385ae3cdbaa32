"""``classify`` on items as they come: from a camera, from many threads, and through ``submit``."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import gpuflow
from benchmarks.examples import PIPELINES, photos
from benchmarks.measure import Comparison, compare, compare_times, seconds

FRAME_SECONDS = 1 / 30
FRAMES = 15
SAMPLES = 2048
THREADS = 32


@contextlib.contextmanager
def classifier(batch: int) -> Iterator[tuple[gpuflow.Executor, list[Any], Any]]:
    """With the items, and each one's top class in an ordinary stream."""
    frames = photos()
    items = [{"photos": frames[index % len(frames)]} for index in range(SAMPLES)]
    with gpuflow.load(PIPELINES / "classify/pipeline.yaml", {"batch": batch}).compile("cuda") as executor:
        yield executor, items, top(executor.stream(items))


def top(results: Any) -> Any:
    return np.array([result["classes"][0] for result in results])


def live() -> Iterator[Comparison]:
    for batch, kinds in ((1, ("live", "ordinary")), (8, ("live",))):
        with classifier(batch) as (executor, items, expected):
            alone = functools.partial(_alone, executor, items)
            for kind in kinds:
                ours = functools.partial(_from_camera, executor, items, expected, kind == "live")
                name = f"30 Hz into classify, {kind}, batch {batch}: item to result"
                yield compare_times(name, "`run`, back to back", 1 / 2, ours, alone)


def _alone(executor: gpuflow.Executor, items: list[Any]) -> float:
    return statistics.median(seconds(functools.partial(executor.run, item)) for item in items[:100])


def _from_camera(executor: gpuflow.Executor, items: list[Any], expected: Any, is_live: bool) -> float:
    sent: list[float] = []

    def camera() -> Iterator[Any]:
        start = time.perf_counter()
        for number, item in enumerate(items[:FRAMES], 1):
            time.sleep(max(start + number * FRAME_SECONDS - time.perf_counter(), 0))
            sent.append(time.perf_counter())
            yield item

    arrived = [(time.perf_counter(), result) for result in executor.stream(camera(), live=is_live)]
    np.testing.assert_array_equal(top(result for _, result in arrived), expected[:FRAMES])
    return statistics.median(end - start for start, (end, _) in zip(sent, arrived, strict=True))


def threads() -> Iterator[Comparison]:
    with classifier(8) as (executor, items, expected), ThreadPoolExecutor(THREADS) as pool:

        def client(number: int) -> list[Any]:
            return [executor.submit(item).result() for item in items[number::THREADS]]

        def ours() -> list[list[Any]]:
            return list(pool.map(client, range(THREADS)))

        for number, results in enumerate(ours()):
            np.testing.assert_array_equal(top(results), expected[number::THREADS])
        stream = lambda: deque(executor.stream(items), maxlen=1)  # noqa: E731
        name = f"{THREADS} threads that each submit and wait, a sample at batch 8"
        yield compare(name, "one `stream`", 0.4, ours, stream, SAMPLES)


def submit() -> Iterator[Comparison]:
    for batch in (8, 1):
        with classifier(batch) as (executor, items, expected):
            yield _submit(executor, items[: 256 * batch], expected, batch)


def _submit(executor: gpuflow.Executor, items: list[Any], expected: Any, batch: int) -> Comparison:
    def ours() -> list[Any]:
        return [future.result() for future in list(map(executor.submit, items))]

    np.testing.assert_array_equal(top(ours()), expected[: len(items)])
    name = f"one thread that keeps `submit` busy, a sample at batch {batch}"
    return compare(name, "`stream`", 0.7, ours, lambda: list(executor.stream(items)), len(items))

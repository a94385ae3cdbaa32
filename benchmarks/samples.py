"""What it costs to give ``batch`` single samples: as requests, as rows, and with bad ones among them."""

from __future__ import annotations

import asyncio
import functools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import gpuflow
from benchmarks import files
from benchmarks.measure import Comparison, best, compare_times, seconds

PHOTOS, IN_FLIGHT = 8192, 128
ROWS, WIDTH = 10_000_000, 16
ONE_IN = 1000


def arun() -> Iterator[Comparison]:
    with files.scratch() as root, files.classifier("auto") as (run, executor):
        paths = files.photos(folder := root / "photos", files.SMALL, ".jpg", PHOTOS)
        photos = [Path(path).read_bytes() for path in paths[: files.DISTINCT]]
        found = [0] * PHOTOS

        async def client(first: int) -> None:
            for number in range(first, PHOTOS, IN_FLIGHT):
                result = await executor.arun({"photos": photos[number % len(photos)]})
                found[number] = result["classes"][0]

        async def clients() -> None:
            await asyncio.gather(*map(client, range(IN_FLIGHT)))

        def ours() -> float:
            return seconds(lambda: asyncio.run(clients())) / PHOTOS

        name = f"classify, small JPEGs' bytes through `arun`, {IN_FLIGHT} in flight"
        line = compare_times(
            name, "a folder of them", 0.6, ours, functools.partial(run, folder, PHOTOS, "gpu")
        )
        assert found == [it["classes"][0] for it in _lines(folder.with_suffix(".jsonl"))]
        yield line


def rows() -> Iterator[Comparison]:
    data = np.random.default_rng(0).random((ROWS, WIDTH), np.float32)
    for batch in (4000, 100_000):
        yield _in_memory(data, batch)
        yield _in_files(data, batch)


def _scaling(batch: int, is_batch: bool) -> gpuflow.Pipeline:
    nodes = [
        {"allocate": "x", "shape": [batch, WIDTH], "dtype": "float32"},
        {"compute": "f", "do": "y = 2 * x + 1"},
    ]
    return gpuflow.load({"version": 1, "batch": is_batch, "inputs": ["x"], "outputs": ["y"], "nodes": nodes})


def _in_memory(data: Any, batch: int) -> Comparison:
    whole = data.reshape(-1, batch, WIDTH)
    with _scaling(batch, True).compile("cuda") as by_row, _scaling(batch, False).compile("cuda") as by_batch:
        np.testing.assert_array_equal(by_row.map({"x": data})["y"], 2 * data + 1)

        def timed(work: Callable[[], object]) -> Callable[[], float]:
            return lambda: seconds(work) / len(whole)

        theirs = best(
            timed(lambda: by_batch.map({"x": whole})),
            timed(lambda: list(by_batch.stream({"x": it} for it in whole))),
        )
        name = f"`map` on {ROWS:,} rows of {WIDTH} floats, a batch of {batch:,}"
        return compare_times(
            name, "whole batches, without `batch`", 0.5, timed(lambda: by_row.map({"x": data})), theirs
        )


def _in_files(data: Any, batch: int) -> Comparison:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        source, whole, results = (Path(folder, f"{name}.npy") for name in ("rows", "whole", "y"))
        np.save(source, data)
        np.save(whole, data.reshape(-1, batch, WIDTH))
        by_row, by_batch = _scaling(batch, True), _scaling(batch, False)
        with by_row.compile("cuda") as row_executor, by_batch.compile("cuda") as batch_executor:
            ours = lambda: files.timed_job(by_row, row_executor, source, results) * batch / ROWS  # noqa: E731
            theirs = lambda: files.timed_job(by_batch, batch_executor, whole, results) * batch / ROWS  # noqa: E731
            ours()
            np.testing.assert_array_equal(np.load(results), 2 * data + 1)
            name = f"the same from one .npy to another, a batch of {batch:,}"
            return compare_times(name, "whole batches, without `batch`", 0.5, ours, theirs)


def skip() -> Iterator[Comparison]:
    # The line about each skipped item is made and written, but not to the table's terminal.
    with open(os.devnull, "w") as nowhere, files.scratch() as root:
        (log := logging.getLogger("gpuflow")).addHandler(handler := logging.StreamHandler(nowhere))
        try:
            yield _broken_photos(root)
            yield _bad_indexes(root)
        finally:
            log.removeHandler(handler)


def _broken_photos(root: Path) -> Comparison:
    files.photos(good := root / "good", files.SMALL, ".jpg", PHOTOS)
    for path in files.photos(bad := root / "bad", files.SMALL, ".jpg", PHOTOS)[ONE_IN - 1 :: ONE_IN]:
        whole = Path(path).read_bytes()
        os.unlink(path)
        Path(path).write_bytes(whole[: len(whole) // 2])
    pipeline = gpuflow.load(files.CLASSIFY, {"batch": files.BATCH})
    return _with_skips("classify, one JPEG in a thousand cut short", pipeline, good, bad, PHOTOS)


def _bad_indexes(root: Path, count: int = 100_000) -> Comparison:
    nodes = [
        {"allocate": "ids", "shape": [256, 32], "dtype": "int32"},
        {"allocate": "table", "shape": [50_000, 256], "dtype": "float32", "init": {"random": "normal"}},
        {"compute": "pool", "do": "y = sum(table[ids], axis=(1, 2))"},
    ]
    pipeline = gpuflow.load(
        {"version": 1, "batch": True, "inputs": ["ids"], "outputs": ["y"], "nodes": nodes}
    )
    ids = np.random.default_rng(0).integers(0, 50_000, (count, 32), np.int32)
    np.save(good := root / "good.npy", ids)
    ids[ONE_IN - 1 :: ONE_IN, 7] = 50_000
    np.save(bad := root / "bad.npy", ids)
    return _with_skips("a look-up, one row in a thousand out of range", pipeline, good, bad, count)


def _with_skips(name: str, pipeline: gpuflow.Pipeline, good: Path, bad: Path, count: int) -> Comparison:
    with pipeline.compile("cuda") as executor:

        def timed(source: Path) -> float:
            return files.timed_job(pipeline, executor, source, source.with_suffix(".jsonl"), True) / count

        line = compare_times(
            f"{name}, under `skip`", "none is bad", 0.8, lambda: timed(bad), lambda: timed(good)
        )
    output = pipeline.outputs[0]
    found, every = (
        [(it["item"], np.ravel(it[output])[0]) for it in _lines(path.with_suffix(".jsonl"))]
        for path in (bad, good)
    )
    assert found == [it for it in every if (it[0] + 1) % ONE_IN]
    return line


def _lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_bytes().splitlines()))

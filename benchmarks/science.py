"""Scatter, sort, filters and whole scientific jobs on resident data, against CuPy and PyTorch."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

import gpuflow
from benchmarks.compute import resident
from benchmarks.measure import Comparison, Timed, compare_times, repeated, seconds

PIPELINES = Path(__file__).with_name("pipelines")
N = 2**24
_ROUND_SECONDS = 0.05
Ways = Mapping[str, Callable[[], Any]]


def _timed(work: Callable[[], object], units: int = 1) -> Timed:
    """Each call is waited for."""

    def waited() -> None:
        work()
        torch.cuda.synchronize()

    waited()
    count = math.ceil(_ROUND_SECONDS / seconds(waited))
    return lambda: seconds(repeated(waited, count)) / (count * units)


def _against(name: str, target: float | None, ours: Callable[[], object], ways: Ways) -> Comparison:
    """The quickest of the ways is the baseline."""
    timed = {way: _timed(work) for way, work in ways.items()}
    quickest = min(timed, key=lambda way: timed[way]())
    return compare_times(name, quickest, target, _timed(ours), timed[quickest])


def _statement(
    name: str, target: float | None, arrays: dict[str, Any], text: str, ways: Ways, tolerance: float = 0
) -> Comparison:
    """The text gives ``y``, which must be what the first way gives."""
    expected = cupy.asnumpy(cupy.asarray(next(iter(ways.values()))()))
    with resident(arrays, [text], {"y": expected}) as spec, gpuflow.load(spec).compile("cuda") as executor:
        executor.run()
        np.testing.assert_allclose(executor.read("y"), expected, tolerance, tolerance)
        return _against(name, target, executor.run, ways)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def _scatters(kind: str, places: Any, samples: Any) -> Iterator[Comparison]:
    values = np.random.default_rng(1).random(N, np.float32)
    arrays = {"i": places, "few": places % 1024, "x": samples, "v": values, "w": np.int32(values * 100)}
    i, few, x, v, w = map(cupy.asarray, arrays.values())

    def row(name: str, target: float | None, text: str, ways: Ways, tolerance: float = 0) -> Comparison:
        return _statement(f"{name}, {kind}", target, arrays, text, ways, tolerance)

    def at(given: Any) -> Any:
        cupy.add.at(y := cupy.zeros(2**16, given.dtype), i, given)
        return y

    def in_order() -> Any:
        with _deterministic():
            return torch.zeros(2**16, device="cuda").index_add_(0, torch.as_tensor(i), torch.as_tensor(v))

    yield row(
        "`bincount`, 1,024 bins",
        0.8,
        "y = bincount(few, minlength=1024)",
        {"CuPy": lambda: cupy.bincount(few, minlength=1024)},
    )
    yield row(
        "`histogram`, 256 bins",
        0.8,
        "y = histogram(x, 256, (0, 1))[0]",
        {"CuPy": lambda: cupy.histogram(x, 256, (0, 1))[0]},
    )
    yield row("`add.at` of int32 into 65,536", 0.8, "y = 0; add.at(y, i, w)", {"CuPy": lambda: at(w)})
    yield row(
        "`add.at` of float32 into 65,536",
        0.8,
        "y = 0; add.at(y, i, v)",
        {"PyTorch, deterministic": in_order},
        1e-3,
    )


def scatter() -> Iterator[Comparison]:
    random = np.random.default_rng(0)
    shares = random.random(N, np.float32)
    yield from _scatters("even", random.integers(0, 2**16, N, np.int32), shares)
    yield from _scatters("skewed", np.int32((random.zipf(1.2, N) - 1) % 2**16), shares**16)


def sort() -> Iterator[Comparison]:
    data = np.random.default_rng(0).standard_normal(N, np.float32)
    for what, x in (("2^24 floats", data), ("4,096 rows of 4,096", data.reshape(4096, 4096))):
        own, tensor = cupy.asarray(x), torch.from_numpy(x).cuda()
        ways = {"CuPy": lambda x=own: cupy.sort(x), "PyTorch": lambda x=tensor: torch.sort(x).values}
        yield _statement(f"`sort`, {what}", 0.7, {"x": x}, "y = sort(x)", ways)
        ways = {"CuPy": lambda x=own: cupy.argsort(x), "PyTorch": lambda x=tensor: torch.argsort(x)}
        yield _statement(f"`argsort`, {what}", 0.7, {"x": x}, "y = argsort(x)", ways)


def filters() -> Iterator[Comparison]:
    from cupyx.scipy import ndimage

    image = cupy.asarray(x := np.random.default_rng(0).random((4096, 4096), np.float32))
    for name, call, theirs in (
        ("`gaussian_filter`, sigma 2", "gaussian_filter(x, 2)", lambda: ndimage.gaussian_filter(image, 2)),
        ("`median_filter`, 3 x 3", "median_filter(x, 3)", lambda: ndimage.median_filter(image, 3)),
    ):
        yield _statement(
            f"{name}, 4,096 x 4,096",
            1,
            {"x": x},
            f"y = ndimage.{call}",
            {"`cupyx.scipy.ndimage`": theirs},
            1e-5,
        )


_PASS = """labels = argmin({}, axis=1)
sums = zeros((64, 16), float32)
add.at(sums, labels, points)
y = sums / bincount(labels, minlength=64)[:, None]"""


def k_means() -> Iterator[Comparison]:
    data = np.random.default_rng(0).standard_normal((10**6, 16), np.float32)
    arrays = {"points": data, "centres": data[:64]}
    points, centres = map(cupy.asarray, arrays.values())
    wide = cupy.hstack([points, cupy.ones((len(points), 1), np.float32)])

    def nearest(axis: int) -> Any:
        """One product gives all distances, but for a term that is the same for each centre."""
        weights = cupy.hstack([-2 * centres, (centres * centres).sum(1, keepdims=True)])
        return (wide @ weights.T if axis else weights @ wide.T).argmin(axis)

    def scattered(labels: Any) -> Any:
        cupy.add.at(sums := cupy.zeros((64, 17), np.float32), labels, wide)
        return sums

    def multiplied(labels: Any) -> Any:
        return (labels == cupy.arange(64)[:, None]).astype(np.float32) @ wide

    def one_pass(axis: int, add: Callable[[Any], Any]) -> Any:
        sums = add(nearest(axis))
        return sums[:, :16] / sums[:, 16:]

    ways = {
        f"CuPy, {name}{', transposed' * (not axis)}": lambda axis=axis, add=add: one_pass(axis, add)
        for name, add in (("`@` and `add.at`", scattered), ("`@` twice", multiplied))
        for axis in (0, 1)
    }
    for name, distances in (
        ("differences", "sum((points[:, None] - centres) ** 2, axis=2)"),
        ("`@`", "sum(centres * centres, 1) - 2 * (points @ centres.T)"),
    ):
        yield _statement(f"k-means, a pass, by {name}", 3, arrays, _PASS.format(distances), ways, 1e-3)


def monte_carlo() -> Iterator[Comparison]:
    steps, drift, spread = 64, np.float32(0.03 / 64), np.float32(0.2 / 8)
    advance = cupy.ElementwiseKernel(
        "float32 z, float32 drift, float32 spread",
        "float32 growth, float32 total",
        "growth += drift + spread * z; total += growth",
    )

    def price(draw: Callable[[], Any]) -> float:
        growth, total = cupy.zeros(N, np.float32), cupy.zeros(N, np.float32)
        for _ in range(steps):
            advance(draw(), drift, spread, growth, total)
        return math.exp(-0.05) * float(cupy.maximum(100 * cupy.exp(total / steps) - 100, 0).mean())

    generators = {"default_rng": cupy.random.default_rng(0), "RandomState": cupy.random.RandomState(0)}
    generators["Philox"] = cupy.random.RandomState(0, cupy.cuda.curand.CURAND_RNG_PSEUDO_PHILOX4_32_10)
    ways = {
        f"CuPy, a kernel a step, {name}": lambda it=it: price(lambda: it.standard_normal(N, dtype=np.float32))
        for name, it in generators.items()
    }
    with gpuflow.load(PIPELINES / "asian_option.yaml").compile("cuda") as executor:
        result = executor.run()
        assert all(abs(way() - result["price"]) < 6 * result["error"] for way in ways.values())
        yield _against("Monte Carlo, 2^24 paths of 64 steps", 3, executor.run, ways)


def sparse_solver() -> Iterator[Comparison]:
    from cupyx.scipy.sparse import csr_matrix
    from scipy import sparse

    line = sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(256, 256))
    matrix, b = sparse.csr_matrix(sparse.kronsum(line, line)), np.random.default_rng(0).random(65536)
    on_gpu, given = csr_matrix(matrix), cupy.asarray(b)

    def by_cupy() -> tuple[Any, int]:
        x, r, p = cupy.zeros_like(given), given.copy(), given.copy()
        rr, passes = r @ r, 0
        goal = 1e-12 * float(rr)
        while float(rr) > goal:
            q = on_gpu @ p
            alpha = rr / (p @ q)
            x += alpha * p
            r -= alpha * q
            left = r @ r
            p, rr, passes = r + left / rr * p, left, passes + 1
        return x, passes

    item = {"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "b": b}
    pipeline = gpuflow.load(PIPELINES / "sparse_solver.yaml", {"rows": len(b), "entries": matrix.nnz})
    with pipeline.compile("cuda") as executor:
        result, (x, passes) = executor.run(item), by_cupy()
        np.testing.assert_allclose(result["x"], x.get(), 1e-6)
        both = _timed(lambda: executor.run(item), int(result["passes"])), _timed(by_cupy, passes)
        yield compare_times(
            "conjugate gradient, CSR of 65,536 rows, a pass", "CuPy, testing each pass", 3, *both
        )

import numpy as np
import pytest

from gpuflow.tensor import DTYPES
from tests.compute.harness import assert_same, check, check_numpy, compute, integers, normal, plain
from tests.compute.oracle import specials


@pytest.mark.parametrize("dtype", [it for it in DTYPES.values() if it.kind != "c"], ids=str)
def test_sorting_is_stable_and_puts_nan_last(backend, dtype):
    random = np.random.default_rng(0)
    shapes = {"short": (5, 33), "tile": (2, 700), "long": (9001,)}
    arrays = {name: specials(dtype, random, np.prod(it)).reshape(it) for name, it in shapes.items()}
    cases = {}
    for name, data in arrays.items():
        cases[f"argsort({name})"] = order = np.argsort(plain(data), kind="stable")
        cases[f"sort({name})"] = np.take_along_axis(data, order, -1)
    check(backend, arrays, cases)


def test_sorting_along_any_axis(backend):
    arrays = {"x": normal(3, 70, 4), "rows": normal(2, 4096), "longer": normal(2, 8192), "none": normal(0, 3)}
    texts = [
        "sort(x, 0)", "argsort(x, axis=1)", "sort(x, None)", "x.argsort()", "sort(none)", "argsort(none, 0)",
        "sort(x[:, :1], 1)", "sort(rows)", "sort(longer)[:, ::-1]", "argsort(-x[0, :, 0], kind='stable')",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts)


def test_medians_and_quantiles(backend):
    arrays = {
        "x": normal(6, 101, 4),
        "i": integers(8, 50),
        "q": np.array([0.1, 1.0]),
        "d": normal(77, dtype=float),
    }
    arrays["x"][2, 5, 1], methods = np.nan, ("lower", "higher", "nearest", "midpoint")
    texts = [
        "median(x)", "median(x, 0)", "median(x, axis=1)", "median(x, (0, 2), keepdims=True)", "median(i, 1)",
        "median(i[:7], 0)", "quantile(x, 0.3, 1)", "percentile(i, [0, 25, 99.5, 100], axis=1)",
        "quantile(d, q)",
        "percentile(d, 50, keepdims=True)", "quantile(i, q, 0)",
        *(f"quantile(d, [0.125, 0.375, 0.5], method='{it}')" for it in methods),
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-6)


def test_the_median_of_nothing_is_nan(backend):
    results = compute(backend, {"x": normal(2, 0)}, ["y = median(x, 1)"], ["y"])
    assert_same(results["y"], np.full(2, np.nan, np.float32))


def test_searchsorted_with_ties_and_nan(backend):
    random = np.random.default_rng(0)
    arrays = {
        "a": np.sort(specials(DTYPES["float32"], random, 100)), "v": specials(DTYPES["float32"], random, 300),
        "i": np.sort(integers(64)), "j": integers(9, 20, low=-60, high=60, dtype=np.int64), "none": normal(0),
    }  # fmt: skip
    pairs = ["a, v", "i, j", "i, v", "none, v", "a, none", "i, 3", "[1, 2, 2, 5], j"]
    check_numpy(
        backend, arrays, [f"searchsorted({it}, side='{side}')" for it in pairs for side in ("left", "right")]
    )


def test_interp(backend):
    xp = np.sort(normal(40))
    arrays = {
        "x": np.append(normal(3, 99) * 2, [np.nan, np.inf, *xp]),
        "xp": xp,
        "fp": normal(40),
        "i": integers(9),
    }
    texts = [
        "interp(x, xp, fp)", "interp(x, xp, fp, left=-7, right=nan)",
        "interp(i, [-9, 0, 0, 30], [1, 2, 5, 3])",
        "interp(0.5, xp, fp)", "interp(x, xp, fp * 1j)", "interp(i, xp[:1], fp[:1])",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-12)

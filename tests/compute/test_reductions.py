import warnings

import numpy as np

from gpuflow.tensor import DTYPES
from tests.compute.harness import by_numpy, check, check_numpy, integers, normal
from tests.compute.oracle import specials


def test_sums_of_any_shape_along_any_axis(backend):
    """Whole numbers, so that any order gives the same sum."""
    shapes = [
        (5,),
        (9,),
        (300, 17),
        (3, 1000),
        (2, 8200),
        (700, 3),
        (40, 50, 6),
        (33, 129),
        (200_003,),
        (20_000, 5),
    ]
    arrays = {f"x{number}": integers(*shape, dtype=np.float32) for number, shape in enumerate(shapes)}
    texts = [f"{name}.sum({axis})" for name, x in arrays.items() for axis in range(x.ndim)]
    arrays["large"] = integers(2048, 512, low=-3, high=4, dtype=np.float32)
    texts += [
        "sum(large * large, axis=0)",
        "large.sum()",
        "large - large.max(axis=0)",
        "x6.sum((0, 2), keepdims=True)",
    ]
    check_numpy(
        backend, arrays, [*texts, "x6.sum(())", "x6[::-1, 1::3].T.sum(-2)", "x4 - x4.min(1)[:, None]"]
    )


def test_every_dtype(backend):
    random, arrays, texts = np.random.default_rng(1), {}, []
    for name in ("bool", "int8", "int64", "uint16", "uint64", "float16", "float64"):
        arrays[f"x_{name}"] = specials(DTYPES[name], random, 40 * 12).reshape(40, 12)
        functions = [
            "min",
            "max",
            "argmin",
            "argmax",
            "any",
            "all",
            *["sum", "cumsum"] * ("float" not in name),
        ]
        texts += [f"x_{name}.{it}(axis={number % 2})" for number, it in enumerate(functions)]
    check_numpy(backend, arrays, texts)


def test_the_place_of_an_extreme_is_the_first_of_its_ties_or_of_the_nans(backend):
    random = np.random.default_rng(2)
    arrays = {
        f"x_{it}": specials(DTYPES[it], random, 300).reshape(60, 5) for it in ("uint8", "int32", "uint32")
    }
    arrays["x"] = random.choice(np.float32([-0.0, 0, -np.inf, np.inf, np.nan, -np.nan, 1e-45]), (300, 3))
    check_numpy(backend, arrays, [f"{x}.{it}(1)" for x in arrays for it in ("argmin", "argmax")])


def test_many_short_sums(backend):
    arrays = {"a": integers(512, 16, dtype=np.float32), "b": integers(512, 16, seed=1, dtype=np.float32)}
    check_numpy(backend, arrays, ["argmin(((a[:, None] - b) ** 2).sum(2), 1)"])


def test_the_nearest_centre_of_many_points(backend):
    arrays = {"a": integers(2**18, 2, dtype=np.float32), "b": integers(20, 2, seed=1, dtype=np.float32)}
    check_numpy(backend, arrays, ["argmin(((a[:, None] - b) ** 2).sum(2), 1)"])


def test_means_and_spreads(backend):
    arrays = {
        "x": normal(30, 50) + 100,
        "c": normal(9, 70) + 1j * normal(9, 70, seed=1),
        "m": normal(30, 50) > -1,
    }
    texts = [
        "x.mean()", "mean(x, 0, keepdims=True)", "x.var(axis=1)", "std(x, ddof=1)", "x.mean(1, where=m)",
        "x.var(0, where=m)", "sum(x, where=m[0])", "c.sum(1)", "c.mean(0)", "c.std()", "x.sum(dtype=float64)",
        "x.max(axis=1, where=m, initial=101)", "any(x > 102, axis=0, where=m)", "np.max(x, 1)", "argmax(x)",
        "c.cumsum(1)", "x.argmin(axis=-1, keepdims=True)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, tolerance=2e-5)


def test_what_numpy_lacks_or_does_in_another_width(backend):
    arrays = {
        "x": normal(6, 50),
        "m": normal(6, 50, seed=1) > 0,
        "p": integers(70, 90, low=0, high=256, dtype=np.uint8),
    }
    arrays |= {"h": np.full(5000, 1.5, np.float16), "long": 30 * normal(2, 50_257)}
    x, m, p, _, long = arrays.values()

    def softmax(x, axis=-1):
        powers = np.exp(x - x.max(axis, keepdims=True))
        return powers / powers.sum(axis, keepdims=True)

    cases = {
        "softmax(x)": softmax(x),
        "softmax(x, axis=0)": softmax(x, 0),
        "softmax(long)": softmax(long),
        "softmax(x, where=m)": softmax(np.where(m, x, -np.inf)),
        "argmax(x, 1, where=m)": np.where(m, x, -np.inf).argmax(1),
        "cumsum(x, 1, where=m)": np.where(m, x, 0).cumsum(1),
        "p.mean()": np.float32(p.mean()),
        "p.std(0)": p.std(0).astype(np.float32),
        "h.sum()": np.float16(7500),
    }
    check(backend, arrays, cases, tolerance=1e-5)


def test_sums_of_more_than_a_cache_holds(backend):
    arrays = {"x": integers(2**23, low=-1, high=2, dtype=np.float32)}
    check_numpy(backend, arrays, ["sum(x * x)"])


def test_running_sums_of_any_length(backend):
    arrays = {f"x{length}": integers(3, length) for length in (1, 2, 7, 33, 4096, 5000)}
    texts = [f"cumsum({name}, axis=1)" for name in arrays]
    check_numpy(backend, arrays, [*texts, "x5000.cumsum()", "x33.cumsum(0, dtype=int8)", "x7[:0].cumsum(1)"])


def test_empty_axes(backend):
    arrays = {"e": normal(0, 4)}
    with warnings.catch_warnings(action="ignore"):
        cases = by_numpy(
            arrays, ["e.sum(0)", "e.sum(1)", "e.mean(0)", "e.any()", "e.all(0)", "e.max(1)", "e.var()"]
        )
    check(backend, arrays, cases)

import math

import numpy as np
import pytest

from gpuflow.errors import RunError
from gpuflow.tensor import DTYPES
from tests.compute.harness import (
    assert_same,
    check,
    check_numpy,
    check_statements,
    integers,
    normal,
    pipeline,
)
from tests.compute.oracle import specials

NUMBERS = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64"]


def test_the_last_write_through_an_index_array_wins(backend):
    arrays = {name: normal(50, 6, seed=at) for at, name in enumerate("abcdefgh")} | {
        "i": integers(3000), "j": integers(3000, low=-6, high=6, dtype=np.int8), "v": normal(3000, 6),
        "none": integers(0), "grid": integers(4, 5),
    }  # fmt: skip
    text = """
        a[i] = v
        b[i, j] = v[:, 0]
        c[:, j] = v[:, 1]
        d[i] += v
        e[[3, -1, 3], 1:] = v[:3, 1:]
        f[none] = 1
        f[grid, 2] = arange(5)
        g[i[:50]] = g[::-1]
        h[1:][i[:9] // 2, 0], h[[0, 1]] = 7, h[[1, 0]]
        i[abs(i)] = -i
    """
    check_statements(backend, arrays, text)


def test_a_window_at_an_offset_from_the_data_is_read_and_written(backend):
    arrays = {"x": normal(40), "m": normal(5, 40), "y": normal(8), "i": np.array(13, np.int32)}
    text = """
        y[...] = x[i : i + 8] + x[-i : 8 - i] + m[2, 2 * i - 8 : 2 * i]
        x[i + 1 : i + 9] = x[i : i + 8]
        m[:, i : i + 8 : 2] *= y[:4]
    """
    check_statements(backend, arrays, text)


@pytest.mark.parametrize("dtype", NUMBERS)
def test_at_takes_every_value_of_each_dtype(backend, dtype):
    random, dtype = np.random.default_rng(1), DTYPES[dtype]
    arrays = {name: specials(dtype, random, 40) for name in ("high", "low", "total")}
    arrays |= {"v": specials(dtype, random, 70), "i": integers(70, low=-40, high=40)}
    if dtype.kind == "f":  # whose sums are exact, in any order
        arrays |= {
            it: np.where(abs(arrays[it]) < np.inf, arrays[it].clip(-9, 9).round(), arrays[it])
            for it in ("v", "total")
        }
    text = "maximum.at(high, i, v)\nnp.minimum.at(low, i, v)\nadd.at(total, i, v)"
    check_statements(backend, arrays, text)


def test_at_takes_rows_pairs_and_parts(backend):
    arrays = {name: integers(30, 4, seed=at) for at, name in enumerate("abcde")} | {
        "i": integers(5000, low=-30, high=30), "j": integers(5000, low=0, high=4), "v": integers(5000, 4),
        "z": normal(30).astype(np.complex64), "none": integers(0), "many": np.zeros(100_000, np.int64),
    }  # fmt: skip
    text = """
        add.at(a, i, v)
        add.at(b, (i, j), 1)
        subtract.at(c[:, 1], i, v[:, 0])
        maximum.at(d, [1, 1, -2], v[:3])
        add.at(e, none, 5)
        add.at(e, 2, v[0])
        add.at(z, i, v[:, 0] * 1j + 2)
        add.at(many, i * j * 1111 % 100_000, v[:, 2])
    """
    check_statements(backend, arrays, text, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_of_floats_are_rounded_once_whatever_their_order_and_size(backend, dtype):
    scales = np.array([1e-30, 1, 1e25, 1e-42], dtype)
    places = integers(20_000, low=0, high=4)
    values = normal(20_000, dtype=dtype) * scales[places]
    exact = np.array([math.fsum(values[places == it]) for it in range(4)], dtype)
    work = pipeline({"i": places, "v": values}, [f"y = zeros(4, {values.dtype})", "add.at(y, i, v)"], ["y"])
    with work.compile(backend) as executor:
        one, other = (executor.run({"i": places[::it], "v": values[::it]})["y"] for it in (1, -1))
    assert one.tobytes() == other.tobytes()
    np.testing.assert_allclose(one, exact, 2 * np.finfo(dtype).eps)


def test_reduceat(backend):
    arrays = {
        "x": integers(5000), "m": integers(7, 40),
        "f": specials(DTYPES["float32"], np.random.default_rng(0), 40),
        "i": np.array([0, 3, 3, 20, 6, 39]), "far": np.array([0, 4000]), "none": integers(0),
    }  # fmt: skip
    texts = [
        "add.reduceat(x, i)", "add.reduceat(x, far)", "add.reduceat(m, i, 1)", "add.reduceat(m, [0, 2, 5])",
        "maximum.reduceat(f, i)", "minimum.reduceat(m, i, axis=-1)", "add.reduceat(x > 0, far)",
        "add.reduceat(x, none)", "add.reduceat(f, i)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-6)


def test_bincount(backend):
    arrays = {"i": integers(30_000, low=0, high=300), "w": normal(30_000), "none": integers(0)}
    texts = [
        "bincount(i, minlength=300)", "bincount(i, w, 310)", "bincount(i * i, minlength=90_000)",
        "bincount(none, minlength=3)", "bincount(i > 7, minlength=2)",
        "bincount(i, weights=i, minlength=300)",
        "bincount(i[w > 0], minlength=300)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-12)


def test_histogram_puts_values_on_edges_where_numpy_does(backend):
    x = np.concatenate([normal(9000), np.linspace(-1, 2, 31, dtype=np.float32)])
    arrays = {
        "x": x, "w": normal(len(x)), "bad": np.array([np.nan, np.inf, 0.5, 1], np.float32),
        "pixels": integers(40, 30, low=0, high=256, dtype=np.uint8), "flat": np.ones(5),
    }  # fmt: skip
    calls = [
        "x", "x, 30, (-1, 2)", "x, [-1, 0, 0, 0.25, 3]", "bad, 4, (0, 1)", "pixels, 256, (0, 256)",
        "pixels, 7",
        "flat, 3", "x.astype(float64), bins=30, range=(-1, 2)",
    ]  # fmt: skip
    check_numpy(backend, arrays, [f"histogram({it})[{part}]" for it in calls for part in (0, 1)])
    check_numpy(backend, arrays, ["histogram(x, 9, weights=w)[0]", "histogram(x, 9, density=True)[0]"], 1e-5)


def test_each_row_is_counted_by_itself(backend):
    i = integers(3, 500, low=0, high=9)
    cases = {
        "bincount(i, minlength=9)": [np.bincount(it, minlength=9) for it in i],
        "histogram(i, 4, axis=1)[0]": [np.histogram(it, 4)[0] for it in i],
    }
    check(backend, {"i": i}, cases)


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x[i] = 1", "the index 9 is outside axis 0"),
        ("add.at(x, -i - 1, 1)", "the index -10 is outside axis 0"),
        ("x[i[2] - 2 : i[2] + 1] = 0", "the 3 elements from 7 are outside axis 0"),
        ("x[:3] = add.reduceat(x, i)", "the index 9 is outside axis 0"),
        ("x[...] = bincount(i, minlength=9)", "bincount got 9, but minlength makes room for 0 to 8"),
        ("x[:2] = histogram(x / (9 - i[2]), 2)[0]", "the data is not finite"),
        ("x[:3] = interp(i, [0, 9, 10] - i * (i > 8), [1, 2, 3])", "the points xp must rise"),
    ],
)
def test_an_index_out_of_range_fails_only_its_item(backend, statement, message):
    good, bad = ({"x": normal(9), "i": np.array([0, 1, it])} for it in (5, 9))
    with pipeline(good, [statement], ["x"]).compile(backend) as executor:
        first = executor.run(good)
        with pytest.raises(RunError, match=message):
            executor.run(bad)
        assert_same(executor.run(good)["x"], first["x"])

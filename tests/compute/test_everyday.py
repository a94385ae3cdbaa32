"""NumPy's everyday functions, against NumPy."""

import random

import numpy as np
import pytest

from gpuflow.errors import GpuflowError
from gpuflow.tensor import DTYPES
from tests.compute.harness import assert_same, check, check_numpy, compute, integers, normal, pipeline, step
from tests.compute.oracle import specials
from tests.compute.test_counts import SEEDS
from tests.support import buffer, load

ARRAYS = {
    "x": normal(4, 5), "t": normal(2, 3, 4), "v": integers(7), "none": normal(0, 3), "m": normal(6) > 0,
    "s": np.array(2.5, np.float32), "i": integers(2, 3, low=-4, high=4),
    "c": normal(5) + 1j * normal(5, seed=1),
    "holes": np.float32([[1, np.nan, np.inf], [np.nan, np.nan, np.nan], [-np.inf, 2, 0], [3, 4, np.nan]]),
}  # fmt: skip


def test_arranging(backend):
    texts = [
        "ravel(t.T)", "x.flatten()", "none.ravel()", "s.ravel()", "squeeze(t[:1, :, None])",
        "t[:1, :1].squeeze(-2)", "squeeze(s)", "expand_dims(x, -1)", "expand_dims(x, (0, 2))",
        "expand_dims(s, 0)", "t.swapaxes(0, -1)", "moveaxis(t, 0, -1)", "moveaxis(t, (0, 1), (2, 0))",
        "flip(t)", "flip(t, (0, -1))", "flip(none, 0)", "flip(s)", "fftshift(x)", "np.fft.ifftshift(x, 1)",
        "ifftshift(v)", "fftshift(none)", "hstack([v, v.sum(), v[0]])", "hstack([x, x[:, :2]])",
        "vstack([x, x[0]])", "vstack([s, s])", "tile(v, 3)", "tile(x, (2, 1, 3))", "tile(t, 2)", "tile(x, 0)",
        "tile(none, (2, 2))", "tile(s, 2)", "repeat(x, 3)", "t.repeat(2, axis=1)", "repeat(v, 0)",
        "repeat(s, 2)", "take(x, i)", "t.take(i, axis=-1)", "take(x, [0, -1], 1)", "take(x, 2, 0)", "diag(v)",
        "diag(m, -2)", "diag(c, 3)", "diag(x)", "diag(x, 2)", "diag(x, -3)", "diag(x, 9)", "diag(v[:0], 2)",
        "stack(unravel_index(abs(i) * 5, t.shape))", "x[unravel_index(argmax(x), x.shape)]",
        "t.reshape(prod(t.shape[:2]), -1)",
    ]  # fmt: skip
    check_numpy(backend, ARRAYS, texts)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_arrangements_of_every_dtype(backend, seed):
    chooser, numbers, arrays, texts = random.Random(seed), np.random.default_rng(seed), {}, []
    for name, dtype in DTYPES.items():
        shape = chooser.choices([0, 1, 1, 2, 3, 3, 5, 5], k=3)
        arrays[text := f"x_{name}"] = specials(dtype, numbers, np.prod(shape)).reshape(shape)
        for _ in range(4):
            one, other, few = chooser.randint(-2, 1), chooser.randint(-2, 1), chooser.randint(1, 3)
            texts.append(text := chooser.choice([
                f"flip({text}, {one})", f"swapaxes({text}, {one}, {other})", f"tile({text}, ({few}, 2))",
                f"moveaxis({text}, {one}, {other})", f"repeat({text}, {few}, {one})", f"fftshift({text})",
                f"ifftshift({text}, {one})", f"expand_dims({text}, {one})", f"diag(ravel({text}), {one})",
                f"hstack([{text}, zeros_like({text})])", f"vstack([ones_like({text}), {text}])",
            ][: 11 if "diag" not in text else 8]))  # fmt: skip
    check_numpy(backend, arrays, texts)


def test_making(backend):
    texts = [
        "array([s, s * 2])", "array([[v[0], v[1]], [v[2], v[3]]])", "array([1, 2.5])", "array([1, 2], uint8)",
        "array(x, int32)", "array([s, 1], float64)", "full((2, 3), 7)", "full(3, 0.1)", "full((2, 5), x[0])",
        "full(2, 1.5, float16)", "full(0, True)", "zeros_like(v)", "ones_like(c)", "zeros_like(x, bool)",
        "full_like(v, 2.7)", "eye(3)", "eye(2, 4, 1, dtype=int8)", "eye(3, k=-2)", "eye(0)",
        "linspace(0, 1, 7)", "linspace(2, -3, 4, endpoint=False)", "linspace(0, 1)", "linspace(3, 5, 1)",
        "linspace(3, 5, 0)", "linspace(-7, 7, 5, dtype=int32)", "linspace([0, 1], 4.5, 3)",
        "linspace(v[0], v[1], 6)", "hanning(8)", "hamming(7)", "hanning(1)", "hamming(0)", "fftfreq(8, 0.1)",
        "fftfreq(5)", "rfftfreq(9, d=1 / 48000)", "meshgrid(v, c)[0]", "meshgrid(v, c, m)[1]",
        "meshgrid(v, c, m, indexing='ij')[2]", "meshgrid(v)[0]", "meshgrid(v, c, sparse=True)[1]",
        "np.e ** 2 + e",
    ]  # fmt: skip
    check_numpy(backend, ARRAYS, texts, 1e-14)


def test_formulas(backend):
    texts = [
        "sinc(x)", "sinc(holes)", "sinc(c)", "sinc(0)", "rint(x * 3)", "rint(v)", "power(v, 3)",
        "power(abs(x), s)", "isinf(c / 0)", "nan_to_num(holes)", "nan_to_num(holes, nan=-1, posinf=9)",
        "nan_to_num(v)", "nan_to_num(c * holes[1, 0])", "isclose(x, x + 1e-6)", "isclose(holes, holes)",
        "isclose(holes, -holes, equal_nan=True)", "isclose(v.astype(uint8), 3, atol=20)",
        "allclose(x, x * 1.000001)", "allclose(x, x * 1.01)", "allclose(none, 1)", "count_nonzero(holes, 1)",
        "count_nonzero(i)", "nansum(holes, 1)", "nanmean(holes, axis=1, keepdims=True)", "nanmean(v)",
        "nansum(m)", "prod(x)", "x.prod(0)", "prod(v)", "prod(c)", "prod(m)", "prod(none, 0)",
        "prod(x, 1, where=x > 0)", "prod(1 + arange(70000) % 2 * 1e-5)", "prod(arange(1, 100, 2))",
        "dot(v, v)", "dot(s, x)", "dot(v[0], v)", "x[:, :4].dot(t[0, 0])", "dot(i, t[0].astype(int32))",
        "dot(t[0, :, :3], t)", "dot(t[..., :3], t)", "dot(t[0, 0, :3], t)", "matmul(t, x[:, :2])",
        "outer(x[:2], c)", "cross(t[0].T, t[1, :, 0])", "cross(i, i[::-1])", "cross(t[0], t[1], axis=0)",
        "linalg.norm(t)", "np.linalg.norm(v)", "linalg.norm(c)", "linalg.norm(t, 'fro', (0, 2), True)",
        "linalg.norm(none, inf, 0)",
        "prod(1 + c.astype(complex128)[:, None] * arange(5000) * 1e-8, 1)",
        "prod(tile(m, (900, 1)).astype(int8) * 2 - 1, 0)",
        *(f"linalg.norm(x, {it}, axis=1)" for it in (None, 0, 1, 2, 3, 0.5, -2, "inf", "-inf")),
    ]  # fmt: skip
    with pytest.warns(RuntimeWarning, match="empty slice"):
        check_numpy(backend, ARRAYS, texts, 1e-5)


def test_made_floats_take_the_width_of_an_array_and_narrow_ones_stay_finite(backend):
    x, h = normal(8), np.float16([300, -300, 2])
    cases = {
        "x * hanning(8) + linspace(0, 1, 8)": np.float32(x * np.hanning(8) + np.linspace(0, 1, 8)),
        "x * eye(8) + full(8, 0.5)": np.float32(x * np.eye(8) + 0.5),
        "nan_to_num(h * 300)": np.float16([65504, -65504, 600]),
    }
    check(backend, {"x": x, "h": h}, cases, 1e-6)


def test_unpacking_reads_all_before_it_writes(backend):
    pos = normal(5, 3)
    got = compute(backend, {"pos": pos}, ["x, y, z = pos.T", "p = pos + 0", "p[1], p[0] = p[:2]"], "xyzp")
    assert_same(np.stack([got[it] for it in "xyz"]), pos.T)
    assert_same(got["p"], pos[[1, 0, 2, 3, 4]])


@pytest.mark.parametrize("text", ["unravel_index(i, (2, 3))[0]", "take(arange(6), i)"])
def test_an_index_out_of_range_fails_its_item(backend, text):
    with pipeline({"i": np.array(0)}, [f"y = {text}"], "y").compile(backend) as executor:
        assert executor.run({"i": np.array(5)})["y"] in (1, 5)
        with pytest.raises(GpuflowError, match="the index 6 is outside"):
            executor.run({"i": np.array(6)})


def test_samples_keep_to_their_rows(backend):
    text = "a, b, c = x.T\nlength = linalg.norm(x, axis=1, keepdims=True)\n"
    text += "y = cross(x, flip(x, 1)) * length + outer(a * c, ones(3))"
    rows, nodes = normal(6, 3), [buffer("x", (4, 3), "float32")]
    with load(*nodes, step("f", text), inputs=["x"], outputs=["y"], batch=True).compile(backend) as executor:
        got = np.stack([it["y"] for it in executor.stream({"x": row} for row in rows)])
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    assert_same(got, np.cross(rows, rows[:, ::-1]) * lengths + rows[:, :1] * rows[:, 2:], tolerance=1e-5)
    with pytest.raises(GpuflowError, match="across_samples"):
        load(*nodes, step("f", "y = flip(x)"), inputs=["x"], outputs=["y"], batch=True)


def test_a_name_e_that_is_read_before_it_is_set_is_not_taken_for_the_constant():
    def loaded(text):
        loop = {"repeat": 2, "nodes": [step("f", text)]}
        return load(buffer("x", (), "float32"), step("start", "y = x * 0"), loop, inputs=["x"], outputs=["y"])

    with pytest.raises(GpuflowError, match="'e' is read above") as caught:
        loaded("y += e\ne = x + 1")
    assert caught.value.location
    with loaded("y += np.e\ne = x + 1\ny += e").compile("cpu") as executor:
        assert executor.run({"x": np.float32(1)})["y"] == pytest.approx(2 * np.e + 4)

import numpy as np
import pytest
from scipy import ndimage, signal

from tests.compute.harness import check, check_numpy, integers, normal

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]


def test_sliding_windows_and_differences(backend):
    arrays = {"x": normal(9, 30), "i": integers(30, dtype=np.uint8), "none": normal(0)}
    texts = [
        "sliding_window_view(x, (2, 3))", "sliding_window_view(x, 4, axis=1)[:, ::2].max(-1)",
        "sliding_window_view(i, 30)", "diff(x)", "diff(x, 3, 0)", "diff(i)", "diff(x > 0)", "diff(none)",
        "diff(x, prepend=x[:, :1], append=x[:, :2])", "diff(i.astype(int64), prepend=0)", "diff(x, 0)",
        "diff(x, 12, 0)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts)


def test_running_products_and_extremes(backend):
    arrays = {"x": normal(3, 5000), "i": integers(7, 9, low=-3, high=4, dtype=np.int8), "none": normal(0)}
    arrays["x"][1, 3000] = np.nan
    texts = [
        "maximum.accumulate(x, 1)", "minimum.accumulate(x)", "maximum.accumulate(-abs(x[0]))",
        "cumprod(i, 1)",
        "i.cumprod()", "cumprod(1 + x / 100, -1)", "add.accumulate(i)", "maximum.accumulate(i > 0)",
        "cumprod(none)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-4)


def test_unwrap(backend):
    phase = np.angle(np.exp(1j * np.cumsum(normal(2, 6000, dtype=float) * 0.7 + 0.3, 1)))
    arrays = {"p": phase, "i": integers(40, low=0, high=8, dtype=np.int64), "one": normal(1)}
    texts = [
        "unwrap(p)", "unwrap(p[:, :50].T, axis=0)", "unwrap(p * 57, period=360)", "unwrap(p, 5)",
        "unwrap(one)",
        "unwrap(i, period=8)", "unwrap(i, period=5)", "unwrap(i)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-10)


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_convolve_and_correlate(backend, name):
    arrays = {"x": normal(300), "long": normal(17_000), "taps": normal(40), "i": integers(25)}
    arrays["z"] = (normal(6) + 1j * normal(6, seed=1)).astype(np.complex64)
    pairs = ["x, taps", "long, taps", "x, z", "z, x", "i, i[:4]", "i[:3], i", "x[:1], x[:1]"]
    texts = [f"{name}({it}, '{mode}')" for it in pairs for mode in ("full", "same", "valid")]
    check_numpy(backend, arrays, [*texts, f"{name}(x, taps)"], 2e-5)


@pytest.mark.parametrize("mode", MODES)
def test_image_filters_at_their_edges(backend, mode):
    arrays = {"x": normal(21, 34), "w": normal(3, 4), "tiny": normal(2, 3), "stack": normal(3, 9, 10)}
    calls = [
        "convolve(x, w", "convolve(tiny, x[:3, :5]", "convolve(stack, w, axes=(1, 2)",
        "gaussian_filter(x, 1.5",
        "gaussian_filter(tiny, 2", "gaussian_filter(stack, (0, 1, 9)",
        "gaussian_filter(x, 1, (1, 2), truncate=3",
        "median_filter(x, 3", "median_filter(x, (2, 5)", "median_filter(stack, 3, axes=(0, 2)",
    ]  # fmt: skip
    check_numpy(backend, arrays, [f"ndimage.{it}, mode='{mode}', cval=1.5)" for it in calls], 1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float64])
def test_image_filters_keep_the_dtype(backend, dtype):
    arrays = {"x": integers(30, 41, low=0, high=200, dtype=dtype), "flat": np.full((9, 9), 200, dtype)}
    texts = [
        "ndimage.gaussian_filter(x, 2)", "ndimage.gaussian_filter(flat, 1.3)", "ndimage.median_filter(x, 5)",
        "ndimage.median_filter(x, 13)", "ndimage.convolve(x, [[0.25, 0, 0.5]])",
        "ndimage.median_filter(x > 99, 3)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-12)


def test_nan_spreads_through_a_median_and_not_through_a_weight_of_zero(backend):
    x = normal(8, 9)
    x[4, 4] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, 1, "symmetric"), (3, 3))
    cases = {
        "ndimage.median_filter(x, 3)": np.median(windows, (2, 3)),
        "ndimage.convolve(x, [[1, 0, 0]])": ndimage.convolve(x, [[1, 0, 0]]),
    }
    check(backend, {"x": x}, cases)


def test_lfilter(backend):
    b, a = signal.butter(6, 0.2)
    arrays = {
        "x": normal(3, 5000, dtype=float),
        "b": b,
        "a": a,
        "zi": normal(3, 2, dtype=float),
        "i": integers(99),
    }
    calls = [
        "[0.1], [1, -0.9], x", "[1, 2, 1], [2, -1.2, 0.5], x", "b, a, x", "b, 2, x", "b, a, x[:, :50].T, 0",
        "[1.0], [1, -1], i", "[1j], [1, -0.5j], x[0]", "[1, 2], [1, 0.5], x[0, :1]",
    ]  # fmt: skip
    texts = [f"signal.lfilter({it})" for it in calls]
    texts += [
        f"signal.lfilter([1, 2, 1], {it}, x, zi=zi)[{at}]" for it in ("[1, -0.9]", "1") for at in (0, 1)
    ]
    check_numpy(backend, arrays, texts, 1e-9)


def test_lfilter_keeps_float32_and_its_digits(backend):
    x = normal(20_000)
    expected = signal.lfilter([0.001], [1, -0.999], x).astype(np.float32)
    check(backend, {"x": x}, {"signal.lfilter([0.001], [1, -0.999], x)": expected}, 1e-7)

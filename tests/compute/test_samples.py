"""Sorting, filters and scatters take each sample's real part, whatever shares its batch."""

import numpy as np
import pytest

from gpuflow.errors import RunError, SpecError
from tests.compute.harness import NUMPY, assert_same, integers, step
from tests.support import buffer, load

#: For an array of samples, and for one where that differs.
ALONG = {
    "sort(x)": None, "argsort(x)": "argsort(x, kind='stable')", "diff(x)": None, "diff(x, append=1.5)": None,
    "cumprod(1 + x / 999, -1)": None, "maximum.accumulate(x, -1)": None, "unwrap(x)": None,
    "convolve(x, [1, 2, 4.0])": None, "correlate(x, [1, 2, 4.0], 'same')": None,
    "sliding_window_view(x, 3, axis=-1).sum(-1)": None, "signal.lfilter([1, 2], [1, -0.5], x)": None,
    "signal.lfilter([1, 2], [1.0], x)": None, "signal.lfilter([1], [1, -0.5, 0.1, 0.1], x)": None,
    "ndimage.gaussian_filter(x, 2, axes=-1)": None, "ndimage.median_filter(x, 5, mode='wrap', axes=-1)": None,
    "ndimage.convolve(x, [1, 2, 3, 4], mode='mirror', axes=-1)": None,
    "bincount(x.astype(int32) + 50, minlength=100)": None, "bincount(x.astype(int32) + 50, x, 100)": None,
    "histogram(x, 7, axis=-1)[0]": "histogram(x, 7)[0]", "median(x, -1, keepdims=True)": None,
    "percentile(x, 30, -1, keepdims=True)": None, "searchsorted(sort(x), [-9.0, 0, 99])": None,
    "searchsorted([-9.0, 0], x)": None, "interp(x, [-9, 20], [1, 5])": None,
    "interp([0.5, 3, 1e6], cumsum(abs(x) + 1, -1), x)": None, "add.reduceat(x, [0, 2], -1)": None,
}  # fmt: skip


@pytest.mark.parametrize(("batch", "length"), [(False, 40), (True, 40), (True, 4500)])
def test_each_function_takes_the_real_part(backend, batch, length):
    lead = [3] * batch
    lines = [
        f"a{at} = {text}\ny{at} = sum((a{at} + 1) * sqrt(1 + arange(a{at}.shape[-1])), -1, float64)"
        for at, text in enumerate(ALONG)
    ]
    nodes = buffer("n", lead, "int32"), buffer("x", [*lead, length], "float64", count="n")
    names = [f"y{at}" for at in range(len(ALONG))]
    pipeline = load(*nodes, step("work", "\n".join(lines)), inputs=["x"], outputs=names, batch=batch)
    samples = [integers(it, dtype=float) for it in (length, 5, length // 2 + 1, 9)]
    with pipeline.compile(backend) as executor:
        for x, result in zip(samples, executor.stream({"x": it} for it in samples), strict=True):
            for name, (text, own) in zip(names, ALONG.items(), strict=True):
                value = eval(own or text, NUMPY | {"x": x}) + 1
                assert_same(result[name], value @ np.sqrt(1 + np.arange(len(value))), text, 1e-9)


def batched(text):
    nodes = buffer("x", (4, 70), "float32"), buffer("i", (4, 70), "int32"), step("work", text)
    return load(*nodes, inputs=["x", "i"], outputs=["y"], batch=True)


def test_a_sample_is_scattered_into_its_own_row_and_fails_alone(backend):
    text = "rows = arange(4)[:, None]; y = x.copy(); y[rows, i] = x; add.at(y, (rows, i), x); y[y > 9] = 9"
    items = [{"x": integers(70, seed=it, dtype=np.float32), "i": integers(70, seed=it)} for it in range(7)]
    items[2]["i"][5] = 70
    with batched(text).compile(backend) as executor:
        results = list(executor.stream(items, errors="return"))
    assert isinstance(results.pop(2), RunError) and items.pop(2)
    for item, result in zip(items, results, strict=True):
        (y := item["x"].copy())[item["i"]] = item["x"]
        np.add.at(y, item["i"], item["x"])
        assert_same(result["y"], np.minimum(y, 9))


@pytest.mark.parametrize(
    "text",
    [
        "y = sort(x, 0)", "y = x - median(x)", "y = x + bincount(i.ravel(), minlength=70)",
        "y = x + histogram(x, 70)[0]", "y = ndimage.gaussian_filter(x, 1)", "y = ndimage.median_filter(x, 3)",
        "y = x - x[x > 0].mean()", "y = x.copy(); y[i[:, 0]] = x", "y = zeros_like(x); add.at(y, i[:, 0], x)",
        "y = zeros_like(x); y[i[:, 0], 0] = 1", "y = zeros_like(i); add.at(y, i[:, 0], 1)",
        "y = signal.lfilter([1], [1, -0.5], x, 0)", "y = diff(x, axis=0, prepend=0)",
        "y = zeros_like(x); y[[1, 2, 3, 0]] = x", "y = x + searchsorted(sort(x[0]), x)",
    ],
)  # fmt: skip
def test_what_would_mix_samples_is_refused(text):
    with pytest.raises(SpecError, match="mixes the samples of a batch"):
        batched(text)

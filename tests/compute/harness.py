"""Runs many statements in one pipeline, since each pipeline costs a second to compile."""

import numpy as np
from scipy import ndimage, signal

from gpuflow.tensor import DTYPES
from tests.support import buffer, load

NUMPY = {
    **vars(np), **vars(np.fft), **DTYPES, "np": np, "ndimage": ndimage, "signal": signal,
    "sliding_window_view": np.lib.stride_tricks.sliding_window_view,
}  # fmt: skip


def step(name, text):
    return {"compute": name, "do": text}


def pipeline(arrays, statements, outputs, nodes=(), **top):
    buffers = [buffer(name, data.shape, data.dtype.name) for name, data in arrays.items()]
    work = {"compute": "work", "do": "\n".join(statements)}
    return load(*buffers, *nodes, work, inputs=list(arrays), outputs=list(outputs), **top)


def compute(backend, arrays, statements, outputs, settings=None, **top):
    with pipeline(arrays, statements, outputs, **top).compile(backend, **(settings or {})) as executor:
        return executor.run(arrays)


def plain(data):
    """In a type that NumPy can compare."""
    return data.astype(np.float32) if "float" in data.dtype.name and data.itemsize < 4 else data


def assert_same(got, expected, about="", tolerance=0.0):
    expected = np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), about
    if tolerance:
        np.testing.assert_allclose(plain(got), plain(expected), tolerance, tolerance, err_msg=about)
    else:
        np.testing.assert_array_equal(plain(got), plain(expected), about)


def check(backend, arrays, cases, tolerance=0.0, **top):
    """``cases`` has the value of each expression."""
    names = [f"out{number}" for number in range(len(cases))]
    statements = [f"{name} = {text}" for name, text in zip(names, cases, strict=True)]
    results = compute(backend, arrays, statements, names, **top)
    for name, (text, expected) in zip(names, cases.items(), strict=True):
        assert_same(results[name], expected, text, tolerance)


def by_numpy(arrays, texts):
    """For expressions that mean just what they mean to NumPy."""
    names = NUMPY | arrays
    with np.errstate(all="ignore"):
        return {text: eval(text, names) for text in texts}


def check_numpy(backend, arrays, texts, tolerance=0.0):
    check(backend, arrays, by_numpy(arrays, texts), tolerance)


def check_statements(backend, arrays, text, tolerance=0.0):
    """Every array is afterwards what the same lines make of it in NumPy."""
    lines, expected = (
        [it.strip() for it in text.strip().splitlines()],
        {k: v.copy() for k, v in arrays.items()},
    )
    results = compute(backend, arrays, lines, arrays, {"shuffle": 1} if backend == "cpu" else {})
    with np.errstate(all="ignore"):
        exec("\n".join(lines), dict(NUMPY), expected)
    for name in arrays:
        assert_same(results[name], expected[name], f"{name} of {text}", tolerance)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*shape, low=-50, high=50, seed=0, dtype=np.int32):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)

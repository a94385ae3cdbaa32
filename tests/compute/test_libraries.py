import sys

import numpy as np
import pytest

from gpuflow import ops
from gpuflow.engines import libraries
from gpuflow.engines.math import routines
from gpuflow.errors import UsageError
from tests.compute.harness import assert_same, check, check_numpy, integers, normal, pipeline, step
from tests.support import buffer, load, run


@pytest.fixture(autouse=True)
def math_extra(request):
    if request.node.get_closest_marker("gpu") and not libraries.installed("nvmath"):
        pytest.skip("needs the math extra")


def test_a_weak_float_and_a_count_pass_through_the_libraries(backend):
    nodes = buffer("n", (), "int32"), buffer("i", (5, 8), "int32", count="n")
    text = "a = mean(abs(rfft(i + 1)), 0)\nb = mean((i / 7 + 1) @ (arange(16).reshape(8, 2) / 3), 0)"
    i = integers(3, 8, high=2**30)
    results = run(backend, *nodes, step("f", text), given={"i": i}, inputs=["i"], outputs=["a", "b"])
    assert_same(results["a"], abs(np.fft.rfft(i + 1)).mean(0), tolerance=1e-12)
    assert_same(results["b"], ((i / 7 + 1) @ (np.arange(16).reshape(8, 2) / 3)).mean(0), tolerance=1e-12)


def test_products(backend):
    arrays = {
        "a": normal(3, 20, 16),
        "b": normal(16, 12),
        "v": normal(16),
        "d": normal(12, 16, dtype=np.float64),
    }
    arrays |= {"i": integers(7, 16), "c": normal(16, 16) + 1j * normal(16, 16, seed=1)}
    texts = [
        "a @ b", "a[0] @ b", "a @ a.transpose(0, 2, 1)", "b.T @ a[1].T", "a @ v", "v @ b", "v @ v", "d @ d.T",
        "d @ b", "a[:, None] @ a.transpose(0, 2, 1)", "b.T @ a.transpose(0, 2, 1)", "c @ c", "c.T @ b",
        "i @ i.T", "(i > 0) @ (i < 0).T", "a[..., :3] @ b[:3]", "a[:, :0] @ b", "a[..., :0] @ b[:0]",
        "(a * 2)[:, 1:] @ b[:, ::2] + 1",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, tolerance=2e-5)


def test_narrow_matrices_are_read_as_stored_and_added_in_float32(backend):
    a, b = normal(8, 4096, dtype=np.float16), normal(6, 4096, dtype=np.float16)
    exact = a.astype(np.float32) @ b.T.astype(np.float32)
    check(
        backend,
        {"a": a, "b": b},
        {"a @ b.T": exact.astype(np.float16), "(a / 3) @ b.T": (exact / 3).astype(np.float16)},
        1e-3,
    )
    (product,) = pipeline({"a": a, "b": b}, ["y = (a @ b.T).astype(float32)"], ["y"]).program.find(
        ops.Library
    )
    assert [region.buffer.name for region in product.arrays[:2]] == ["a", "b"]


def test_transforms(backend):
    arrays = {
        "x": normal(3, 10, 16),
        "c": normal(6, 9) + 1j * normal(6, 9, seed=1),
        "d": normal(15, dtype=np.float64),
    }
    texts = [
        *(f"{name}(c)" for name in ("fft", "ifft", "irfft", "fft2", "ifft2", "irfft2")),
        "rfft(x)", "rfft2(x)", "fft(x, axis=0)", "np.fft.rfft(d, 32)", "ifft(d, n=7, norm='ortho')",
        "irfft(c, 17)", "irfft(c, n=5, axis=0, norm='forward')", "fft2(x, s=(4, 20), axes=(1, 0))",
        "irfft2(rfft2(x), x.shape[1:])", "fft(x[..., :1])", "rfft(x[:0])", "irfft(c, 1)", "c",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, tolerance=3e-5)
    i = integers(4, 8, dtype=np.int8)
    check(backend, {"i": i}, {"rfft(i)": np.fft.rfft(i).astype(np.complex64)}, 1e-4)


def test_they_run_inside_a_repeat_and_inside_the_graph(backend):
    x, m = normal(8, 16), normal(16, 16) / 4
    body = {"compute": "turn", "do": "x = irfft(rfft(x @ m) * 0.5)"}
    nodes = buffer("x", x.shape, "float32"), buffer("m", m.shape, "float32"), {"repeat": 3, "nodes": [body]}
    with load(*nodes, inputs=["x", "m"], outputs=["x"]).compile(backend) as executor:
        assert [segment.graph for segment in executor.plan.schedule.segments] == [True]
        assert "graph loop" in [step.method.name for step in executor.plan.schedule.steps]
        for result in executor.stream([{"x": x, "m": m}] * 5):
            assert_same(result["x"], x @ m @ m @ m / 8, tolerance=1e-4)


def test_a_missing_extra_gives_its_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath", None)
    with pytest.raises(UsageError, match=r"cuFFT needs nvmath.*pip install 'gpuflow\[math(-cu12)?\]'"):
        routines.bind(routines.Transform((8,), False), [], device=0, stream=0)

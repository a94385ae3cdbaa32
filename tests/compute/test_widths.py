"""Floats that only integers and plain numbers have made keep their digits until they meet a narrower one."""

import numpy as np
import pytest

from gpuflow.errors import SpecError
from tests.compute.harness import assert_same, by_numpy, check, integers, normal, pipeline, step
from tests.support import buffer, load, need_engine, run, write

SECONDS = np.int64([1_800_000_001, 1_800_000_059, 1_800_003_601, 7])
SCALE = """__global__ void scale(const float* x, float* y) { y[threadIdx.x] += 2 * x[threadIdx.x]; }
__global__ void exact(const double* x, double* y) { y[threadIdx.x] = x[threadIdx.x]; }
__global__ void raw(const void* x) {}
__constant__ float table[4];
__global__ void look(float* y) { y[threadIdx.x] = 2 * table[threadIdx.x]; }
"""
SAMPLE = "__global__ void sample(cudaTextureObject_t x, float* y) { *y = tex1D<float>(x, 1); }"


def kernel(function, *args, **keys):
    return {"kernel": function, "code": SCALE, "grid": 1, "block": 4, "args": list(args), **keys}


def minutes(backend, *nodes, outputs, **top):
    nodes = buffer("t", (4,), "int64"), step("first", "m = t / 60"), *nodes
    return run(backend, *nodes, given={"t": SECONDS}, inputs=["t"], outputs=outputs.split(), **top)


def test_wide_integers_give_float64(backend):
    arrays = {"t": SECONDS, "i": integers(4, high=2**31 - 1), "c": np.array([True, False, True, True])}
    texts = [
        "t / 60", "t / i", "i * 0.1", "sqrt(t)", "mean(t)", "var(i)", "std(t)", "where(c, 0.1, 0.3)",
        "c * 0.1", "0.1 - c", "c / 3", "round(t / 60, 2)", "floor(t / 60) * 60", "arange(0, 1, 0.3)",
        "cumsum(i / 7)", "abs(exp(1j * i) * t)", "(i / 7) @ (t / 9)", "pad(t / 7, 1)", "stack([t / 7, i])",
        "max(t / 7, initial=0)", "t / c.astype(uint8).sum().astype(uint8)",
        "where(c, t, 0.5)", "t + 0.5 > t",
    ]  # fmt: skip
    check(backend, arrays, by_numpy(arrays, texts), tolerance=1e-13)


def test_they_give_way_to_any_narrower_array(backend):
    arrays = {"t": SECONDS, "x": normal(4), "h": normal(4, dtype=np.float16), "p": np.uint8([1, 2, 200, 255])}
    t, x, h, p = arrays.values()
    cases = {
        "x * (t / 60)": x * np.float32(t / 60),
        "x * abs(sqrt(t * 1j))": x * np.float32(abs(np.sqrt(t * 1j))),
        "x - pad(t / 60, 1).max(initial=0)": x - np.float32(t.max() / 60),
        "h * where(x > 0, 0.1, 0.3)": np.float16(h * np.float32(np.where(x > 0, 0.1, 0.3))),
        "p * (t / t[0])": p * np.float32(t / t[0]),
        "p / t": np.float32(p) / np.float32(t),
        "mean(p)": np.float32(p.mean()),
        "x * (t / 60).astype((t / 60).dtype)": x * (t / 60),
    }
    check(backend, arrays, cases, tolerance=1e-6)


def test_a_mixer_keeps_its_phase_through_names_and_nodes(backend):
    n = 300_000
    nodes = step("phase", f"angles = -2 * pi * 0.23 * arange({n})"), step("mix", "y = x * exp(1j * angles)")
    given = {"x": np.ones(n, np.complex64)}
    y = run(backend, buffer("x", (n,), "complex64"), *nodes, given=given, inputs=["x"], outputs=["y"])["y"]
    assert_same(y, np.complex64(np.exp(-2j * np.pi * 0.23 * np.arange(n))), tolerance=1e-6)


def test_pixels_and_float32_need_no_float64():
    arrays = {"p": integers(2, 9, 9, 3, dtype=np.uint8), "size": integers(2, 2), "boxes": normal(2, 3, 4)}
    lines = [
        "a = resize(p, (4, 5), 'letterbox', size=size) / 255 - [0.4, 0.5, 0.6]",
        "a *= where(p[:, :4, :5] > 9, 0.1, 0.3)",
        "b = crop(p, unfit(boxes, size, (4, 5), 'crop'), (2, 2))",
        "b += resize(p, (2, 2), antialias=False)[:, None]",
        "c = p * ((p > 3) * 0.1) / size[0, 0] + p / size[0, 1]",
    ]
    kernels = [op.module.ptx for op in pipeline(arrays, lines, "abc").program.ops if hasattr(op, "module")]
    assert kernels and not any(".f64" in ptx for ptx in kernels)


def test_an_update_in_place_keeps_its_digits(backend):
    nodes = step("more", "m += float32([0.5])\nm[0] = 2\nnarrow = m * ones(4)\nkept = zeros(4)\nkept += m")
    result = minutes(backend, nodes, outputs="m narrow kept")
    assert_same(result["m"], np.array([2, *(SECONDS[1:] / 60 + 0.5)]))
    assert_same(result["narrow"], np.float32(result["m"]))
    assert_same(result["kept"], np.float32(result["m"]))


def test_a_float64_that_is_written_into_one_makes_it_chosen(backend):
    result = minutes(backend, step("more", "m[0] = float64(0.1)\ny = m * ones(4)"), outputs="y")
    assert_same(result["y"], np.array([0.1, *SECONDS[1:] / 60]))


@pytest.mark.parametrize("writer", [{"copy": "c", "from": "d", "to": "m"}, kernel("exact", "d", "m")])
def test_so_does_one_that_another_node_writes(backend, writer):
    nodes = step("exact_one", "d = float64(ones(4)) + 1e-9"), writer, step("more", "y = m - ones(4)")
    assert_same(minutes(backend, *nodes, outputs="y")["y"], np.full(4, 1 + 1e-9) - 1)


def test_a_kernel_or_a_copy_gets_the_width_that_it_takes(backend):
    nodes = [
        *(buffer(name, (4,), "float32", init=0) for name in ("y", "copied", "looked")),
        buffer("z", (4,), "float64"),
        step("other", "w = arange(8) / 4"),
        kernel("scale", "m", "y"),
        kernel("exact", "m", "z"),
        kernel("look", "looked", symbols={"table": "m"}),
        {"copy": "out", "from": "m", "to": "copied"},
        kernel("scale", "m", "w[4:]", reads=["m"], writes=["w"]) | {"kernel": "again", "function": "scale"},
    ]
    result, rounded = minutes(backend, *nodes, outputs="m y z copied looked w"), np.float32(SECONDS / 60)
    for name, expected in {
        "m": SECONDS / 60,
        "z": SECONDS / 60,
        "y": 2 * rounded,
        "looked": 2 * rounded,
        "copied": rounded,
    }.items():
        assert_same(result[name], expected, name)
    assert_same(result["w"], np.append(np.arange(4) / 4, np.float32(np.arange(4, 8) / 4) + 2 * rounded))


@pytest.mark.gpu
def test_a_texture_gets_float32():
    sample = kernel("sample", {"texture": "m"}, "y", code=SAMPLE, block=1)
    assert minutes("cuda", buffer("y", (), "float32"), sample, outputs="y")["y"] == np.float32(
        SECONDS[1] / 60
    )


def test_a_model_gets_the_width_that_it_takes(backend, tmp_path):
    need_engine(backend, "onnxruntime")
    import onnx.parser

    text = '<ir_version: 9, opset_import: ["": 17]> g (float[4] x) => (float[4] y) { y = Neg(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    model = {
        "infer": "f",
        "model": str(tmp_path / "m.onnx"),
        "engine": "onnxruntime",
        "inputs": ["m"],
        "outputs": ["y"],
    }
    again = model | {"infer": "g", "inputs": ["y"], "outputs": ["w"]}
    result = minutes(backend, model, step("weak", "w = m * 0"), again, outputs="m y w")
    assert_same(result["w"], np.float64(np.float32(SECONDS / 60)))
    assert_same(result["m"], SECONDS / 60)
    assert_same(result["y"], -np.float32(SECONDS / 60))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_used_pipeline_gets_the_width_that_it_takes_and_hands_one_back(backend, dtype, tmp_path):
    nodes = [buffer("x", (4,), dtype), step("f", "y = x * ones(4)\na = arange(4) / 3\nb = a.copy()")]
    path = write(tmp_path, {"version": 1, "inputs": ["x"], "outputs": ["y", "a", "b"], "nodes": nodes})
    use = {"use": "u", "pipeline": str(path), "inputs": ["m"], "outputs": ["y", "a", "b"]}
    result = minutes(backend, buffer("b", (4,), "float32"), use, step("g", "c = a * b"), outputs="y a b c")
    thirds = np.arange(4) / 3
    for got, expected in zip(
        result.values(),
        ((SECONDS / 60).astype(dtype), thirds, np.float32(thirds), np.float32(thirds) ** 2),
        strict=True,
    ):
        assert_same(got, expected)


def test_in_a_loop_it_takes_the_width_that_it_ends_with(backend):
    nodes = [
        step("start", "u = arange(4) / 3\nv = arange(4) / 7\nw = ones(4)"),
        {"repeat": 2, "swap": [["v", "w"]], "nodes": [step("pass", "u = u + w")]},
    ]
    result = run(backend, *nodes, outputs=["u", "v"])
    assert_same(result["u"], np.float32(np.arange(4) / 3) + 1 + np.float32(np.arange(4) / 7))
    assert_same(result["v"], np.float32(np.arange(4) / 7))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (kernel("raw", "m"), r"'m' has no width of its own.*m = float32\(...\)"),
        ({"allocate": "v", "view": "m", "dtype": "float32"}, "'m' has no width of its own"),
        (step("f", "y = zeros(4)\ny += d"), r"'y' is float32\[4\].*zeros\(n, float64\)"),
        (step("f", "y = 3 * ones(4).reshape(2, 2)\nz = y.copy()\nz[0, 0] = d[0]"), "would round float64"),
        (step("f", "y = zeros(4) * 1j\ny[...] = d * 1j"), r"zeros\(n, complex128\)"),
        (step("f", "p = p.astype(int64)"), "'p' is allocated as uint16.*give the result a new name"),
        (step("f", "p, y = np.int16(p), d"), "conversion to int16 would be undone"),
        (step("f", "t = uint64(t)"), "conversion to uint64 would be undone"),
    ],
)
def test_digits_are_not_lost_in_silence(node, message):
    given = buffer("t", (4,), "int64"), buffer("d", (4,), "float64"), buffer("p", (4,), "uint16")
    with pytest.raises(SpecError, match=message) as caught:
        load(*given, step("first", "m = t / 60"), node, inputs=["t", "d", "p"])
    assert "nodes[4]" in str(caught.value.location)


def test_a_width_that_was_chosen_rounds(backend):
    text = "y = zeros(4, float32); y += float64(m); x = float16(y / 1e6); z[...] = float64(m)"
    result = minutes(
        backend, buffer("x", (4,), "float32"), buffer("z", (4,), "float32"), step("f", text), outputs="y z"
    )
    assert_same(result["y"], np.float32(SECONDS / 60))
    assert_same(result["z"], result["y"])

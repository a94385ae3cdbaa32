"""What an ONNX file declares, and what is inferred from it, are hints. Plain ONNX Runtime is the truth."""

import re

import numpy as np
import pytest

import gpuflow
from gpuflow.engines.onnx import shapes
from gpuflow.plan import render
from tests import models
from tests.support import buffer, load, need_engine

RESIZE = "k = Constant<value = float[4] {1, 1, 0.7, 0.7}>() p = Resize(x, , k)"
MEAN = "total = ReduceSum<keepdims = 0>(p) n = Size(p) f = Cast<to = 1>(n) y = Div(total, f)"
DILATED = 'p = AveragePool<kernel_shape = [3, 3], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)'
IMAGE = "float[1, 1, h, w] x"


def values(*shape):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)


def pipeline(path, feed, outputs, *buffers, engine="onnxruntime"):
    given = [buffer(name, x.shape, x.dtype.name) for name, x in feed.items()]
    node = {"infer": "net", "model": path, "engine": engine, "outputs": outputs}
    node["inputs"] = {name: name for name in feed}
    return load(*given, *buffers, node, inputs=list(feed), outputs=["y"])


CASES = {
    "a mean after a resize": (f"({IMAGE}) => (float y) {{ {RESIZE} {MEAN} }}", {"x": values(1, 1, 10, 10)}),
    "a resize": (f"({IMAGE}) => (float[1, 1, a, b] p) {{ {RESIZE} }}", {"x": values(1, 1, 10, 10)}),
    "a mean after pooling": (f"({IMAGE}) => (float y) {{ {DILATED} {MEAN} }}", {"x": values(1, 1, 9, 9)}),
    "a traced axis": ("(float[n, 4] x) => (float[1, 4] y) { y = Neg(x) }", {"x": values(3, 4)}),
    "a reused axis": ("(float[n] x) => (float[n] y) { y = Concat<axis = 0>(x, x) }", {"x": values(3)}),
    "one name": ("(float[any, any] x) => (float[any, any] y) { y = Transpose(x) }", {"x": values(2, 5)}),
    "an input as output": ("(float[n] x) => (float[n] x) { unused = Neg(x) }", {"x": values(3)}),
    "a default": ("(float g, float[2] x) => (float[2] y) <float g = {5}> {y = Mul(x, g)}", {"x": values(2)}),
    "a default that is given": (
        "(float[2] x, int64[1] times) => (float[n] y) <int64[1] times = {1}> { y = Tile(x, times) }",
        {"x": values(2), "times": np.int64([3])},
    ),
}  # fmt: skip
MASKED = """(float[2] x, optional(float[2]) mask) => (float[2] y)
    { given = OptionalHasElement(mask) minus = Neg(x) y = Where(given, minus, x) }"""
CASES["a spectrogram"] = (
    """(float[1, n, 1] x) => (float[a, b, c, d] y) <int64 hop = {8}, int64 size = {16}>
        { y = STFT(x, hop, , size) }""",
    {"x": np.eye(32, 1, dtype=np.float32)[None]},
)
CASES["an upper triangle"] = "(float[n, n] x) => (float[n, n] y) { y = Trilu(x) }", {"x": values(4, 4)}
for mode in "linear", "cubic":
    CASES[f"{mode} sampling"] = (
        f"""({IMAGE}, float[1, 2, 3, 2] at) => (float[1, 1, 2, 3] y)
        {{ y = GridSample<mode = "{mode}">(x, at) }}""",
        {"x": values(1, 1, 6, 6), "at": values(1, 2, 3, 2) - 1.5},
    )
CASES["an optional input"] = MASKED, {"x": values(2)}
CASES["an optional input that is given"] = MASKED, {"x": values(2), "mask": values(2)}


@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("name", CASES)
def test_the_numbers_are_those_of_the_plain_runtime(backend, tmp_path, name, engine):
    need_engine(backend, engine)
    graph, feed = CASES[name]
    path = models.onnx_model(tmp_path / "m.onnx", graph)
    plain = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    (expected,) = plain.run(None, feed)
    loaded = pipeline(path, feed, ["y"], buffer("y", expected.shape, "float32"), engine=engine)
    if engine == "tensorrt" and re.search("optional|is given|pooling", name):
        with pytest.raises(gpuflow.SpecError, match=r"only onnxruntime can be given|need engine onnxruntime"):
            loaded.compile(backend)
        return
    with loaded.compile(backend) as executor:
        for _ in range(2):
            np.testing.assert_allclose(executor.run(feed)["y"], expected, rtol=1e-5, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        (RESIZE, False),
        (DILATED, False),
        ("p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)", False),
        ("p = MaxPool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 0>(x)", True),
        (RESIZE.replace("0.7, 0.7", "2, 0.5"), True),
        ("k = ReduceMax(x) p = Resize(x, , k)", False),
        ("size = Shape(x) p = Resize(x, , , size)", True),
        ("k = Size(x) p = STFT(x, k, , k)", False),
        ("k = Size(x) p = STFT<onesided = 1>(x, k, , k)", True),
    ],
)
def test_sizes_are_folded_only_where_inference_rounds_nothing(tmp_path, body, exact):
    path = models.onnx_model(tmp_path / "m.onnx", f"({IMAGE}) => (float[] p) {{ {body} }}")
    assert shapes.inference_is_exact(path) == exact


def test_sizes_are_not_sure_in_an_opset_that_is_newer_than_the_onnx_package(tmp_path):
    path = models.onnx_model(tmp_path / "m.onnx", f"({IMAGE}) => (float[] p) {{ p = Neg(x) }}", opset=999)
    assert not shapes.inference_is_exact(path)


def test_a_wrong_buffer_is_refused_by_check_if_that_is_sure_and_else_by_the_run(tmp_path):
    feed, y = {"x": values(1, 1, 10, 10)}, buffer("y", [1, 1, 8, 8], "float32")
    graph = f"({IMAGE}) => (float[1, 1, a, b] p) {{ {RESIZE} }}"
    with pytest.raises(gpuflow.SpecError, match=r"the model's 'p' is float32\[1, 1, 5, 5\]"):
        pipeline(models.onnx_model(tmp_path / "a.onnx", graph.replace("0.7", "0.5")), feed, ["y"], y)
    doubtful = pipeline(models.onnx_model(tmp_path / "b.onnx", graph), feed, ["y"], y)
    assert "a run will tell" in doubtful.program.unchecked[0]
    assert "leaves out the models' weights" in render.as_text(doubtful.plan())
    with doubtful.compile("cpu") as executor, pytest.raises(gpuflow.RunError, match=r"float32\[1, 1, 7, 7\]"):
        executor.run(feed)


@pytest.mark.parametrize("declared", ["n", "4"])
def test_a_length_that_the_data_decides_is_counted_whatever_is_declared(tmp_path, declared):
    graph = f"""(float[n] x) => (float[{declared}] y) <float zero = {{0}}>
        {{ above = Greater(x, zero) y = Compress<axis = 0>(x, above) }}"""
    feed = {"x": np.float32([1, -2, 3, -4])}
    buffers = buffer("found", [], "int32"), buffer("y", [4], "float32", count="found")
    with pipeline(models.onnx_model(tmp_path / "m.onnx", graph), feed, ["y"], *buffers).compile(
        "cpu"
    ) as executor:
        assert executor.run(feed)["y"].tolist() == [1, 3]


@pytest.mark.parametrize(
    ("first", "body", "kind"),
    [("string[2]", "Cast<to = 8>(x)", "text"), ("seq(float[2])", "SequenceConstruct(x)", "a sequence")],
)
def test_an_output_that_no_buffer_can_hold_keeps_its_position(tmp_path, first, body, kind):
    graph = f"(float[2] x) => ({first} label, float[2] z) {{ label = {body} z = Neg(x) }}"
    path, feed = models.onnx_model(tmp_path / "m.onnx", graph), {"x": values(2)}
    with pytest.raises(gpuflow.SpecError, match=f"'label' is {kind}.*by name"):
        pipeline(path, feed, ["y"])
    with pipeline(path, feed, {"z": "y"}).compile("cpu") as executor:
        np.testing.assert_array_equal(executor.run(feed)["y"], -feed["x"])


def test_a_length_that_is_not_sure_can_be_counted(tmp_path):
    graph = "(float[n] x) => (float[m] y) { k = Constant<value = float[1] {0.7}>() y = Resize(x, , k) }"
    path, feed = models.onnx_model(tmp_path / "m.onnx", graph), {"x": np.ones(10, np.float32)}
    buffers = buffer("found", [], "int32"), buffer("y", [10], "float32", count="found")
    with pipeline(path, feed, ["y"], *buffers).compile("cpu") as executor:
        assert executor.run(feed)["y"].tolist() == [1] * 7

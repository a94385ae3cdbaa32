import numpy as np
import pytest

from gpuflow.engines import registry
from gpuflow.engines.onnx import reading
from gpuflow.errors import RunError, SpecError, UsageError
from gpuflow.tensor import DTYPES
from tests import models

pytestmark = pytest.mark.parametrize("engine", ["onnxruntime"], indirect=True)


def test_external_weights_and_options(bench, engine, model_path):
    x, y = bench.tensor((2, 16)), bench.tensor((2, 4))
    options = {
        "threads": 1,
        "tf32": False,
        "graph_optimization": "basic",
        "session": {"session.disable_prepacking": True},
    }
    launch = bench.infer(models.mlp(model_path, external=True), engine, {"x": x}, {"y": y}, **options)
    bench.write(x, 0.3)
    launch()
    np.testing.assert_allclose(bench.read(y), models.mlp_reference(np.full((2, 16), 0.3)), atol=1e-5)


def test_non_maximum_suppression(bench, engine, model_path):
    inputs = {"boxes": bench.tensor((1, 3, 4)), "scores": bench.tensor((1, 1, 3))}
    kept, count = bench.tensor((3, 3), "int64"), bench.tensor((), "int32")
    launch = bench.infer(models.nms(model_path), engine, inputs, {"kept": kept}, {"kept": count})
    bench.write(inputs["boxes"], [[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]])
    bench.write(inputs["scores"], [0.7, 0.9, 0.8])
    launch()
    assert bench.read(kept)[: bench.read(count), 2].tolist() == [1, 2]


def test_an_operator_on_the_cpu_is_reported_and_never_replayed(bench, engine, model_path, caplog):
    models.onnx_model(model_path, "(float[2, 2] x) => (float y) { minus = Neg(x) d = Det(minus) y = Neg(d) }")
    x, y = bench.tensor((2, 2)), bench.tensor(())
    launch = bench.infer(model_path, engine, {"x": x}, {"y": y})
    assert not launch.runner.capturable
    assert ("on the CPU: Det" in caplog.text) == (bench.device is not None)
    for scale in (2, 3):
        bench.write(x, np.eye(2) * scale)
        launch()
        assert bench.read(y) == pytest.approx(-(scale**2))


def test_an_input_that_is_read_on_the_host_is_read_for_each_item(bench, engine, model_path):
    graph = "(float[6] x, int64[1] start, int64[1] end) => (float[2] y) { y = Slice(x, start, end) }"
    inputs = {"x": bench.tensor(6), "start": bench.tensor(1, "int64"), "end": bench.tensor(1, "int64")}
    y = bench.tensor(2)
    launch = bench.infer(models.onnx_model(model_path, graph), engine, inputs, {"y": y})
    for start in (1, 4):
        for name, values in {"x": range(6), "start": start, "end": start + 2}.items():
            bench.write(inputs[name], values)
        launch()
        assert bench.read(y).tolist() == [start, start + 1]


def test_an_operator_that_stages_pointers_on_the_host_survives_many_items(bench, engine, model_path):
    graph = "(float[2, 3] a, float[2, 5] b) => (float[2, 8] y) { y = Concat<axis = 1>(a, b) }"
    a, b, y = bench.tensor((2, 3)), bench.tensor((2, 5)), bench.tensor((2, 8))
    launch = bench.infer(models.onnx_model(model_path, graph), engine, {"a": a, "b": b}, {"y": y})
    for item in range(1, 5):
        bench.write(a, item)
        launch()
        assert bench.read(y).tolist() == [[item] * 3 + [0] * 5] * 2


def test_arithmetic_on_shapes_does_not_prevent_recording(bench, engine, model_path):
    graph = """(float[n, m] x) => (float[m, n] y) <int64[2] swap = {1, 0}>
        { size = Shape(x) swapped = Gather(size, swap) minus = Neg(x) y = Reshape(minus, swapped) }"""
    x, y = bench.tensor((2, 3)), bench.tensor((3, 2))
    launch = bench.infer(models.onnx_model(model_path, graph), engine, {"x": x}, {"y": y})
    assert launch.runner.capturable == (bench.device is not None)
    bench.write(x, [[1, 2, 3], [4, 5, 6]])
    launch()
    assert bench.read(y).tolist() == [[-1, -2], [-3, -4], [-5, -6]]


def test_random_numbers_are_new_for_each_item(bench, engine, model_path):
    models.onnx_model(model_path, "(float[64] x) => (float[64] y) { y = RandomUniformLike(x) }")
    y = bench.tensor(64)
    launch = bench.infer(model_path, engine, {"x": bench.tensor(64)}, {"y": y})
    launch()
    first = bench.read(y)
    launch()
    assert (bench.read(y) != first).any()


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("int4[2, 2]", np.array([[0x21], [0xF7]], np.uint8), [[1, 2], [7, -1]]),
        ("float8e4m3fn[2, 2]", np.array([[1, 2], [7, -1]], DTYPES["float8_e4m3fn"]), [[1, 2], [7, -1]]),
    ],
)
def test_narrow_inputs(bench, engine, model_path, kind, values, expected):
    graph = f"({kind} x) => (float[2, 2] y) <float scale = {{1}}> {{ y = DequantizeLinear(x, scale) }}"
    x, y = bench.tensor(values.shape, values.dtype), bench.tensor((2, 2))
    launch = bench.infer(models.onnx_model(model_path, graph), engine, {"x": x}, {"y": y})
    bench.write(x, values)
    launch()
    assert bench.read(y).tolist() == expected


def test_an_input_or_a_weight_may_be_an_output(bench, engine, model_path):
    graph = "(float[2] x) => (float[2] x, float[2] w, float[2] y) <float[2] w = {3, 4}> { y = Add(x, w) }"
    x, outputs = bench.tensor(2), {name: bench.tensor(2) for name in "xwy"}
    launch = bench.infer(models.onnx_model(model_path, graph), engine, {"x": x}, outputs)
    for item in (1, 2):
        bench.write(x, item)
        bench.write(outputs["w"], 0)
        launch()
        assert [bench.read(y).tolist() for y in outputs.values()] == [
            [item] * 2,
            [3, 4],
            [3 + item, 4 + item],
        ]


def test_an_output_that_folds_into_a_constant_is_written_for_each_item(bench, engine, model_path):
    models.onnx_model(model_path, "(float[n, 3] x) => (int64[2] size) { size = Shape(x) }")
    size = bench.tensor(2, "int64")
    launch = bench.infer(model_path, engine, {"x": bench.tensor((5, 3))}, {"size": size})
    bench.write(size, 0)
    launch()
    assert bench.read(size).tolist() == [5, 3]


def test_an_unknown_operator_is_named(bench, engine, model_path):
    models.onnx_model(model_path, "(float[2] x) => (float[2] y) { y = Frobnicate(x) }")
    with pytest.raises(SpecError, match="Frobnicate"):
        bench.infer(model_path, engine, {"x": bench.tensor(2)}, {"y": bench.tensor(2)})


@pytest.mark.parametrize("backend", ["cpu"])
def test_a_failed_run_names_the_model(bench, engine, model_path):
    models.onnx_model(model_path, "(float[2] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
    index = bench.tensor(1, "int64")
    launch = bench.infer(model_path, engine, {"x": bench.tensor(2), "i": index}, {"y": bench.tensor(1)})
    bench.write(index, 9)
    with pytest.raises(RunError, match=r"failed on model\.onnx.*out of data bounds"):
        launch()


@pytest.mark.parametrize("backend", ["cpu"])
def test_a_build_for_the_cpu_never_stands_in_for_the_gpu(bench, engine, model_path):
    if "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs the CPU build of onnxruntime")
    inputs, outputs = {"x": bench.tensor((2, 16))}, {"y": bench.tensor((2, 4))}
    bench.device = 0
    with pytest.raises(UsageError, match=r"pip install .gpuflow\[onnx-gpu"):
        bench.load(models.mlp(model_path), engine, inputs, outputs)


@pytest.mark.parametrize(("mode", "draws"), [("", False), (", half, no", False), (", half, yes", True)])
def test_dropout_is_replayed_only_if_it_draws_nothing(bench, engine, tmp_path, mode, draws):
    graph = "(float[256] x) => (float[256] y) <float half = {0.5}, bool no = {0}, bool yes = {1}>"
    graph += f"{{ y = Dropout(x{mode}) }}"
    path, (x, y) = models.onnx_model(tmp_path / "m.onnx", graph), (bench.tensor((256,)) for _ in "xy")
    assert reading.is_repeatable(path) != draws
    launch, seen = bench.infer(path, engine, {0: x}, {0: y}), set()
    bench.write(x, 1)
    for _ in range(4):
        launch()
        seen.add(bench.read(y).tobytes())
    assert len(seen) == (4 if draws else 1)


def test_check_refuses_an_opset_that_is_too_new(engine, tmp_path):
    path = models.onnx_model(tmp_path / "m.onnx", "(float[2] x) => (float[2] y) { y = Neg(x) }", opset=99)
    with pytest.raises(SpecError, match="opset 99, which is too new for onnxruntime"):
        registry.describe(path, engine)

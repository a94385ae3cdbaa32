import numpy as np
import onnx
import pytest

from gpuflow.engines.onnxruntime.convolutions import SLOWING_FUSIONS, suits_channels_last, with_biases_apart
from tests import models

ort = pytest.importorskip("onnxruntime")


def noise(*shape):
    return np.random.default_rng(shape).normal(0, 0.25, shape).astype(np.float16)


X = noise(2, 3, 10, 12)
WEIGHTS = {
    "first": noise(8, 3, 3, 3), "b": noise(8), "full": noise(8, 8, 3, 3), "depthwise": noise(8, 1, 3, 3),
    "line": noise(8, 8, 3), "ones": np.ones(8, np.float16), "three": [2, 8, -1], "five": [2, 8, 2, 5, 12],
    "single": np.float32(noise(8, 8, 1, 1)),
}  # fmt: skip
#: What follows a first convolution, which gives `c`.
SUITED = [
    "y = Conv<pads = [0, 1, 2, 0]>(c, full, b)",
    'y = Conv<auto_pad = "SAME_LOWER", strides = [2, 2]>(c, full)',
    "y = Conv<group = 8, dilations = [2, 1]>(c, depthwise, b)",
    "y = ConvTranspose<strides = [2, 2], output_padding = [1, 0], pads = [1, 1, 1, 1]>(c, full, b)",
    "y = MaxPool<kernel_shape = [3, 2], strides = [2, 2], pads = [0, 0, 1, 1], ceil_mode = 1>(c)",
    "y = AveragePool<kernel_shape = [3, 2], pads = [1, 0, 1, 0], count_include_pad = 1>(c)",
    "r = Reshape(c, three) y = MaxPool<kernel_shape = [3], strides = [2]>(r)",
    "r = Reshape(c, three) y = GlobalMaxPool(r)",
    "r = Reshape(c, five) y = GlobalAveragePool(r)",
    'y = DepthToSpace<blocksize = 2, mode = "CRD">(c)',
    "y = SpaceToDepth<blocksize = 2>(c)",
    "r = Cast<to = 1>(c) p = MaxPool<kernel_shape = [2, 2]>(r) y = Cast<to = 10>(p)",
]
UNSUITED = [
    "r = Reshape(c, three) y = BatchNormalization(r, b, b, b, ones)",
    "r = Reshape(c, three) y = Conv(r, line, b)",
    "r = Reshape(c, three) y = ConvTranspose(r, line, b)",
    "k = Neg(full) y = Conv(c, k, b)",
    "r = Cast<to = 1>(c) p = Conv(r, single) y = Cast<to = 10>(p)",
]


def network(path, rest, **settings):
    graph = (
        f"(float16[2, 3, 10, 12] x) => (float16[] y) {{ c = Conv<pads = [1, 1, 1, 1]>(x, first, b) {rest} }}"
    )
    return models.onnx_model(path, graph, WEIGHTS, **settings)


def on_cpu(model):
    return ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, {"x": X})[0]


def check(bench, path, expected):
    x, y = bench.tensor(X.shape, "float16"), bench.tensor(expected.shape, "float16")
    launch = bench.infer(path, "onnxruntime", {"x": x}, {"y": y})
    bench.write(x, X)
    launch()
    np.testing.assert_allclose(bench.read(y), expected, atol=4e-3)


@pytest.mark.parametrize("engine", ["onnxruntime"], indirect=True)
@pytest.mark.parametrize("rest", SUITED + UNSUITED)
def test_a_float16_network_is_right_in_either_layout(bench, engine, model_path, rest):
    assert suits_channels_last(network(model_path, rest), "1.32.0") == (rest in SUITED)
    check(bench, model_path, on_cpu(model_path))


@pytest.mark.parametrize("engine", ["onnxruntime"], indirect=True)
def test_convolutions_with_their_weights_in_another_file(bench, engine, model_path):
    expected = on_cpu(network(model_path.with_stem("whole"), "y = Conv(c, full, b)"))
    model = onnx.load(model_path.with_stem("whole"))
    onnx.save(model, model_path, save_as_external_data=True, size_threshold=200)
    check(bench, model_path, expected)


def test_what_has_not_been_tried_keeps_its_layout(tmp_path):
    assert not suits_channels_last(network(tmp_path / "a.onnx", SUITED[0]), "1.24.4")
    assert not suits_channels_last(models.mlp(tmp_path / "b.onnx"), "1.32.0")


@pytest.mark.parametrize("rest", SUITED[:4])
def test_biases_apart_give_the_same_result(tmp_path, rest):
    respelt = with_biases_apart(path := network(tmp_path / "model.onnx", rest))
    nodes = onnx.load_from_string(respelt).graph.node
    assert {len(node.input) for node in nodes if node.op_type == "Conv"} == {2}
    np.testing.assert_allclose(on_cpu(respelt), on_cpu(path), atol=4e-3)


@pytest.mark.parametrize(("entries", "adds"), [({}, 0), (SLOWING_FUSIONS, 1)])
def test_the_runtime_does_not_put_a_bias_back(tmp_path, entries, adds):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    for entry in entries.items():
        options.add_session_config_entry(*entry)
    model = with_biases_apart(network(tmp_path / "model.onnx", "y = Relu(c)"))
    ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    assert [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node].count("Add") == adds

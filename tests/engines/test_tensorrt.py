import json

import numpy as np
import pytest

from gpuflow.engines.tensorrt.build import library
from gpuflow.errors import RunError, SpecError
from gpuflow.tensor import DTYPES
from tests import models

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["cuda"]),
    pytest.mark.parametrize("engine", ["tensorrt"], indirect=True),
]


def serialize(source, batches, version_compatible=False):
    """An engine with a profile for each (least, best, most) batch."""
    trt, logger = library().trt, library().logger
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(source))
    if library().is_rtx:
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    for sizes in batches:
        profile = builder.create_optimization_profile()
        profile.set_shape("x", *((size, 16) for size in sizes))
        config.add_optimization_profile(profile)
    if version_compatible:
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    plan = builder.build_serialized_network(network, config)
    if plan is None and "libnvinfer_lean" in library().take_errors():
        pytest.skip("needs TensorRT's lean runtime")
    path = source.with_suffix(".engine")
    path.write_bytes(bytes(plan))
    return path


def run_mlp(bench, path, batch, seed=0, **options):
    x, y = bench.tensor((batch, 16)), bench.tensor((batch, 4))
    model = bench.load(path, "auto", {0: x}, {0: y}, **options)
    assert model.engine.startswith("tensorrt")
    for value, launch in enumerate([bench.bind(model, {0: x}, {0: y}) for _ in range(2)], 1):
        assert launch.runner.capturable
        bench.write(x, value)
        launch()
        expected = models.mlp_reference(np.full((batch, 16), value), seed=seed)
        np.testing.assert_allclose(bench.read(y), expected, atol=2e-2)


def test_a_serialized_engine_runs_on_a_profile_that_fits(bench, engine, model_path):
    path = serialize(models.mlp(model_path), [(1, 2, 4), (4, 16, 32)])
    run_mlp(bench, path, 3)
    run_mlp(bench, path, 20)
    run_mlp(bench, path, 4, profile=1)
    with pytest.raises(SpecError, match=r"profile 0 takes 'x' from \[1, 16\] to \[4, 16\], not \[20, 16\]"):
        run_mlp(bench, path, 20, profile=0)
    with pytest.raises(SpecError, match=r"profile 0 takes .* profile 1 takes"):
        run_mlp(bench, path, 33)
    with pytest.raises(SpecError, match="has profiles 0 to 1"):
        run_mlp(bench, path, 3, profile=2)


def test_an_engine_is_built_again_only_when_something_changed(bench, engine, model_path, caplog):
    def builds(batch, seed, **options):
        model_path.with_suffix(".onnx.data").unlink(missing_ok=True)
        models.mlp(model_path, seed=seed, external=True)
        caplog.clear()
        run_mlp(bench, model_path, batch, seed, **options)
        return "building" in caplog.text

    assert builds(2, seed=0)
    assert not builds(2, seed=0)
    assert builds(3, seed=0)
    assert builds(2, seed=1)
    assert builds(2, seed=0, tf32=False, workspace=2**28, optimization_level=1)


def test_fp8(bench, engine, model_path):
    graph = """(float[16, 64] x) => (float8e4m3fn[16, 64] y) <float scale = {0.5}>
        { y = QuantizeLinear<output_dtype = 17>(x, scale) }"""
    x, y = bench.tensor((16, 64)), bench.tensor((16, 64), DTYPES["float8_e4m3fn"])
    launch = bench.infer(models.onnx_model(model_path, graph), engine, {"x": x}, {"y": y})
    bench.write(x, 1.5)
    launch()
    assert (bench.read(y).astype(np.float32) == 3).all()


def test_packed_int4(bench, engine, model_path):
    graph = "(int4[16, 64] x) => (int4[32, 32] y) <int64[2] shape = {32, 32}> { y = Reshape(x, shape) }"
    x, y = bench.tensor((16, 32), "uint8"), bench.tensor((32, 16), "uint8")
    launch = bench.infer(models.onnx_model(model_path, graph), engine, {"x": x}, {"y": y})
    values = np.random.default_rng(0).integers(256, size=(16, 32))
    bench.write(x, values)
    launch()
    np.testing.assert_array_equal(bench.read(y), values.reshape(32, 16))


def test_a_type_that_tensorrt_would_narrow_is_refused(bench, engine, model_path):
    models.onnx_model(model_path, "(double[4] x) => (double[4] y) { y = Add(x, x) }")
    with pytest.raises(SpecError, match=r"is float64, which .* turns into float32"):
        bench.load(model_path, engine, {0: bench.tensor(4, "float64")}, {0: bench.tensor(4, "float64")})


def test_auto_turns_to_onnxruntime_or_else_gives_tensorrts_reason(bench, engine, model_path, caplog):
    models.onnx_model(model_path, "(double[4] x) => (double[4] y) { y = Add(x, x) }")
    tensors = {0: bench.tensor(4, "float64")}, {0: bench.tensor(4, "float64")}
    if "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers():
        assert bench.load(model_path, "auto", *tensors).engine.startswith("onnxruntime")
        assert "turns into float32" in caplog.text
    else:
        with pytest.raises(SpecError, match="turns into float32"):
            bench.load(model_path, "auto", *tensors)


def test_a_damaged_engine_is_refused(bench, engine, tmp_path):
    (tmp_path / "m.engine").write_bytes(b"no engine" * 100)
    with pytest.raises(SpecError, match="build it again"):
        run_mlp(bench, tmp_path / "m.engine", 2)


def test_a_plugin_must_be_a_library(bench, engine, model_path):
    model_path.with_name("plugin.so").write_text("no library")
    with pytest.raises(SpecError, match=r"cannot load the plugin library: .*plugin\.so"):
        run_mlp(bench, models.mlp(model_path), 2, plugins="plugin.so")


def test_an_engine_may_follow_the_metadata_that_ultralytics_writes(bench, engine, model_path):
    path = serialize(models.mlp(model_path), [(1, 2, 4)])
    metadata = json.dumps({"task": "detect", "names": dict(enumerate("ab" * 100))}).encode()
    path.write_bytes(len(metadata).to_bytes(4, "little") + metadata + path.read_bytes())
    run_mlp(bench, path, 3)


def test_an_engine_with_host_code_loads_only_when_it_is_trusted(bench, engine, model_path):
    path = serialize(models.mlp(model_path), [(1, 2, 4)], version_compatible=True)
    with pytest.raises(SpecError, match="trust_host_code: true"):
        run_mlp(bench, path, 3)
    if library().is_rtx:  # which gets past that refusal, but runs no engine of this kind
        with pytest.raises(SpecError, match="Forward Compatibility"):
            run_mlp(bench, path, 3, trust_host_code=True)
    else:
        run_mlp(bench, path, 3, trust_host_code=True)


def test_an_input_may_also_be_an_output(bench, engine, model_path):
    models.onnx_model(model_path, "(float[n] x) => (float[n] x, float[n] y) { y = Neg(x) }")
    x, same, y = (bench.tensor(3) for _ in range(3))
    launch = bench.infer(model_path, engine, {"x": x}, {"x": same, "y": y})
    bench.write(x, [1, 2, 3])
    launch()
    assert (bench.read(same).tolist(), bench.read(y).tolist()) == ([1, 2, 3], [-1, -2, -3])


@pytest.mark.parametrize("wanted", [("updated", "total"), ("total",)])
def test_an_output_that_shares_its_inputs_address_leaves_the_input_alone(bench, engine, model_path, wanted):
    if not hasattr(library().trt.ICudaEngine, "get_aliased_input_tensor"):
        pytest.skip("needs TensorRT 10.15")
    graph = """(float[1, 1, 4, 8] cache, float[1, 1, 1, 8] row, int64[1] at)
        => (float[1, 1, 4, 8] updated, float[1, 1, 1, 1] total)
        { updated = TensorScatter(cache, row, at) total = ReduceSum(updated) }"""
    inputs = {
        "cache": bench.tensor((1, 1, 4, 8)),
        "row": bench.tensor((1, 1, 1, 8)),
        "at": bench.tensor(1, "i8"),
    }
    outputs = {"updated": bench.tensor((1, 1, 4, 8)), "total": bench.tensor((1, 1, 1, 1))}
    path = models.onnx_model(model_path, graph, opset=24)
    launch = bench.infer(path, engine, inputs, {name: outputs[name] for name in wanted})
    assert launch.runner.capturable
    for old, at, rows in (1, 2, [1, 1, 9, 1]), (2, 0, [9, 2, 2, 2]):
        for tensor, value in zip(inputs.values(), (old, 9, at), strict=True):
            bench.write(tensor, value)
        launch()
        assert (bench.read(inputs["cache"]) == old).all()
        assert bench.read(outputs["total"]).item() == 8 * sum(rows)
        assert "updated" not in wanted or bench.read(outputs["updated"])[0, 0, :, 7].tolist() == rows


def test_shapes_that_fit_the_profile_and_not_each_other_are_refused(bench, engine, model_path):
    graph = "(float[n, 16] x) => (float[m, 32] y) <int64[2] shape = {-1, 32}> { y = Reshape(x, shape) }"
    path = serialize(models.onnx_model(model_path, graph), [(2, 2, 4)])
    with pytest.raises(
        RunError, match=r"could not (take|work out) the shapes of model\.engine: .*[rR]eshape"
    ):
        bench.infer(path, engine, {"x": bench.tensor((3, 16))}, {"y": bench.tensor((1, 32))})


def test_a_call_that_raises_is_reported_with_tensorrts_reason(bench, engine, model_path):
    path = serialize(models.mlp(model_path), [(1, 2, 4)])
    plan = library().start("Runtime").deserialize_cuda_engine(path.read_bytes())
    context = plan.create_execution_context()
    assert not library().attempt(context.set_optimization_profile_async, 5, bench.stream())
    assert "profile" in library().take_errors().lower()
    with pytest.raises(SpecError, match=r"cannot start: \w"):
        library().start("Refitter")  # a constructor that fails, here for want of an engine


def test_a_count_of_open_size_is_refused_and_does_not_crash_the_parser(bench, engine, model_path):
    models.onnx_model(
        model_path, "(float[n] x, int64[m] k) => (float[a] y, int64[a] at) { y, at = TopK(x, k) }"
    )
    with pytest.raises(SpecError, match=r"input 'k' of model\.onnx decides a shape"):
        bench.load(
            model_path, engine, {"x": bench.tensor(4), "k": bench.tensor(1, "i8")}, {"y": bench.tensor(2)}
        )


def test_a_model_that_tensorrt_misreads_runs_on_it_only_by_name(bench, engine, model_path, caplog):
    graph = """(float[1, 2, 2, 2] x) => (float[1, 8, 1, 1] y)
        { y = SpaceToDepth<blocksize = 2, mode = "CRD">(x) }"""
    models.onnx_model(model_path, graph, opset=28)
    tensors = {0: bench.tensor((1, 2, 2, 2))}, {0: bench.tensor((1, 8, 1, 1))}
    try:
        assert bench.load(model_path, "auto", *tensors).engine.startswith("onnxruntime")
    except SpecError as error:  # where there is no other engine
        assert "CRD mode" in str(error)
    assert bench.load(model_path, engine, *tensors).engine.startswith("tensorrt")
    assert "compare them with onnxruntime's" in caplog.text

import numpy as np
import pytest

from gpuflow.engines.tensorrt_build import library
from gpuflow.errors import SpecError
from gpuflow.tensor import DTYPES
from tests import models

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["cuda"]),
    pytest.mark.parametrize("engine", ["tensorrt"], indirect=True),
]


def serialize(source, batches):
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
    path = source.with_suffix(".engine")
    path.write_bytes(bytes(builder.build_serialized_network(network, config)))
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

"""What every engine must do, on both back ends."""

import re

import numpy as np
import pytest

from gpuflow.driver.api import call, cu
from gpuflow.engines import resolve
from gpuflow.errors import RunError, SpecError
from gpuflow.tensor import ALIGNMENT, DTYPES, Tensor
from tests import models

CLOSE = {"rtol": 2e-2, "atol": 2e-2}  # GPUs multiply float32 as TF32


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def skip_without_varying_shapes(engine, bench):
    if engine == "tensorrt" and bench.device is not None:
        from gpuflow.engines.tensorrt.build import library

        if library().is_rtx:
            pytest.skip("TensorRT-RTX builds no operator whose output shape depends on the data")


def test_overlapping_runners_give_each_items_own_result(bench, engine, model_path):
    widths = (256,) * 13
    slots = [(bench.tensor((64, 256)), bench.tensor((64, 256))) for _ in range(3)]
    model = bench.load(models.mlp(model_path, widths), engine, {"x": slots[0][0]}, {"y": slots[0][1]})
    launchers = [bench.bind(model, {"x": x}, {"y": y}) for x, y in slots]
    assert all(launcher.runner.capturable == (bench.device is not None) for launcher in launchers)
    for item in range(3):
        data = [normal((64, 256), (item, slot)) for slot in range(3)]
        for (x, _), values in zip(slots, data, strict=True):
            bench.write(x, values)
        for launch in launchers * (1 if bench.device is None else 30):
            launch()
        for (_, y), values in zip(slots, data, strict=True):
            np.testing.assert_allclose(
                bench.read(y), models.mlp_reference(values, widths), rtol=0.05, atol=0.1
            )


def test_positions_bind_regions_inside_buffers_and_without_a_graph(bench, engine, model_path):
    source, target = bench.tensor(64 + 48), bench.tensor(64 + 13)
    x = source.dense(source.address + ALIGNMENT, (3, 16), source.dtype)
    y = target.dense(target.address + ALIGNMENT, (3, 4), target.dtype)
    launch = bench.infer(models.mlp(model_path), engine, {0: x}, {0: y})
    for seed, run in enumerate((launch, launch.runner.enqueue)):
        bench.write(target, 7)
        bench.write(x, normal((3, 16), seed))
        run()
        np.testing.assert_allclose(bench.read(y), models.mlp_reference(normal((3, 16), seed)), **CLOSE)
        assert bench.read(target)[[63, -1]].tolist() == [7, 7]


@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt"], indirect=True)
def test_files_that_are_links_as_in_the_hubs_cache(bench, engine, model_path):
    blobs = model_path.with_name("blobs")
    blobs.mkdir()
    for index, file in enumerate(resolve.model_files(models.mlp(model_path, external=True))):
        file.symlink_to(file.rename(blobs / str(index)))
    x, y = bench.tensor((3, 16)), bench.tensor((3, 4))
    launch = bench.infer(model_path, engine, {"x": x}, {"y": y})
    bench.write(x, normal((3, 16)))
    launch()
    np.testing.assert_allclose(bench.read(y), models.mlp_reference(normal((3, 16))), **CLOSE)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"])
def test_mapped_host_memory(bench, engine, model_path):
    address = int(call(cu.cuMemHostAlloc, 512, cu.CU_MEMHOSTALLOC_DEVICEMAP))
    bench.callback(cu.cuMemFreeHost, address)
    x, y = (
        Tensor.dense(address, (3, 16), DTYPES["float32"]),
        Tensor.dense(address + 256, (3, 4), DTYPES["float32"]),
    )
    x.numpy()[...] = 0
    launch = bench.infer(models.mlp(model_path), engine, {"x": x}, {"y": y})
    assert launch.runner.capturable
    x.numpy()[...] = normal((3, 16))
    launch()
    bench.wait()
    np.testing.assert_allclose(y.numpy(), models.mlp_reference(normal((3, 16))), **CLOSE)


def test_outputs_may_be_left_out(bench, engine, model_path):
    if engine == "torch":
        example = [np.zeros((64, 64), np.float32)]
        models.pt2_model(model_path, lambda self, x: {"z": -x, "y": x.T}, example, dynamic=False)
    else:
        graph = "(float[64, 64] x) => (float[64, 64] z, float[64, 64] y) { y = Transpose(x) z = Neg(x) }"
        models.onnx_model(model_path, graph)
    x, y = bench.tensor((64, 64)), bench.tensor((64, 64))
    launch = bench.infer(model_path, engine, {"x": x}, {1: y})
    bench.write(x, normal((64, 64)))
    launch()
    np.testing.assert_array_equal(bench.read(y), normal((64, 64)).T)


def test_a_counted_output_is_measured_and_cannot_overflow(bench, engine, model_path):
    skip_without_varying_shapes(engine, bench)
    x, y, count = bench.tensor((6, 2)), bench.tensor((4, 2)), bench.tensor((), "int32")
    launch = bench.infer(models.positive_rows(model_path), engine, {"x": x}, {"y": y}, {"y": count})
    assert not launch.runner.capturable
    rows = np.arange(1, 13).reshape(6, 2)
    for kept in (2, 4, 0, 1):
        bench.write(x, np.concatenate([-rows[kept:], rows[:kept]]))
        launch()
        assert bench.read(count) == kept
        np.testing.assert_array_equal(bench.read(y), np.concatenate([rows[:kept], np.zeros((4 - kept, 2))]))
    bench.write(x, rows)
    with pytest.raises(RunError, match=r"came out as float32\[6, 2\].* overflows .* at least 6"):
        launch()


def test_a_varying_output_without_a_count_asks_for_one(bench, engine, model_path):
    skip_without_varying_shapes(engine, bench)
    x, y = bench.tensor((3, 2)), bench.tensor((2, 2))
    launch = bench.infer(models.positive_rows(model_path), engine, {"x": x}, {"y": y})
    assert not launch.runner.capturable
    bench.write(x, [[1, 2], [-1, 0], [3, 4]])
    launch()
    assert bench.read(y).tolist() == [[1, 2], [3, 4]]
    bench.write(x, -1)
    with pytest.raises(RunError, match="or a 'count'"):
        launch()


def test_a_fixed_output_may_be_counted_too(bench, engine, model_path):
    x, y, count = bench.tensor((3, 16)), bench.tensor((5, 4)), bench.tensor((), "int32")
    launch = bench.infer(models.mlp(model_path), engine, {"x": x}, {"y": y}, {"y": count})
    bench.write(x, normal((3, 16)))
    launch()
    assert bench.read(count) == 3
    np.testing.assert_allclose(bench.read(y)[:3], models.mlp_reference(normal((3, 16))), **CLOSE)


def test_bfloat16_is_bound_as_it_is(bench, engine, model_path):
    if engine == "torch":
        models.pt2_model(model_path, lambda self, x: {"y": (x * x).bfloat16()}, [normal((2, 4))])
    else:
        graph = "(float[n, 4] x) => (bfloat16[n, 4] y) { square = Mul(x, x) y = Cast<to = 16>(square) }"
        models.onnx_model(model_path, graph)
    x, y = bench.tensor((2, 4)), bench.tensor((2, 4), DTYPES["bfloat16"])
    launch = bench.infer(model_path, engine, {"x": x}, {"y": y})
    bench.write(x, 2.0**20)
    launch()
    assert (bench.read(y).astype(np.float64) == 2.0**40).all()


def test_tensors_that_do_not_fit_are_refused_with_what_the_model_offers(bench, engine, model_path):
    models.mlp(model_path)
    x, y = bench.tensor((3, 16)), bench.tensor((3, 4))
    for inputs, outputs, message in [
        ({"X": x}, {"y": y}, "no input 'X'; did you mean 'x'"),
        ({}, {"y": y}, "also needs the input 'x' float32["),
        ({"x": x}, {0: y, 1: y}, "2 outputs are bound"),
        ({"x": y}, {"y": y}, ", 16], but it is bound to float32[3, 4]"),
        ({"x": x}, {"y": y._replace(dtype=DTYPES["int32"])}, "bound to int32[3, 4]"),
    ]:
        with pytest.raises(SpecError, match=re.escape(message)):
            bench.load(model_path, engine, inputs, outputs)
    with pytest.raises(SpecError, match="region with gaps"):
        bench.infer(model_path, engine, {"x": x._replace(strides=(128, 4))}, {"y": y})

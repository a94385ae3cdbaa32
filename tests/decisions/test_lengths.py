"""Models at their real length: exactly, or by buckets."""

import numpy as np
import pytest

import gpuflow
from tests import models
from tests.support import buffer, in_turns, load, need_engine

X, N = buffer("x", [20, 16], "float32"), buffer("n", [], "int32")
ROWS = np.random.default_rng(0).normal(size=(20, 16)).astype(np.float32)


@pytest.fixture(params=["onnxruntime", "tensorrt", "torch"])
def engine(backend, request):
    need_engine(backend, request.param)
    return request.param


def model_file(folder, engine):
    return folder / ("model.pt2" if engine == "torch" else "model.onnx")


def infer(path, source="x[:n]", **keys):
    return {"infer": "m", "model": path, "inputs": [source], "outputs": ["y"], **keys}


def centred_steps(path):
    """``x`` float32[1, n] to [1, n - 1, 1]: its differences less its mean, which padding would change."""
    if path.suffix == ".pt2":
        torch = pytest.importorskip("torch")

        class Model(torch.nn.Module):
            def forward(self, x):
                return (x[:, 1:] - x[:, :-1] - x.mean())[..., None]

        axes = [{1: torch.export.Dim("n", min=3, max=40)}]
        torch.export.save(torch.export.export(Model(), (torch.ones(1, 8),), dynamic_shapes=axes), path)
        return path
    graph = """(float[1, n] x) => (float[1, m, 1] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] last = {-1},
         int64[1] end = {1000}> {
        later = Slice(x, one, end, one)
        earlier = Slice(x, zero, last, one)
        steps = Sub(later, earlier)
        mean = ReduceMean(x)
        centred = Sub(steps, mean)
        y = Unsqueeze(centred, two)
    }"""
    return models.onnx_model(path, graph)


def test_a_model_sees_exactly_the_real_length(backend, engine, tmp_path):
    options = {"min_length": 3} if engine == "tensorrt" else {}
    node = infer(centred_steps(model_file(tmp_path, engine)), "x[None, :n]", engine=engine, options=options)
    pipeline = load(buffer("x", [40], "float32", count="n"), N, node, inputs=["x"], outputs=["y"])
    signals = [np.arange(n, dtype=np.float32) ** 2 for n in (40, 3, 17, 0, 17, 5, 40)]
    with pipeline.compile(backend) as executor:
        for x, result in zip(signals, in_turns(executor, ({"x": x} for x in signals)), strict=True):
            np.testing.assert_allclose(result["y"], (np.diff(x) - x.sum() / (len(x) or 1))[:, None], 1e-4)


@pytest.mark.parametrize("buckets", [None, [1, 4, 16]])
def test_later_rows_are_zero_and_the_count_is_the_real_length(backend, engine, buckets, tmp_path):
    node = infer(models.mlp(model_file(tmp_path, engine)), engine=engine, buckets=buckets)
    whole = {"compute": "uncut", "do": "whole = y + 0"}
    pipeline = load(X, N, node, whole, inputs=["x", "n"], outputs=["y", "whole"])
    lengths, expected = [16, 1, 3, 0, 4, 5, 2, 16, 0], models.mlp_reference(ROWS)
    with pipeline.compile(backend) as executor:
        assert list(executor.engines) == ["m"] and executor.plan.is_replayed == bool(buckets)
        results = in_turns(executor, ({"x": ROWS, "n": np.int32(n)} for n in lengths))
        for n, result in zip(lengths, results, strict=True):
            np.testing.assert_allclose(result["y"], expected[:n], atol=2e-2)
            assert result["whole"].shape == (20, 4) and not result["whole"][n:].any()
        for n in (-1, 17 if buckets else 21):
            with pytest.raises(gpuflow.RunError, match=f"infer 'm': the length .*is {n}, but must lie"):
                executor.run({"x": ROWS, "n": np.int32(n)})
        assert len(executor.run({"x": ROWS, "n": np.int32(2)})["y"]) == 2


@pytest.mark.parametrize("buckets", [None, [2, 8, 64]])
def test_a_short_batch_reaches_the_model_without_its_padding(backend, buckets, tmp_path):
    need_engine(backend, "onnxruntime")
    node = infer(models.mlp(tmp_path / "model.onnx"), buckets=buckets, engine="onnxruntime")
    with load(X, N, node, inputs=["x"], outputs=["y"], batch={"count": "n"}).compile(backend) as executor:
        found = [it["y"] for it in executor.stream({"x": row} for row in [*ROWS, *ROWS[:3]])]
    np.testing.assert_allclose(found, models.mlp_reference(np.vstack([ROWS, ROWS[:3]])), atol=2e-2)


def test_an_output_that_does_not_follow_is_zero_at_length_0(backend, tmp_path):
    need_engine(backend, "onnxruntime")
    graph = """(float[1, n, 16] x) => (float[1, 16] y) <int64[1] axis = {1}>
        { y = ReduceSum<keepdims = 0>(x, axis) }"""
    node = infer(models.onnx_model(tmp_path / "sum.onnx", graph), "x[None, :n]", engine="onnxruntime")
    pipeline = load(X, N, buffer("y", [16], "float32"), node, inputs=["x", "n"], outputs=["y"])
    rounded = load(X, N, node | {"buckets": [4]}, inputs=["x", "n"], outputs=["y"])
    assert "the rows that fill a bucket up can change it" in rounded.program.hints[0]
    with pipeline.compile(backend) as executor:
        for n in (5, 0, 20):
            np.testing.assert_allclose(
                executor.run({"x": ROWS, "n": np.int32(n)})["y"], ROWS[:n].sum(0), atol=1e-4
            )


def test_operators_that_run_on_the_cpu_are_named_at_any_length(backend, tmp_path, caplog):
    need_engine(backend, "onnxruntime")
    path = models.onnx_model(tmp_path / "det.onnx", "(float[n, 2, 2] x) => (float[n] y) { y = Det(x) }")
    x = buffer("x", [3, 2, 2], "float32")
    pipeline = load(x, N, infer(path, engine="onnxruntime"), inputs=["x", "n"], outputs=["y"])
    with pipeline.compile(backend) as executor:
        result = executor.run({"x": np.float32([np.eye(2) * it for it in (2, 3, 4)]), "n": np.int32(2)})
    np.testing.assert_allclose(result["y"], [4, 9], 1e-6)
    assert ("on the CPU: Det" in caplog.text) == (backend == "cuda")


def test_check_tells_of_padding_that_reaches_a_dynamic_axis(tmp_path):
    def hints(source):
        node = infer(models.mlp(tmp_path / "model.onnx"), source)
        return load(X | {"count": "n"}, N, node, inputs=["x"], outputs=["y"]).program.hints

    assert len(found := hints("x")) == 1 and '"x[:n]" leaves them out' in found[0]
    assert not hints("x[:n]") and not hints("x[:4]")


@pytest.mark.parametrize(
    ("buffers", "keys", "message"),
    [
        ([], {"inputs": ["x[:, :n]"]}, "only axes of length 1 may precede the cut"),
        ([], {"inputs": ["x"], "buckets": [1]}, "needs an input that ends at a scalar"),
        ([], {"buckets": [4, 4]}, "each above the one before"),
        ([], {"inputs": ["x[:x[0, 0]]"]}, "whole number"),
        ([buffer("y", [20, 4], "float32")], {}, "'y' needs a 'count'"),
        ([buffer("y", [8, 4], "float32", count="n")], {"buckets": [16]}, "a bucket has 16 rows"),
    ],
)
def test_mistakes_with_lengths_are_explained(buffers, keys, message, tmp_path):
    with pytest.raises(gpuflow.SpecError, match=message):
        load(X, N, *buffers, infer(models.mlp(tmp_path / "model.onnx")) | keys, inputs=["x", "n"])


def test_buckets_need_a_row_for_each_row_and_a_dynamic_axis(tmp_path):
    node = infer(centred_steps(tmp_path / "steps.onnx"), "x[None, 0, :n]", buckets=[4, 16])
    with pytest.raises(gpuflow.SpecError, match="a row of 'y' for each row of the input, but 16 give 15"):
        load(X, N, node, inputs=["x", "n"])
    fixed = models.onnx_model(
        tmp_path / "fixed.onnx", "(float[20, 16] x) => (float[20, 16] y) { y = Neg(x) }"
    )
    with pytest.raises(gpuflow.SpecError, match="fixed at 20; export the model with that axis dynamic"):
        load(X, N, infer(fixed), inputs=["x", "n"])

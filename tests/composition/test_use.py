"""Pipelines built from pipelines."""

import re
import shutil

import numpy as np
import pytest

import gpuflow
from gpuflow.data.decoding import Decoder
from gpuflow.plan import render
from gpuflow.plan.options import Options
from gpuflow.runtime import tuned
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.lanes.ray import shipping
from tests import models
from tests.support import KERNELS, buffer, command, load, load_text, need_engine, run, write

SCALE = """
version: 1
params: {n: 4, gain: 2.0}
inputs: [x]
outputs: [y, seen]
nodes:
  - {allocate: x, shape: [n], dtype: float32}
  - {allocate: seen, shape: [], dtype: float32, init: 0}
  - {compute: apply, do: "x *= gain\\ny = x + 1\\nseen += x[0]"}
"""


def test_each_use_has_its_own_params_and_state_and_leaves_its_input_alone(backend, tmp_path):
    write(tmp_path, SCALE, "scale.yaml")
    pipeline = load_text(
        tmp_path,
        """
        inputs: [x]
        outputs: [x, a, b, seen_a, seen_b]
        nodes:
          - {allocate: x, shape: [6], dtype: float32}
          - {use: one, pipeline: scale.yaml, inputs: ["x[1:5]"], outputs: [a, seen_a]}
          - use: two
            pipeline: scale.yaml
            params: {n: x.size / 2, gain: 10}
            inputs: {x: "x[::2]"}
            outputs: {y: b, seen: seen_b}
        """,
    )
    x = np.arange(1, 7, dtype=np.float32)
    with pipeline.compile(backend) as executor:
        *_, last = executor.stream([{"x": x}] * 3)
        assert executor.read("two.seen") == 30
    np.testing.assert_equal(
        last, {"x": x, "a": 2 * x[1:5] + 1, "b": 10 * x[::2] + 1, "seen_a": 12, "seen_b": 30}
    )


def test_a_pipeline_that_is_split_has_the_plan_of_the_whole(tmp_path):
    head = "inputs: [x]\noutputs: [z]\nnodes:\n  - {allocate: x, shape: [64], dtype: uint32}\n"
    before, after = "  - {compute: a, do: t = x + 1}\n", "  - {compute: d, do: z = y * y}\n"
    middle = f"""\
  - {{compute: b, do: u = t * 3}}
  - {{allocate: v, like: u}}
  - {{kernel: mix, source: "{KERNELS}", threads: [64], args: [u, t, v, 0, 64, 0], writes: [v]}}
  - {{compute: c, do: y = v - 2}}
"""
    inner = "version: 1\ninputs: [t]\noutputs: [y]\nnodes:\n  - {allocate: t, shape: [64], dtype: uint32}\n"
    write(tmp_path, inner + middle, "part.yaml")
    use = "  - {use: part, pipeline: part.yaml, inputs: [t], outputs: [y]}\n"
    whole, split = (
        render.as_text(load_text(tmp_path, head + before + it + after).plan()) for it in (middle, use)
    )

    def plain(text):
        return re.sub(r"part\.|line \d+| ", "", text)

    assert "part.mix" in split and plain(split) == plain(whole)


COUNTS = """
version: 1
inputs: [rows]
outputs: [big]
nodes:
  - {allocate: rows, shape: [8], dtype: int32, count: n}
  - {allocate: n, shape: [], dtype: int32}
  - {compute: pick, do: "at, found = find((rows > 2) & (arange(8) < n), 8)\\nbig = rows[at][:found]"}
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [("x", [5, 3, 9]), ("x[:two]", [5]), ("filled", [5, 3, 9]), ("turned", [7, 7, 7, 9, 3, 5])],
)
def test_counts_come_from_the_caller_and_go_back_to_it(backend, source, expected, tmp_path):
    write(tmp_path, COUNTS, "counts.yaml")
    text = f"""
        inputs: [x]
        outputs: [kept, kept_count]
        nodes:
          - {{allocate: x, shape: [8], dtype: int32, count: n}}
          - {{allocate: n, shape: [], dtype: int32}}
          - {{compute: others, do: "two = n - 3; filled = where(arange(8) < n, x, 7)"}}
          - {{compute: turn, do: "turned = filled[::-1]"}}
          - {{use: filter, pipeline: counts.yaml, inputs: ["{source}"], outputs: [kept]}}
        """
    with load_text(tmp_path, text).compile(backend) as executor:
        result = executor.run({"x": np.int32([5, 1, 3, 0, 9])})
    assert (result["kept"].tolist(), result["kept_count"]) == (expected, len(expected))


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop", "letterbox"])
def test_a_fit_gives_what_the_pipeline_gets_by_itself(backend, fit, tmp_path):
    side = 64 if fit == "pad" else 16
    inner = f"""
        version: 1
        inputs: [photo]
        outputs: [copy, own_size]
        nodes:
          - {{allocate: photo, shape: [{side}, {side}, 3], dtype: uint8, fit: {{mode: {fit}, size: size}}}}
          - {{allocate: size, shape: [2], dtype: int32}}
          - {{compute: keep, do: "copy = photo + 0\\nown_size = size + 0"}}
        """
    outer = """
        inputs: [frame]
        outputs: [copy, own_size]
        nodes:
          - {allocate: frame, shape: [48, 56, 3], dtype: uint8, fit: {mode: pad, size: size}}
          - {allocate: size, shape: [2], dtype: int32}
          - {use: inner, pipeline: inner.yaml, inputs: [frame], outputs: [copy, own_size]}
        """
    photo = np.random.default_rng(0).integers(0, 256, (30, 44, 3), np.uint8)
    with gpuflow.load(write(tmp_path, inner, "inner.yaml")).compile("cpu") as executor:
        alone = executor.run({"photo": photo})
    with load_text(tmp_path, outer).compile(backend) as executor:
        used = executor.run({"frame": photo})
    assert used["own_size"].tolist() == [30, 44] and used["copy"].shape[:2] == (
        (48, 56) if fit == "pad" else (16, 16)
    )
    np.testing.assert_allclose(used["copy"], alone["copy"][:48, :56].astype(int), atol=1)


@pytest.fixture
def nested(tmp_path):
    """The innermost pipeline has a file of each kind beside it."""
    (folder := tmp_path / "parts" / "deep").mkdir(parents=True)
    np.save(folder / "offsets.npy", np.float32([1, 2]))
    (folder / "helper_of_use.py").write_text("def negate(x):\n    x *= -1\n")
    deep = """
        version: 1
        inputs: [x]
        outputs: [y]
        setup:
          - {allocate: offsets, init: {file: offsets.npy}}
          - {call: flip, function: "helper_of_use:negate", args: [offsets], writes: [offsets]}
        nodes:
          - {allocate: x, like: offsets}
          - {compute: add, do: y = x + offsets}
        """
    write(folder, deep, "deep.yaml")
    for place, used in ((tmp_path / "parts", "deep/deep.yaml"), (tmp_path, "parts/pipeline.yaml")):
        x = {"allocate": "x", "shape": [2], "dtype": "float32", "init": 5}
        use = {"use": "part", "pipeline": used, "inputs": ["x"], "outputs": ["y"]}
        path = write(place, {"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": [x, use]})
    return path


def test_paths_are_relative_to_the_used_file_and_names_show_the_way_to_it(backend, nested):
    pipeline = gpuflow.load(nested)
    assert "part.part.add" in render.as_text(pipeline.plan()) and "part.part.flip" in pipeline.graph
    with pipeline.compile(backend) as executor:
        assert executor.run()["y"].tolist() == [4, 3]


def test_a_worker_that_lacks_a_used_pipelines_files_gets_them(nested, monkeypatch):
    monkeypatch.chdir(nested.parent)
    shipment = shipping.pack(pipeline := gpuflow.load(nested))
    shutil.rmtree(nested.parent / "parts")
    there = shipment.load(shipment.unpack(), pipeline.program.target)
    with Executor(there.lanes("cpu", Options(), Decoder())) as executor:
        assert executor.run()["y"].tolist() == [4, 3]


def test_a_used_pipelines_files_are_protected_and_part_of_the_digest(nested):
    pipeline, deep = gpuflow.load(nested), nested.parent / "parts" / "deep"
    refused = command("run", nested, "--backend", "cpu", "--output", f"y={deep / 'offsets.npy'}")
    assert refused.returncode and np.load(deep / "offsets.npy").tolist() == [1, 2]
    before = tuned.digest(nested, pipeline.program)
    (deep / "deep.yaml").write_text((deep / "deep.yaml").read_text().replace("x + offsets", "x - offsets"))
    assert tuned.digest(nested, gpuflow.load(nested).program) != before


def test_an_error_says_where_its_pipeline_was_used(nested):
    deep = nested.parent / "parts" / "deep" / "deep.yaml"
    deep.write_text(deep.read_text().replace("x + offsets", "x + offset"))
    with pytest.raises(gpuflow.SpecError) as caught:
        gpuflow.load(nested)
    first, inner, outer = str(caught.value).splitlines()
    assert first.startswith(f"{deep}:9:") and "did you mean 'offsets'" in first
    assert inner.startswith(f"  in 'part.part', used at {nested.parent}/parts/pipeline.yaml:")
    assert outer.startswith(f"  in 'part', used at {nested}:")


def test_limits_count_the_inlined_total(tmp_path):
    write(tmp_path, {"version": 1, "nodes": [{"allocate": "x", "shape": [1], "dtype": "bool"}]}, "0.yaml")
    for level in range(1, 7):
        uses = [{"use": f"u{n}", "pipeline": f"{level - 1}.yaml"} for n in range(10)]
        path = write(tmp_path, {"version": 1, "nodes": uses}, f"{level}.yaml")
    with pytest.raises(gpuflow.SpecError, match="limited to 50,000 nodes"):
        gpuflow.load(path)


@pytest.mark.parametrize("keys", [{}, {"pad_to": [4]}])
def test_an_input_that_is_left_out_has_its_default_each_time(backend, keys, tmp_path):
    nodes = [buffer("a", [2], init=1, **keys), buffer("b", [2], init=5), {"compute": "c", "do": "a += b"}]
    path = write(tmp_path, {"version": 1, "inputs": ["a", "b"], "outputs": ["a"], "nodes": nodes})
    loop = {"repeat": 2, "nodes": [{"use": "u", "pipeline": path, "outputs": ["y"]}]}
    with load(loop, outputs=["y"]).compile(backend) as executor:
        assert [it["y"].tolist() for it in executor.stream([{}] * 3)] == [[6, 6]] * 3
        assert not executor.plan.program.written_state


def test_a_resized_image_fills_all_of_an_input_that_pads(tmp_path):
    def nodes(mode):
        return [buffer("a", [16, 16], "uint8", fit={"mode": mode, "size": "s"}), buffer("s", [2], "int32")]

    inner = [*nodes("pad"), {"compute": "c", "do": "size = s + 0"}]
    path = write(tmp_path, {"version": 1, "inputs": ["a"], "outputs": ["size"], "nodes": inner})
    use = {"use": "u", "pipeline": path, "inputs": ["a"], "outputs": ["size"]}
    result = run(
        "cpu", *nodes("stretch"), use, given={"a": np.ones((8, 40), np.uint8)}, inputs=["a"], outputs=["size"]
    )
    assert result["size"].tolist() == [16, 16]


@pytest.mark.parametrize("inner_batch", [False, {"count": "n"}])
def test_a_short_batch_goes_through_a_used_model(backend, inner_batch, tmp_path):
    need_engine(backend, "onnxruntime")
    x, n = buffer("x", [4, 16], "float32"), buffer("n", [], "int32")
    infer = {
        "infer": "m",
        "model": str(models.mlp(tmp_path / "m.onnx")),
        "inputs": ["x[:n]"],
        "outputs": ["y"],
    }
    nodes = [
        x if inner_batch else x | {"count": "n"},
        n,
        infer | {"buckets": [1, 4], "engine": "onnxruntime"},
    ]
    path = write(
        tmp_path, {"version": 1, "inputs": ["x"], "outputs": ["y"], "batch": inner_batch, "nodes": nodes}
    )
    use = {"use": "u", "pipeline": path, "inputs": ["x" if inner_batch else "x[:n]"], "outputs": ["y"]}
    rows = np.random.default_rng(0).normal(size=(7, 16)).astype(np.float32)
    with load(x, n, use, inputs=["x"], outputs=["y"], batch={"count": "n"}).compile(backend) as executor:
        found = [it["y"] for it in executor.stream({"x": row} for row in rows)]
    np.testing.assert_allclose(found, models.mlp_reference(rows), atol=2e-2)


def test_a_count_for_each_sample_comes_back_to_a_caller_without_batch(tmp_path):
    nodes = [buffer("x", [2, 4], count="n"), buffer("n", [2], "int32")]
    path = write(tmp_path, {"version": 1, "inputs": ["x"], "outputs": ["x"], "batch": True, "nodes": nodes})
    use = {"use": "u", "pipeline": path, "inputs": ["a"], "outputs": ["y"]}
    result = run("cpu", buffer("a", [2, 3], init=1), use, outputs=["y", "y_count"])
    np.testing.assert_equal(result, {"y": [[1, 1, 1, 0]] * 2, "y_count": [3, 3]})


@pytest.mark.parametrize(
    ("shape", "counts", "region", "expected"),
    [([4], [], "y[None]", 3), ([1, 4], [], "y[:]", 0), ([3, 4], [], "y[1:2]", 0)],
)
def test_a_count_comes_back_through_a_region(shape, counts, region, expected, tmp_path):
    nodes = [buffer("x", [1, 4], count="n"), buffer("n", [1], "int32")]
    path = write(tmp_path, {"version": 1, "inputs": ["x"], "outputs": ["x"], "batch": True, "nodes": nodes})
    own = [buffer("m", counts, "int32", init=0), buffer("y", shape, init=0, count="m")]
    use = {"use": "u", "pipeline": path, "inputs": ["a"], "outputs": [region]}
    pipeline = load(buffer("a", [1, 3], init=1), *own, use, outputs=["m"])
    with pipeline.compile("cpu") as executor:
        assert executor.run()["m"].tolist() == expected
    assert ("count is dropped" in str(pipeline.program.hints)) == (expected == 0)


def test_a_list_of_text_is_set_as_it_is_written(tmp_path):
    each = {"for": {"name": "names"}, "nodes": [buffer("{name}", init=1)]}
    path = write(tmp_path, {"version": 1, "params": {"names": ["a"]}, "nodes": [each]})
    assert list(gpuflow.load(path, {"names": "[b, c]"}).program.nodes) == ["b", "c"]
    use = {"use": "u", "pipeline": path, "params": {"names": ["p", "q{n}"]}}
    assert list(load(use, params={"n": 2}).program.nodes) == ["u", "u.p", "u.q2"]

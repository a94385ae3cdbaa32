import numpy as np
import pytest

import gpuflow
from gpuflow import ops
from tests import models
from tests.support import buffer, fold, in_turns, load, mix, need_engine, run

FUNCTIONS = """
seen = []

def scale(x, y, gain):
    y[...] = gain * x

def note(label, x):
    seen.append((label, int(x[0])))

def count(total, x):
    total += x

def refuse_three(x):
    if x[0] == 3:
        raise ValueError("three")
"""


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "ops.py").write_text(FUNCTIONS)
    return f"{tmp_path / 'ops.py'}"


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt", "torch"])
def test_two_models_in_parallel_get_new_data_on_each_replay(backend, engine, graph, tmp_path):
    need_engine(backend, engine)
    path = tmp_path / ("model.pt2" if engine == "torch" else "model.onnx")
    models.mlp(path)
    infers = [
        {"infer": f"m{i}", "model": path, "engine": engine, "inputs": [f"x[{i}]"], "outputs": {"y": f"y{i}"}}
        for i in range(2)
    ]
    pipeline = load(buffer("x", [2, 4, 16], "float32"), *infers, inputs=["x"], outputs=["y0", "y1"])
    xs = np.random.default_rng(0).normal(size=(20, 2, 4, 16)).astype(np.float32)
    with pipeline.compile(backend, graph=graph, in_flight=3) as executor:
        assert executor.engines["m0"].startswith(engine) and not executor.plan.options.direct
        found = [[result["y0"], result["y1"]] for result in executor.stream({"x": x} for x in xs)]
    np.testing.assert_allclose(found, models.mlp_reference(xs), atol=2e-2)


@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt", "torch"])
def test_a_model_that_writes_state_serves_lone_items_and_streams_in_turns(backend, engine, tmp_path):
    need_engine(backend, engine)
    path = tmp_path / ("model.pt2" if engine == "torch" else "model.onnx")
    models.mlp(path)
    pipeline = load(
        buffer("x", [4, 16], "float32"),
        buffer("last", [4, 4], "float32", init=0),
        buffer("before", [4, 4], "float32"),
        {"copy": "keep", "from": "last", "to": "before"},
        {"infer": "m", "model": path, "engine": engine, "inputs": ["x"], "outputs": ["last"]},
        inputs=["x"],
        outputs=["before"],
    )
    xs = np.random.default_rng(0).normal(size=(20, 4, 16)).astype(np.float32)
    with pipeline.compile(backend) as executor:
        assert not executor.plan.options.direct
        found = [result["before"] for result in in_turns(executor, ({"x": x} for x in xs))]
    np.testing.assert_allclose(found[1:], models.mlp_reference(xs[:-1]), atol=2e-2)


def test_an_output_that_depends_on_the_data_is_counted(backend, tmp_path):
    need_engine(backend, "onnxruntime")
    models.positive_rows(path := tmp_path / "rows.onnx")
    pipeline = load(
        buffer("x", [4, 2], "float32"),
        buffer("found", [], "int32"),
        buffer("y", [3, 2], "float32", count="found"),
        {"infer": "pick", "model": path, "engine": "onnxruntime", "inputs": ["x"], "outputs": ["y"]},
        inputs=["x"],
        outputs=["y"],
    )
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    with pipeline.compile(backend) as executor:
        for shift in (1, 5, 9, 0):
            np.testing.assert_array_equal(executor.run({"x": x - shift})["y"], (x - shift)[x[:, 0] > shift])
        with pytest.raises(gpuflow.RunError, match="pick"):
            executor.run({"x": x + 1})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": {"xs": "x"}}, r"no input 'xs'; it has x: float32\[batch, 16\]; did you mean 'x'"),
        ({"inputs": ["wide"]}, r"'wide' is float32\[4, 17\], but the model's 'x' is float32\[batch, 16\]"),
        ({"inputs": ["whole"]}, r"'whole' is int32\[4, 16\]"),
        ({"inputs": ["x[1:]"]}, "misaligned"),
        ({"inputs": ["paged"]}, "'paged' is pageable"),
        ({"inputs": {}}, "input 'x' is not bound"),
        ({"outputs": ["x"]}, r"the model's 'y' is float32\[4, 4\]"),
        ({"outputs": ["y", "z"]}, "too many outputs"),
        ({"engine": "onnxrt"}, "did you mean 'onnxruntime'"),
    ],
)
def test_a_wrong_binding_is_told_what_the_model_offers(tmp_path, keys, message):
    models.mlp(path := tmp_path / "model.onnx")
    with pytest.raises(gpuflow.SpecError, match=message):
        load(
            buffer("x", [4, 16], "float32", init=0),
            buffer("wide", [4, 17], "float32", init=0),
            buffer("whole", [4, 16], "int32", init=0),
            buffer("paged", [4, 16], "float32", init=0, memory="host"),
            {"infer": "m", "model": path, "inputs": ["x"], "outputs": ["y"], **keys},
        )


@pytest.mark.parametrize(
    ("arrays", "capture"),
    [("numpy", False), ("cupy", False), ("cupy", True), ("torch", False), ("torch", True)],
)
def test_a_call_works_in_place_on_strided_regions_and_state(backend, functions, arrays, capture):
    if (backend, arrays) != ("cpu", "cupy"):
        pytest.importorskip(arrays)
    common = {"arrays": arrays, "capture": capture}
    pipeline = load(
        buffer("x", [2, 4], "float32"),
        buffer("y", [2, 4], "float32"),
        buffer("total", [2, 4], "float32", init=1),
        {"copy": "clear", "fill": -1, "to": "y"},
        {
            "call": "a",
            "function": f"{functions}:scale",
            "args": ["x[:, ::2]", "y[:, 2:]", "1 / 2"],
            "writes": ["y"],
            **common,
        },
        {
            "call": "b",
            "function": f"{functions}:count",
            "args": ["total", "y"],
            "writes": ["total"],
            **common,
        },
        inputs=["x"],
        outputs=["y"],
    )
    with pipeline.compile(backend, in_flight=3) as executor:
        results = executor.stream({"x": np.full((2, 4), 2 * i, np.float32)} for i in range(10))
        assert [result["y"][1].tolist() for result in results] == [[-1, -1, i, i] for i in range(10)]
        assert executor.read("total")[0].tolist() == [-9, -9, 46, 46]
        assert executor.run({"x": np.full((2, 4), 8, np.float32)})["y"][1].tolist() == [-1, -1, 4, 4]
        assert executor.read("total")[0].tolist() == [-10, -10, 50, 50]


def test_functions_are_called_once_an_item_from_top_to_bottom(backend, functions, tmp_path):
    from gpuflow.engines.python.functions import load_function

    notes = [
        {"call": label, "function": f"{functions}:note", "args": [f"'{label}'", name]}
        for label, name in (("late", "y"), ("early", "x"))
    ]
    pipeline = load(buffer("x"), buffer("y"), mix("k", "x", "x", "y"), *notes, inputs=["x"])
    with pipeline.compile(backend, in_flight=3, shuffle=0 if backend == "cpu" else None) as executor:
        list(executor.stream({"x": np.full(8, i)} for i in range(5)))
    seen = load_function(f"{functions}:note", tmp_path).__globals__["seen"]
    assert seen == [entry for i in range(5) for entry in (("late", 4 * i), ("early", i))]


def test_an_exception_in_a_call_names_the_node_and_leaves_the_executor_usable(backend, functions):
    node = {"call": "guard", "function": f"{functions}:refuse_three", "args": ["x"]}
    found = []
    with load(buffer("x"), node, inputs=["x"], outputs=["x"]).compile(backend, in_flight=4) as executor:
        with pytest.raises(gpuflow.RunError, match="'guard' raised ValueError: three") as caught:
            found.extend(result["x"][0] for result in executor.stream({"x": np.full(8, i)} for i in range(6)))
        assert found == [0, 1, 2] and isinstance(caught.value.__cause__, ValueError)
        assert executor.run({"x": np.full(8, 4)})["x"][0] == 4


@pytest.mark.parametrize("seed", range(6))
def test_a_refused_item_fails_in_its_turn_and_runs_nothing_that_is_after_the_call(backend, functions, seed):
    guard = {"call": "guard", "function": f"{functions}:refuse_three", "args": ["x"]}
    nodes = buffer("x"), buffer("t", init=0), guard, fold("sum", "x", "t", after=["guard"])
    items, found = [{"x": np.full(8, value)} for value in (1, 2, 3)], []
    settings = {"shuffle": seed} if backend == "cpu" else {"graph": bool(seed % 2)}
    with load(*nodes, inputs=["x"], outputs=["t"]).compile(backend, in_flight=4, **settings) as executor:
        with pytest.raises(gpuflow.RunError, match="three"):
            found.extend(result["t"][0] for result in executor.stream(items))
        with pytest.raises(gpuflow.RunError, match="three"):
            executor.run(items[2])
        assert found == [1, 33] and executor.read("t")[0] == 33
        assert executor.run(items[0])["t"][0] == 31 * 33 + 1


def test_a_call_in_a_loop_runs_on_the_host_between_graphs(backend, functions):
    body = [
        mix("k", "x", "x", "y"),
        {"call": "add", "function": f"{functions}:count", "args": ["x", "y"], "writes": ["x"]},
    ]
    result = run(backend, buffer("x", init=1), buffer("y"), {"repeat": 3, "nodes": body}, outputs=["x"])
    assert result["x"].tolist() == [125] * 8


def test_a_created_output_that_nothing_uses_is_pointed_out(tmp_path, caplog):
    models.mlp(path := tmp_path / "model.onnx")
    node = {"infer": "m", "model": path, "inputs": ["x"], "outputs": ["yy"], "options": {"threads": "n - 1"}}
    pipeline = load(buffer("x", [4, 16], np.float32, init=0), node, params={"n": 3})
    assert "'yy' is created here, and nothing reads it" in caplog.text
    assert pipeline.program.ops[0].request.options == {"threads": 2}


@pytest.mark.parametrize("engine", ["onnxruntime", "tensorrt"])
def test_a_model_may_be_given_an_empty_input(backend, engine, tmp_path):
    need_engine(backend, engine)
    graph = "(float[a, 4] past, float[b, 4] new) => (float[c, 4] y) { y = Concat<axis = 0>(past, new) }"
    path = models.onnx_model(tmp_path / "model.onnx", graph)
    buffers = [buffer(name, [rows, 4], "float32") for name, rows in (("past", 0), ("new", 2), ("y", 2))]
    join = {"infer": "join", "model": path, "engine": engine, "inputs": ["past", "new"], "outputs": ["y"]}
    new = np.arange(8, dtype=np.float32).reshape(2, 4)
    with load(*buffers, join, inputs=["past", "new"], outputs=["y"]).compile(backend) as executor:
        np.testing.assert_array_equal(executor.run({"past": new[:0], "new": new})["y"], new)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("x[1:65]", "y[:64]", r"'x\[1:65\]' is misaligned.*multiple of 256"),
        ("x[:64]", "y[2:66]", r"'y\[2:66\]' is misaligned"),
        ("shifted", "y[:64]", "'shifted' is misaligned"),
        ("x[:64]", "x[:64]", "needs its own memory"),
    ],
)
def test_an_engine_is_never_given_a_misaligned_or_overlapping_tensor(source, target, message, tmp_path):
    path = models.onnx_model(tmp_path / "model.onnx", "(float[64] x) => (float[64] y) { y = Neg(x) }")
    buffers = buffer("x", [128], "float32", init=1), buffer("y", [128], "float32")
    infer = {"infer": "m", "model": path, "inputs": [source], "outputs": [target]}
    with pytest.raises(gpuflow.SpecError, match=message):
        load(*buffers, {"allocate": "shifted", "view": "x[4:68]"}, infer, outputs=["y"])


def test_a_sessions_settings_are_not_taken_for_expressions(tmp_path):
    options = {"session": {"session.intra_op_thread_affinities": "1-2"}}
    node = {"infer": "m", "model": str(models.mlp(tmp_path / "m.onnx")), "inputs": ["x"], "outputs": ["y"]}
    pipeline = load(buffer("x", (2, 16), "float32"), node | {"options": options}, inputs=["x"], outputs=["y"])
    assert [op.request.options for op in pipeline.program.find(ops.Infer)] == [options]

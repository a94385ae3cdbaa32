"""``if`` and ``repeat``."""

import numpy as np
import pytest

import gpuflow
from gpuflow.plan import render
from gpuflow.plan.options import Options
from tests.support import buffer, fold, in_turns, load, load_text, mix

WAYS = [{}, {"graph": False}, {"serial": True}, {"disable": ["swap-addresses", "graph-branch", "fuse"]}]
every_way = pytest.mark.parametrize("settings", WAYS, ids=str)


@every_way
def test_state_keeps_its_value_when_its_writer_is_skipped(backend, settings, tmp_path):
    pipeline = load_text(
        tmp_path,
        """
        inputs: [x]
        outputs: [y, last]
        nodes:
          - {allocate: x, shape: [4], dtype: float32}
          - {allocate: last, like: x, init: -1}
          - if: sum(x) > 10
            nodes:
              - {compute: keep, do: "last = x\\ny = 2 * x"}
            else:
              - if: x[0]
                nodes: [{compute: one, do: "y = x + 1"}]
                else: [{compute: none, do: "y = last"}]
        """,
    )
    values = [0, 1, 3, 0, 2, 5, 0]
    with pipeline.compile(backend, **settings) as executor:
        results = list(in_turns(executor, ({"x": np.full(4, it, np.float32)} for it in values)))
    assert [it["y"][0] for it in results] == [-1, 2, 6, 3, 3, 10, 5]
    assert [it["last"][0] for it in results] == [-1, -1, 3, 3, 3, 5, 5]


COLLATZ = """
params: {most: 200, how: ok}
inputs: [n]
outputs: [steps, n]
nodes:
  - {allocate: n, shape: [], dtype: int64}
  - repeat: most
    while: n != 1
    index: steps
    %s
    nodes:
      - if: n %% 2
        nodes: [{compute: up, do: n = 3 * n + 1}]
        else: [{compute: down, do: n //= 2}]
"""


@every_way
def test_while_is_tested_before_each_pass_and_the_index_counts_them(backend, settings, tmp_path, caplog):
    with load_text(tmp_path, COLLATZ % "").compile(backend, **settings) as executor:
        results = list(executor.stream({"n": np.int64(n)} for n in (1, 2, 27, 6)))
    assert [it["steps"] for it in results] == [0, 1, 111, 8] and not caplog.text


def test_either_of_two_conditions_ends_a_loop(backend, tmp_path):
    with load_text(tmp_path, COLLATZ % "until: n > 50").compile(backend) as executor:
        assert [executor.run({"n": np.int64(n)})["steps"] for n in (1, 6, 27)] == [0, 8, 1]


def test_a_loop_that_its_condition_never_ends_is_reported_as_asked(backend, tmp_path, caplog):
    def steps(key, most, *starts):
        with load_text(tmp_path, COLLATZ % key, most=most).compile(backend) as executor:
            return [executor.run({"n": np.int64(n)})["steps"] for n in starts]

    assert steps("exhausted: error", 8, 6) == [8]  # the test after the last pass ends it
    assert steps("exhausted: ok", 7, 6) == [7] and not caplog.text
    assert steps("", 7, 6, 27, 2) == [7, 7, 1] and caplog.text.count("all of its 7 passes") == 1
    with pytest.raises(gpuflow.RunError, match=r"pipeline.yaml:8:\d+: .*all of its 7 passes"):
        steps("exhausted: error", 7, 6)
    assert steps("exhausted: error", 0, 1) == [0]


@every_way
@pytest.mark.parametrize("memory", ["device", "mapped"])
def test_swap_exchanges_contents_after_each_pass(backend, settings, memory, tmp_path):
    pipeline = load_text(
        tmp_path,
        f"""
        inputs: [passes]
        outputs: [a, b]
        nodes:
          - {{allocate: passes, shape: [], dtype: int32}}
          - {{allocate: a, shape: [1031], dtype: uint8, init: 1, memory: {memory}}}
          - {{allocate: b, like: a, init: 0, memory: {memory}}}
          - repeat: 9
            until: i >= passes or a[0] == 55
            index: i
            swap: [[a, b]]
            nodes: [{{compute: add, do: b += a}}]
        """,
    )
    a, b, expected, counts = 1, 0, [], [1, 2, 3, 9, 0, 4, 20]
    for passes in counts:
        for done in range(1, 10):
            a, b = (a + b) % 256, a
            if done >= passes or a == 55:
                break
        expected.append({"a": np.full(1031, a), "b": np.full(1031, b)})
    with pipeline.compile(backend, **settings) as executor:
        np.testing.assert_equal(list(executor.stream({"passes": np.int32(n)} for n in counts)), expected)


def test_nested_loops_may_swap_the_same_buffer(backend):
    inner = {"repeat": 3, "swap": [["b", "c"]], "nodes": [fold("add", "a", "b")]}
    outer = {"repeat": 3, "swap": [["a", "b"]], "nodes": [inner]}
    state = [buffer(name, init=value) for name, value in zip("abc", (1, 2, 3), strict=True)]
    a, b, c = 1, 2, 3
    for _ in range(3):
        for _ in range(3):
            b, c = c, (31 * b + a) % 2**32
        a, b = b, a
    with load(*state, outer, outputs=list("abc")).compile(backend) as executor:
        assert [it[0] for it in executor.run().values()] == [a, b, c]


def test_the_host_drives_a_body_that_cannot_be_captured_and_the_plan_says_why(backend, tmp_path):
    (tmp_path / "own.py").write_text("def double(x):\n    x *= 2\n")
    pipeline = load_text(
        tmp_path,
        """
        inputs: [x]
        outputs: [x]
        nodes:
          - {allocate: x, shape: [2], dtype: int32}
          - repeat: 9
            while: x[0] < 20
            nodes:
              - if: x[1]
                nodes: [{call: twice, function: "own.py:double", args: [x], writes: [x]}]
                else: [{compute: more, do: x += 1}]
        """,
    )
    assert render.as_text(pipeline.plan()).count("by the host, because 'twice' cannot be captured") == 2
    with pipeline.compile(backend) as executor:
        assert executor.run({"x": np.int32([2, 0])})["x"].tolist() == [24, 8]


ALLOCATES = """
from cupy.cuda import get_current_stream, runtime

def double(x):
    stream = get_current_stream().ptr
    runtime.freeAsync(runtime.mallocAsync(256, stream), stream)
    x *= 2
"""


@pytest.mark.gpu
def test_the_host_drives_a_body_that_turns_out_to_allocate(tmp_path, caplog):
    pytest.importorskip("cupy")
    (tmp_path / "allocates.py").write_text(ALLOCATES)
    call = {"call": "c", "function": f"{tmp_path}/allocates.py:double", "arrays": "cupy", "capture": True}
    loop = {"repeat": 3, "nodes": [{"if": "x[0]", "nodes": [call | {"args": ["x"], "writes": ["x"]}]}]}
    with load(buffer("x"), loop, inputs=["x"], outputs=["x"]).compile("cuda") as executor:
        assert [executor.run({"x": np.arange(n, n + 8, dtype=np.uint32)})["x"][1] for n in (0, 1)] == [1, 16]
        assert "because a library allocates GPU memory" in render.as_text(executor.plan)
    assert "if #1 cannot be captured" in caplog.text


@pytest.mark.parametrize(
    ("driver", "methods", "why"),
    [
        ((12, 4), ["graph branch", "kernel"], None),
        ((12, 3), ["host branch", "kernel"], "on the GPU need a driver for CUDA 12.4; this one is for 12.3"),
        ((12, 2), ["host branch", "kernel"], "graphs need a driver for CUDA 12.3; this one is for 12.2"),
    ],
)
def test_the_plan_says_what_an_old_driver_leaves_to_the_host(driver, methods, why):
    branch = {"if": "x[0]", "nodes": [mix("k", "x", "x", "y", salt="x[1]")]}
    plan = load(buffer("x"), buffer("y", init=0), branch, inputs=["x"]).plan(Options(driver=driver))
    steps = [it for it in render.as_json(plan)["steps"] if it["name"] in ("if #1", "k")]
    assert [it["method"] for it in steps] == methods and steps[1]["case"] == "then"
    assert why in render.as_text(plan) if why else not any(it["why"] for it in steps)


SCALARS = """
struct Step { short count; double size; };
__global__ void k(double* out, float gain, Step step, long long offset, bool on) {
    out[0] = on ? gain * step.count * step.size + offset : -1;
}
"""


@every_way
def test_scalar_buffers_stand_for_by_value_arguments(backend, settings):
    launch = {"code": SCALARS, "threads": [1], "args": ["out", "x[0]", ["n", "x[1]"], "i", "on"]}
    body = [{"kernel": "k", **launch, "writes": ["out"]}, {"compute": "sum", "do": "total += out"}]
    pipeline = load(
        buffer("x", [2], "float32"),
        buffer("n", [], "int32"),
        buffer("out", [1], "float64"),
        {"compute": "start", "do": "total = zeros(1, float64)\non = n > 0"},
        {"repeat": 3, "index": "i", "nodes": body},
        inputs=["x", "n"],
        outputs=["total"],
    )
    items = [{"x": np.float32([n / 2, 0.25]), "n": np.int32(n)} for n in range(12)]
    with pipeline.compile(backend, **settings) as executor:
        totals = [it["total"][0] for it in in_turns(executor, items)]
    assert totals == [-3, *(3 * n * n / 8 + 3 for n in range(1, 12))]


@pytest.mark.parametrize("lent", [False, True])
def test_each_item_of_a_fast_stream_gives_a_kernel_its_own_scalar(backend, lent):
    pipeline = load(
        buffer("x"), buffer("y"), mix("k", "x", "x", "y", salt="x[0]"), inputs=["x"], outputs=["y"]
    )
    arrays = [np.full(8, n, np.uint32) for n in range(300)]
    if lent and backend == "cuda":
        arrays[::3] = map(pytest.importorskip("cupy").asarray, arrays[::3])
    with pipeline.compile(backend) as executor:
        assert [it["y"][7] for it in executor.stream({"x": x} for x in arrays)] == list(range(0, 900, 3))


def test_scratch_of_two_branches_is_not_shared_with_what_lives_across_them(backend):
    def side(name, salt):
        return [mix(f"{name}1", "x", "x", name, salt=salt), mix(f"{name}2", name, "kept", "y")]

    branch = {"if": "x[0] % 2", "nodes": side("a", 1), "else": side("b", 2)}
    nodes = mix("k", "x", "x", "kept"), branch, mix("end", "y", "kept", "z")
    pipeline = load(*map(buffer, ["x", "a", "b", "kept", "y", "z"]), *nodes, inputs=["x"], outputs=["z"])
    with pipeline.compile(backend, **({"shuffle": 1} if backend == "cpu" else {})) as executor:
        found = [it["z"][0] for it in executor.stream({"x": np.full(8, n, np.uint32)} for n in range(9))]
    assert found == [3 * (3 * (3 * n + (n ^ (2 - n % 2))) + 4 * n) + 4 * n for n in range(9)]

"""What ``check`` and ``verify`` make of samples that reach each other."""

from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.batches.support import batched, shown, together
from tests.support import buffer, command, write

WEIGHTS = buffer("w", [4, 4], "float32", init={"random": "normal"})
Y = buffer("y", [4, 4], "float32")


def block(kind, value, text, **keys):
    return {kind: value, "nodes": [{"compute": "inner", "do": text}], **keys}


def square(*nodes, **top):
    """A sample is as long as the batch, so that no shape tells the axes apart."""
    return batched(WEIGHTS, *nodes, shape=(4,), **top)


MIXING = [
    ["y = x - mean(x)"],
    ["y = x - mean(x, axis=0)"],
    ["y = x - mean(x, axis=1)"],
    ["y = x.T + 0"],
    ["y = x[::-1] + 0"],
    ["y = x - x[0]"],
    ["y = softmax(x, axis=0)"],
    ["y = cumsum(x, axis=0)"],
    ["v, _at = topk(x.T, 4)", "y = v.T + 0"],
    ["y = w @ x"],
    ["y = x @ x.T"],
    ["y = x.reshape(2, 8).T.reshape(4, 4) + 0"],
    ["y = concatenate([x[1:], x[:1]])"],
    ["m = max(x)", "t = x * 2", "y = t / m"],
    ["y = x * 2", "y[0] = x[1]"],
    ["y = x * 2", block("if", "max(x) > 10", "y /= 10")],
    ["y = x * 2", block("if", "x[0, 0] > 10", "y /= 10")],
    ["y = x * 2", block("repeat", 5, "y /= 2", until="max(y) < 1")],
    ["y = x * 0; t = x + 0", block("repeat", 2, "y[...] = t; t[...] = x.T")],
    [Y, {"copy": "others", "from": "x[:2]", "to": "y[2:]"}, {"copy": "own", "from": "x[:2]", "to": "y[:2]"}],
]
APART = [
    ["y = x - mean(x, axis=1, keepdims=True)"],
    ["y = (x.T - mean(x, axis=1)).T + 0"],
    ["t = x.T + 0", "y = softmax(t, axis=0).T + 0"],
    ["y = x @ w"],
    ["y = (w @ x.T).T + 0"],
    ["y = x + mean(w)"],
    ["t = x.reshape(16) * 2", "y = t.reshape(4, 4) + 0"],
    ["t = x[::-1] + 0", "y = t[::-1] + 0"],
    ["y = x[arange(4), argmax(x, axis=1)]"],
    ["y, _at = topk(x, 4)"],
    ["y = x - mean(x)", "y[...] = x"],
    ["_unused = mean(x)", "y = x + 1"],
    ["y = x * 2", block("if", "w[0, 0] > 0", "y /= 10")],
    ["y = x * 2", block("repeat", 3, "y[...] = y @ w")],
    [Y, {"for": {"i": [0, 1, 2, 3]}, "nodes": [{"compute": "row{i}", "do": "y[i] = x[i] - mean(x[i])"}]}],
]


@pytest.mark.parametrize("nodes", MIXING, ids=str)
def test_mixing_is_refused(nodes):
    with pytest.raises(gpuflow.SpecError, match=r"mixes the samples of a batch.*'y'.*across_samples: true"):
        square(*nodes)


@pytest.mark.parametrize("nodes", APART, ids=str)
def test_samples_that_stay_apart_pass_and_are_apart(nodes):
    samples = np.random.default_rng(0).normal(size=(4, 4))
    with square(*nodes).compile("cpu") as executor:
        alone = [shown(together(executor, [it]))[0] for it in samples]
        np.testing.assert_allclose(shown(together(executor, samples)), alone, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        [{"compute": "c", "do": "y = x - mean(x)", "across_samples": True}],
        [{"compute": "c", "do": "m = mean(x)", "across_samples": True}, "y = x - m"],
        ["y = x + 0", block("if", "max(x) > 0", "y -= mean(x)", across_samples=True)],
    ],
)
def test_mixing_that_is_meant_runs(nodes):
    with square(*nodes).compile("cpu") as executor:
        assert shown(together(executor, [[0] * 4, [2] * 4] * 2)) == [[-1] * 4, [1] * 4] * 2


def test_a_turned_output_may_be_meant():
    with square({"compute": "c", "do": "y = x.T + 1", "across_samples": True}).compile("cpu") as executor:
        assert shown(together(executor, [[it] * 4 for it in range(4)])) == [[1, 2, 3, 4]] * 4


def test_the_leave_covers_only_its_own_node():
    with pytest.raises(gpuflow.SpecError, match="compute 'c2' mixes"):
        square({"compute": "c", "do": "t = x - mean(x)", "across_samples": True}, "y = t - t[0]")


def test_the_batch_is_followed_through_use_and_the_line_is_named():
    part = "version: 1\ninputs: [a]\noutputs: [b]\nnodes:\n  - {allocate: a, shape: [4, 4], dtype: float32}\n"
    part = write(Path.cwd(), part + "  - {compute: centre, do: b = a - mean(a)}\n", "part.yaml")
    using = {"use": "part", "pipeline": str(part), "inputs": {"a": "x"}, "outputs": {"b": "y"}}
    with pytest.raises(gpuflow.SpecError, match=r"part\.yaml:6:.*mixes the samples"):
        square(using)
    assert square(using | {"across_samples": True}).outputs == ("y",)


def test_state_and_a_batch_of_one_may_hold_anything():
    total = buffer("total", [], "float32", init=0)
    nodes = buffer("real", [], "int32"), total, "total += sum(x); y = x + total"
    assert square(*nodes, batch={"count": "real"}).outputs == ("y",)
    assert batched("y = x - mean(x)", rows=1).outputs == ("y",)


def kernel(index, **keys):
    code = f"__global__ void k(const float* x, float* y) {{ int i = threadIdx.x; y[i] = x[i] + x[{index}]; }}"
    return {"kernel": "k", "code": code, "grid": 1, "block": 16, "args": ["x", "y"], **keys}


def test_what_a_kernel_writes_is_followed():
    with pytest.raises(gpuflow.SpecError, match="mixes the samples"):
        square(Y, kernel("i"), "y -= mean(y)")


def centre(x, y):
    y[...] = x - x.mean()


@pytest.mark.parametrize(
    ("node", "mixes"),
    [
        (kernel("i ^ 1"), False),
        (kernel("i ^ 4"), True),
        (kernel("15"), True),
        (kernel("15", across_samples=True), False),
        (
            {
                "call": "k",
                "function": "tests.batches.test_mixing:centre",
                "args": ["x", "y"],
                "writes": ["y"],
            },
            True,
        ),
    ],
)
def test_verify_changes_the_neighbours(backend, node, mixes):
    x = buffer("x", [4, 4], "float32", init={"random": "normal"})
    spec = {"version": 1, "batch": True, "inputs": ["x"], "outputs": ["y"], "nodes": [x, Y, node]}
    done = command("verify", write(Path.cwd(), spec), "--backend", backend, cwd=Path(__file__).parents[2])
    printed = " ".join((done.stdout + done.stderr).split())
    assert (done.returncode, "'k' mixes the samples" in printed) == (mixes, mixes), printed


def scale_if_bright(x, y):
    y[...] = x / 255 if x.max() > 1 else x


def test_verify_leaves_a_sample_with_no_neighbour_as_it_was():
    call = {"call": "k", "function": f"{__name__}:scale_if_bright", "args": ["x", "y"], "writes": ["y"]}
    x = buffer("x", [8, 4], "float32")
    nodes = [x, Y | {"shape": [8, 4]}, call]
    pipeline = write(
        Path.cwd(), {"version": 1, "batch": True, "inputs": ["x"], "outputs": ["y"], "nodes": nodes}
    )
    np.save(data := Path("x.npy").absolute(), np.float32([[0.5] * 4, *[[200] * 4] * 7]))
    done = command("verify", pipeline, "-i", data, "--backend", "cpu", cwd=Path(__file__).parents[2])
    assert done.returncode == 1 and "mixes the samples" in " ".join((done.stdout + done.stderr).split())

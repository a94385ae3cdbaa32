"""Named numbers and params keep their kind and digits."""

import json

import numpy as np
import pytest

import gpuflow
from gpuflow.compute.functions import FUNCTIONS
from gpuflow.errors import SpecError
from gpuflow.spec import expressions, scalars
from tests.compute.harness import assert_same, check, normal, step
from tests.support import buffer, load, run, write

ADD = "__global__ void add(long long* n, float by) { *n += by; }"


def test_a_named_number_is_plain_in_later_nodes_and_in_expressions(backend):
    given = {"d": normal(2, 3, dtype=np.float64), "p": np.uint8([20, 7])}
    nodes = [
        buffer("d", (2, 3), "float64"),
        buffer("p", (2,), "uint8"),
        step("name", "dt = 0.1\nH, W = d.shape\nk = 3\nminus = -1.5"),
        buffer("turned", ("W", "H"), "float64"),
        {"for": {"i": "range(H)"}, "let": {"w": "W"}, "nodes": [step("f{i}", "row{i} = d[i, :w] * {dt}")]},
        {
            "repeat": "k",
            "nodes": [step("use", "turned = d.reshape(W, H) * dt\nq = p * k\nsquare = {minus} ** 2")],
        },
    ]
    result = run(
        backend, *nodes, given=given, inputs=["d", "p"], outputs=["turned", "row1", "q", "dt", "square"]
    )
    expected = given["d"].reshape(3, 2) * 0.1, given["d"][1] * 0.1, np.uint8([60, 21]), 0.1, 2.25
    for got, wanted in zip(result.values(), expected, strict=True):
        assert_same(got, wanted)


def test_one_that_is_written_again_ends_as_in_numpy(backend):
    arrays = {"x": normal(3), "i": np.int32([5, 6, 7]), "d": normal(3, dtype=np.float64)}
    start = "t = 0.0; a = 0; b = 0.0; c = 0; e = 0; f = 0; g = False; h = 0; j = 1; k = 0; z = 0.0"
    body = (
        "late = h; h = k; k = k + 0.1; t += dt; a += x.sum(); b = b + d[0]; c += i[0]; e += 0.1; f += x; "
        "g = g | (x[0] > 9); j *= 2; z += 1j; w = x * t"
    )
    names = [*"tabcefghjkzw", "late"]
    nodes = [buffer(name, (3,), it.dtype.name) for name, it in arrays.items()]
    nodes += [step("start", start), {"repeat": 30, "nodes": [step("pass", body)]}]
    result = run(backend, *nodes, given=arrays, inputs=list(arrays), outputs=names, params={"dt": 0.001})
    exec(f"{start}\nfor _ in range(30): {body}", {"dt": 0.001}, arrays)
    for name in names:
        assert_same(result[name], arrays[name], name, 1e-6 if name in "aw" else 0)


def test_a_clock_in_the_state_keeps_its_digits(backend):
    setup = [step("start", "t = 0.0\nrate = 3\ntotal = 0")]
    nodes = step("tick", "now = t * rate\nt += 0.1\ntotal += ones(rate).sum()")
    with load(nodes, setup=setup, outputs=["now"]).compile(backend) as executor:
        assert [executor.run()["now"] for _ in range(3)] == [0, 0.1 * 3, (0.1 + 0.1) * 3]
        assert_same(executor.read("total"), np.float32(9))


def test_what_setup_has_made_of_a_weak_float_keeps_its_digits(backend):
    setup = [step("start", "s = arange(3) + 1.7e9; early = s - 1.7e9")]
    result = run(backend, step("f", "s = ones(3); y = early.copy()"), setup=setup, outputs=["y"])
    assert_same(result["y"], np.arange(3.0))


def test_an_integer_stays_wide_enough_for_its_numbers(backend):
    nodes = [
        step("start", "a = -1; b = 0; p = uint8(7)"),
        {"if": "p > 9", "nodes": [step("f", "a = p; b = p; b = 300")]},
    ]
    result = run(backend, *nodes, outputs=["a", "b"])
    assert_same(result["a"], np.int64(-1))
    assert_same(result["b"], np.int64(0))


@pytest.mark.parametrize("late", [False, True])
def test_a_branch_or_a_later_loop_takes_no_digits_from_what_comes_without_it(backend, late):
    untaken = {"if": "f[0] > 5", "nodes": [step("never", "t = f[0]; n = uint8(f[0]); a = f; best = f[0]")]}
    tick = step("tick", "t += 0.01; n += 1; since = t - 1e6")
    nodes = [
        step("start", "f = ones(3); t = 1e6; n = 0; best = -inf; a = arange(3) + 1.7e9; b = a.copy()"),
        step("early", "before = b - 1.7e9"),
        {"repeat": 300, "nodes": [untaken, tick][:: -1 if late else 1]},
        {"repeat": 1, "nodes": [step("narrow", "b = f * 2")]},
    ]
    result = run(backend, *nodes, outputs=["since", "n", "a", "before", "best", "b"])
    expected = 3.0, 300, np.arange(3) + 1.7e9, np.arange(3.0), np.float32(-np.inf), np.full(3, 2.0)
    for got, wanted in zip(result.values(), expected, strict=True):
        assert_same(got, wanted, tolerance=1e-7 if got.ndim == 0 else 0)


def test_a_number_that_a_later_node_writes_is_no_constant(backend):
    kernel = {"kernel": "add", "code": ADD, "grid": 1, "block": 1, "args": ["n", "by"]}
    nodes = [
        step("start", "n = 0; by = 2.0; share = 0.0; m = 0"),
        {"repeat": 2, "nodes": [{"if": "m > 0", "nodes": [step("f", "share = 1 / m")]}, step("g", "m += 4")]},
        kernel,
        step("end", "y = 1 / n + zeros({int(by)})"),
    ]
    result = run(backend, *nodes, outputs=["share", "y"])
    assert (result["share"], result["y"].tolist()) == (0.25, [0.5, 0.5])


def test_a_mistake_beside_a_named_number_is_told_as_it_is():
    start = step("start", "n = 0; w = 2")
    with pytest.raises(SpecError, match="unknown name 'typo'"):
        load(start, step("f", "y = zeros(w) + typo"))
    with pytest.raises(SpecError, match="divides by zero"):
        load(start, step("f", "y = 1 / n"))
    with pytest.raises(SpecError, match="must be known before the run"):
        load(start, {"repeat": 2, "nodes": [step("f", "y = zeros(w)\nw += 1")]})


def test_a_number_that_one_branch_names_is_not_known_after_it(backend):
    start, use = step("start", "c = ones(()) > 2"), step("use", "y = ones(()) * k")
    branch = {"if": "c", "nodes": [step("yes", "k = 1")]}
    with pytest.raises(SpecError, match="written on only some paths"):
        load(start, branch, use)
    assert run(backend, start, branch | {"else": [step("no", "k = 2.5")]}, use, outputs=["y"])["y"] == 2.5


def test_types_that_do_not_settle_are_refused():
    names = [f"a{n}" for n in range(40)]
    body = "\n".join(f"{one} = {other}" for one, other in zip(names, [*names[1:], "ones(())"], strict=True))
    with pytest.raises(SpecError, match="through 32 passes"):
        load(
            step("start", "\n".join(f"{it} = 0" for it in names)), {"repeat": 50, "nodes": [step("f", body)]}
        )


@pytest.mark.parametrize("given", [{"gain": 2}, {"gain": "2"}, {"gain": 2, "derived": "2"}])
def test_a_float_param_stays_a_float_everywhere(backend, given, tmp_path):
    inner = {"version": 1, "params": {"by": 0.5}, "inputs": ["x"], "outputs": ["y"]}
    path = write(tmp_path, inner | {"nodes": [buffer("x", (1,), "uint8"), step("f", "y = x * {by}")]})
    nodes = [
        buffer("x", (1,), "uint8"),
        {"use": "u", "pipeline": str(path), "params": {"by": 2}, "inputs": ["x"], "outputs": ["d"]},
        {"for": {"g": ["gain"]}, "nodes": [step("f", "a = x * {gain}\nb = x * derived\nc = x * g")]},
    ]
    params = {"gain": 1.5, "derived": {"expr": "gain * 1"}}
    loaded = gpuflow.load(
        {"version": 1, "params": params, "inputs": ["x"], "outputs": [*"abcd"], "nodes": nodes}, given
    )
    with loaded.compile(backend) as executor:
        assert [it.tolist() for it in executor.run({"x": np.uint8([200])}).values()] == [[400.0]] * 4
    assert json.dumps(dict(loaded.params)) == '{"gain": 2.0, "derived": 2.0}'


def test_an_expression_means_the_same_in_a_statement():
    texts = [
        "6 & 3", "6 | 3", "6 ^ 3", "~6", "true & false", "~true", "pi", "-inf", "np.pi", "math.floor(2.5)",
        "x.ndim", "x.nbytes", "x.stride[0]", "(x.shape[1:] + (7,) * 2)[1]", "len(range(1, 9, 3))",
        "round(2.567, 2)", "round(25, -1)", "round(-3.5)", "clip(7, 1, 2.5)", "where(n > 2, 1, 0.5)",
        "min(1, 2.0)", "max(3, 1, 2)",
        "max(x.shape)", "sigmoid(-1000)",
    ]  # fmt: skip
    for name, function in scalars.FUNCTIONS.items():
        numbers = [("1" if "arc" in name else "7", "2", "9"), ("0.75", "2", "9")][
            : 1 if name == "ceil_div" else 2
        ]
        texts += [f"{name}({', '.join(it[: function.fewest])})" for it in numbers if name != "range"]
    names = {"n": 3, "x": expressions.Sized("x", 6, 24, (2, 3), (3, 1))}
    cases = {text: expressions.evaluate(text, names) for text in texts}
    check("cpu", {"x": normal(2, 3)}, cases, tolerance=1e-15, params={"n": 3})


def test_an_expression_knows_each_function_of_real_numbers():
    from gpuflow.compute.functions import elementwise

    own = {name for name, it in FUNCTIONS.items() if it.function.__module__ == elementwise.__name__}
    assert own - scalars.FUNCTIONS.keys() == {"astype", "copy", "real", "imag", "conj", "angle"}

import numpy as np
import pytest

import gpuflow
from gpuflow.errors import RunError, UsageError
from tests.compute.harness import assert_same, compute, integers, normal, pipeline
from tests.support import buffer, load, run, write


def statements(name, *lines, **keys):
    return {"compute": name, "do": "\n".join(lines), **keys}


def test_the_right_side_is_read_before_anything_is_written(backend):
    arrays = {name: normal(70, 70, seed=seed) for seed, name in enumerate("uvwabc")}
    lines = [
        "u[1:-1] = u[:-2] + u[2:]", "v += v.T", "w[...] = w[::-1] - w[0]", "a, b = b + 0, a * 2",
        "c -= c.max(axis=1, keepdims=True)", "c[::2, 1::3] *= 2", "c[-1] = 7",
    ]  # fmt: skip
    results = compute(backend, arrays, lines, arrays)
    expected = {name: data.copy() for name, data in arrays.items()}
    exec("\n".join(lines), {}, expected)
    for name in arrays:
        assert_same(results[name], expected[name], name)


def test_the_indexes_of_all_targets_are_read_before_any_is_written(backend):
    results = compute(backend, {"x": np.int32([4, 9, 1, 6])}, ["x[argmax(x)], x[argmin(x)] = 0, 20"], ["x"])
    assert results["x"].tolist() == [4, 0, 20, 6]


def test_a_buffer_keeps_its_shape_and_dtype_and_a_new_name_is_a_value(backend):
    x = integers(6, high=300)
    nodes = [buffer("small", (2, 6), "uint8"), buffer("real", (6,), "float16"), buffer("flag", (2,), "bool")]
    lines = ["small = x", "real = x", "flag = 1", "y = x[:]", "x += 1", "z = y", "z = z[:2] * 0.5"]
    results = compute(backend, {"x": x}, lines, ["small", "real", "flag", "y", "z"], nodes=nodes)
    expected = (
        np.stack([x, x]).astype(np.uint8),
        x.astype(np.float16),
        np.ones(2, bool),
        x,
        x[:2] / 2,
    )
    for got, wanted in zip(results.values(), expected, strict=True):
        assert_same(got, wanted)


def test_within_its_node_a_named_number_stays_a_number(backend):
    arrays = {"d": normal(2, 3, dtype=np.float64), "p": np.uint8([200, 7])}
    lines = [
        "H, W = d.shape", "dt = 0.1", "y = d.reshape(W, H) * dt", "s = 0", "s += d.sum()  # {no template}",
        "w = [1.0, 2.0]", "w[0] = 5", "z = p * w", "W *= 2", "n = arange(W)",
    ]  # fmt: skip
    results = compute(backend, arrays, lines, ["y", "s", "z", "n", "H"])
    expected = arrays["d"].reshape(3, 2) * 0.1, arrays["d"].sum(), np.float32([1000, 14]), np.arange(6), 2
    for got, wanted in zip(results.values(), expected, strict=True):
        assert_same(got, wanted, tolerance=1e-15)


def test_a_float_param_stays_a_float_and_its_lists_are_arrays(backend):
    text = "y = p * gain\nmiddle = (low + high) / 2 * 10\nthree = stack([p] * 3).reshape((1,) * 2 + (-1,))"
    spec = {"version": 1, "params": {"gain": 1.5, "low": [0.5, 1], "high": [3.0, 6]}, "inputs": ["p"]}
    spec |= {
        "nodes": [buffer("p", (2,), "uint8"), statements("w", text)],
        "outputs": ["y", "middle", "three"],
    }
    with gpuflow.load(spec, {"gain": 2, "low": [1, 2]}).compile(backend) as executor:
        result = executor.run({"p": np.uint8([200, 7])})
    assert_same(result["y"], np.float32([400, 14]))
    assert_same(result["middle"], np.float64([20, 40]))
    assert result["three"].tolist() == [[[200, 7] * 3]]


def test_a_view_of_a_created_name_sees_later_assignments(backend):
    nodes = (
        statements("first", "y = arange(4)"),
        {"allocate": "tail", "view": "y[2:]"},
        statements("second", "y = y * 3"),
    )
    assert run(backend, *nodes, outputs=["tail"])["tail"].tolist() == [6, 9]


def test_a_solver_carries_its_values_round_a_repeat(backend):
    random = np.random.default_rng(0)
    m = random.normal(size=(40, 40))
    a, b = m @ m.T + 40 * np.eye(40), random.normal(size=40)
    body = statements(
        "step", "q = sum(a * p, axis=1)", "alpha = rr / sum(p * q)", "x += alpha * p", "r = r - alpha * q",
        "before = rr", "rr = sum(r * r)", "p = r + rr / before * p", "passes += 1",
        "done = int32(rr < tol ** 2)",
    )  # fmt: skip
    nodes = [
        buffer("a", a.shape, "float64"),
        buffer("b", b.shape, "float64"),
        statements("start", "x = b * 0", "r = b", "p = b", "rr = b @ b", "passes = 0"),
        {"repeat": 100, "until": "done", "nodes": [body]},
    ]
    top = {"inputs": ["a", "b"], "outputs": ["x", "passes"], "params": {"tol": 1e-10}}
    result = run(backend, *nodes, given={"a": a, "b": b}, **top)
    assert_same(result["x"], np.linalg.solve(a, b), tolerance=1e-9)
    assert 10 < result["passes"] < 50


def test_a_bad_index_fails_its_item_and_touches_nothing_else(backend, tmp_path):
    path = write(
        tmp_path,
        """
        version: 1
        inputs: [step, new]
        outputs: [row]
        nodes:
          - {allocate: step, shape: [], dtype: int64}
          - {allocate: new, shape: [2, 3], dtype: float32}
          - {allocate: past, shape: [2, 4, 3], dtype: float32, init: 0}
          - compute: remember
            do: |
              past[..., step, :] += new
              row = past[0, step - 1]
        """,
    )
    new = np.ones((2, 3), np.float32)
    with gpuflow.load(path).compile(backend) as executor:
        items = [{"step": np.int64(step), "new": new} for step in (1, 4, -2, -(2**40), 2)]
        results = list(executor.stream(items, errors="return"))
        past = executor.read("past")
    assert (
        str(results[1])
        == f"{path}:10:7: compute 'remember': the index 4 is outside axis 1 of float32[2, 4, 3]"
    )
    assert f"the index {-(2**40)} is outside" in str(results[3])
    assert [results[at]["row"].tolist() for at in (0, 2, 4)] == [[0] * 3, [1] * 3, [1] * 3]
    assert past[1, :, 0].tolist() == [0, 1, 2, 0]


def test_failures_are_told_apart_in_a_fast_stream_and_with_outputs_on_the_device(backend):
    arrays = {"x": np.arange(4), "i": np.array(0)}
    loaded = pipeline(arrays, ["y = x[i] ** (2 - i) if i != 9 else -1"], ["y"])
    items = [arrays | {"i": np.array(number % 10)} for number in range(200)]
    with loaded.compile(backend) as executor:
        for number, result in enumerate(executor.stream(items, errors="return")):
            if (i := number % 10) in (0, 1, 2, 9):
                assert result == {"y": -1 if i == 9 else i ** (2 - i)}
            else:
                assert ("exponent -1 is negative" if i == 3 else f"the index {i} is outside") in str(result)
    with loaded.compile(backend, outputs_on="device") as executor, pytest.raises(RunError, match="index 5"):
        assert list(executor.run(items[1])) == ["y"]
        executor.run(items[5])


def test_a_slice_that_ends_at_a_buffer_sets_a_count(backend):
    x = integers(5, 2, low=1)
    nodes = [buffer("m", (), "int32"), buffer("given", (5, 2), "int32", count="m")]
    lines = ["y = x[:n]", "given = (x * 2)[: n - 1]", "full = y + 0", "n += 1"]
    with pipeline({"x": x, "n": np.array(3, np.uint8)}, lines, ["y", "given", "full"], nodes).compile(
        backend
    ) as executor:
        result = executor.run({"x": x, "n": np.uint8(3)})
        with pytest.raises(RunError, match="the end of the slice is 6, but must lie between 0 and 5"):
            executor.run({"x": x, "n": np.uint8(6)})
    assert_same(result["y"], x[:3])
    assert_same(result["given"], x[:2] * 2)
    assert_same(result["full"], np.pad(x[:3], ((0, 2), (0, 0))))


def test_under_batch_each_sample_has_a_count_and_a_failure_of_its_own(backend):
    lines = ["at, found = find(x > 0, 3)", "y = take_along_axis(x, at, 1)[:, :found]"]
    samples = [[1, 0, 2, 0], [0, 0, 0, 0], [1, 1, 1, 1], [0, 5, 0, 0], [0, 7, 8, 9]]
    with pipeline({"x": integers(2, 4)}, lines, ["y"], batch=True).compile(backend) as executor:
        results = list(executor.stream(({"x": np.int32(it)} for it in samples), errors="return"))
    assert [results[at]["y"].tolist() for at in (0, 1, 3, 4)] == [[1, 2], [], [5], [7, 8, 9]]
    assert "find found 4" in str(results[2])


def test_params_loop_variables_and_names_that_python_keeps(backend, tmp_path):
    path = write(
        tmp_path,
        """
        version: 1
        params: {mean: [0.5, 1, 2], kind: float16, pi: 3, mode: edge, flip: false}
        inputs: [in]
        outputs: [lambda, part0, part1]
        nodes:
          - {allocate: in, shape: [2, 3], dtype: float32}
          - compute: lambda
            do: |
              # A comment, and a statement over two lines.
              lambda = (in - mean
                        + pi).astype(kind)
          - for: {i: range(2)}
            nodes:
              - compute: "cut{i}"
                do: part{i} = pad(in[i], 1, mode)[::-1 if flip and mode == 'edge' else 1]
        """,
    )
    x = np.float32([[1, 2, 3], [4, 5, 6]])
    with gpuflow.load(path, {"mean": "[1, 2, 3.5]", "flip": True}).compile(backend) as executor:
        result = executor.run({"in": x})
    assert_same(result["lambda"], np.float16(x - [1, 2, 3.5] + 3))
    assert result["part1"].tolist() == [6, 6, 5, 4, 4]
    with pytest.raises(UsageError, match="takes a list of numbers"):
        gpuflow.load(path, {"mean": 3})
    assert load(params={"mean": [1, [2.5]]}).params == {"mean": (1, (2.5,))}

"""A count follows its axis, and reductions along that take only the real part."""

import os
import random

import numpy as np
import pytest

from gpuflow.errors import SpecError
from gpuflow.ops import Generated
from tests.compute.harness import assert_same, integers, step
from tests.support import buffer, load, write

SEEDS = range(int(os.environ.get("GPUFLOW_TEST_SEEDS", 2)))
NUMPY = vars(np) | {"fftshift": np.fft.fftshift}
X = buffer("n", (), "int32"), buffer("x", (6,), "float32", count="n")
W = buffer("m", (), "int32"), buffer("w", (6,), "float32", count="m")
SET = "__global__ void set(const float* x, float* y) { y[threadIdx.x] = 1; }"


def results(backend, *nodes, outputs="y", **given):
    given = {"x": np.float32([1, 5]), "w": np.float32([2, 4, 6])} | given
    with load(*X, *W, *nodes, inputs=["x", "w"], outputs=outputs.split()).compile(backend) as executor:
        return [it.tolist() for it in executor.run(given).values()]


def test_each_reduction_takes_the_real_part(backend):
    cases = {
        "sum(z)": -8, "mean(z)": -4, "var(z)": 4, "std(z)": 2, "max(z)": -2, "min(-z)": 2, "argmax(z)": 0,
        "all(z < -1)": True, "any(z == -1)": False, "mean(z, where=z > -3)": -2,
        "sum(ones(6), where=z < 0)": 2, "softmax(z * 0)": [0.5, 0.5, 0, 0, 0, 0],
        "cumsum(z)": [-2, -8, -8, -8, -8, -8], "mean(cumsum(z))": -5, "topk(z, 3)[1]": [0, 1, 2],
        "mean(topk(z, 3)[0])": -4, "mean(z + w)": -1, "mean(z[1:])": -6, "sum(z[2:])": 0,
        "mean(w[::2] + 1)": 5, "mean(z[:1])": -2, "len(z)": 6, "mean(arange(9)[int32(x)] + 1)": 4,
        "mean((z[:, None] * ones(4)) @ ones((4, 2)))": -16, "z": [-2, -6, -1, -1, -1, -1], "z[-1]": -1,
         "mean(pad(z[:, None], ((0, 0), (1, 0)), 'edge'))": -4, "z @ z": 40,
        "sum(arange(9)[int32(z * z) % 7 * int32(z == -1) * 99 + 1])": 2, "sum(z[::-1])": -12,
        "sum(roll(z, 1))": -12, "sum(z[arange(6)])": -12, "sum(pad(z, 1))": -12, "sum(z.reshape(2, 3))": -12,
        "sum(z[:1] + zeros(3))": -6, "prod(z - 1)": 21, "nanmean(z)": -4, "nansum(z)": -8,
        "linalg.norm(z, 1)": 8, "dot(z, z)": 40, "sum(outer(z, w))": -96, "allclose(z < -1, True)": True,
        "mean(repeat(z, 3))": -4, "sum(ones_like(z))": 2, "sum(meshgrid(z, w)[0])": -24,
        "mean(squeeze(z[None, :, None]))": -4, "sum(vstack([z, z]))": -16, "count_nonzero(z)": 2,
    }  # fmt: skip
    text = "\n".join(f"y{at} = {it}" for at, it in enumerate(cases))
    nodes = step("first", "z = -1 - x"), step("second", text)
    got = results(backend, *nodes, outputs=" ".join(f"y{at}" for at in range(len(cases))))
    assert dict(zip(cases, got, strict=True)) == cases


def random_step(chooser, shape, axis):
    """Text that does the same to an array and to its real part, and the counted axis after it."""
    other = chooser.choice([it for it in range(len(shape)) if it != axis])
    order, start, stride = (
        chooser.sample(range(len(shape)), len(shape)),
        chooser.randint(0, 1),
        chooser.randint(1, 2),
    )
    before, along_other = ":, " * axis, ":, " * other
    text, moved = chooser.choice([
        ("{} * 2 + 1", axis), ("where({0} > 3, {0}, 7)", axis), ("{}.astype(int64)", axis),
        (f"{{}}.transpose({order})", order.index(axis)), (f"{{}}[{before}{start}::{stride}]", axis),
        (f"{{}}[{along_other}::-1]", axis), (f"{{}}[{along_other}[0, -1, 0]]", axis), ("{}[None]", axis + 1),
        (f"concatenate([{{0}}, {{0}} + 1], {other})", axis), (f"roll({{}}, 1, {other})", axis),
        (f"cumsum({{}} + 1, {chooser.choice([axis, other])})", axis), ("stack([{0}, -{0}], -1)", axis),
        (f"{{0}} - {{0}}.sum(axis={chooser.choice([axis, other])}, keepdims=True)", axis),
        (f"{{}}.max(axis={other}, keepdims=True)", axis), (f"flip({{}}, {other})", axis),
        (f"repeat({{}}, 2, {chooser.choice([axis, other])})", axis), ("ones_like({})", axis),
        (f"tile({{}}, {[1 + (it == other) for it in range(len(shape))]})", axis),
        ("expand_dims({}, 0)", axis + 1),
        (f"swapaxes({{}}, {axis}, {other})", other), (f"fftshift({{}}, {other})", axis),
    ])  # fmt: skip
    return text, moved


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("batch", [False, True])
def test_a_sum_after_random_steps_is_that_of_the_real_part(backend, seed, batch):
    chooser, lines, names = random.Random(seed), [], []
    for chain in range(6):
        name, axis, full = "x", 0, np.zeros((13, 3, 2), np.int32)
        for number in range(4):
            text, axis = random_step(chooser, full.shape, axis)
            full = eval(text.format("full"), NUMPY | {"full": full})
            lines.append(f"a{chain}{number} = {text.format(name)}")
            name = f"a{chain}{number}"
        lines.append(f"y{chain} = sum({name} + 1, {axis})")
        names.append(f"y{chain}")
    samples = [integers(length, 3, 2, seed=seed) for length in (13, 0, 1, 8)]
    nodes = [step(f"f{at}", line) for at, line in enumerate(lines)]
    if batch:  # each sample's own count, through a slice of the batch
        inner = [
            step("first", "x = all[1]"),
            *nodes,
            step("last", "; ".join(f"{it} = stack([0 * {it}, {it}])" for it in names)),
        ]
        nodes = [
            buffer("n", (2,), "int32"),
            buffer("all", (2, 13, 3, 2), "int32", count="n"),
            *(it | {"across_samples": True} for it in inner),
        ]
    else:
        nodes = [buffer("n", (), "int32"), buffer("x", (13, 3, 2), "int32", count="n"), *nodes]
    key = "all" if batch else "x"
    with load(*nodes, inputs=[key], outputs=names, batch=batch).compile(backend) as executor:
        for sample in samples:
            got = list(executor.stream([{key: samples[-1]}, {key: sample}]))[1]
            exec("\n".join(lines), NUMPY.copy(), expected := {"x": sample})
            for name in names:
                assert_same(got[name], expected[name], "\n".join(lines))


def test_a_count_that_nothing_needs_costs_no_step():
    kernel = {"kernel": "set", "code": SET, "grid": 1, "block": 6, "args": ["a", "b"]}
    nodes = step("f", "a = x + 1; b = a * 2"), kernel, {"if": "n", "nodes": [step("g", "a = b + a")]}
    plain = buffer("n", (), "int32", init=1), buffer("x", (6,), "float32")
    steps = [len(load(*it, *nodes, inputs=["x"], outputs=["a"]).program.find(Generated)) for it in (X, plain)]
    assert steps[0] == steps[1]


def test_it_keeps_the_count_that_it_was_made_with(backend):
    text = "z = x + 1\nn = 1\nx, z = x * 1, z * 1\ny = stack([mean(z), mean(x)])"
    assert results(backend, step("f", text)) == [[4, 1]]


def test_a_whole_write_sets_it_and_a_partial_one_leaves_it(backend):
    text = (
        "a = x + 1\na[-1] = 9\nb[...] = x + 1\nc = ones(6)\nc += x\nd = x + 1\nd[:] = 1\ne = (x + 1)[:n + 2]"
    )
    nodes = (
        buffer("b", (6,), "float32"),
        step("f", text),
        step("g", "y = stack([sum(a), sum(b), sum(c), sum(d), sum(e)])"),
    )
    assert results(backend, *nodes, outputs="y b e") == [[8, 8, 8, 6, 8], [2, 6, 1, 1, 1, 1], [2, 6, 1, 1]]


@pytest.mark.parametrize(("test", "expected"), [("n == 2", [8, 8, 6]), ("n == 3", [6, 15, 8])])
def test_it_follows_the_path_that_is_taken(backend, test, expected):
    yes, no = step("yes", "a = x + 1\nb = x + 1\nc = ones(6)"), step("no", "b = w + 1\nc = x + 1")
    nodes = step("f", "a = ones(6)"), {"if": test, "nodes": [yes], "else": [no]}
    assert results(backend, *nodes, step("g", "y = stack([sum(a), sum(b), sum(c)])")) == [expected]


@pytest.mark.parametrize("value", ["x + 1", "(roll(x, 6) + 1)[:n]"])
def test_it_reaches_the_start_of_the_next_pass(backend, value):
    loop = {"repeat": 3, "index": "i", "nodes": [step("g", f"y[i] = sum(z)\nz = {value}")]}
    assert results(backend, step("f", "z = ones(6)\ny = zeros(3)"), loop) == [[6, 8, 8]]


def test_state_keeps_it_for_the_next_item_unless_it_builds_up(backend):
    nodes = buffer("total", (6,), "float32", init=1), buffer("last", (6,), "float32", init=1)
    text = "old = sum(last); a = total + x; total = a; last = x + 1; y = stack([sum(total), old, sum(last)])"
    with load(*X, *nodes, step("f", text), inputs=["x"], outputs=["y"]).compile(backend) as executor:
        found = [executor.run({"x": np.float32(x)})["y"].tolist() for x in ([1, 5], [2], [])]
    assert found == [[12, 6, 8], [14, 8, 3], [14, 3, 0]]


def test_a_kernel_that_writes_ends_it_and_one_that_reads_does_not(backend):
    kernel = {"kernel": "set", "code": SET, "grid": 1, "block": 6, "args": ["a", "b"]}
    nodes = step("f", "a = x + 1\nb = x + 1"), kernel, step("g", "y = stack([sum(a), sum(b)])")
    assert results(backend, *nodes) == [[8, 6]]


def test_a_count_holds_from_where_it_is_set_wherever_it_is_allocated(backend):
    nodes = [
        buffer("x", (6,), "float32", count="n"), buffer("k", (), "int32"),
        buffer("z", (6,), "float32", count="k"),
        step("f", "a = mean(x)\nz = arange(6)\nb = sum(z)\nk = 3\ny = stack([a, b, sum(z)])"),
        buffer("n", (), "int32"),
    ]  # fmt: skip
    with load(*nodes, inputs=["x"], outputs=["y"]).compile(backend) as executor:
        assert executor.run({"x": np.float32([1, 5])})["y"].tolist() == [3, 15, 3]


def test_the_padding_of_a_batch_stays_out_of_a_sum_across_it(backend):
    nodes = buffer("x", (4, 2), "float32"), buffer("n", (), "int32"), buffer("total", (), "float32", init=0)
    top = {"batch": {"count": "n"}, "inputs": ["x"], "outputs": ["x"]}
    with load(*nodes, step("f", "total += sum(x + 1)"), **top).compile(backend) as executor:
        executor.map({"x": np.ones((5, 2), np.float32)})
        assert executor.read("total") == 20


@pytest.mark.parametrize("listed", [[], [["n", "m"]], [["m", "n"]]])
@pytest.mark.parametrize("passes", [1, 2])
def test_swap_exchanges_counts_once(backend, listed, passes):
    loop = {"repeat": passes, "swap": [["x", "w"], ["a", "b"], *listed], "nodes": [step("g", "i += 1")]}
    nodes = (
        step("f", "i = 0\na = x + 1\nb = ones(6)"),
        loop,
        step("h", "y = stack([sum(a), sum(b), mean(x)])"),
    )
    expected = [[6, 8, 4], [2, 4, 6], [1, 5]] if passes == 1 else [[8, 6, 3], [1, 5], [2, 4, 6]]
    assert results(backend, *nodes, outputs="y x w") == expected


def test_a_count_stays_where_its_partner_has_none(backend):
    kernel = {"kernel": "set", "code": SET, "grid": 1, "block": 6, "args": ["x", "next"]}
    loop = {"repeat": 3, "swap": [["x", "next"]], "until": "mean(next) == 3", "index": "y", "nodes": [kernel]}
    assert results(backend, buffer("next", (6,), "float32"), loop, outputs="x y") == [[1, 1], 1]


def test_swap_refuses_a_count_that_another_buffer_needs():
    loop = {"repeat": 1, "swap": [["x", "w"]], "nodes": [step("g", "_ = 1")]}
    with pytest.raises(SpecError, match="'n' counts 'other' too"):
        load(*X, *W, buffer("other", (6,), "float32", count="n"), loop, inputs=["x", "w"])


@pytest.mark.parametrize("declared", [{}, {"count": "k"}])
def test_it_goes_into_a_used_pipeline_and_comes_back(backend, declared, tmp_path):
    inner = [
        buffer("k", (), "int32"),
        buffer("v", (4,), "float32", **declared),
        step("f", "mid = mean(v)\nmore = v + 1"),
    ]
    path = str(write(tmp_path, {"version": 1, "inputs": ["v"], "outputs": ["mid", "more"], "nodes": inner}))
    sources = {"x[:4]": 3, "z[1:5]": 6, "wide[:4, 1]": 3}
    nodes = [step("first", "z = x + 1\nwide = stack([w, x], 1)"), buffer("more0", (4,), "float32")]
    for at, source in enumerate(sources):
        nodes.append(
            {"use": f"u{at}", "pipeline": path, "inputs": [source], "outputs": [f"mid{at}", f"more{at}"]}
        )
    last = step("last", "y = stack([mid0, mid1, mid2, mean(more0), mean(more1), mean(more2)])")
    assert results(backend, *nodes, last) == [[*sources.values(), *(it + 1 for it in sources.values())]]

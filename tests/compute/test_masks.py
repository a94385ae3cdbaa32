import os
import random
import re
import warnings

import numpy as np
import pytest

from gpuflow.errors import RunError, SpecError
from tests.compute.harness import (
    NUMPY,
    assert_same,
    check_numpy,
    check_statements,
    compute,
    integers,
    normal,
    pipeline,
    step,
)
from tests.support import buffer, load

SEEDS = range(int(os.environ.get("GPUFLOW_TEST_SEEDS", 2)))


def test_a_mask_on_the_left(backend):
    arrays = {name: normal(30, 50, seed=at) for at, name in enumerate("abcdefg")}
    arrays |= {"rows": normal(30) > 0, "columns": normal(50) > 0, "k": np.array(11)}
    arrays["a"][3, 4] = np.nan
    text = """
        a[isnan(a)] = 0
        a[a < 0] = a.max()
        b[rows] = b[0]
        c[:, columns] *= 2
        d[d > a] = a[d > a] + 1
        e[1:][rows[1:]] = -1
        e[e[::-1] > 0] = 5
        f[:k] = 0
        f[:k] += g[:k]
        g[..., columns] -= 1
    """
    check_statements(backend, arrays, text)


def test_reductions_of_what_a_mask_or_a_slice_takes(backend):
    arrays = {"x": normal(30, 50), "i": integers(30, 50), "rows": normal(30) > 0, "k": np.array(11)}
    taken = ["x[x > 0.5]", "x[rows]", "i[x < 0]", "x[:k]", "(x[rows] * 2 - x[::-1][rows])", "abs(x[:k])"]
    names = ["sum", "mean", "std", "min", "max", "argmax", "median", "count_nonzero", "linalg.norm"]
    texts = [f"{name}({it})" for it in taken[:4] for name in names] + [f"{it}.sum()" for it in taken[4:]]
    texts += [
        "x[rows].mean(axis=0)", "x[:k].max(0)", "x[:, x[0] > 0].sum(1)", "x[x > 9].sum()", "len(x[rows])",
        "x[rows].size", "percentile(x[x > 0], 90)", "(i[i > 0] > 0).all()", "x[x > 9].max(initial=-1)",
    ]  # fmt: skip
    check_numpy(backend, arrays, texts, 1e-5)


def test_a_name_gets_what_a_mask_takes(backend):
    x = normal(300, 3)
    lines = ["y = x[x > 1]", "rows = x[x[:, 0] > 0]", "none = x[x > 9]", "z = y + 1", "ordered = sort(z)"]
    lines += ["places = argsort(x[x < 0])", "steps = diff(y)"]
    names = [it.split()[0] for it in lines]
    results = compute(backend, {"x": x}, lines, names)
    exec("\n".join(lines), NUMPY.copy(), expected := {"x": x})
    for name in names:
        assert_same(results[name], expected[name], name)


def same_as_numpy(backend, text, items, nodes=None, tolerance=1e-5):
    """Each name that starts with y is an output."""
    lines = [it.strip() for it in text.strip().splitlines()]
    names = list(dict.fromkeys(re.findall(r"^(y\w*) =", "\n".join(lines), re.M)))
    buffers = [buffer(name, it.shape, it.dtype.name) for name, it in items[0].items()]
    steps = nodes or [step(f"f{at}", it) for at, it in enumerate(lines)]
    with load(*buffers, *steps, inputs=list(items[0]), outputs=names).compile(backend) as executor:
        for item in items:
            results = executor.run(item)
            exec("\n".join(lines), NUMPY.copy(), expected := {key: it.copy() for key, it in item.items()})
            for name in names:
                shown = next(it for it in lines if it.startswith(f"{name} ="))
                assert results[name].shape == np.shape(expected[name]), shown
                np.testing.assert_allclose(results[name], expected[name], tolerance, tolerance, err_msg=shown)


def taking(*counts, size=12):
    """Items in which so many values are positive."""
    signs = (np.random.default_rng(it).permutation(np.where(np.arange(size) < it, 1, -1)) for it in counts)
    return [{"x": np.float32(it) * (1 + abs(normal(size))), "p": normal(size, 3)} for it in signs]


def outputs(cases):
    return "\n".join(f"y{at} = {it}" for at, it in enumerate(cases))


@pytest.mark.parametrize("z", ["z", "x[x > 0]"])
def test_what_a_mask_takes_ends_where_it_does_in_numpy(backend, z):
    cases = [
        "Z[-1]", "Z[0]", "len(Z)", "Z.sum() / Z.size", "Z.shape[0]", "sort(Z)[::-1][:2]", "Z[-2:].mean()",
        "sort(Z)[1:-1].mean()", "argsort(Z)[-3:]", "Z[[0, -1, -2]]", "Z[len(Z) // 2]", "flip(Z)", "Z @ Z",
        "concatenate([Z, -Z, [7.0]])", "append(Z, 1)", "Z[1:] - Z[:-1]", "Z * arange(len(Z))", "Z[Z > 1.5]",
        "Z + ones(Z.shape)", "Z[len(Z) // 2 :]", "Z[:3] * [1.0, 2, 3]", "take(Z, -1)", "Z[argsort(-Z)]",
        "convolve(Z, [1.0, 2, 3], 'same')", "flatnonzero(Z > 1.5)", "x[flatnonzero(x > 0)[-1]]", "roll(Z, 2)",
        "p[x > 0][-1]", "p[x > 0].sum(1)", "p[x > 0].T[:, -2:].sum(1)", "p[x > 0][::-1, 0] * Z", "pad(Z, 2)",
        "Z if len(Z) > 5 else x", "Z if len(Z) > 5 else zeros(1)", "(x[x < 0] if len(Z) < 5 else Z).mean()",
        "percentile(x, Z)", "arange(1, len(Z) + 1) / len(Z)", "diff(Z) * arange(len(Z) - 1)",
        "p[x > 0].size", "cumsum(Z)[-1]", "diff(Z, append=0)[-2:]", "ndimage.median_filter(Z, 3)[::-1]",
        "signal.lfilter([0.5], [1, -0.5], Z)[-1]", "sliding_window_view(Z, 3).mean(1)", "repeat(Z, 2)[-3:]",
    ]  # fmt: skip
    same_as_numpy(backend, "z = x[x > 0]\n" + outputs(cases).replace("Z", z), taking(3, 7, 12))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_slices_of_what_a_mask_takes(backend, seed):
    chooser = random.Random(seed)

    def cut():
        bounds = (chooser.choice(["", chooser.randint(-14, 14), "len(z) - 4", "len(z) // 3"]) for _ in "ab")
        return "{}:{}:{}".format(*bounds, chooser.choice(["", 2, 3, -1, -2]))

    text = "z = x[x > 0]\n" + outputs([f"z[{cut()}]" for _ in range(8)] + [f"z[1:-1][{cut()}]"])
    text += "".join(f"\nw{at} = z.copy()\nw{at}[{cut()}] += 9\nyw{at} = w{at}" for at in range(4))
    same_as_numpy(backend, text, taking(0, 1, 5, 11, 12))


def test_it_is_written_and_written_back(backend):
    text = """
        m = x > 0
        z = x[m]
        a = x.copy()
        a[m] = z * 2
        a[m] += z[::-1]
        ya = a
        i = arange(12)
        x[~m] = interp(i[~m], i[m], z)
        yb = x
        z[-1] = 5
        z[1:-1] = z[2:]
        yc = z.copy()
        z[:] = 2
        yd = z[-1] + len(z)
        full_size = zeros(12)
        full_size[: len(z)] = z
        ye = full_size
        p[m] = p[m][::-1]
        yf = p
        z = x[x > -9] + 1
        yg = z[-1] + z.sum()
        z = x[m]
        z = ones(12)
        yh = z[-1] + z.sum()
        yi = x[m]
        yi = x * 2
        yj = x[: sum(m)]
        yj = x + 1
        z = x[m]
        z = z.sum() + x
        yk = z[-1] + z.mean()
    """
    same_as_numpy(backend, text, taking(3, 7, 12))


def test_masks_are_read_before_any_of_several_targets_is_written(backend):
    lines = ["z = x[x > 0]", "a, b = zeros(4), zeros(4)"]
    lines += ["x[:], a[x > 0], b[: len(z)] = x[::-1], z * 2, x[x > 0]"]
    found = compute(backend, {"x": np.float32([1, 2, -3, -4])}, lines, "xab")
    assert [it.tolist() for it in found.values()] == [[-4, -3, 2, 1], [2, 4, 0, 0], [1, 2, 0, 0]]


def test_its_end_reaches_the_next_pass_and_what_follows_a_branch(backend):
    text = "z = x.copy()\ny = zeros(3)\nfor i in range(3): y[i] = z[-1]; z = z[z > i]\nyz = z[::-1]"
    loop = {"repeat": 3, "index": "i", "nodes": [step("g", "y[i] = z[-1]; z = z[z > i]")]}
    nodes = [step("f", "z = x.copy(); y = zeros(3)"), loop, step("h", "yz = z[::-1]")]
    same_as_numpy(backend, text, taking(5, 9), nodes)
    text = "z = x[x > 0] if x.sum() < 0 else x * 2\ny = z[-1] + z.mean()"
    branch = {"if": "x.sum() < 0", "nodes": [step("f", "z = x[x > 0]")], "else": [step("g", "z = x * 2")]}
    last = step("h", "y = z[-1] + z.mean()")
    same_as_numpy(backend, text, taking(2, 11), [branch, last])
    same_as_numpy(backend, text, taking(2, 11), [*branch.pop("else"), branch, last])


def test_it_shrinks_and_grows_within_its_room_in_a_block(backend):
    body = "z = append(z[2:], 7)"
    nodes = [step("f", "z = x[x > 0]"), {"repeat": 2, "nodes": [step("g", body)]}]
    nodes += {"if": "len(z) == 1", "nodes": [step("h", "z = zeros(2)")]}, step("i", "y = z")
    text = f"z = x[x > 0]\nfor _ in range(2): {body}\nif len(z) == 1: z = zeros(2)\ny = z"
    same_as_numpy(backend, text, taking(0, 3, 12), nodes)
    nodes[1]["nodes"] = [step("g", "z = append(z, 1)")]
    with pytest.raises(RunError, match="there is room for only 12"):
        same_as_numpy(backend, text, taking(11), nodes)


def test_an_output_is_cut_on_the_path_that_takes_a_mask(backend):
    whole, taken = step("f", "y = x * 2"), step("g", "y = x[x > 0]")
    for nodes in (
        [{"if": "x.sum() > 0", "nodes": [whole], "else": [taken]}],
        [whole, {"if": "x.sum() <= 0", "nodes": [taken]}],
    ):
        same_as_numpy(backend, "y = x * 2 if x.sum() > 0 else x[x > 0]", taking(2, 11), nodes)


@pytest.mark.parametrize("kind", ["counted", "allocated", "set up"])
def test_state_keeps_its_end_from_item_to_item(backend, kind):
    work = step("f", "last = p[-1]; p += 1; p = p[p < 6]; y = p[::-1]; size = len(p)")
    p, top = buffer("p", (4,), "float32", init=[4, 1, 3, 2]), {"outputs": ["last", "y", "size"]}
    state = {"counted": [buffer("n", (), "int32", init=4), p | {"count": "n"}], "allocated": [p]}.get(
        kind, []
    )
    setup = [] if state else [step("start", "p = float32([4, 0, 1, 3, 2]); p = p[p > 0]")]
    with load(*state, work, setup=setup, **top).compile(backend) as executor:
        found = [[it.tolist() for it in executor.run().values()] for _ in range(4)]
    assert found == [[2, [3, 4, 2, 5], 4], [3, [4, 5, 3], 3], [4, [5, 4], 2], [5, [5], 1]]
    with pytest.raises(SpecError, match=r"the state 'p' .* needs a count"):
        load(buffer("p", (4,), "float32", init=1), work, outputs=["y"], final=["p"])


def test_a_bootstrap_draws_as_many_as_were_taken(backend):
    x = np.concatenate([normal(300) + 6, np.full(700, np.nan, np.float32)])
    lines = ["z = x[isfinite(x)]", "a = random.choice(z, (2000, len(z))).mean(1).std()"]
    lines += ["b = z[random.randint(0, len(z), size=(2000, len(z)))].mean(1).std()"]
    found = compute(backend, {"x": x}, lines, "ab")
    np.testing.assert_allclose(list(found.values()), np.nanstd(x) / 300**0.5, 0.06)


def test_under_batch_each_sample_has_its_own_end(backend):
    x, k = normal(4, 9), np.int32([9, 0, 3, 1])
    with pipeline({"x": x, "k": k}, ["y = sort(x[:, :k])"], "y", batch=True).compile(backend) as executor:
        found = [
            it["y"].tolist() for it in executor.stream({"x": a, "k": b} for a, b in zip(x, k, strict=True))
        ]
    assert found == [sorted(row[:end]) for row, end in zip(x, k, strict=True)]


def test_nms_and_find_leave_out_what_is_not_taken(backend):
    boxes, scores = np.float32([[0, 0, 2, 2], [5, 5, 7, 7], [9, 9, 11, 11]]), np.float32([-3, 4, -1])
    lines = ["m = s < 0", "kept, n = nms(b[m], s[m], most=3)", "_, k = find(s[m] > -2, 3)"]
    found = compute(backend, {"b": boxes, "s": scores}, lines, ["kept", "n", "k"])
    assert [it.tolist() for it in found.values()] == [[1, 0, 0], 2, 1]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("y = x[x > 9].max()", "max has no value, since no element is taken"),
        ("z = x[x > 9]; y = argmin(z)", "argmin has no value"),
        ("z = x[x > 9]; y = z[0]", "an index is outside axis 0"),
        ("z = x[x > 0]; y = z[-4]", "an index is outside axis 0"),
        ("z = x[x > 0]; y = (z + x).sum()", "must be equally long"),
        ("y = x[x > 0] + x[x < 0]", "must be equally long"),
        ("y = x.copy(); y[x > 0] = x[x < 0]", "must be equally long"),
        ("y = x[x > 0][x > 0]", "must be equally long"),
        ("y = x[x > 0] @ x", "must be equally long"),
        ("y = sum(x, where=x[x > 0] > 1)", "must be equally long"),
        ("y = stack([x[x > 0], x[x < 0]], 1)", "must be equally long"),
        ("y = zeros(4); y[:] = x[x > 0][:4]", "must be equally long"),
        ("y = zeros(9); add.at(y, arange(12) // 2, x[x > 0])", "must be equally long"),
        ("y = interp(x, sort(x[x > 0]), x[x < 0])", "must be equally long"),
        ("y = interp(x, x[x > 9], x[x > 9])", "interp has no points"),
        ("y = convolve(x[x > 0], ones(4), 'same')", "must have at least 4 elements"),
    ],
)
def test_what_numpy_would_not_do_fails_the_item(backend, text, problem):
    with pytest.raises(RunError, match=problem):
        compute(backend, taking(3)[0], [text], ["y"])


def test_an_output_whose_rows_would_have_padding_is_refused():
    with pytest.raises(SpecError, match="an output is cut only along axis 0"):
        pipeline(taking(3)[0], ["y = p[x > 0].T"], "y")


def test_reductions_that_pass_over_nan(backend):
    x = np.where(normal(6, 40) > 0, normal(6, 40, seed=1), np.nan)
    x[2] = np.nan
    texts = [f"nan{name}({it})" for name in ("min", "max", "median", "std") for it in ("x", "x, 1", "i")]
    texts += ["nanstd(x[:, :4], 1, ddof=2)"]
    with warnings.catch_warnings(action="ignore"):
        check_numpy(backend, {"x": x, "i": integers(9)}, texts, 1e-5)

import numpy as np
import pytest

from gpuflow.errors import RunError
from tests.compute.harness import NUMPY, assert_same, check_numpy, check_statements, compute, integers, normal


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


def test_the_largest_of_nothing_fails_the_item(backend):
    with pytest.raises(RunError, match="max has no value, since no element is taken"):
        compute(backend, {"x": normal(9)}, ["y = x[x > 9].max()"], ["y"])

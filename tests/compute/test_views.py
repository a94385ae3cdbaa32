"""A write into what NumPy would make a view is refused, where that makes a difference."""

import numpy as np
import pytest

from gpuflow.errors import SpecError
from tests.compute.harness import compute, normal, step
from tests.support import buffer, load

START = buffer("x", (4, 4), "float32"), buffer("i", (), "int32"), step("start", "y = x + 0\nout = x * 2")


def loaded(nodes, output="out"):
    nodes = [step("f", nodes)] if isinstance(nodes, str) else nodes
    return load(*START, *nodes, inputs=["x", "i"], outputs=[output])


@pytest.mark.parametrize(
    "nodes",
    [
        "row = out[0]\nrow *= 10",
        "row = y[i]\nrow[1:] = 0\nout = y",
        "row = y\nrow += 1\nout = y",
        "row = np.reshape(y, -1)[2:]\nrow += 1\nout = y",
        "row = y.ravel()\nrow += 1\nout = y",
        "row = flip(y, 0)\nrow[0] = 1\nout = y",
        "a, row, b, c = y.T\nrow += 1\nout = y",
        "other, row = 1, y.T\nrow += 1\nout = y",
        "all = y[1:]\nrow = all[0]\nrow += 1\nout = y",
        "other = y[0]\nrow = y[:2]\nrow += 1\nout[0] = other",
        "row = y[:i]\nrow += 1\nout = y",
        [step("f", "row = y[0]\nrow += 1"), {"copy": "c", "from": "y", "to": "out"}],
        [
            step("f", "row = y[0]\nrow += 1"),
            {"if": "i", "nodes": [step("g", "y = x + 1")]},
            step("h", "out = y"),
        ],
        [{"repeat": 2, "nodes": [step("f", "out += y\nrow = y[0]\nrow += 1")]}],
    ],
)
def test_a_write_that_numpy_would_show_is_refused(nodes):
    with pytest.raises(SpecError, match=r"would change '\w+' too, which is .* make 'row' with \.copy\(\)"):
        loaded(nodes)


@pytest.mark.parametrize(
    "text",
    [
        "row = y[0].copy()\nrow *= 10\nout = y + row",
        "row = y[0]\nrow = row * 10\nrow += 1\nout = y + row",
        "row = y[[0, 1]]\nrow *= 10\nout = y + row[0]",
        "row = y.T.reshape(-1)\nrow *= 10\nout = y + row[5]",
        "row = y.flatten()\nrow *= 10\nout = y + row[5]",
        "a, row, b, c = y.T\nrow *= 10\nout = a + row + c",
        "cell = y[0, 0]\ncell *= 10\nout = y + cell",
        "row = y[0]\nrow *= 10\nout = y[1] + row",
        "row = y[0]\nrow *= 10\ny = x * 3\nout = y + row",
    ],
)
def test_any_other_gives_numpys_result(text):
    names = {"x": normal(4, 4)}
    got = compute("cpu", names, ["y = x + 0", text], ["out"])["out"]
    exec(f"y = x + 0\n{text}", {}, names)
    np.testing.assert_array_equal(got, names["out"])


@pytest.mark.parametrize(
    "nodes",
    [
        [{"repeat": 2, "nodes": [step("f", "y = x + 1\nrow = y[0]\nrow += 1\nout += row")]}],
        [{"repeat": 2, "nodes": [step("f", "y, out = out, y\ny[0] = 1")]}],
        [{"repeat": 2, "nodes": [step("f", "old = y\ny = y + 1\nold -= y\nout += old")]}],
        [
            step("f", "row = y[0]"),
            {"if": "i", "nodes": [step("g", "row += 1")], "else": [step("h", "out = y + row")]},
        ],
    ],
)
def test_a_reader_that_could_not_see_it_does_not_count(nodes):
    assert loaded(nodes).outputs == ("out",)


def test_state_that_is_read_at_the_end_counts_as_an_output_and_other_state_gets_a_hint():
    nodes = buffer("s", (2, 2), "float32", init=1), step("f", "row = s[0]\nrow += 1")
    with pytest.raises(SpecError, match="would change 's' too"):
        load(*nodes, outputs=["row"], final=["s"])
    assert "the state 's' does not change with it" in load(*nodes, outputs=["row"]).program.hints[0]

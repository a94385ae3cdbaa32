import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuflow import GpuflowError, SpecError
from gpuflow.spec import document, regions
from gpuflow.spec.expressions import Sized, evaluate, fill_in
from gpuflow.tensor import DTYPES, Buffer
from tests.support import buffer, load

NAMES = {"n": 10, "gain": 0.5, "mode": "fast", "on": True, "in": Sized("in", 24, 96, (4, 6), (8, 1))}
WHOLE = Buffer("x", (5, 6, 7), DTYPES["int16"], (5, 6, 7)).region()
seeded = settings(derandomize=True, max_examples=1000, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("ceil_div(n, 4) * 2 + -1", 5), ("n / 4", 2.5), ("n // 4 + n % 4", 4), ("2 ** -1", 0.5),
        ("1 < n <= 10 and not false", True), ("0 or n", 10), ("n if mode == 'fast' else 1 // 0", 10),
        ("min(n, 3, 7) + max(1, 2) + abs(-2) + int(2.9) + float(1)", 10.0),
        ("(1 << n) + (n >> 1)", 1029), ("log2(16) + sqrt(9) + len(in.shape)", 9), ("[1, n][1]", 10),
        ("range(1, n, 4)", range(1, 10, 4)),
        ("in.size + in.nbytes + in.shape[-1] + in.stride[0]", 134), ("mode != 'in'", True),
    ],
)  # fmt: skip
def test_expressions(text, value):
    assert evaluate(text, NAMES) == value


def test_templates_spell_booleans_as_yaml_does():
    assert fill_in("k<{n // 2}, {on}>_{mode}", NAMES) == "k<5, true>_fast"


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')", "n.__class__", "in.__dict__", "(lambda: 1)()", "[c for c in mode]",
        "mode.upper()", "in[0]",
        "open('f')", "(m := 1)", "f'{n}'", "mode * 9", "mode[0]", "min", "min(*in.shape)", "1 @ 2", "1j",
    ],
)  # fmt: skip
def test_expressions_cannot_reach_python(text):
    with pytest.raises(SpecError):
        evaluate(text, NAMES)


TOKENS = [
    *NAMES, *"+-*/%()[],:<.'{}#013", "//", "**", "==", "...", "-1", "1e308", "0.5", "999", "None", "'.nan'",
    "and", "or", "not", "if", "else", ".size", ".shape", ".stride[",
    "min(", "max(", "int(", "float(", "abs(", "range(", "ceil_div(",
]  # fmt: skip
soup = st.lists(st.sampled_from(TOKENS), max_size=9).map(" ".join)
atoms = st.sampled_from(
    ["0", "-1", "2", "1e308", "1e999", "0.5", "-0.5", "2**127", "in.shape", "in", "mode", "on"]
)
forms = [
    "({} + {})",
    "({} * {})",
    "({} / {})",
    "({} // {})",
    "({} % {})",
    "({} ** {})",
    "({} < {})",
    "({} or {})",
]
forms += [
    "ceil_div({}, {})",
    "range({}, {})",
    "min({}, {})",
    "int({}) - {}",
    "{}[{}]",
    "({} == {})",
    "({}, {})",
]
formulas = st.recursive(
    atoms, lambda part: st.builds(str.format, st.sampled_from(forms), part, part), max_leaves=6
)


@seeded
@given(st.one_of(soup, formulas, st.text(max_size=20)))
def test_any_text_gives_a_result_or_a_gpuflow_error(text):
    attempts = {
        lambda: evaluate(text, NAMES): (int, float, str, range, tuple, Sized),
        lambda: fill_in("{" + text + "}", NAMES): str,
        lambda: regions.select(WHOLE, f"[{text}]", NAMES): type(WHOLE),
        lambda: document.parse(f"key: [{text}]", "f.yaml").value: dict,
    }
    for attempt, kinds in attempts.items():
        with contextlib.suppress(GpuflowError):
            assert isinstance(attempt(), kinds)


bounds = st.none() | st.integers(-5, 5)
indexes = st.integers(-5, 4) | st.builds(slice, bounds, bounds, st.none() | st.integers(1, 4))


@seeded
@given(st.lists(indexes | st.none(), min_size=1, max_size=3), st.booleans())
def test_regions_pick_what_numpy_picks(index, from_the_end):
    parts = [
        ":".join("" if n is None else str(n) for n in (i.start, i.stop, i.step))
        if isinstance(i, slice)
        else str(i)
        for i in index
    ]
    array = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7)
    region = regions.select(WHOLE, f"[{'..., ' * from_the_end}{', '.join(parts)}]", {})
    expected = array[(..., *index) if from_the_end else tuple(index)]
    np.testing.assert_array_equal(region.at(array.ctypes.data).numpy(), expected, strict=True)


@pytest.mark.parametrize(
    "text", ["[5]", "[-6]", "[0:6]", "[:, -7:]", "[::0]", "[::-1]", "[0, 0, 0, 0]", "[0.5]"]
)
def test_bounds_are_never_clipped(text):
    with pytest.raises(SpecError):
        regions.select(WHOLE, text, {})


@pytest.mark.parametrize(("template", "count"), [("[p{0}, p{0}]", 40), ("[p{0}]", 100)])
def test_params_cannot_grow_without_limit(template, count):
    params = {"p0": 1} | {f"p{at + 1}": {"expr": template.format(at)} for at in range(count)}
    with pytest.raises(SpecError, match=r"params\.p\d+.*limited to 500,000 values.*64 levels"):
        load(buffer("x"), params=params)

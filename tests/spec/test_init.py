"""A list of plain numbers is converted all at once, and must mean what the same expressions would."""

import random

import pytest

import gpuflow
from gpuflow.tensor import DTYPES

NUMBERS = [0, 1, -1, 3, 255, 257, 2**24 + 1, 2**53 + 1, 2**63, -(2**63), 2**70]
NUMBERS += [0.0, 1.0, 0.1, -2.5, 257.0, 2.0**24 + 1, 1e-50, 7e4, 1e300]


def outcome(rows, dtype):
    node = {"allocate": "x", "shape": [2, 2], "dtype": dtype, "init": rows}
    try:
        program = gpuflow.load({"version": 1, "nodes": [node]}).program
    except gpuflow.SpecError as error:
        return str(error)
    array = program.endpoints["x"].region.buffer.init()
    return array.dtype, array.shape, array.tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
def test_numbers_and_expressions_give_the_same_data_or_the_same_error(dtype):
    chooser = random.Random(dtype)
    accepted = 0
    for _ in range(150):
        values = [chooser.choice(chooser.choice([NUMBERS, [0, 1], [0, 1]])) for _ in range(4)]
        texts = [f"({value})" for value in values]
        found = outcome([values[:2], values[2:]], dtype)
        assert found == outcome([texts[:2], texts[2:]], dtype), values
        accepted += isinstance(found, tuple)
    assert 0 < accepted < 150

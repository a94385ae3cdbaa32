import numpy as np
import pytest

from gpuflow.errors import RunError, SpecError
from tests.compute.harness import pipeline, step
from tests.support import buffer, load


def outcomes(backend, loaded, samples):
    with loaded.compile(backend) as executor:
        found = executor.stream(({"x": np.float32(it)} for it in samples), errors="return")
        return [it.message if isinstance(it, RunError) else it["y"].tolist() for it in found]


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("test", ["x > 0", "(x > 0).all()", "x.min() > 0"])
def test_it_fails_its_own_item_and_padding_never_fails(backend, batch, test):
    lines = [f'assert {test}, "x #1 is not above {{1 - 1}}"  # the log needs it', "y = x * 2"]
    loaded = pipeline({"x": np.zeros((3, 2)[not batch :], np.float32)}, lines, ["y"], batch=batch)
    expected = [[2, 4], "compute 'work': x #1 is not above 0", [6, 8], [2, 2]]
    assert outcomes(backend, loaded, [[1, 2], [1, np.nan], [3, 4], [1, 1]]) == expected


def test_it_looks_at_the_real_part_and_keeps_the_state_from_a_failed_item(backend):
    nodes = (
        buffer("n", (), "int32"),
        buffer("x", (4,), "float32", count="n"),
        buffer("y", (), "float32", init=0),
    )
    loaded = load(*nodes, step("f", "z = x - 1; assert z >= 0\ny += sum(x)"), inputs=["x"], outputs=["y"])
    assert outcomes(backend, loaded, [[1, 2], [5, 0], [4]]) == [
        3,
        "compute 'f': this does not hold: z >= 0",
        7,
    ]


def test_the_word_is_still_free_as_a_name(backend):
    loaded = pipeline({"x": np.float32(0)}, ["assert = x + 1", "assert *= 2", "y = assert"], ["y"])
    assert outcomes(backend, loaded, [1]) == [4]


@pytest.mark.parametrize("text", ["assert (x > 0, 'a')", "assert x > 0, x"])
def test_a_slip_in_its_form_is_refused(text):
    with pytest.raises(SpecError, match="write it as in: assert x > 0"):
        pipeline({"x": np.float32(0)}, [text], [])


def test_nms_without_most_fails_an_image_with_too_many_boxes(backend):
    apart = "boxes = zeros((2, 1, 1)) + 3 * arange(130)[:, None] + [0, 0, 2, 2]"
    lines = [
        apart,
        "kept, y = nms(boxes, float32(arange(130) < x[:, None]), least=0)",
        "assert kept.shape[1] == 100",
    ]
    found = outcomes(
        backend, pipeline({"x": np.zeros(2, np.float32)}, lines, ["y"], batch=True), [100, 101, 7]
    )
    assert found[::2] == [100, 7] and "more than 100 boxes left" in found[1]

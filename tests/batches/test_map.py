import sys
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.batches.support import TABLE, batched
from tests.media.support import passing, photo
from tests.support import buffer, load


@pytest.mark.parametrize("count", [0, 1, 4, 5, 1003])
@pytest.mark.parametrize("batch", [True, False])
def test_outputs_are_stacked_in_order(backend, count, batch):
    x = np.arange(count * 12, dtype=np.float32).reshape(count, 4, 3)
    x = x[:, 0] if batch else x
    with batched("y = x + 1; z = sum(x, axis=-1)", outputs="yz", batch=batch).compile(backend) as executor:
        for given in (x, list(x), x.astype(np.float64), x.tolist(), np.asfortranarray(x), iter(x)):
            found = executor.map({"x": given})
            np.testing.assert_array_equal(found["y"], x + 1, strict=True)
            np.testing.assert_array_equal(found["z"], x.sum(-1), strict=True)


def test_varying_lengths_are_lists(backend):
    with gpuflow.load(passing([5], "int32", batch=2, count="n")).compile(backend) as executor:
        assert [it.tolist() for it in executor.map({"x": [[1], [], [2, 3, 4]]})["y"]] == [[1], [], [2, 3, 4]]
        assert [it.tolist() for it in executor.map({"x": np.int32([[1, 2], [3, 4]])})["y"]] == [
            [1, 2],
            [3, 4],
        ]


def test_files_by_their_bytes_or_paths(backend):
    photos = [photo(40 + 8 * number, 64, number) for number in range(7)]
    paths = [Path(f"{number}.jpg") for number in range(7)]
    list(map(Path.write_bytes, paths, photos))
    with gpuflow.load(passing((16, 16, 3), batch=4, fit="crop")).compile(backend) as executor:
        singly = np.array([executor.run({"x": it})["y"] for it in photos], int)
        for given in (photos, paths, [photos[0], *paths[1:]]):
            found = executor.map({"x": given})
            assert found["size"].tolist() == [[40 + 8 * number, 64] for number in range(7)]
            assert np.abs(found["y"] - singly).max() <= (3 if backend == "cuda" else 0)
        with pytest.raises(gpuflow.InputError, match="in sample 5"):
            executor.map({"x": [*photos[:5], b"no photo", photos[6]]})


def test_an_input_that_is_left_out_has_its_init():
    gain = buffer("gain", [4], "float32", init=3)
    with batched(gain, "y = x * gain", shape=(), inputs=["x", "gain"]).compile("cpu") as executor:
        assert executor.map({"x": np.arange(6.0)})["y"].tolist() == [0, 3, 6, 9, 12, 15]
        with pytest.raises(gpuflow.InputError, match="'x' has 6, 'gain' has 5"):
            executor.map({"x": np.ones(6), "gain": np.ones(5)})


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"x": np.int32([0, 1, 2, 1, 0, 77])}, gpuflow.RunError, r"77.*\(in sample 5\)"),
        ({"x": np.array([0, 1, 2, 1, 0, 0.5])}, gpuflow.InputError, "float64|0.5"),
        ({"x": np.int64([0, 1, 2, 1, 0, 1 << 40])}, gpuflow.InputError, r"\(in sample 5\)"),
        ({"x": np.int32(1)}, gpuflow.InputError, "one more leading axis"),
        ({"x": "ids.npy"}, gpuflow.InputError, "is one str"),
        ({"ex": [1]}, gpuflow.InputError, "'ex'"),
        ({}, gpuflow.InputError, "needs an input"),
    ],
)
def test_bad_input_is_named_and_the_executor_goes_on(given, error, message):
    with batched(TABLE, "y = table[x]", shape=(), dtype="int32").compile("cpu") as executor:
        with pytest.raises(error, match=message):
            executor.map(given)
        assert executor.map({"x": [2, 0]})["y"].tolist() == [30, 10]


def test_state_sees_the_samples_in_order(backend):
    nodes = (
        buffer("x", [], "int32"),
        buffer("t", [], "int32", init=0),
        {"compute": "c", "do": "t += x; y = t + 0"},
    )
    with load(*nodes, inputs=["x"], outputs=["y"]).compile(backend) as executor:
        assert (
            executor.map({"x": np.arange(500, dtype=np.int32)})["y"].tolist()
            == np.arange(500).cumsum().tolist()
        )


def calls_of(work):
    count = 0

    def counting(*_):
        nonlocal count
        count += 1

    sys.setprofile(counting)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_rows_cost_no_python_each():
    pipeline = batched("y = x + 1", rows=50_000)

    def calls(rows):
        np.save("x.npy", x := np.ones((rows, 3), np.float32))
        with pipeline.compile("cpu") as executor:
            count = calls_of(
                lambda: (executor.map({"x": x}), pipeline.process("x.npy", "y.npy", backend="cpu"))
            )
        np.testing.assert_array_equal(np.load("y.npy"), x + 1)
        return count

    calls(420_000)
    assert calls(820_000) - calls(420_000) < 40_000

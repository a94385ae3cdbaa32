import numpy as np
import pytest

from gpuflow.errors import RunError
from gpuflow.tensor import DTYPES
from tests.compute.harness import assert_same, compute, integers, normal, pipeline, plain
from tests.compute.oracle import specials


def best_first(row):
    values = plain(row).tolist()
    return sorted(range(len(row)), key=lambda at: (0, 0) if values[at] != values[at] else (1, -values[at]))


def test_topk_is_largest_first_with_the_lower_index_on_a_tie(backend):
    random, lengths = np.random.default_rng(0), (8, 9, 32, 33, 256, 257, 300)
    wanted = {
        f"x_{name}": (specials(DTYPES[name], random, 600).reshape(2, 300), 40)
        for name in ("bool", "int8", "uint32", "int64", "float16", "float32", "float64")
    }
    wanted |= {
        f"few_{name}": (data[:, :length], 8)
        for (name, (data, _)), length in zip(wanted.items(), lengths, strict=True)
    }
    wanted |= {"logits": (normal(2, 2, 1000), 5), "one": (normal(1), 1), "none": (normal(3, 4), 0)}
    wanted |= {"sorted": (integers(1, 2500), 2500), "flat": (np.zeros(70_000, np.float32), 300)}
    lowest = np.full((2, 1, 33_000), -np.inf, np.float16)
    lowest[0, 0, [32_999, 9000]], lowest[1, 0, 20_000] = 1, np.nan
    wanted |= {"chunks": (lowest, 4), "ties": (integers(2, 40_001), 700)}
    arrays = {name: data for name, (data, _) in wanted.items()}
    statements = [f"{name}_best, {name}_at = topk({name}, {k})" for name, (_, k) in wanted.items()]
    results = compute(
        backend, arrays, statements, [f"{name}_{it}" for name in wanted for it in ("best", "at")]
    )
    for name, (data, k) in wanted.items():
        places = np.apply_along_axis(best_first, -1, data)[..., :k].astype(np.int32)
        assert_same(results[f"{name}_at"], places, name)
        assert_same(results[f"{name}_best"], np.take_along_axis(data, places, -1), name)


def test_find_gives_rising_indexes_and_then_zeros(backend):
    arrays = {"rows": normal(2, 3, 100), "long": normal(9000), "empty": normal(2, 0)}
    statements = [f"{name}_at, {name}_found = find({name} > 1.5, 700)" for name in arrays]
    results = compute(
        backend, arrays, statements, [f"{name}_{it}" for name in arrays for it in ("at", "found")]
    )
    for name, data in arrays.items():
        assert_same(results[f"{name}_found"], (data > 1.5).sum(-1, np.int32))
        for row in np.ndindex(data.shape[:-1]):
            places = np.flatnonzero(data[row] > 1.5).astype(np.int32)
            assert_same(results[f"{name}_at"][row], np.pad(places, (0, 700 - len(places))))


def test_finding_too_many_fails_that_item_alone(backend):
    x = np.float32([0, 1, 1, 0, 1])
    statements = ["at, found = find(x, 3)", "hits = at[:found]"]
    with pipeline({"x": x}, statements, ["hits"]).compile(backend) as executor:
        with pytest.raises(RunError, match="compute 'work': find found 5 elements, but 'most' is 3"):
            executor.run({"x": x + 1})
        assert executor.run({"x": x})["hits"].tolist() == [1, 2, 4]
        assert executor.run({"x": x * 0})["hits"].tolist() == []

"""Whom a failure takes with it, and what it leaves of the state."""

import tracemalloc

import numpy as np
import pytest

import gpuflow
from tests.batches.support import TABLE, batched, shown, together
from tests.jobs.support import numbers
from tests.media.support import lines
from tests.support import buffer, fold, load

TOTAL = buffer("total", [], "int32", init=0)


def no_zeros(x):
    if not x.all():
        raise ValueError(f"a zero in {x.tolist()}")


def call(argument="x"):
    return {"call": "picky", "function": f"{__name__}:no_zeros", "args": [argument]}


def indexes(*nodes, **top):
    return batched(TABLE, *nodes, shape=(), dtype="int32", **top)


def test_each_bad_sample_has_its_own_error(backend):
    with indexes("y = table[x]").compile(backend) as executor:
        outcomes = together(executor, [0, 777, 2, 888, 1], "int32")
    assert shown(outcomes) == [10, None, 30, None, 20]
    assert [("777" in str(it), "888" in str(it)) for it in outcomes[1::2]] == [(True, False), (False, True)]


@pytest.mark.parametrize("nodes", [["y = table[x - 4]"], [call(), "y = table[x - 4]"]])
@pytest.mark.parametrize("count", [1, 3, 4, 6])
def test_padding_never_fails(backend, nodes, count):
    with indexes(*nodes).compile(backend) as executor:
        for _ in range(2):
            assert shown(together(executor, [5] * count, "int32")) == [20] * count
            assert shown(together(executor, [0, *[5] * count], "int32")) == [None, *[20] * count]


def test_a_function_that_fails_is_given_the_samples_singly(backend):
    with indexes(call(), "y = x + 1", rows=200).compile(backend) as executor:
        samples = [0 if number % 90 == 7 else 1000 + number for number in range(300)]
        outcomes = together(executor, samples, "int32")
    assert shown(outcomes) == [it + 1 if it else None for it in samples]
    assert "a zero in" in str(outcomes[7]) and "100" not in str(outcomes[7]).partition("a zero in")[2]


def test_a_bad_sample_does_not_reach_what_is_meant_to_mix(backend):
    mixing = {"compute": "sum", "do": "y = v - v + sum(where(x > 0, v, 0))", "across_samples": True}
    with indexes("v = table[x]", mixing).compile(backend) as executor:
        assert shown(together(executor, [1, 99, 2], "int32")) == [50, None, 50]


@pytest.mark.parametrize(
    "writer",
    [
        {"compute": "add", "do": "total += v"},
        {"if": "v > 0", "nodes": [{"compute": "add", "do": "total += v"}]},
        {"repeat": 1, "nodes": [{"compute": "add", "do": "total += v"}]},
        {
            "kernel": "add",
            "code": "__global__ void add(const int* v, int* total) { *total += *v; }",
            "grid": 1,
            "block": 1,
            "args": ["v", "total"],
        },
    ],
)
def test_state_is_not_written_after_a_failed_check(backend, writer):
    nodes = buffer("x", [], "int32"), TABLE, TOTAL, {"compute": "look", "do": "v = table[x]"}, writer
    pipeline = load(*nodes, inputs=["x"], outputs=["v"], final=["total"])
    np.save("x.npy", np.int32([0, 99, 1, -99, 2]))
    summary = pipeline.process("x.npy", ["v=v.jsonl", "total=total.npy"], on_error="skip", backend=backend)
    assert [it["item"] for it in summary["skipped"]] == [1, 3] and np.load("total.npy") == 60


def test_state_is_not_written_after_a_failed_function(backend):
    nodes = buffer("x"), buffer("total", init=0), call(), fold("add", "x", "total")
    with load(*nodes, inputs=["x"], outputs=["x"], final=["total"]).compile(backend) as executor:
        outcomes = together(executor, [[1] * 8, [0, *[5] * 7], [2] * 8], "uint32")
        assert shown(outcomes, "x")[1] is None and executor.read("total").tolist() == [33] * 8


def test_a_batch_that_writes_state_counts_only_its_good_samples(backend):
    adding = "y = table[x]; total += sum(where(arange(4) < real, y, 0)).astype(int32)"
    pipeline = indexes(TOTAL, buffer("real", [], "int32"), adding, batch={"count": "real"}, final=["total"])
    np.save("x.npy", np.int32([0, 99, 1, 2, 2, 2, -99, 1, 0]))
    pipeline.process("x.npy", ["y=y.jsonl", "total=total.npy"], on_error="skip", backend=backend)
    assert [it["y"] for it in lines("y.jsonl")] == [10, 20, 30, 30, 30, 20, 10] and np.load(
        "total.npy"
    ) == 150


def test_an_item_that_has_written_state_cannot_be_skipped(backend):
    nodes = buffer("x", [], "int32"), TABLE, TOTAL, {"compute": "c", "do": "total += 1; y = table[x]"}
    np.save("x.npy", np.int32([0, 99, 1]))
    with pytest.raises(gpuflow.RunError, match="cannot be skipped, as the state 'total' would be wrong"):
        load(*nodes, inputs=["x"], outputs=["y"]).process(
            "x.npy", "y.jsonl", on_error="skip", backend=backend
        )


def test_a_batch_that_writes_state_and_has_no_known_culprit_ends_the_run(backend):
    pipeline = indexes(
        TOTAL,
        buffer("real", [], "int32"),
        call(),
        "total += sum(x).astype(int32); y = x",
        batch={"count": "real"},
    )
    with pipeline.compile(backend) as executor:
        outcomes = together(executor, [4321, 0, 1, 1], "int32")
    assert all("cannot be told" in str(it) and "4321" not in str(it) for it in outcomes)
    np.save("x.npy", np.int32([1, 0, 1, 1]))
    with pytest.raises(gpuflow.RunError, match="cannot be skipped"):
        pipeline.process("x.npy", "y.jsonl", on_error="skip", backend=backend)


def test_padding_costs_no_objects():
    pipeline = batched("y = x + 1", rows=1_000_000, shape=(), dtype="int8")
    tracemalloc.start()
    try:
        with pipeline.compile("cpu", in_flight=1) as executor:
            assert shown(together(executor, [1, 2, 3], "int8")) == [2, 3, 4]
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()


SHARES = {"compute": "shares", "do": "y = x * 100 // sum(x)", "across_samples": True}


def test_samples_that_mix_stay_together_when_a_function_fails(backend):
    with indexes(call("x"), SHARES, rows=5).compile(backend) as executor:
        outcomes = together(executor, [10, 20, 30, 15, 25], "int32")
        assert shown(outcomes) == [10, 20, 30, 15, 25]
        # The zeros that stand in for the culprit fail too, and copies would change the sum.
        outcomes = together(executor, [10, 20, 0, 70], "int32")
    assert all("cannot be run apart" in str(outcomes[at]) for at in (0, 1, 3)) and "a zero" in str(
        outcomes[2]
    )


def not_thirteen(x):
    if (x == 13).any():
        raise ValueError("unlucky")


def test_samples_that_mix_go_on_together_without_the_culprit(backend):
    with indexes(call() | {"function": f"{__name__}:not_thirteen"}, SHARES).compile(backend) as executor:
        assert shown(together(executor, [1, 2, 13, 7], "int32")) == [10, 20, None, 70]


def test_the_failure_that_ends_a_run_names_its_item_and_file():
    numbers(a=0, b=1, c=99, d=2)
    with pytest.raises(gpuflow.RunError, match=r"99.*\(in item 2, in/c\.npy\)"):
        indexes("y = table[x]").process("in", "y.jsonl", backend="cpu")

import pytest

import gpuflow
from gpuflow.errors import UsageError
from gpuflow.plan.options import Options
from gpuflow.tools.hints import missing_const
from gpuflow.tools.why import why
from tests.tools.support import N, X, branches, floats, function, kernel, spec


def answer(pipeline, first, second, **options):
    return why(gpuflow.load(pipeline).plan(Options(**options)), first, second)


def test_data_orders_nodes_through_others():
    found = answer(branches(2), "download y", "first_1")
    assert (found.order, found.first) == ("data", "first_1")
    assert found.links == [
        ("first_1", "second_1", ["read after write on middle_1"]),
        ("second_1", "download y", ["read after write on y"]),
    ]


def test_independent_nodes_overlap_unless_they_share_a_stream():
    assert answer(branches(2), "first_0", "second_1").order == "none"
    found = answer(branches(2), "first_0", "first_1", streams=1)
    assert found.order == "schedule"
    assert "both are on stream 0" in found.as_text()


def test_a_call_on_the_host_holds_back_what_is_queued_later():
    calls = [
        {"call": name, "function": function("dawdle"), "args": ["x", f"y[{row}]", 0], "writes": [f"y[{row}]"]}
        for row, name in enumerate(("one", "two"))
    ]
    found = answer(spec(floats("x", memory="host"), floats("y", (2, N), memory="host"), *calls), "one", "two")
    assert found.order == "schedule"


def test_nodes_in_a_loop_and_across_items():
    body = [kernel("add", "add_to", "x", "total", N), kernel("out", "twice", "total", "y", N)]
    nodes = X, floats("total", init=0), floats("y")
    assert answer(spec(*nodes, {"repeat": 2, "nodes": body}), "out", "add").links[0][:2] == ("add", "out")
    assert answer(spec(*nodes, *body), "add", "out").across_items == [
        ("out", "add", ["write after read on total"])
    ]


@pytest.mark.parametrize(
    ("name", "message"),
    [("frist_0", "did you mean 'first_0'"), ("x", "names a buffer"), ("second_0", "twice")],
)
def test_bad_names(name, message):
    with pytest.raises(UsageError, match=message):
        answer(branches(1), name, "second_0")


def hints(*nodes):
    buffers = X, floats("a"), floats("y"), floats("weights", init=1)
    return missing_const(gpuflow.load(spec(*buffers, *nodes)).program)


LOOSE = kernel("loose", "twice_without_const", "x", "a", N)


def test_hints_at_a_missing_const_that_alone_costs_overlap():
    (hint,) = hints(LOOSE, kernel("other", "twice", "x", "y", N))
    assert (hint.node, hint.region) == ("loose", "x")
    assert "cannot overlap 'other'" in hint.message
    (hint,) = hints(kernel("loose", "twice_without_const", "weights", "y", N))
    assert "each item waits" in hint.message


def test_no_hint_where_const_would_gain_nothing_or_be_wrong():
    assert not hints(LOOSE, kernel("next", "twice", "a", "x", N), kernel("last", "twice", "x", "y", N))
    assert not hints(LOOSE | {"reads": ["x"]}, kernel("other", "twice", "x", "y", N))
    assert not hints(kernel("writer", "sum", "weights", "x", N), kernel("other", "twice", "x", "y", N))

import json

import numpy as np
import pytest

from gpuflow.errors import RunError
from gpuflow.tools.verify import strays
from gpuflow.tools.verify.checks import verify
from tests.support import buffer, command, write
from tests.tools.support import N, X, floats, function, kernel, spec, workload


def between(*nodes, **top):
    """The nodes turn ``a`` into ``b``, between two kernels that are right."""
    before, after = kernel("before", "twice", "x", "a", N), kernel("after", "twice", "b", "y", N)
    return spec(X, floats("a"), floats("b"), floats("y"), before, *nodes, after, **top)


def guilty(*arguments, **keys):
    return kernel("guilty", *arguments, **keys)


def calling(name):
    return {"call": "guilty", "function": function(name), "args": ["a", "b"], "writes": ["b"]}


FAULTS = {
    "past the end": (guilty("shifted", "a", "b", N, 0, 1), "writes out of bounds", "element 100 of 100"),
    "before the start": (guilty("shifted", "a", "b", N, 0, -2), "writes out of bounds", "8 bytes before"),
    "past its region": (guilty("twice", "a", "b[:60]", N), "writes out of bounds", "b[60]"),
    "casts const away": (guilty("clobber", "a", "b", N), "writes what it reads", "a[5]"),
    "wrongly in reads": (
        guilty("add_to", "b", "a", N, reads=["a"], writes=["b"]),
        "writes what it reads",
        "a[0]",
    ),
    "adds into scratch": (guilty("add_to", "a", "b", N), "uses uncleared memory", "b[0]"),
    "atomics into scratch": (guilty("sum", "a", "b[7:8]", N), "uses uncleared memory", "b[7]"),
    "stops short": (guilty("twice", "a", "b", N - 3), "leaves unwritten", "b[97]"),
    "too small a region": (guilty("twice", "a", "b[:60]", 60), "leaves unwritten", "b[60]"),
    "reads past the end": (guilty("shifted", "a", "b", N, 1, 0), "reads out of bounds", "[99]"),
    "a call stops short": (calling("half_done"), "leaves unwritten", "b[50]"),
    "a call is told how to write": (calling("half_done"), "leaves unwritten", "y[...] = "),
    "a call adds into scratch": (calling("accumulate"), "uses uncleared memory", "b[0]"),
    "in a loop": (
        {"repeat": 5, "nodes": [guilty("shifted", "a", "b", N, 0, 1)]},
        "writes out of bounds",
        "past the end of 'b'",
    ),
}


@pytest.mark.parametrize("case", FAULTS)
def test_names_the_node_with_a_planted_fault(backend, case):
    node, fault, detail = FAULTS[case]
    (finding,) = verify(workload(backend, between(node))).findings
    assert (finding.node, finding.fault) == ("guilty", fault)
    assert detail in finding.message


@pytest.mark.parametrize("case", ["past the end", "past its region", "casts const away"])
def test_finds_strays_when_memory_is_too_large_to_compare_whole(backend, case, monkeypatch):
    monkeypatch.setattr(strays, "_MOST_COMPARED", 0)
    (finding,) = verify(workload(backend, between(FAULTS[case][0]))).findings
    assert (finding.node, finding.fault) == ("guilty", FAULTS[case][1])


@pytest.mark.parametrize(("dtype", "ctype"), [("float32", "float"), ("uint8", "unsigned char")])
@pytest.mark.parametrize("length", [N, 2 * N], ids=["into a guard", "into unwritten scratch"])
def test_names_a_copy_that_overruns_both_of_its_buffers(backend, dtype, ctype, length):
    code = f"__global__ void guilty(const {ctype}* a, {ctype}* b) {{ b[threadIdx.x] = a[threadIdx.x]; }}"
    nodes = (
        *(buffer(name, [size], dtype) for name, size in {"a": length, "b": length, "y": N}.items()),
        {"copy": "fill", "fill": 1, "to": f"a[:{N}]"},
        {"kernel": "guilty", "code": code, "grid": 1, "block": N + 1, "args": [f"a[:{N}]", f"b[:{N}]"]},
        {"copy": "out", "from": f"b[:{N}]", "to": "y"},
    )
    (finding,) = verify(workload(backend, spec(X, *nodes))).findings
    assert (finding.node, finding.fault) == ("guilty", "writes out of bounds")


def test_names_an_unwritten_part_of_an_output(backend):
    nodes = kernel("first", "twice", "x", "y[0]", N), guilty("twice", "x", "y[1]", N, threads=32, block=[32])
    (finding,) = verify(workload(backend, spec(X, floats("y", (2, N)), *nodes))).findings
    assert (finding.node, finding.fault) == ("guilty", "leaves unwritten")
    assert "y[1, 32]" in finding.message


@pytest.mark.parametrize("memory", ["pinned", "mapped", "managed", "host"])
def test_every_kind_of_memory_is_poisoned(backend, memory):
    nodes = X, floats("y", memory=memory)
    assert not verify(workload(backend, spec(*nodes, {"copy": "all", "from": "x", "to": "y"}))).findings
    part = {"copy": "guilty", "from": "x[:9]", "to": "y[:9]"}
    (finding,) = verify(workload(backend, spec(*nodes, part))).findings
    assert (finding.node, finding.fault) == ("guilty", "leaves unwritten")


@pytest.mark.parametrize(("dtype", "ctype"), [("bool", "bool"), ("int32", "int")])
def test_names_a_mask_that_is_only_ever_set(backend, dtype, ctype):
    code = f"""
    __global__ void guilty(const float* x, {ctype}* m) {{ if (threadIdx.x % 2) m[threadIdx.x] = 1; }}
    __global__ void keep(const {ctype}* m, float* y) {{ y[threadIdx.x] = m[threadIdx.x] ? 1 : 2; }}"""
    launch = {"code": code, "grid": 1, "block": N}
    nodes = (
        {"kernel": "guilty", "args": ["x", "m"], **launch},
        {"kernel": "keep", "args": ["m", "y"], **launch},
    )
    (finding,) = verify(workload(backend, spec(X, buffer("m", (N,), dtype), floats("y"), *nodes))).findings
    assert (finding.node, finding.fault) == ("guilty", "leaves unwritten") and "m[0]" in finding.message


@pytest.mark.parametrize(("pick", "low"), [("fmaxf", 100), ("fminf", -200)])
@pytest.mark.parametrize(
    ("other", "fault"),
    [
        ("y[i]", "uses uncleared memory"),
        ("x[i + 1]", "reads out of bounds"),
        ("x[i - 1]", "reads out of bounds"),
    ],
)
def test_finds_what_reaches_a_result_only_through_a_maximum_or_a_minimum(backend, pick, low, other, fault):
    body = f"int i = threadIdx.x; y[i] = {pick}(x[i], {other});"
    code = f"__global__ void guilty(const float* x, float* y) {{ {body} }}"
    x = floats("x", init={"random": "uniform", "low": low, "high": low + 100})
    node = {"kernel": "guilty", "code": code, "grid": 1, "block": N, "args": ["x", "y"]}
    (finding,) = verify(workload(backend, spec(x, floats("y"), node))).findings
    assert (finding.node, finding.fault) == ("guilty", fault)


def test_names_a_kernel_that_reads_past_its_tile_although_the_schedule_hides_it(backend):
    nodes = kernel("right", "twice", "a[50:]", "b[50:]", 50), guilty("shifted", "a[:50]", "b[:50]", 50, 1, 0)
    (finding,) = verify(workload(backend, between(*nodes))).findings
    assert (finding.node, finding.fault) == ("guilty", "reads out of bounds")
    declared = between(nodes[0], nodes[1] | {"reads": ["a[:51]"]})
    assert not verify(workload(backend, declared)).findings


def test_names_uncleared_integers(backend):
    nodes = buffer("y", (4,), "int32"), guilty("histogram", "x", "y", N)
    (finding,) = verify(workload(backend, spec(X, *nodes))).findings
    assert (finding.node, finding.fault) == ("guilty", "uses uncleared memory")


def test_names_a_kernel_that_indexes_by_an_uncleared_counter(backend):
    nodes = buffer("count", (), "int32"), floats("y", count="count"), guilty("compact", "x", "y", "count", N)
    (finding,) = verify(workload(backend, spec(X, *nodes))).findings
    assert finding.node == "guilty"
    assert "counter" in finding.message


def test_names_the_item_whose_data_causes_the_fault(backend, tmp_path):
    data = np.ones((9, N), np.float32)
    data[6, 3] = -1
    np.save(tmp_path / "x.npy", data)
    pipeline = spec(X, floats("y"), guilty("overflow_if_negative", "x", "y", N))
    report = verify(workload(backend, pipeline, sources={"x": str(tmp_path / "x.npy")}))
    assert (report.items, report.findings[0].node) == (6, "guilty")


def test_names_the_first_node_that_the_schedule_changes():
    # It is given the first half of `a` and reads the second, so nothing orders it after `late`.
    nodes = [
        floats("a", (2, N)),
        kernel("early", "twice", "x", "a[0]", N),
        kernel("late", "twice", "x", "a[1]", N),
        floats("b"),
        guilty("shifted", "a[0]", "b", N, N, 0),
        floats("y"),
        kernel("after", "twice", "b", "y", N),
    ]
    (finding,) = verify(workload("cpu", spec(X, *nodes))).findings
    assert (finding.node, finding.fault) == ("guilty", "schedule")
    assert "at [0]" in finding.message


@pytest.mark.gpu
def test_names_the_first_node_that_a_gpus_schedule_changes(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((8, N), np.float32))
    nodes = [
        floats("a", (2, N)),
        floats("slow"),
        kernel("early", "twice", "x", "a[0]", N),
        kernel("delay", "churn", "x", "slow", N, 200_000),
        kernel("late", "twice", "slow", "a[1]", N),
        floats("y"),
        guilty("shifted", "a[0]", "y", N, N, 0),
    ]
    (finding,) = verify(workload("cuda", spec(X, *nodes), sources={"x": str(tmp_path / "x.npy")})).findings
    assert (finding.node, finding.fault) == ("guilty", "schedule")
    assert "is the first whose result" in finding.message


@pytest.mark.parametrize(("step", "faults"), [(1e-4, []), (1.0, [("guilty", "varies")])])
def test_results_that_vary_are_held_to_the_tolerance(backend, step, faults):
    call = {"call": "guilty", "function": function("restless"), "args": ["a", "y", step], "writes": ["y"]}
    nodes = X, floats("a"), floats("y"), kernel("before", "twice", "x", "a", N), call
    report = verify(
        workload(backend, spec(*nodes, expect={"y": {"reference": function("twice"), "atol": 1e-2}}))
    )
    assert [(it.node, it.fault) for it in report.findings if it.fault != "expect"] == faults
    assert faults or (report.inexact, report.findings) == (("y",), [])


def test_holes_that_reach_no_result_and_results_in_any_order_pass(backend):
    nodes = [
        buffer("count", (), "int32"),
        floats("y", count="count"),
        {"copy": "clear", "fill": 0, "to": "count"},
        kernel("compact", "compact", "x", "y", "count", N, block=[8]),
    ]
    expect = {"y": {"reference": function("large"), "compare": function("same_set")}}
    report = verify(workload(backend, spec(X, *nodes, expect=expect)))
    assert (report.findings, report.items, report.inexact) == ([], 16, ("y",))


@pytest.mark.parametrize(("reference", "wrong"), [("running_total", False), ("twice", True)])
def test_a_reference_gets_the_state_before_each_item(backend, reference, wrong):
    nodes = X, floats("total", init=0), kernel("add", "add_to", "x", "total", N)
    pipeline = spec(*nodes, outputs=[], final=["total"], expect={"total": {"reference": function(reference)}})
    report = verify(workload(backend, pipeline, items=70))
    assert [(it.node, it.fault) for it in report.findings] == [("add", "expect")] * wrong
    assert report.items == (0 if wrong else 70)


def test_a_final_file_is_compared_after_the_last_item(backend, tmp_path):
    np.save(tmp_path / "total.npy", np.full(N, 5, np.float32))
    nodes = floats("x", init=1), floats("total", init=0), kernel("add", "add_to", "x", "total", N)
    pipeline = spec(
        *nodes, outputs=[], final=["total"], expect={"total": {"file": str(tmp_path / "total.npy")}}
    )
    assert not verify(workload(backend, pipeline, items=5)).findings
    assert verify(workload(backend, pipeline, items=4)).findings[0].fault == "expect"


@pytest.mark.parametrize(("count", "faults"), [(4 * N, []), (3 * N, ["leaves unwritten", "expect"])])
def test_every_sample_of_a_batch_is_checked(backend, count, faults):
    x = floats("x", (4, N), init={"random": "uniform"})
    nodes = x, floats("y", (4, N)), guilty("twice", "x", "y", count, threads=4 * N)
    pipeline = spec(*nodes, batch=True, expect={"y": {"reference": function("twice")}})
    assert [it.fault for it in verify(workload(backend, pipeline, items=10)).findings] == faults


def test_a_batch_that_writes_state_is_checked_sample_by_sample(backend):
    nodes = [
        floats("x", (2, N), init={"random": "uniform"}),
        buffer("count", (), "int32"),
        floats("total", init=0),
    ]
    nodes += [kernel(f"add_{row}", "add_to", f"x[{row}]", "total", N) for row in range(2)]
    expect = {"total": {"reference": function("running_total")}}
    pipeline = spec(*nodes, outputs=[], final=["total"], batch={"count": "count"}, expect=expect)
    report = verify(workload(backend, pipeline, items=5))
    assert (report.findings, report.items) == ([], 5)


def test_a_broken_reference_is_an_error_and_no_finding(tmp_path):
    (tmp_path / "broken.py").write_text("def reference(x):\n    return 1 / 0\n")
    pipeline = between(
        kernel("k", "twice", "a", "b", N), expect={"y": {"reference": f"{tmp_path}/broken.py:reference"}}
    )
    with pytest.raises(RunError, match="ZeroDivisionError"):
        verify(workload("cpu", pipeline))


def test_the_command_locates_the_fault_and_exits_with_1(backend, tmp_path):
    path = write(tmp_path, between(FAULTS["past the end"][0]))
    done = command("verify", path, "--backend", backend, "--json")
    (finding,) = json.loads(done.stdout)["findings"]
    assert (done.returncode, finding["node"], finding["item"]) == (1, "guilty", 0)
    assert f"{finding['location']}: item 0: kernel 'guilty' writes past the end" in done.stderr

"""The one rule: whatever the schedule, the result is that of top to bottom, item after item."""

import itertools
import os
import random
from dataclasses import replace

import numpy as np
import pytest

import gpuflow
from gpuflow.backends.cpu.machine import CpuMachine
from gpuflow.driver.api import call, cu
from gpuflow.plan.options import REWRITES, Options
from gpuflow.runtime.executor import Executor
from tests.random_pipelines import RandomPipeline
from tests.support import buffer, fold, in_turns, load, mix


def hostile(backend, seed):
    return {"shuffle": seed} if backend == "cpu" else {}


def delay_on(backend):
    return 40_000 if backend == "cuda" else 0


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPUFLOW_TEST_SEEDS", 36))))
@pytest.mark.parametrize("decisions", [False, True])
def test_random_pipelines_match_top_to_bottom(backend, seed, decisions, tmp_path):
    made = RandomPipeline(seed, 12 if decisions else 24, delay_on(backend), decisions and tmp_path)
    chooser = random.Random(seed)
    pipeline, items = gpuflow.load(made.spec), made.items(7)
    expected, state = made.expected(items)
    varied = {
        "streams": chooser.choice([None, 1, 2, 3]),
        "in_flight": chooser.randint(1, 4),
        "graph": chooser.random() < 0.5,
        "disable": chooser.sample(sorted(REWRITES), 2),
    }
    for settings in ({}, varied, {"serial": True}):
        with pipeline.compile(backend, **settings, **hostile(backend, seed)) as executor:
            np.testing.assert_equal(list(executor.stream(items)), expected, err_msg=str(settings))
            np.testing.assert_equal({name: executor.read(name) for name in state}, state)


@pytest.mark.parametrize("seed", range(60, 90))
def test_random_pipelines_match_when_lone_items_come_between_streams(backend, seed, tmp_path):
    made = RandomPipeline(seed, delay=delay_on(backend), folder=tmp_path if seed % 3 == 0 else None)
    items = made.items(12)
    expected, state = made.expected(items)
    with gpuflow.load(made.spec).compile(backend, **hostile(backend, seed)) as executor:
        np.testing.assert_equal(list(in_turns(executor, items)), expected)
        np.testing.assert_equal({name: executor.read(name) for name in state}, state)


def recurrence(delay, n):
    return load(
        buffer("x", [n]),
        buffer("mixed", [n]),
        buffer("total", [n], init=1),
        buffer("seen", [n]),
        mix("before", "x", "x", "mixed", n),
        fold("fold", "mixed", "total", n, delay),
        mix("look", "total", "x", "seen", n, delay=delay),
        inputs=["x"],
        outputs=["seen", "total"],
    )


@pytest.mark.parametrize("n", [8, 40_000])
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("in_flight", [1, 2, 3, 4])
def test_a_recurrence_in_state_keeps_the_order_of_items(backend, in_flight, graph, n):
    items = [{"x": np.full(n, index, np.uint32)} for index in range(40)]
    total, expected = np.ones(n, np.uint32), []
    for item in items:
        total = 31 * total + 4 * item["x"]
        expected.append({"seen": 3 * total + item["x"], "total": total})
    pipeline = recurrence(5 * delay_on(backend), n)
    for settings in (
        {"serial": True},
        {"in_flight": in_flight, "graph": graph, **hostile(backend, in_flight)},
    ):
        with pipeline.compile(backend, **settings) as executor:
            np.testing.assert_equal(list(executor.stream(items)), expected)
            executor.reset()
            np.testing.assert_equal(list(in_turns(executor, items)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("disable", [(), "lone-item"])
def test_only_a_lone_item_goes_without_the_events_between_items(disable, monkeypatch):
    instantiate, launch, events, launched = cu.cuGraphInstantiate, cu.cuGraphLaunch, {}, []

    def counting(graph, flags):
        nodes, _ = call(cu.cuGraphGetNodes, graph, call(cu.cuGraphGetNodes, graph)[1])
        status, runnable = instantiate(graph, flags)
        events[int(runnable)] = sum("EVENT" in call(cu.cuGraphNodeGetType, node).name for node in nodes)
        return status, runnable

    def noting(runnable, stream):
        launched.append(events[int(runnable)])
        return launch(runnable, stream)

    monkeypatch.setattr(cu, "cuGraphInstantiate", counting)
    monkeypatch.setattr(cu, "cuGraphLaunch", noting)
    item = {"x": np.ones(8, np.uint32)}
    with recurrence(0, 8).compile("cuda", disable=disable) as executor:
        executor.run(item)
        list(executor.stream([item] * 8))
    assert bool(launched[0]) == bool(disable)
    assert len(launched) == 9 and all(launched[1:])


def test_run_in_the_middle_of_a_stream_takes_its_turn(backend):
    item = {"x": np.ones(8, np.uint32)}
    with recurrence(50 * delay_on(backend), 8).compile(backend, **hostile(backend, 0)) as executor:
        totals = []
        for result in executor.stream([item] * 10):
            totals += [result["total"][0], executor.run(item)["total"][0]]
    expected = itertools.accumulate(range(20), lambda total, _: (31 * total + 4) % 2**32, initial=1)
    assert sorted(totals) == sorted(list(expected)[1:])


def test_the_hostile_order_exposes_a_missing_event():
    plan = recurrence(0, 8).plan(Options(in_flight=3))
    steps = tuple(replace(step, carried=()) for step in plan.schedule.steps)
    broken = replace(plan, schedule=replace(plan.schedule, steps=steps))
    items = [{"x": np.full(8, index, np.uint32)} for index in range(12)]
    totals = []
    for each in (plan, broken):
        with Executor(CpuMachine(each, shuffle=0)) as executor:
            totals.append(list(executor.stream(items))[-1]["total"][0])
    assert totals[0] != totals[1]


@pytest.mark.gpu
def test_a_kernel_whose_threads_all_leave_at_once_still_holds_back_the_next():
    code = "__global__ void maybe(unsigned* y, int n) { if (threadIdx.x < n) y[threadIdx.x] = 0; }"
    idle = [
        {"kernel": f"idle{i}", "function": "maybe", "code": code, "threads": [8], "args": ["a", 0]}
        for i in range(3)
    ]
    nodes = mix("slow", "x", "x", "a", delay=2_000_000), *idle, mix("last", "a", "a", "y")
    pipeline = load(*map(buffer, "xay"), *nodes, inputs=["x"], outputs=["y"])
    assert all(step.programmatic for step in pipeline.plan().schedule.steps[1:])
    with pipeline.compile("cuda") as executor:
        found = [executor.run({"x": np.full(8, value)})["y"][0] for value in range(50)]
    assert found == list(range(0, 800, 16))


STENCIL = """
__global__ void stir(const float* __restrict__ x, float* __restrict__ y, int n, int shift) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = sinf(x[(i + shift) % n] * 3.1f) + 0.37f * x[(7 * i + 1) % n] / (1.5f + x[i] * x[i]);
}
"""


@pytest.mark.gpu
@pytest.mark.parametrize("n", [512, 1001, 4096, 16384, 32768])
def test_programmatic_launch_never_reads_stale_data(n):
    """Two buffers take turns, and each block reads what other SMs wrote where it read older values before."""
    stirs = [
        {
            "kernel": f"k{i}",
            "function": "stir",
            "code": STENCIL,
            "threads": [n],
            "args": [*pair, n, 300 * (i % 3)],
        }
        for i, pair in enumerate([("a", "b"), ("b", "a")] * 30)
    ]
    pipeline = load(
        buffer("a", [n], "float32"), buffer("b", [n], "float32"), *stirs, inputs=["a"], outputs=["a"]
    )
    assert sum(step.programmatic for step in pipeline.plan().schedule.steps) >= 59
    items = [{"a": row} for row in np.random.default_rng(0).random((20, n), np.float32)]
    with pipeline.compile("cuda", serial=True) as executor:
        expected = [result["a"].tobytes() for result in executor.stream(items)]
    for in_flight in (1, 4):
        with pipeline.compile("cuda", in_flight=in_flight) as executor:
            assert [result["a"].tobytes() for result in executor.stream(items * 100)] == expected * 100

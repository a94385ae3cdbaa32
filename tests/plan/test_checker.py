"""The race checker fails on each way of breaking a plan."""

from dataclasses import replace

import pytest

import gpuflow
from gpuflow.plan import checker
from gpuflow.plan.options import Options
from tests.random_pipelines import RandomPipeline
from tests.support import buffer, fold, load, mix


def without(items, position, field, value):
    kept = tuple(other for other in getattr(items[position], field) if other != value)
    return (*items[:position], replace(items[position], **{field: kept}), *items[position + 1 :])


def assert_refused(plan, match=None, **changes):
    with pytest.raises(checker.RaceError, match=match):
        checker.check(replace(plan, schedule=replace(plan.schedule, **changes)))


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("seed", range(25))
def test_deleting_any_wait_that_a_hazard_needs_is_caught(seed, graph):
    plan = gpuflow.load(RandomPipeline(seed).spec).plan(Options(graph=graph))
    steps, segments, deleted = plan.schedule.steps, plan.schedule.segments, 0
    for index, step in enumerate(steps):
        for field, needs in (("waits", step.needs), ("carried", step.carried_needs)):
            for wait in getattr(step, field):
                if any(reason.hazard != "stream" for reason in needs[wait]):
                    assert_refused(plan, steps=without(steps, index, field, wait))
                    deleted += 1
                    if field == "waits" and not graph:
                        assert_refused(plan, segments=without(segments, index, field, wait))
    assert deleted


def branches():
    nodes = (mix(f"{a}{b}", a, a, b) for a, b in ("xa", "ab", "xc", "cd"))
    return load(buffer("x", init=0), *map(buffer, "abcd"), *nodes).plan(Options(graph=False))


def test_an_item_that_ends_before_one_of_its_streams_is_caught():
    assert_refused(branches(), "counts as finished", joins=())


def test_sharing_between_parallel_branches_is_caught():
    plan = branches()
    by_name = {each.name: each for each in plan.layout.places}
    places = {**plan.layout.places, by_name["d"]: plan.layout.places[by_name["a"]]}
    with pytest.raises(checker.RaceError, match="'d' shares memory with 'a'"):
        checker.check(replace(plan, layout=replace(plan.layout, places=places)))


def test_a_loops_pass_must_end_before_the_next_begins():
    loop = {"repeat": 2, "nodes": [fold("left", "x", "a"), fold("right", "x", "b")]}
    plan = load(*(buffer(name, init=0) for name in "xab"), loop).plan(Options(graph=False))
    (step,) = plan.schedule.steps
    assert_refused(
        plan, "counts as finished", steps=(replace(step, bodies=(replace(step.bodies[0], joins=()),)),)
    )


def test_a_missing_wait_among_many_columns_is_caught():
    fills = [{"copy": f"f{i}", "fill": 0, "to": f"x[:, {i}]"} for i in range(30)]
    read = {"copy": "read", "from": "x[:, 3:30:26]", "to": "y"}
    plan = load(buffer("x", [4, 30]), buffer("y", [4, 2]), *fills, read).plan()
    (index,) = (index for index, step in enumerate(plan.schedule.steps) if step.waits)
    (wait,) = plan.schedule.steps[index].waits
    assert_refused(plan, "'read' wait for 'f29'", steps=without(plan.schedule.steps, index, "waits", wait))

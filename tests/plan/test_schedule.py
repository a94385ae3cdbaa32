import random

import networkx as nx
import numpy as np
import pytest

import gpuflow
from gpuflow.overlap import RegionIndex
from gpuflow.plan import render
from gpuflow.plan.options import REWRITES, Options
from gpuflow.plan.rewrites import lone_segments
from gpuflow.spec import regions
from gpuflow.tensor import DTYPES, Buffer
from tests.random_pipelines import RandomPipeline
from tests.support import buffer, fold, load, mix


def order_of(pipeline, **options):
    """What ``plan --json`` promises, as a graph of steps, with the steps."""
    steps = render.as_json(pipeline.plan(Options(**options)))["steps"]
    graph, tails = nx.DiGraph(), {}
    for index, step in enumerate(steps):
        graph.add_node(index)
        graph.add_edges_from((earlier, index) for earlier in step["waits"])
        if step["stream"] in tails:
            graph.add_edge(tails[step["stream"]], index)
        tails[step["stream"]] = index
    return graph, steps


def ordered(pipeline, first, second, **options):
    graph, steps = order_of(pipeline, **options)
    index = {step["node"]: position for position, step in enumerate(steps)}
    return nx.has_path(graph, index[first], index[second])


def diamond(**keys):
    return load(
        *map(buffer, "xaby"),
        mix("left", "x", "x", "a", **keys),
        mix("right", "x", "x", "b", **keys),
        mix("join", "a", "b", "y"),
        inputs=["x"],
        outputs=["y"],
    )


def test_branches_get_their_own_streams_and_chains_keep_theirs():
    _, steps = order_of(diamond())
    found = [(step["node"], step["stream"], step["waits"]) for step in steps]
    assert found == [(None, 0, []), ("left", 0, []), ("right", 1, [0]), ("join", 0, [2]), (None, 0, [])]


def test_a_label_or_a_limit_puts_branches_on_one_stream():
    assert ordered(diamond(stream="s"), "left", "right")
    assert {step["stream"] for step in order_of(diamond(), streams=1)[1]} == {0}


def test_the_critical_path_is_queued_first():
    chain = [mix(f"long{i}", a, a, b) for i, (a, b) in enumerate(["xb", "bc", "cd"])]
    _, steps = order_of(load(buffer("x", init=0), *map(buffer, "abcd"), mix("short", "x", "x", "a"), *chain))
    assert steps[0]["node"] == "long0"


def test_the_graph_has_every_node_and_each_edge_its_reason():
    graph = diamond().graph
    assert nx.is_directed_acyclic_graph(graph) and set(graph) == {*"xaby", "left", "right", "join"}
    assert graph.edges["left", "join"]["reasons"] == ["read after write on a"]
    assert not nx.has_path(graph, "left", "right")


def test_after_passes_through_nodes_that_do_nothing():
    pipeline = load(
        buffer("x", init=0),
        *map(buffer, "abc"),
        mix("first", "x", "x", "a"),
        mix("skipped", "x", "x", "absent", when=False, after=["first"]),
        mix("empty", "x", "x", "b", n=0, after=["skipped"]),
        mix("second", "x", "x", "b", after=["empty"]),
        mix("skipped", "x", "x", "c"),
    )
    assert ordered(pipeline, "first", "second") and not ordered(pipeline, "first", "skipped")


def test_declared_access_replaces_the_signatures():
    def pipeline(**keys):
        return load(
            buffer("x", init=0), buffer("t", init=0), fold("a", "x", "t", **keys), fold("b", "x", "t", **keys)
        )

    assert ordered(pipeline(), "a", "b") and not ordered(pipeline(reads=["t"]), "a", "b")


def test_memory_behind_stored_pointers_is_named_in_writes():
    nodes = buffer("x", init=0), *map(buffer, "ahy"), mix("a1", "x", "x", "a", writes=["a", "h"])
    assert ordered(load(*nodes, mix("b1", "h", "h", "y")), "a1", "b1")


def test_only_the_users_of_written_state_wait_for_the_previous_item():
    nodes = *map(buffer, "xa"), buffer("w", init=1), buffer("t", init=0), mix("free", "x", "w", "a")
    _, steps = order_of(load(*nodes, fold("sum", "a", "t"), inputs=["x"]))
    assert {step["name"]: step["waits_on_previous_item"] for step in steps} == {
        "upload x": [],
        "free": [],
        "sum": [2],
    }


@pytest.mark.parametrize("seed", range(40))
def test_no_wait_is_implied_by_the_others(seed):
    graph, steps = order_of(gpuflow.load(RandomPipeline(seed, 40).spec), streams=[None, 2, 3][seed % 3])
    assert any(step["waits"] for step in steps)
    for index, step in enumerate(steps):
        for wait in [] if step["name"].startswith("end of") else step["waits"]:
            assert not nx.has_path(nx.restricted_view(graph, [], [(wait, index)]), wait, index)


def test_a_chain_of_scratch_needs_two_buffers_and_serial_shares_none():
    names = [f"t{index}" for index in range(101)]
    chain = [mix(f"k{i}", names[i], names[i], names[i + 1], 1024) for i in range(100)]
    pipeline = load(*(buffer(name, [1024]) for name in names), *chain, inputs=["t0"], outputs=["t100"])
    assert pipeline.plan().device_bytes() == 2 * 4096
    assert pipeline.plan(Options(serial=True)).device_bytes() == 101 * 4096


def test_buffers_on_parallel_branches_do_not_share_although_their_places_in_the_list_would():
    branches = [mix(f"{a}{b}", a, a, b) for a, b in ("xa", "ab", "xc", "cd")]
    places = load(buffer("x", init=0), *map(buffer, "abcd"), *branches).plan().layout.places
    assert len(set(places.values())) == 5


def test_an_op_that_cannot_be_captured_splits_the_graph():
    host = {"copy": "out", "from": "a", "to": "h"}, {"copy": "back", "from": "h", "to": "b"}
    nodes = *map(buffer, "xaby"), buffer("h", memory="host"), mix("k1", "x", "x", "a"), *host
    plan = load(*nodes, mix("k2", "b", "b", "y"), inputs=["x"], outputs=["y"]).plan()
    assert [(part.graph, len(part.steps)) for part in plan.schedule.segments] == [
        (True, 2), (False, 1), (False, 1), (True, 2),
    ]  # fmt: skip


@pytest.mark.parametrize("rewrite", REWRITES)
def test_each_rewrite_shows_in_the_plan_and_can_be_switched_off(rewrite):
    copies = {"for": {"i": "range(8)"}, "nodes": [{"copy": "c{i}", "from": "x[i]", "to": "a[7 - i]"}]}
    loop = {"repeat": 2, "nodes": [mix("k1", "a", "a", "y"), mix("k2", "y", "y", "a")], "swap": [["a", "y"]]}
    state = buffer("t", init=0), fold("sum", "y", "t")
    nodes = [mix("k", "a", "a", "y")] if rewrite == "item-groups" else [loop, *state]
    nodes += [{"if": "x[0]", "nodes": [mix("k3", "x", "x", "y")]}] * (rewrite == "graph-branch")
    nodes += [{"compute": "twice", "do": "y += 1\ny *= 2"}] * (rewrite == "fuse")
    pipeline = load(*map(buffer, "xay"), copies, *nodes, inputs=["x"], outputs=["y"])
    assert (
        rewrite in render.as_text(pipeline.plan()) and rewrite in render.as_json(pipeline.plan())["rewrites"]
    )
    without = render.as_text(pipeline.plan(Options(disable=frozenset([rewrite]))))
    assert rewrite not in without.replace(f"because {rewrite} is disabled", "")
    assert {f"c{i}" for i in range(8)} <= {step["node"] for step in order_of(pipeline)[1]}


def test_only_graphs_with_events_between_items_are_captured_again_for_a_lone_item():
    host = {"copy": "out", "from": "a", "to": "h"}, {"copy": "back", "from": "h", "to": "b"}
    nodes = *map(buffer, "xab"), buffer("h", memory="host"), mix("k", "x", "x", "a"), *host
    stateful = load(*nodes, buffer("t", init=0), fold("sum", "b", "t"), inputs=["x"])
    assert [part.graph for part in stateful.plan().schedule.segments] == [True, False, False, True]
    assert lone_segments(stateful.plan()) == [3]
    for options in (Options(in_flight=1), Options(graph=False), Options(serial=True)):
        assert lone_segments(stateful.plan(options)) == []
    assert lone_segments(load(*nodes, inputs=["x"], outputs=["b"]).plan()) == []


def test_names_stay_text_in_dot():
    dot = render.as_dot(load(buffer("x", init=0), {"copy": 'a"]; evil \\', "fill": 1, "to": "x"}).plan())
    assert r'"a\"]; evil \\\nfill, stream 0"' in dot


@pytest.mark.parametrize("seed", range(10))
def test_the_index_finds_exactly_the_regions_that_share_an_element(seed):
    chooser, shape = random.Random(seed), (6, 7, 8)
    whole, index, masks = Buffer("x", shape, DTYPES["int32"], shape).region(), RegionIndex(), {}
    for _ in range(120):
        starts = [chooser.randrange(n) for n in shape]
        parts = [
            slice(s, chooser.randint(s + 1, n), chooser.choice([1, 1, 2, 3]))
            for s, n in zip(starts, shape, strict=True)
        ]
        parts = [
            slice(0, n, 1) if chooser.random() < 0.4 else part for part, n in zip(parts, shape, strict=True)
        ]
        region = regions.select(whole, f"[{', '.join(f'{p.start}:{p.stop}:{p.step}' for p in parts)}]", {})
        mask = np.zeros(shape, bool)
        mask[tuple(parts)] = True
        assert {found for found, _ in index.overlapping(region)} == {
            r for r, m in masks.items() if (m & mask).any()
        }
        index.put(region, None)
        masks[region] = mask


def test_a_loops_nodes_are_listed_as_one_pass_between_what_comes_before_and_after():
    loop = {"repeat": 3, "nodes": [fold("left", "x", "a"), fold("right", "x", "b")]}
    state = (buffer(name, init=0) for name in "xab")
    pipeline = load(*state, fold("first", "a", "x"), loop, fold("last", "b", "x"))
    assert all(
        ordered(pipeline, "first", name) and ordered(pipeline, name, "last") for name in ("left", "right")
    )
    assert not ordered(pipeline, "left", "right")


def test_a_halo_in_reads_orders_a_tile_after_its_neighbour():
    def tiles(**keys):
        nodes = mix("next", "x", "x", "a[8:]"), mix("tile", "a[:8]", "x", "y", **keys)
        return load(buffer("x", init=0), buffer("a", [16], init=0), buffer("y"), *nodes)

    assert ordered(tiles(reads=["a[:9]"]), "next", "tile") and not ordered(tiles(), "next", "tile")

import re

import numpy as np
import pytest

from gpuflow import ops
from gpuflow.plan.model import Reason
from gpuflow.plan.options import Options
from gpuflow.plan.render import as_json
from gpuflow.tools.why import why
from tests.compute.harness import assert_same, check_numpy, integers
from tests.support import buffer, load, mix

N = 2**24
CHAINS = {
    "black_scholes": (
        {"s": [N], "k": [N], "t": [N]},
        """root = sqrt(t) * 0.3
d1 = (log(s / k) + 0.065 * t) / root
n1, n2 = 0.5 + 0.5 * erf(d1 / sqrt(2)), 0.5 + 0.5 * erf((d1 - root) / sqrt(2))
now = k * exp(-0.02 * t)
y = s * n1 - now * n2
z = y - s + now""",
        1,
    ),
    "softmax": ({"x": [8192, 4096]}, "y = softmax(x * 2)", 1),
    "layer_norm": ({"x": [8192, 768]}, "z = x - x.mean(1, keepdims=True)\ny = z / z.std(1)[:, None]", 1),
    "dot": ({"a": [N], "b": [N]}, "y = a @ b", 2),
    "columns": ({"x": [8192, 4096]}, "y = sqrt(sum(x * x, axis=0))", 2),
    "transpose": ({"x": [4096, 4096]}, "t = x * 2\ny = t.T + 1", 1),
    "huge": ({"x": [2**16, 2**16]}, "y = x + x[0]", 1),
}


def node(name, text, **keys):
    return {"compute": name, "do": text, **keys}


def work(plan):
    return [step for step in plan.schedule.steps if step.op.kind == "compute"]


def stored(plan):
    return {buffer.name for buffer in plan.layout.places}


@pytest.fixture(scope="module")
def chains():
    """For each, its kernels' PTX."""
    nodes, inputs, outputs = [], [], []
    for name, (shapes, text, _) in CHAINS.items():
        nodes += [buffer(f"{name}_{own}", shape, "float32") for own, shape in shapes.items()]
        nodes.append(node(name, re.sub(r"\b([abkstxyz])\b", rf"{name}_\1", text)))
        inputs += [f"{name}_{own}" for own in shapes]
        outputs += [f"{name}_{own}" for own in "yz" if own == "y" or name == "black_scholes"]
    found = {name: [] for name in CHAINS}
    for op in load(*nodes, inputs=inputs, outputs=outputs).program.find(ops.Generated):
        found[op.node].append((op, op.module.ptx.split(f".entry {op.kernel.symbol}(")[1].split(".entry")[0]))
    return found


def test_common_chains_take_few_kernels_that_fill_a_gpu(chains):
    assert {name: len(kernels) for name, kernels in chains.items()} == {
        name: it[2] for name, it in CHAINS.items()
    }
    for name, kernels in chains.items():
        least = 2**17 if name == "columns" else 2**18  # sums down columns are faster with fewer threads
        assert kernels[0][0].grid[0] * kernels[0][0].block[0] >= least, name
        assert not any(re.search(r"\b(atom|red)\.", ptx) for _, ptx in kernels), name


def test_they_move_sixteen_bytes_at_a_time_and_read_each_once(chains):
    for name, ((_, ptx), *_) in chains.items():
        loads = re.findall(r"ld\.global\S*", ptx)
        assert name == "transpose" or all(re.search(r"\.v4\.|\.v2\..64", load) for load in loads), name
    assert chains["softmax"][0][1].count("ld.global") * 4 * chains["softmax"][0][0].block[0] == 4096
    assert chains["transpose"][0][0].kernel.static_shared == 32 * 33 * 4


def test_indexes_are_64_bits_wide_only_where_they_must_be(chains):
    for name, ((op, _), *_) in chains.items():
        text = op.module.source.text.split(f" {op.kernel.function}(")[1]
        assert re.search(r"using Index = (\w+)", text)[1] == ("int64" if name == "huge" else "int32")


def test_nodes_fuse_and_what_nothing_else_reads_is_not_stored():
    nodes = [buffer(name, (4096,), "float32") for name in ("t0", "t1", "t2", "t3")]
    nodes += [node(f"step{at}", f"t{at + 1} = exp(t{at}) + t0") for at in range(4)]
    pipeline = load(*nodes, node("unused", "spare = t2 * 2"), inputs=["t0"], outputs=["t4"])
    plan, apart = pipeline.plan(), pipeline.plan(Options(disable=frozenset({"fuse"})))

    ((op,),) = [[step.op for step in work(plan)]]
    assert (op.name, op.kernel.function) == (
        "step0 + step1 + step2 + step3",
        "compute_step0_step1_step2_step3",
    )
    assert stored(plan) == {"t0", "t4"}
    listed = [
        (it["node"], "fuse" in it["rewrites"]) for it in as_json(plan)["steps"] if it["kind"] == "compute"
    ]
    assert listed == [(f"step{at}", True) for at in range(4)]
    assert why(plan, "step1", "step3").as_text().startswith("'step1' and 'step3' are fused")
    assert pipeline.graph.edges["step1", "step2"]["reasons"] == ["read after write on t2"]

    assert [step.op.name for step in sorted(work(apart), key=lambda step: step.rank)] == [*op.nodes, "unused"]
    assert stored(apart) == {"t0", "t1", "t2", "t3", "t4", "spare"}
    assert "fuse" not in as_json(apart)["rewrites"]


def test_an_index_that_cannot_be_wrong_is_not_checked():
    nodes = buffer("p", (9, 3), "uint8"), buffer("table", (256,), "uint8")
    program = load(
        *nodes, node("w", "y = table[p[:, [2, 1, -3]]]"), inputs=["p", "table"], outputs=["y"]
    ).program
    assert not program.failures and len(program.ops) == 1


def test_branches_that_can_overlap_stay_apart():
    nodes = [
        *(buffer(name, (64,)) for name in ("x", "other", "slow", "late")),
        mix("model", "other", "other", "slow", 64),
        node("left", "early = x * 3"),
        node("right", "alone = other[::2] + 1"),
        node("join", "both = early + slow"),
        mix("second_model", "early", "early", "late", 64),
        node("top", "x[:32] += 1"),
        node("bottom", "x[32:] += 2"),
    ]
    plan = load(*nodes, inputs=["x", "other"], outputs=["alone", "both", "late", "x"]).plan()
    assert sorted(step.op.name for step in work(plan)) == ["bottom", "join", "left", "right", "top"]
    assert why(plan, "model", "second_model").order != "data"
    assert why(plan, "top", "bottom").order != "data"


def test_after_and_stream_hold_across_fusion(backend):
    x = integers(8, low=0, dtype=np.uint32)
    nodes = [
        *(buffer(name) for name in ("x", "y", "z")),
        mix("first", "x", "x", "y"),
        node("two", "a = x + 1\nb = x[:2] + 2", after=["first"]),
        node("dead", "_ = a * 2", after=["two"]),
        node("own", "c = a + 1", stream="side"),
        mix("last", "x", "x", "z", after=["dead"]),
    ]
    pipeline = load(*nodes, inputs=["x"], outputs=["a", "b", "c", "y", "z"])
    steps = pipeline.plan().schedule.steps
    after = {
        step.op.name: {steps[at].op.name for at, reasons in step.needs.items() if Reason("after") in reasons}
        for step in steps
    }
    assert after["two"] == after["two #2"] == {"first"} and after["last"] >= {"two", "two #2"}
    assert [op.name for op in pipeline.program.ops if op.stream == "side"] == ["own"]
    assert why(pipeline.plan(), "own", "two").order == "data"
    with pipeline.compile(backend) as executor:
        assert_same(executor.run({"x": x})["c"], x + 2)


def test_naming_the_distances_of_n_bodies_costs_no_memory():
    text = """d = pos[None] - pos[:, None]
r2 = d[..., 0] ** 2 + d[..., 1] ** 2 + d[..., 2] ** 2 + 0.01
pull = sum(d * (mass / (r2 * sqrt(r2)))[..., None], axis=1)"""
    for own in (text, text.replace("d[..., 0] ** 2 + d[..., 1] ** 2 + d[..., 2] ** 2", "sum(d * d, -1)")):
        bodies = buffer("pos", (16384, 3), "float32"), buffer("mass", (16384,), "float32")
        plan = load(*bodies, node("pull", own), inputs=["pos", "mass"], outputs=["pull"]).plan()
        assert sum(it.nbytes for it in plan.layout.places) < 4 * 2**20


def test_two_long_lists_of_one_length_stay_apart(backend):
    """Their buffers have the same name."""
    up, down = list(range(20)), list(range(20, 0, -1))
    check_numpy(backend, {"x": np.arange(21, dtype=np.int32) ** 2}, [f"x[{up}] - x[{down}]"])

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import gpuflow
from gpuflow.plan.options import Options
from gpuflow.tools.profile import text
from gpuflow.tools.profile.measure import measure
from gpuflow.tools.profile.model import Arrival, Cost, Decoding, HostTimes, Profile
from gpuflow.tools.profile.page import as_html
from gpuflow.tools.profile.trace import as_trace
from gpuflow.tools.profile.verdict import judge
from tests.media.support import photo
from tests.support import command, write
from tests.tools.support import HERE, N, X, branches, floats, kernel, spec, workload

PIPELINES = HERE / "pipelines"
IDLE = HostTimes(read=1, stage=1, queue=20, wait=900, collect=2, other=5)


def figures(source, period, times, host=IDLE, reads_files=False, **options):
    """A GPU's profile with these times in it, in microseconds."""
    plan = gpuflow.load(source).plan(Options(**options))
    costs = {step.op.name: Cost(times.get(step.op.name, 10.0), 5.0) for step in plan.schedule.walk()}
    return Profile(plan, "cuda", "a GPU", 100, 1e6 / period, (1.0, 2.0), 1.0, host, reads_files, costs, [])


@pytest.mark.parametrize(
    ("times", "host", "reads_files", "bound", "node", "gain"),
    [
        ({"upload x": 990, "heavy": 240}, IDLE, False, "upload", None, 4.0),
        ({"download y": 990, "upload x": 500}, IDLE, False, "download", None, 2.0),
        ({"heavy": 900, "light": 100}, IDLE, False, "node", "heavy", 10.0),
        ({"upload x": 200}, IDLE._replace(stage=950, wait=1), True, "input", None, 5.0),
        ({"upload x": 200}, IDLE._replace(stage=950, wait=1), False, "host", None, 5.0),
    ],
)
def test_the_verdict_names_the_busiest_resource(times, host, reads_files, bound, node, gain):
    verdict = judge(figures(PIPELINES / "kernel.yaml", 1000, times, host, reads_files))
    assert (verdict.bound, verdict.node) == (bound, node)
    assert verdict.most_gain == pytest.approx(gain)
    assert verdict.advice


def test_kernels_that_run_side_by_side_do_not_hide_a_full_link():
    times = {f"first_{index}": 400.0 for index in range(8)}
    assert judge(figures(branches(8), 1000, times | {"upload x": 980})).bound == "upload"
    assert judge(figures(branches(8), 1000, times | {"first_3": 900})).node == "first_3"


def test_the_ceiling_allows_for_more_kernels_side_by_side():
    host = HostTimes(read=1, stage=10, queue=8, wait=0, collect=2, other=9)
    times = {"upload x": 2.0, "download y": 2.0}
    verdict = judge(figures(branches(8), 30, times, host, reads_files=True))
    assert (verdict.bound, verdict.node) == ("host", None)
    assert "overhead of each item" in verdict.headline
    assert verdict.most_gain > 2


def test_the_hosts_waits_for_the_gpu_are_not_its_work():
    profile = figures(PIPELINES / "host.yaml", 1000, {"churn": 900}, IDLE._replace(queue=990, wait=0))
    assert judge(profile).node == "churn"
    verdict = judge(replace(profile, costs={**profile.costs, "churn": Cost(10), "dawdle": Cost(900)}))
    assert (verdict.bound, verdict.node) == ("host", "dawdle")


def test_the_verdict_says_when_steps_take_turns():
    profile = figures(PIPELINES / "kernel.yaml", 1000, {"upload x": 300, "heavy": 400}, in_flight=1)
    assert "--in-flight" in judge(profile).advice[-1]


def test_critical_path_and_overlap():
    profile = figures(branches(2), 100, {"second_1": 140, "first_0": 20})
    assert profile.critical_path() == (["upload x", "first_1", "second_1", "download y"], 170)
    assert profile.overlap == pytest.approx(0.5)


def test_a_long_table_keeps_the_longest_steps():
    profile = figures(branches(50), 1000, {"second_49": 900})
    lines = text.as_text(profile, judge(profile)).splitlines()
    assert any(line.startswith("second_49 ") for line in lines)
    assert "and 62 shorter steps, 620.0 us together; --json and --html list them" in lines


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(
    ("name", "bound", "node"),
    [("upload", "upload", None), ("kernel", "node", "heavy"), ("host", "host", "dawdle")],
)
def test_verdicts_on_a_gpu(name, bound, node):
    verdict = judge(measure(workload("cuda", PIPELINES / f"{name}.yaml"), 0.2))
    assert (verdict.bound, verdict.node) == (bound, node)


def test_steps_inside_a_loop_have_rows_of_their_own(backend):
    profile = measure(workload(backend, PIPELINES / "loop.yaml", {"n": 256, "rounds": 100}), 0.02)
    inside = {row.name: row.cost.passes for row in profile.rows() if row.loop}
    assert inside == {"churn": 10, "back": 10}
    assert profile.costs["churn"].time > 0


@pytest.mark.parametrize("options", [{}, {"serial": True}, {"graph": False}, {"in_flight": 3}])
def test_the_trace_has_every_step_of_every_item_in_order(backend, options):
    profile = measure(workload(backend, branches(3), items=9, **options), 0.02)
    assert profile.items == 9
    slices = [event for event in json.loads(as_trace(profile))["traceEvents"] if event["ph"] == "X"]
    steps = {(it["args"]["item"], it["name"]): it for it in slices if it["cat"] != "host"}
    items = {item for item, _ in steps}
    assert len(items) >= 2
    assert len(steps) == len(items) * 8
    for item in items:
        first, second = steps[item, "first_1"], steps[item, "second_1"]
        assert first["ts"] + first["dur"] <= second["ts"] + 0.1


@pytest.mark.parametrize("nodes", [[], [{"copy": "clear", "fill": 0, "to": "y"}]])
def test_a_pipeline_with_next_to_nothing_in_it(backend, nodes):
    profile = measure(workload(backend, spec(floats("y"), *nodes, inputs=[], outputs=[])), 0.02)
    verdict = judge(profile)
    assert [step["node"] for step in text.as_json(profile, verdict)["steps"]] == ["clear"] * len(nodes)
    assert verdict.headline in text.as_text(profile, verdict)
    assert "</html>" in as_html(profile, verdict)


def test_a_batch_is_timed_whole_and_counted_in_samples(backend):
    x = floats("x", (4, N), init={"random": "uniform"})
    pipeline = spec(x, floats("y", (4, N)), kernel("k", "twice", "x", "y", 4 * N, threads=4 * N), batch=True)
    profile = measure(workload(backend, pipeline), 0.02)
    assert profile.items % 4 == 0
    assert profile.period == pytest.approx(4e6 / profile.items_per_second)


def test_the_command_writes_its_files_and_keeps_stdout_for_json(backend, tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, N), np.float32))
    path = write(tmp_path, branches(2))
    flags = ["--html", "p.html", "--trace", "t.json", "--json", "--seconds", 0.02, "--backend", backend]
    done = command("profile", path, "-i", "x=x.npy", *flags, cwd=tmp_path)
    found = json.loads(done.stdout)
    assert {step["node"] for step in found["steps"]} == {None, "first_0", "first_1", "second_0", "second_1"}
    assert found["steps"][0]["bytes"] == 4 * N
    assert 0 < found["latency_us"]["p50"] <= found["latency_us"]["p99"]
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert "second_1" in (tmp_path / "p.html").read_text()


def test_a_wait_for_decoding_is_told_as_that():
    profile = figures(PIPELINES / "kernel.yaml", 1000, {}, IDLE._replace(read=300, wait=650), True)
    profile = replace(profile, decoding=Decoding(940, 1.0), arrivals={"x": Arrival(4096, on_gpu=True)})
    report = text.as_text(profile, judge(profile))
    assert (
        "Bound by decoding the input: it takes 940.0 us" in report and "wait for decoding 300.0 us" in report
    )
    assert "take turns" not in report
    assert re.search(r"upload x +copy from decoder .* 4.0 KiB", report) and ".npy" not in report


def test_a_rate_over_items_that_were_decoded_ahead_gets_a_notice(tmp_path, caplog):
    for name in "ab":
        (tmp_path / f"{name}.jpg").write_bytes(photo(3000, 3000))
    small = {"allocate": "x", "shape": [8, 8], "dtype": "uint8", "fit": "crop"}
    source = spec(small, {"compute": "copy", "do": "y = x + 1"})
    measure(workload("cpu", source, sources={"x": str(tmp_path)}, items=1), 0.02)
    assert "decoded ahead" in caplog.text


def test_a_branch_is_averaged_over_all_the_items_that_are_asked_for(backend, tmp_path):
    np.save(path := tmp_path / "x.npy", np.float32(np.arange(10) < 3)[:, None].repeat(N, 1))
    block = {"if": "x[0]", "nodes": [{"compute": "double", "do": "y *= 2"}]}
    source = spec(X, {"compute": "start", "do": "y = x + 1"}, block)
    profile = measure(workload(backend, source, sources={"x": str(path)}, items=10), 0.02)
    assert [row.runs for row in profile.rows() if row.runs] == [(("then", pytest.approx(0.3)),)]
    assert text.figures(profile)["blocks"].startswith("averaged over 10 items")


def test_on_the_cpu_the_other_steps_bound_the_gain():
    profile = figures(PIPELINES / "kernel.yaml", 1000, {"heavy": 1100, "light": 200})
    assert judge(replace(profile, backend="cpu")).most_gain < 5


def test_names_cannot_steer_the_terminal():
    name = "[bold]\x1b[2J"
    profile = figures(spec(X, floats("y"), kernel("k", "twice", "x", "y", N), name=name), 100, {})
    assert text.as_text(profile, judge(profile)).startswith("[bold]\\x1b[2J on")

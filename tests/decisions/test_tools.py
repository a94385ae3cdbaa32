"""What ``plan``, ``profile`` and ``verify`` make of blocks, ``use`` and ``setup``."""

import numpy as np
import pytest

import gpuflow
from gpuflow.errors import UsageError
from gpuflow.plan import render
from gpuflow.tools.profile import text
from gpuflow.tools.profile.measure import measure
from gpuflow.tools.profile.verdict import judge
from gpuflow.tools.verify.checks import verify
from gpuflow.tools.why import why
from tests.support import command, halving, write
from tests.tools.support import N, floats, kernel, spec, workload


@pytest.fixture
def mixed(tmp_path):
    """Every fourth item takes the branch, whose loop runs three passes."""
    inner = spec(floats("x"), floats("y"), kernel("double", "twice", "x", "y", "length"))
    inner["setup"] = [{"compute": "measure", "do": f"length = int32({N})"}]
    use = {
        "use": "part",
        "pipeline": str(write(tmp_path, inner, "part.yaml")),
        "inputs": ["u"],
        "outputs": ["y"],
    }
    loop = {"repeat": 9, "while": "i < 3", "index": "i", "swap": [["u", "y"]], "nodes": [use]}
    return spec(
        floats("x", init={"random": "uniform"}),
        floats("items", (), init=0),
        {"compute": "start", "do": "items += 1\nu = x\ny = x"},
        {"if": "items % 4 == 1", "nodes": [loop], "else": [{"compute": "negate", "do": "y = -y"}]},
    )


def test_the_profile_says_how_often_each_branch_was_taken_and_how_many_passes_ran(backend, mixed):
    profile = measure(workload(backend, mixed, items=8), 0.05)
    verdict = judge(profile)
    steps = {step["name"]: step for step in text.as_json(profile, verdict)["steps"]}
    assert steps["if #1"]["runs"] == pytest.approx({"then": 0.25, "else": 0.75}, abs=0.06)
    assert steps["repeat #1"]["runs"] == pytest.approx({"passes": 3})
    assert steps["part.double"]["passes"] == pytest.approx(3 * steps["if #1"]["runs"]["then"])
    assert ": 3 passes" in text.as_text(profile, verdict) and "if: then " in text.as_text(profile, verdict)


def test_a_branch_that_is_never_taken_has_its_rows(backend, mixed):
    mixed["nodes"][-1]["if"] = "items < 0"
    profile = measure(workload(backend, mixed, items=4), 0.02)
    assert profile.costs["part.double"].passes == 0 and "then 0%, else 100%" in text.as_text(
        profile, judge(profile)
    )


def test_verify_passes_them_and_finds_a_fault_inside_them(backend, mixed, tmp_path):
    assert not verify(workload(backend, mixed, items=5)).findings
    part = tmp_path / "part.yaml"
    part.write_text(part.read_text().replace(f"int32({N})", f"int32({N + 1})"))
    (finding, *_) = verify(workload(backend, mixed, items=5)).findings
    assert (finding.fault, finding.node) == ("writes out of bounds", "part.double")


def test_the_plan_shows_setup_and_both_branches_in_each_form(mixed):
    plan = gpuflow.load(mixed).plan()
    listed = render.as_json(plan)
    assert [step["node"] for step in listed["setup"]] == ["part.measure"]
    assert {step["name"]: step["case"] for step in listed["steps"]}["negate"] == "else"
    for shown in render.as_text(plan), render.as_dot(plan):
        assert all(word in shown for word in ("setup", "part.measure", "then", "else", "part.double"))
    assert why(plan, "negate", "part.double").order == "exclusive"
    assert why(plan, "start", "part.measure").first == "part.measure"
    with pytest.raises(UsageError, match=r"name one of its nodes: part.measure, part.double"):
        why(plan, "part", "negate")


def test_a_used_pipelines_values_can_be_dumped(mixed, tmp_path):
    mixed["nodes"][-1] = mixed["nodes"][-1]["nodes"][0]["nodes"][0]
    done = command("run", write(tmp_path, mixed), "--backend=cpu", f"--dump=part.length={tmp_path / 'n.npy'}")
    assert not done.returncode and np.load(tmp_path / "n.npy") == N


@pytest.mark.parametrize("batch", [False, True])
def test_the_summary_counts_the_items_whose_loop_ended_at_its_bound(backend, batch, tmp_path):
    np.save(tmp_path / "x.npy", np.int32([[2], [99], [8], [50], [3]] * 40))
    path = write(tmp_path, halving(batch))
    done = command("run", path, "--backend", backend, "-i", tmp_path / "x.npy")
    assert "exhausted: 80 items" in done.stdout and not done.stderr

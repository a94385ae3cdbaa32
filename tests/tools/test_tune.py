import json
import shutil

import pytest

import gpuflow
from gpuflow import ops
from gpuflow.errors import RunError
from gpuflow.plan.options import Options
from gpuflow.runtime import tuned
from gpuflow.tools import candidates
from gpuflow.tools.tune import beats, tune
from tests.support import command, write
from tests.tools.support import HERE, N, X, branches, floats, kernel, spec, workload

#: ROUNDS changes only the time that it takes, and SHIFT where it writes.
SOURCE = """
#include "gain.h"
__global__ void work(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    volatile float idle = 0;
    for (int round = 0; round < ROUNDS; round++) idle = idle + 1;
    y[i + SHIFT] = GAIN * x[i] + 0 * idle;
}
"""


def project(folder, rounds=1, **keys):
    folder.mkdir(exist_ok=True)
    (folder / "work.cu").write_text(SOURCE)
    (folder / "gain.h").write_text("#define GAIN 2\n")
    node = {"kernel": "work", "source": "work.cu", "threads": [N], "args": ["x", "y", N]}
    node |= {"defines": {"ROUNDS": rounds, "SHIFT": 0}, "tune": {"block": [[64]]}} | keys
    return write(folder, spec(X, floats("y"), node, params={"unused": 1}))


def save(path, **changes):
    settings = tuned.Settings(kernels={"work": tuned.KernelSettings(block=(64,))}, in_flight=2, streams=1)
    digest = tuned.digest(path, gpuflow.load(path).program)
    record = tuned.TunedFile(device="cpu", digest=digest, settings=settings).model_dump(mode="json")
    tuned.file_for(path).write_text(json.dumps(record | changes))


def used(path, params=None, **flags):
    with gpuflow.load(path, params).compile("cpu", **flags) as executor:
        (launch,) = (op for op in executor.plan.program.ops if isinstance(op, ops.Launch))
        return launch.block[0], executor.plan.in_flight


def test_tuned_settings_are_used_and_explicit_flags_win(tmp_path):
    save(path := project(tmp_path / "a"))
    assert tuned.file_for(path).name == "pipeline.tuned.json"
    assert used(path) == (64, 2)
    assert used(path, in_flight=3) == (64, 3)
    assert used(path, serial=True) == (256, 1)
    path.write_text(f"# a comment\n{path.read_text()}")
    assert used(shutil.move(tmp_path / "a", tmp_path / "b") / path.name) == (64, 2)


def edit(name, old, new):
    return lambda path: (file := path.with_name(name)).write_text(file.read_text().replace(old, new))


SPOILERS = {
    "spec": (edit("pipeline.yaml", "uniform", "normal"), "has changed"),
    "source": (edit("work.cu", "0 * idle", "idle * 0"), "has changed"),
    "header": (edit("gain.h", "2", "3"), "has changed"),
    "another GPU": (lambda path: save(path, device="NVIDIA T4"), "NVIDIA T4"),
    "version": (lambda path: save(path, version=2), "version 1"),
    "cut short": (lambda path: tuned.file_for(path).write_text('{"version": 1, "dev'), "damaged"),
    "binary": (lambda path: tuned.file_for(path).write_bytes(b"\xff\0"), "damaged"),
    "wrong type": (lambda path: save(path, settings={"streams": "many"}), "damaged"),
    "out of range": (lambda path: save(path, settings={"in_flight": -1}), "from 1 to"),
    "no candidate": (edit("pipeline.tuned.json", "[64]", "[32]"), "candidates"),
    "a folder": (lambda path: (tuned.file_for(path).unlink(), tuned.file_for(path).mkdir()), "directory"),
}


@pytest.mark.parametrize("case", SPOILERS)
def test_a_file_that_does_not_fit_is_ignored_with_a_notice(tmp_path, caplog, case):
    spoil, reason = SPOILERS[case]
    save(path := project(tmp_path))
    spoil(path)
    assert used(path) == (256, 1)
    assert "ignoring pipeline.tuned.json" in caplog.text and reason in caplog.text


def test_other_params_make_the_file_stale(tmp_path):
    save(path := project(tmp_path))
    assert used(path, {"unused": 2}) == (256, 1)


def test_a_gain_must_beat_the_noise():
    steady = [100, 101, 99, 100, 102, 98, 100]
    assert beats([110, 111, 109, 110, 60, 112, 110], steady)
    assert not beats([102.5] * 7, [100] * 7)
    assert not beats([130, 90, 125, 95, 120, 110, 115], steady)


def test_wrong_and_impossible_candidates_are_rejected(backend, tmp_path):
    path = project(tmp_path, tune={"block": [[2048]], "defines": {"SHIFT": [1]}})
    trials = {trial.change: trial for trial in tune(workload(backend, path), 0.02).trials}
    assert "2048 threads" in trials["work: block [2048]"].reason
    assert "past the end of 'y'" in trials["work: SHIFT=1"].reason

    node = kernel("k", "twice", "x", "y", N, block=[128], tune={"block": [[32]]}, grid=[1])
    del node["threads"]
    outcome = tune(workload(backend, spec(X, floats("y"), node)), 0.02)
    assert "'y' changes: 68 of 100" in outcome.trials[0].reason
    assert outcome.settings.kernels == {}


def test_a_pipeline_that_is_already_wrong_is_not_tuned():
    with pytest.raises(RunError, match="gpuflow verify"):
        tune(workload("cpu", spec(X, floats("y"), kernel("k", "add_to", "x", "y", N))), 0.02)


def test_the_command_saves_a_far_better_candidate_for_later_runs(tmp_path):
    path = project(tmp_path, rounds=200_000, tune={"defines": {"ROUNDS": [1, 200_000]}})
    found = json.loads(command("tune", path, "--backend", "cpu", "--seconds", 0.05, "--json").stdout)
    assert [trial["change"] for trial in found["trials"]] == ["work: ROUNDS=1"]
    with gpuflow.load(path).compile("cpu") as executor:
        assert ("ROUNDS", "1") in executor.plan.program.ops[0].module.source.defines


@pytest.mark.gpu
@pytest.mark.alone
def test_a_poor_block_size_is_replaced():
    outcome = tune(workload("cuda", HERE / "pipelines/poor_block.yaml"), 0.1)
    assert outcome.settings.kernels["churn"].block[0] >= 32


def test_the_copies_of_a_node_are_tuned_together(tmp_path):
    node = kernel("k_{i}", "twice", "x", "y[i]", N, tune={"block": [[64], [256]]})
    pipeline = gpuflow.load(
        write(tmp_path, spec(X, floats("y", (3, N)), {"for": {"i": "range(3)"}, "nodes": [node]}))
    )
    ((change, settings),) = candidates.for_kernels(pipeline.program, tuned.Settings)
    assert (change, list(settings.kernels)) == ("k_0 .. k_2: block [64]", ["k_0", "k_1", "k_2"])


def test_the_schedule_search_leaves_the_users_flags_alone():
    given = workload("cuda", branches(3), in_flight=2, disable=frozenset({"programmatic-launch"}))
    plan = given.pipeline.plan(given.options)
    changes = [change for change, _ in candidates.for_schedule(given, tuned.Settings, lambda: plan)]
    assert changes == ["--streams 2", "--streams 1", "--disable small-copies", "--no-graph"]
    assert tuned.Settings(streams=2, graph=False).under(Options(streams=3)) == Options(streams=3, graph=False)

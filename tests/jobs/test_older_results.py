"""No older result is lost to a run that has none, and none passes for a new one."""

import os
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.failures.support import gated, holder, one_file_each, ramp, started, wait_until
from tests.jobs.support import PLACES, everything, numbers, process, results
from tests.support import command, visible


@pytest.mark.parametrize("place", PLACES)
def test_if_every_item_is_skipped_nothing_changes(place):
    process(numbers(a=1, b=2), place)
    numbers(a=None, b=None)
    before = everything()
    done = command("run", "pipeline.yaml", "-i", "in", "-o", place, "--on-error", "skip", "--backend", "cpu")
    assert done.returncode == 1 and "no item is left: 2 items skipped" in done.stderr
    assert everything() == before


def test_the_older_file_of_a_skipped_item_is_stale():
    process(numbers(a=1, b=2, c=3), "out/")
    summary = process(numbers(a=None), "out/", {"gain": 10}, on_error="skip")
    assert [(it["item"], it["source"]) for it in summary["skipped"]] == [(0, "in/a.npy")]
    assert results("out/") == {"b": 20, "c": 30} and np.load("out/a.npy.stale") == 1


@pytest.mark.parametrize("place", PLACES)
def test_a_skipped_file_is_run_once_it_is_mended(place):
    process(numbers(a=1, b=None, c=3), place, on_error="skip")
    assert process(numbers(b=2), place, resume=True)["items"] == 1
    assert list(results(place).items()) == [("a", 1), ("b", 2), ("c", 3)]


def test_numbered_results_past_the_last_are_stale():
    for count in (4, 2):
        np.save("x.npy", np.arange(count, dtype=np.int32))
        process("x.npy", "out/")
    assert visible("out") == ["000000.npy", "000001.npy", "000002.npy.stale", "000003.npy.stale"]


@pytest.mark.parametrize(
    ("place", "file"), [("y.jsonl", "y.jsonl"), ("y.npy", "y.npy"), ("out/", "out/b.npy")]
)
def test_a_read_only_result_is_refused(place, file):
    process(numbers(a=1, b=2), place)
    os.chmod(file, 0o444)
    before = everything()
    with pytest.raises(gpuflow.UsageError, match="is read-only"):
        process("in", place, {"gain": 2})
    assert everything() == before


def test_a_file_that_is_named_by_a_far_number_is_no_result():
    np.save("x.npy", np.int32([1]))
    process("x.npy", numbers("out", **{"202401": 0}) + "/")
    assert visible("out") == ["000000.npy", "202401.npy"]


def test_two_runs_share_a_folder_only_with_different_names():
    pipeline = gpuflow.load(gated(stop_at=100))
    one_file_each(items := ramp(200))
    os.mkdir("other")
    np.save("other/z.npy", items[0])
    with started("-i", "in", "-o", "out/") as first:
        holder(first)
        wait_until(Path("out/000000.npy").exists, first)
        with pytest.raises(gpuflow.UsageError, match="another run is writing it"):
            pipeline.process("in", "out/", backend="cpu")
        pipeline.process("other", "out/", backend="cpu")
        os.unlink("gate")
        assert first.wait(60) == 0
    assert len(visible("out")) == 201

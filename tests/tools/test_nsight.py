import contextlib
import json
import os
import sqlite3
import subprocess
import sys

import pytest

from gpuflow import tracing
from gpuflow.tools.profile.nsight import find_nsys
from gpuflow.tools.profile.nsight_report import read_activities, read_ranges
from tests.media.support import photo
from tests.support import command, write
from tests.tools.support import HERE, branches

needs_nsys = pytest.mark.skipif(not find_nsys(), reason="needs nsys, on the PATH or in GPUFLOW_NSYS")
STEPS = ["download y", "first_0", "first_1", "second_0", "second_1", "upload x"]


def ranges_in(report):
    database = report.with_suffix(".sqlite")
    subprocess.run(
        [find_nsys(), "export", "-t", "sqlite", "-o", database, report], check=True, capture_output=True
    )
    with contextlib.closing(sqlite3.connect(database)) as connection:
        return read_ranges(connection)


def nodes_in(ranges):
    return {name for each in ranges for name in each.name.split(" + ")}


def within(outer, ranges):
    return [each for each in ranges if outer.start < each.start and each.end < outer.end]


@needs_nsys
def test_plain_nsys_shows_each_node_inside_its_item(tmp_path):
    report, path = tmp_path / "plain.nsys-rep", write(tmp_path, branches(2))
    flags = ["-t", "nvtx", "-s", "none", "--cpuctxsw=none", "-o", report]
    run = [sys.executable, "-m", "gpuflow", "run", path, "--backend", "cpu", "--items", "3"]
    subprocess.run([find_nsys(), "profile", *flags, *run], check=True, capture_output=True)
    ranges = ranges_in(report)
    items = [each for each in ranges if each.kind == "item"]
    assert [item.number for item in items] == [0, 1, 2]
    for item in items:
        assert sorted(each.name for each in within(item, ranges)) == STEPS
    assert {each.kind for each in ranges if each.name == "first_0"} == {"kernel"}
    assert "compile kernels" in {each.name for each in ranges}


@needs_nsys
def test_profile_records_without_the_compilation_and_times_each_node(backend, tmp_path):
    report, path = tmp_path / "out.nsys-rep", write(tmp_path, branches(2))
    done = command(
        "profile", path, "--backend", backend, "--nsys", report, "--items", 7, "--seconds", 0.02, "--json"
    )
    assert done.returncode == 0, done.stderr
    steps = json.loads(done.stdout)["steps"]
    assert sorted(step["name"] for step in steps if step["nsight_us"] and step["nsight_alone_us"]) == STEPS
    ranges = ranges_in(report)
    assert not {"compile kernels", "load", "warm up"} & {each.name for each in ranges}
    (run,) = (each for each in ranges if each.name == "run")
    assert sum(each.kind == "item" for each in within(run, ranges)) == 7


@needs_nsys
@pytest.mark.gpu
@pytest.mark.alone
def test_node_times_agree_with_nsight(tmp_path):
    done = command("profile", HERE / "pipelines/upload.yaml", "--nsys", tmp_path / "o.nsys-rep", "--json")
    long = [step for step in json.loads(done.stdout)["steps"] if step["nsight_alone_us"] > 50]
    assert len(long) >= 3
    for step in long:
        assert step["time_us"] == pytest.approx(step["nsight_alone_us"], rel=0.1), step["name"]


@needs_nsys
@pytest.mark.gpu
def test_a_loop_in_a_graph_gets_the_time_of_its_body(tmp_path):
    flags = "--nsys", tmp_path / "o.nsys-rep", "--seconds", 0.05, "--json"
    steps = json.loads(command("profile", HERE / "pipelines/loop.yaml", *flags).stdout)["steps"]
    (loop,) = (step for step in steps if step["kind"] == "repeat")
    assert loop["nsight_us"] > loop["nsight_alone_us"] / 2


DECIDING = """
    version: 1
    inputs: [photo]
    outputs: [level]
    nodes:
      - {allocate: photo, shape: [side, side, 3], dtype: uint8, fit: crop}
      - {compute: measure, do: level = mean(photo)}
      - if: level > 1
        nodes: [{compute: halve, do: level /= 2}]
    params: {side: 1024}
"""


@needs_nsys
@pytest.mark.parametrize("side", [64, 1024])
def test_decoders_uploads_statements_and_branches_go_by_their_names(backend, side, tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.jpg").write_bytes(photo(100, 120, number))
    flags = "-i", tmp_path / "*.jpg", f"-pside={side}", "--backend", backend, "--seconds", 0.05, "--json"
    done = command("profile", write(tmp_path, DECIDING), *flags, "--nsys", report := tmp_path / "o.nsys-rep")
    assert done.returncode == 0, done.stderr
    assert {"decode photo", "measure", "if #1", "halve"} <= nodes_in(ranges_in(report))
    steps = {step["name"]: step for step in json.loads(done.stdout)["steps"]}
    assert all(step["nsight_alone_us"] for step in steps.values())
    assert steps["upload photo"]["nsight_us"] and steps["upload photo"]["bytes"] == 3 * side**2
    assert steps["upload photo"]["resource"] == ("compute" if backend == "cuda" else "upload")


@needs_nsys
@pytest.mark.gpu
def test_plain_nsys_sees_each_node_of_a_graph_made_inside_its_range(tmp_path):
    """That is what Nsight needs to draw the range over each replay."""
    (tmp_path / "a.jpg").write_bytes(photo(100, 120))
    flags = [
        "-s",
        "none",
        "--cpuctxsw=none",
        "--cuda-graph-trace=node",
        "-o",
        report := tmp_path / "p.nsys-rep",
    ]
    run = [sys.executable, "-m", "gpuflow", "run", write(tmp_path, DECIDING), "-i", tmp_path / "a.jpg"]
    subprocess.run([find_nsys(), "profile", *flags, *run], check=True, capture_output=True)
    (capture,) = (each for each in ranges_in(report) if each.name == "capture")
    with contextlib.closing(sqlite3.connect(report.with_suffix(".sqlite"))) as connection:
        ranges = within(capture, read_ranges(connection))
        made = [it.described for it in read_activities(connection) if it.described < capture.end < it.queued]
    assert {"measure", "if #1", "halve"} <= nodes_in(ranges)
    assert len(made) >= 4 and all(any(each.start < time < each.end for each in ranges) for time in made)


def test_a_missing_nsys_is_refused_before_any_work(tmp_path):
    path, environment = write(tmp_path, branches(1)), os.environ | {"GPUFLOW_NSYS": str(tmp_path / "none")}
    done = command("profile", path, "--nsys", tmp_path / "o.nsys-rep", env=environment)
    assert (done.returncode, done.stdout) == (2, "")
    assert "needs Nsight Systems" in done.stderr


def test_nothing_is_wrapped_without_a_profiler():
    assert tracing.traced(print, "name", "kernel") is print

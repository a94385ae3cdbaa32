"""No joined result has a hole, and a run that was killed goes on."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from gpuflow import InputError, RunError
from tests.media.support import lines
from tests.support import buffer, command, visible, write
from tests.windows.support import noise, passing, process, saved, write_wav


def spoilt(length, at):
    array = noise(length)
    array[at] = -1
    return array


@pytest.mark.parametrize("batch", [None, 4])
def test_a_failed_piece_fails_its_file_alone(backend, batch, caplog):
    files = {"a": noise(9), "b": spoilt(11, 0), "c": spoilt(11, 5), "d": spoilt(11, 10), "e": noise(2)}
    pipeline = passing([4], batch=batch, check="x >= 0")
    with pytest.raises(RunError, match=r"no good.*in/b.npy"):
        process(pipeline, saved(**files), "out/", backend)
    assert visible("out") == ["a.npy"]
    np.save("out/c.npy", [7])
    summary = process(pipeline, "in", "out/", backend, on_error="skip")
    assert [(it["source"], it["start"]) for it in summary["skipped"]] == [
        ("in/b.npy", 0), ("in/c.npy", 4), ("in/d.npy", 8),
    ]  # fmt: skip
    assert visible("out") == ["a.npy", "c.npy.stale", "e.npy"]
    assert "in/c.npy gets no joined result" in caplog.text
    np.testing.assert_array_equal(np.load("out/e.npy"), files["e"])


def test_without_a_whole_file_nothing_changes():
    pipeline = passing([4], check="x >= 0")
    saved(a=spoilt(12, 5))
    saved("out", a=[7])
    np.save("y.npy", [7])
    with pytest.raises(RunError, match="no item is left"):
        process(pipeline, "in", "out/", on_error="skip")
    with pytest.raises(RunError, match="no good"):
        process(pipeline, "in/a.npy", "y.npy")
    assert np.load("y.npy") == np.load("out/a.npy") == [7] and visible() == ["in", "out", "y.npy"]


def test_files_that_cannot_be_cut():
    saved(a=noise(5), b=noise(0), c=noise(3, 2), e=np.array([1, 2, 3, 4, 5, 0.5, 7, 8, 9]), f=noise(6))
    Path("in/d.npy").write_bytes(Path("in/a.npy").read_bytes()[:-1])
    errors = [it["error"] for it in process(passing([4]), "in", "out/", on_error="skip")["skipped"]]
    causes = (
        "is empty",
        r"is [3, 2]; expected int32[any]",
        "truncated",
        "from [4] on, is float64, and its value 0.5",
    )
    assert all(cause in error for cause, error in zip(causes, errors, strict=True)), errors
    assert visible("out") == ["a.npy", "f.npy"]


def test_a_sound_that_is_cut_short_has_no_joined_result():
    os.mkdir("in")
    for name in "abc":
        write_wav(f"in/{name}.wav", noise(3000), 8000 + (name == "c"))
    os.truncate("in/b.wav", 5000)
    skipped = process(passing([1000], dtype="int16"), "in", "out/", on_error="skip")["skipped"]
    assert [(it["start"], "truncated" in it["error"], "8,001" in it["error"]) for it in skipped] == [
        (2000, True, False), (0, False, True),
    ]  # fmt: skip
    assert visible("out") == ["a.npy"]
    with pytest.raises(InputError, match="truncated"):
        process(passing([1000], dtype="int16"), "in/b.wav", "b.npy")
    assert not os.path.exists("b.npy")


KILLER = """
import os, signal, time
def copy(x, y):
    if x[0] == 113 and os.path.exists("kill"):
        while len(os.listdir("out")) < 2 and "wait" in open("kill").read():
            time.sleep(0.01)
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    y[...] = x
"""


@pytest.mark.parametrize("places", [["y=out/"], ["first=rows.jsonl"], ["y=out/", "first=rows.jsonl"]])
def test_a_killed_run_resumes(places):
    files = {"a": np.arange(30), "b": np.arange(101, 140), "c": np.arange(5)}
    Path("killer.py").write_text(KILLER)
    nodes = [
        buffer("x", [2], "int32", window=True),
        buffer("y", [2], "int32", join="x"),
        {"call": "copy", "function": "killer.py:copy", "args": ["x", "y"], "writes": ["y"]},
        {"compute": "pick", "do": "first = x[0]"},
    ]
    path = write(Path.cwd(), {"version": 1, "inputs": ["x"], "outputs": ["y", "first"], "nodes": nodes})
    line = ["run", path, "--backend=cpu", "-i", saved(**files), *(f"-o{it}" for it in places)]
    joins, has_rows = "y=out/" in places, "first=rows.jsonl" in places
    os.mkdir("out")
    Path("kill").write_text("wait" * joins)
    assert command(*line).returncode == -signal.SIGKILL
    assert visible("out") == ["a.npy"] * joins
    os.remove("kill")
    summary = gpuflow.load(path).process("in", places, backend="cpu", resume=True)
    assert summary["resumed"] and summary["items"] <= 23
    for name, whole in files.items() if joins else ():
        np.testing.assert_array_equal(np.load(f"out/{name}.npy"), whole)
    expected = [(f"in/{name}.npy", at, it[at]) for name, it in files.items() for at in range(0, len(it), 2)]
    if has_rows:
        assert [(it["source"], it["start"], it["first"]) for it in lines("rows.jsonl")] == expected
        assert [it["item"] for it in lines("rows.jsonl")] == list(range(len(expected)))


@pytest.mark.parametrize("suffix", ["npy", "wav", "flac"])
def test_resume_runs_the_files_that_are_new_changed_or_cut(suffix):
    pipeline, place = passing([400], dtype="int16", out={"sample_rate": 8000}), f"out/*.{suffix}"
    process(pipeline, saved(b=noise(900), c=noise(900), d=noise(9000), e=noise(900)), place)
    assert process(pipeline, "in", place, resume=True)["items"] == 0
    saved(a=noise(100), c=noise(500))
    os.truncate(f"out/d.{suffix}", 2000)
    summary = process(pipeline, "in", place, resume=True)
    assert (summary["resumed"], summary["items"]) == (2, 1 + 2 + 23)


def test_stdin_is_cut_and_joined_as_it_comes():
    nodes = [
        buffer("x", [6], "int16", window={"margin": 1}),
        buffer("y", [2], "int16", join="x"),
        {"compute": "sum", "do": "y = (x[:-2] + x[2:])[::2]"},
    ]
    path = write(Path.cwd(), {"version": 1, "inputs": ["x"], "outputs": ["y"], "nodes": nodes})
    line = [sys.executable, "-m", "gpuflow", "run", path, "--backend=cpu", "-i", "-", "-o"]
    whole = np.arange(1, 11, dtype=np.int16)
    expected = (np.pad(whole, 1)[:-2] + np.pad(whole, 1)[2:])[::2]
    with subprocess.Popen([*line, "-"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        child.stdin.write(whole[:5].tobytes())
        first = child.stdout.read(4)
        rest = child.communicate(whole[5:].tobytes(), timeout=60)[0]
    assert first + rest == expected.tobytes() and child.returncode == 0
    subprocess.run([*line, "y.npy"], input=whole.tobytes(), check=True, timeout=60)
    np.testing.assert_array_equal(np.load("y.npy"), expected)

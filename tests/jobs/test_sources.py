"""What a job takes as its inputs, and what it will not take in silence."""

import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.jobs.support import SCALING, numbers, process, results
from tests.media.support import lines
from tests.support import write

PAIR = """
version: 1
inputs: [x, m]
outputs: [y]
nodes:
  - {allocate: x, shape: [], dtype: int32}
  - {allocate: m, shape: [], dtype: int32, init: 100}
  - {compute: add, do: y = x + m}
"""


def paired(first, second):
    sources = [
        numbers(name, **{it: at for at, it in enumerate(files.split())})
        for name, files in (("x", first), ("m", second))
    ]
    return process(dict(zip("xm", sources, strict=True)), "y.jsonl", text=PAIR)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a b c", "b c d"),
        ("a b d", "a d e"),
        ("a b d e", "a c d e"),
        ("img_1 img_2 img_3", "mask_02 mask_03 mask_04"),
    ],
)
def test_shifted_folders_are_refused(first, second):
    with pytest.raises(gpuflow.InputError, match="'x' and 'm' are out of step: item"):
        paired(first, second)
    assert not os.path.exists("y.jsonl")


@pytest.mark.parametrize(
    ("first", "second"), [("a b c", "a b c"), ("a b c", "x y z"), ("l1 l2 l3", "r1 r2 r3")]
)
def test_folders_are_paired_in_order(first, second):
    assert paired(first, second)["items"] == 3 and [it["y"] for it in lines("y.jsonl")] == [0, 2, 4]


def test_a_file_with_no_partner_is_named():
    with pytest.raises(gpuflow.InputError, match=r"'x' has 2, 'm' has 3.*m/b\.npy has no partner in 'x'"):
        paired("a c", "a b c")


def test_subfolders_are_taken_when_asked_and_mirrored():
    numbers(**{"a": 1, "cats/a": 2, "cats/old/a": 3, "dogs/a": 4, ".hidden/a": 5})
    assert process("in", "y.jsonl")["items"] == 1
    process("in", "y.jsonl", recursive=True)
    names = ["a.npy", "cats/a.npy", "cats/old/a.npy", "dogs/a.npy"]
    assert [(it["source"].removeprefix("in/"), it["y"]) for it in lines("y.jsonl")] == list(
        zip(names, [1, 2, 3, 4], strict=True)
    )
    process("in", "out/", recursive=True)
    assert {str(it.relative_to("out")): np.load(it) for it in Path("out").rglob("*.npy")} == dict(
        zip(names, [1, 2, 3, 4], strict=True)
    )
    assert process(numbers(**{"cats/b": 6}), "out/", recursive=True, resume=True)["items"] == 1
    with pytest.raises(gpuflow.UsageError, match="lies in an input folder"):
        process("in", "in/cats/out/", recursive=True)


def test_a_loop_of_links_is_walked_once():
    numbers(**{"a": 1, "sub/b": 2})
    os.symlink("..", "in/sub/back")
    assert process("in", "y.jsonl", recursive=True)["items"] == 2


def test_an_archive_feeds_the_inputs_that_are_left():
    np.savez("all.npz", m=np.int32([10, 20]), x=np.int32([1, 2]), other=np.zeros(5))
    np.save("m.npy", np.int32([30, 40]))
    for sources, expected in [("all.npz", [11, 22]), (["all.npz", "m=m.npy"], [31, 42])]:
        process(sources, "y.npy", text=PAIR)
        assert np.load("y.npy").tolist() == expected
    np.savez("none.npz", p=np.int32([1]), q=np.int32([1]))
    with pytest.raises(gpuflow.GpuflowError, match=r"none\.npz.*p, q"):
        process("none.npz", "y.npy", text=PAIR)


def test_a_random_init_does_not_stand_in_beside_files():
    noisy = PAIR.replace("init: 100", "init: {random: uniform, low: 0, high: 9}")
    with pytest.raises(gpuflow.InputError, match=r"pipeline\.yaml:6:.*'m' would be random numbers"):
        process({"x": numbers(a=1)}, "y.jsonl", text=noisy)
    assert process({"x": "in"}, "y.jsonl", text=noisy.replace("[x, m]", "[x]"))["items"] == 1
    process({"x": "in"}, "y.jsonl", text=PAIR)
    assert results("y.jsonl") == {"a": 101}


@pytest.mark.parametrize(("source", "flags"), [("in/*/*.npy", []), ("in/**/*.npy", []), ("in", ["-r"])])
def test_a_folder_that_cannot_be_read_is_an_error(source, flags):
    numbers(**{"open/a": 1, "shut/b": 2})
    write(Path.cwd(), SCALING)
    os.chmod("in/shut", 0)
    # Root may read anything until it gives that up.
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    line = [*as_user, sys.executable, "-m", "gpuflow", "run", "pipeline.yaml", "-i", source, *flags]
    done = subprocess.run(line, capture_output=True, text=True)
    os.chmod("in/shut", 0o700)
    assert done.returncode == 2 and "in/shut" in done.stderr and "Permission denied" in done.stderr


def test_a_path_in_a_param_must_not_name_two_files():
    text = (
        PAIR.replace("init: 100", "init: {file: '{table}'}").replace("[x, m]", "[x]")
        + "params: {table: none.npy}\n"
    )
    path = write(Path(numbers("project", w=1)), text)
    assert gpuflow.load(path, {"table": "w.npy"}).outputs == ("y",)
    numbers(".", w=2)
    with pytest.raises(gpuflow.GpuflowError, match=r"'table'.*w\.npy"):
        gpuflow.load(path, {"table": "w.npy"})
    with gpuflow.load(path, {"table": os.path.abspath("w.npy")}).compile("cpu") as executor:
        assert executor.run({"x": 0})["y"] == 2


@pytest.mark.parametrize("from_file", [True, False])
def test_python_files_get_their_own_neighbours(monkeypatch, from_file):
    spec = importlib.util.spec_from_file_location("utils", "/program/utils.py")
    programs = importlib.util.module_from_spec(spec) if from_file else types.ModuleType("utils")
    monkeypatch.setitem(sys.modules, "utils", programs)
    programs.GAIN = -1
    call = "  - {call: fill, function: 'own.py:fill', args: [y], writes: [y]}\n"
    for gain in (3, 4):
        (folder := Path(f"project{gain}")).mkdir()
        (folder / "utils.py").write_text(f"GAIN = {gain}\n")
        (folder / "own.py").write_text(
            "import utils\ndef fill(y):\n    from utils import GAIN\n    y[...] = 10 * utils.GAIN + GAIN\n"
        )
        with gpuflow.load(write(folder, PAIR + call)).compile("cpu") as executor:
            assert executor.run({"x": 0})["y"] == 11 * gain
    assert sys.modules["utils"] is programs

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpuflow
from tests.jobs.support import SCALING, numbers, process, results
from tests.support import command, write


def test_it_returns_what_the_command_prints(backend):
    numbers(a=1, b=None, c=3)
    summary = process("in", "y.jsonl", on_error="skip", backend=backend)
    flags = "-i", "in", "-o", "z.jsonl", "--on-error", "skip", "--json", "--backend", backend
    printed = json.loads(command("run", "pipeline.yaml", *flags).stdout)
    timed = {key for key in summary if "second" in key}
    assert summary.keys() == printed.keys() and all(
        summary[key] == printed[key] for key in summary.keys() - timed
    )
    assert Path("y.jsonl").read_bytes() == Path("z.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("x=in", "y=y.jsonl"),
        (["in"], ("y.jsonl",)),
        ({"x": Path("in")}, {"y": "y.jsonl"}),
        (Path("in"), Path("y.jsonl")),
    ],
)
def test_the_ways_to_name_places(source, place):
    numbers(a=1, b=2)
    process(source, place)
    assert results("y.jsonl") == {"a": 1, "b": 2}


def test_a_path_is_never_taken_apart():
    process(Path(numbers("x=1", a=1)), Path("y=1.jsonl"))
    assert results("y=1.jsonl") == {"a": 1}


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("in", {"resum": True}, "no flag 'resum'.*'resume'"),
        ("in", {"on_error": "ignore"}, "stop or skip"),
        ("in", {"items": 0}, "items"),
        ("in", {"items": "3"}, "items"),
        ("in", {"every": 0}, "every"),
        ("in", {"every": None}, "every"),
        ("in", {"fps": "fast"}, "fps"),
        ({"z": "in"}, {}, "no input 'z'"),
        (3, {}, "int"),
        ({"x": [1, 2]}, {}, "list"),
    ],
)
def test_bad_arguments(source, flags, message):
    numbers(a=1)
    with pytest.raises(gpuflow.GpuflowError, match=message):
        process(source, "y.jsonl", **flags)
    assert not os.path.exists("y.jsonl")


@pytest.mark.parametrize(
    "words",
    ["run P -i in", "run P -i in --json", "run P -i in -o -", "check P", "plan P", "schema", "--help"],
)
def test_a_full_stdout_is_one_line(words):
    numbers(a=1)
    words = words.replace("P", str(write(Path.cwd(), SCALING))).split()
    words += ["--backend", "cpu"] * (words[0] == "run")
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-m", "gpuflow", *words], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space left" in done.stderr, (
        done.stderr
    )

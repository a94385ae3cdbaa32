"""What is said of odd pipelines and files: no traceback, no wrong hint, nothing that steers a terminal."""

import json
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from tests.failures.support import copying, pipeline, refusal
from tests.support import buffer, command, load

ESCAPES = "\x1b[2J\x9b\r"


@pytest.mark.parametrize("action", ["check", "plan", "plan --dot", "run --backend cpu"])
@pytest.mark.parametrize("key", ["name", ESCAPES], ids=["as a value", "as a key"])
def test_escape_codes_are_spelled_out(action, key):
    nodes = [buffer("x"), {"copy": "c", "fill": 0, "to": "x", "stream": ESCAPES}]
    Path("p\x1b.yaml").write_text(json.dumps({"version": 1, key: ESCAPES, "nodes": nodes}))
    done = command(*action.split(), "p\x1b.yaml")
    said = done.stdout + done.stderr
    assert done.returncode == (0 if key == "name" else 2)
    assert "x1b" in said or "u001b" in said or (key, action[:3]) == ("name", "run")
    assert all(line.isprintable() for line in said.replace("\t", "").split("\n"))


def test_escape_codes_are_spelled_out_in_exceptions_too():
    with pytest.raises(gpuflow.SpecError) as caught:
        load(buffer("x", dtype=ESCAPES))
    assert r"\x1b[2J" in str(caught.value) and str(caught.value).isprintable()


@pytest.mark.parametrize(
    "folder", ["~nobody-here", "a\0b", "a" * 300, "loop"], ids=lambda text: repr(text[:9])
)
@pytest.mark.parametrize(
    "node",
    [
        {"call": "k", "function": "FOLDER/a.py:f"},
        {"infer": "k", "model": "FOLDER/a.onnx", "inputs": [], "outputs": ["y"]},
        {"kernel": "k", "source": "FOLDER/a.cu", "grid": 1},
        buffer("x", init={"file": "FOLDER/a.npy"}),
    ],
    ids=lambda node: next(iter(node)),
)
def test_a_path_that_cannot_exist_is_a_located_error(node, folder):
    Path("loop").symlink_to("loop")
    with pytest.raises(gpuflow.SpecError, match=r"nodes\[0\]"):
        load(json.loads(json.dumps(node).replace("FOLDER", json.dumps(folder)[1:-1])))


@pytest.mark.parametrize("method", [zipfile.ZIP_LZMA, zipfile.ZIP_BZIP2, zipfile.ZIP_DEFLATED])
def test_a_corrupt_member_of_an_archive(method):
    copying()
    with zipfile.ZipFile("x.npz", "w", method) as archive, archive.open("x.npy", "w") as member:
        np.save(member, np.arange(8000, dtype=np.uint32).reshape(-1, 8))
    data = bytearray(Path("x.npz").read_bytes())
    data[70:110] = b"\xff" * 40
    Path("x.npz").write_bytes(data)
    assert "x.npz: " in refusal("-i", "x=x.npz")


def test_running_out_of_host_memory_is_one_line():
    pipeline(buffer("big", [2**31], "int8", init={"random": "uniform"}), outputs=["big"])

    def limited():
        resource.setrlimit(resource.RLIMIT_DATA, (7 << 29, 7 << 29))

    assert "memory" in refusal(status=1, preexec_fn=limited)


@pytest.mark.parametrize(
    ("shape", "hint"), [([], "not known before"), ([1], "not known before"), ([2], "go.size")]
)
def test_only_a_buffer_of_several_elements_is_taken_for_its_size(shape, hint):
    with pytest.raises(gpuflow.SpecError, match=hint):
        load(buffer("go", shape, "int32", init=0), {"repeat": "go", "nodes": []})
    with pytest.raises(gpuflow.SpecError, match="under '- if: go'"):
        load(buffer("go", shape, "int32", init=0), buffer("y", when="go"))


@pytest.mark.parametrize(("block", "launched"), [({}, 256), ({"block": [32]}, 32), ({"block": [1]}, 1)])
def test_check_says_when_one_thread_becomes_a_block(block, launched):
    code = "__global__ void k(unsigned* y) { atomicAdd(y, 1); }"
    node = {"kernel": "k", "code": code, "threads": [1], "args": ["y"], **block}
    nodes = [buffer("y", [], init=0), node]
    Path("p.yaml").write_text(json.dumps({"version": 1, "outputs": ["y"], "nodes": nodes}))
    assert (f"so {launched} threads run" in command("check", "p.yaml").stderr) == (launched > 1)
    with gpuflow.load("p.yaml").compile("cpu") as executor:
        assert executor.run()["y"] == launched

import json
import subprocess
import sys

import numpy as np
import pytest

from gpuflow.cli.run import as_text
from gpuflow.jobs.summary import Summary
from tests.support import KERNELS, ROOT, buffer, command, write

PIPELINE = f"""
    version: 1
    params: {{n: 8, salt: 0}}
    inputs: [x]
    outputs: [y]
    final: [total]
    nodes:
      - {{allocate: x, shape: [n], dtype: uint32, init: {{random: uniform, high: 100}}}}
      - {{allocate: y, like: x}}
      - {{allocate: total, like: x, init: 1}}
      - {{kernel: mix, source: "{KERNELS}", threads: [n], args: [x, x, y, salt, n, 0]}}
      - {{kernel: fold, source: "{KERNELS}", threads: [n], args: [x, total, n, 0]}}
    expect:
      y: {{reference: "reference.py:y"}}
      total: {{reference: "reference.py:total"}}
"""
REFERENCE = """
open("ran", "w").close()

def y(x):
    return 4 * x

def total(x, total, n):
    return 31 * total[:n] + x
"""


@pytest.fixture
def gpuflow(tmp_path):
    write(tmp_path, PIPELINE)
    write(tmp_path, REFERENCE, "reference.py")
    return lambda name, *flags: command(name, "pipeline.yaml", *flags, cwd=tmp_path)


def test_run_checks_default_data_and_says_what_it_made(gpuflow, backend):
    done = gpuflow("run", "--backend", backend)
    assert done.returncode == 0, done.stderr
    y, total, rate = done.stdout.splitlines()
    assert (
        y.startswith("y: uint32[8]  32 to 336  [204, 32, ")
        and y.endswith("as expected")
        and total.endswith("as expected")
    )
    assert rate.startswith("1 item in") and f"on {backend}" in rate


def test_a_wrong_result_is_exit_1_and_is_not_saved(gpuflow, backend, tmp_path):
    done = gpuflow("run", "--backend", backend, "-p", "salt=1", "-o", "y=y.npy")
    assert done.returncode == 1 and not (tmp_path / "y.npy").exists()
    assert done.stderr.startswith("pipeline.yaml:13:6: 'y' is wrong: 8 of 8 elements differ; at [0]")


def test_files_go_in_and_out(gpuflow, backend, tmp_path):
    np.save(tmp_path / "x.npy", x := np.arange(12, dtype=np.uint32).reshape(3, 4))
    flags = "-p", "n=4", "-i", "x=x.npy", "-o", "y=y.npy", "-o", "total=total.npy"
    report = json.loads(gpuflow("run", "--backend", backend, "--json", *flags).stdout)
    assert (report["items"], report["backend"], report["outputs"]["y"]["max"]) == (3, backend, 44)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 4 * x)
    np.testing.assert_array_equal(np.load(tmp_path / "total.npy"), 31**3 + 31**2 * x[0] + 31 * x[1] + x[2])


def test_check_and_plan_run_none_of_the_users_code(gpuflow, tmp_path):
    assert "ok (5 nodes, for sm_80)" in gpuflow("check", "--arch", "sm_80").stdout
    plan = json.loads(gpuflow("plan", "--json").stdout)
    assert {step["node"] for step in plan["steps"]} == {None, "mix", "fold"} and plan["memory"][
        "device_bytes"
    ] == 768
    assert "read after write on x" in gpuflow("plan").stdout and gpuflow("plan", "--dot").stdout.startswith(
        "digraph"
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "n=-1"], "pipeline.yaml:7:27: 0 or more is needed"),
        (["-p", "n"], "takes NAME=VALUE"),
        (["-i", "z=x.npy"], "no input 'z'"),
        (["-i", "x"], "'x' is only the name"),
        (["-i", "x=a.npy", "-i", "b.npy"], "no input left for --input b.npy"),
        (["-o", "a.npz", "-o", "b.npz"], "only one --output may lack a NAME="),
        (["-o", "a.npy"], "give each output its own place"),
        (["--backend", "gpu"], "unknown back end"),
        (["--in-flight", "0"], "from 1 to"),
        (["--disable", "small-copy"], "did you mean 'small-copies'"),
        (["--disable", "graph-loop,lone"], "unknown rewrite 'lone'"),
    ],
)
def test_bad_usage_is_exit_2_with_one_line(gpuflow, flags, message):
    done = gpuflow("run", *flags)
    assert (
        (done.returncode, done.stdout) == (2, "") and message in done.stderr and done.stderr.count("\n") == 1
    )


def test_a_place_without_a_name_is_for_what_is_left(gpuflow, tmp_path):
    np.save(tmp_path / "given.npy", x := np.arange(8, dtype=np.uint32))
    assert gpuflow("run", "-i", "given.npy", "-o", "all.npz").returncode == 0
    np.testing.assert_equal(dict(np.load(tmp_path / "all.npz")), {"y": 4 * x, "total": 31 + x})
    assert gpuflow("run", "-i", "given.npy", "-o", "rest.npy", "-o", "y=y.npy").returncode == 0
    np.testing.assert_equal(np.load(tmp_path / "rest.npy"), 31 + x)
    done = command("verify", ROOT / "pipelines/vector_add/pipeline.yaml", "-i", "given.npy")
    assert done.returncode == 2 and "could be for a or b" in done.stderr


def test_a_place_without_a_name_passes_over_what_it_cannot_hold(gpuflow, tmp_path):
    assert "left without total; for that, give -o total=DEST" in gpuflow("run", "-o", "a.jsonl").stderr
    assert list(json.loads((tmp_path / "a.jsonl").read_text())) == ["item", "y"]
    filters = ROOT / "pipelines/image_filters/pipeline.yaml"
    assert list(json.loads(command("run", filters, "-o", "-.jsonl").stdout)) == ["item", "histogram"]


def test_check_goes_on_after_a_bad_pipeline(gpuflow):
    done = gpuflow("check", "absent.yaml", "pipeline.yaml")
    assert (
        done.returncode == 2 and done.stdout.count(": ok") == 2 and "absent.yaml: cannot read" in done.stderr
    )


def test_devices_and_schema():
    found = json.loads(command("devices", "--json").stdout)
    assert "NVRTC" in found["libraries"] and bool(found["gpus"]) != bool(found["no_gpu_because"])
    assert json.loads(command("schema").stdout)["required"] == ["version", "nodes"]


def test_help_imports_no_cuda_model_or_array_library():
    line = [sys.executable, "-X", "importtime", "-m", "gpuflow", "--help"]
    done = subprocess.run(line, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {row.rpartition("|")[2].strip().partition(".")[0] for row in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {
        "numpy",
        "cuda",
        "torch",
        "cupy",
        "onnx",
        "onnxruntime",
        "pydantic",
        "nvtx",
        "networkx",
    }


def test_a_bare_run_checks_every_sample_of_a_batch(tmp_path, backend):
    text = PIPELINE.replace("final: [total]", "batch: true").replace("y, salt, n, 0]", "y, 0, n - salt, 0]")
    write(tmp_path, "\n".join(line for line in text.splitlines() if "total" not in line))
    write(tmp_path, REFERENCE, "reference.py")
    runs = [
        command("run", "pipeline.yaml", "--backend", backend, "-p", f"salt={s}", cwd=tmp_path) for s in "01"
    ]
    assert [done.returncode for done in runs] == [0, 1] and "8 items" in runs[0].stdout


def test_a_failure_says_how_far_the_run_got(tmp_path, backend):
    nodes = [buffer("n", [], "int32"), buffer("y", init=1, count="n")]
    write(tmp_path, {"version": 1, "inputs": ["n"], "outputs": ["y"], "nodes": nodes})
    np.save(tmp_path / "n.npy", [1, 2, 3, 9, 4])
    done = command("run", "pipeline.yaml", "--backend", backend, "-i", "n=n.npy", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith("(in item 3)\n")


def test_the_summary_gives_the_range_of_a_length_that_varies():
    summary = Summary("p")
    for rows in 0, 8, 3:
        summary.add({"y": np.ones((rows, 3), np.float32)})
    assert as_text(summary.as_json()).startswith("y: float32[0 to 8, 3]  1\n")


def test_letters_that_stdout_cannot_hold_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    path = write(tmp_path, {"version": 1, "name": "café", "nodes": [buffer("x", [1], "int32", init=1)]})
    assert "caf\\xe9" in command("plan", path).stdout


def test_a_file_that_a_function_has_left_open_is_flushed_at_the_exit(tmp_path):
    source = "class Log:\n    def __del__(self): self.file.close()\n"
    source += (
        "log = Log(); log.file, log.circle = open('log.txt', 'w'), log\ndef note(x): log.file.write('seen')"
    )
    (tmp_path / "ops.py").write_text(source)
    nodes = [buffer("x", init=1), {"call": "note", "function": "ops.py:note", "args": ["x"]}]
    path = write(tmp_path, {"version": 1, "outputs": ["x"], "nodes": nodes})
    assert command("run", path, "--backend", "cpu", cwd=tmp_path).returncode == 0
    assert (tmp_path / "log.txt").read_text() == "seen"

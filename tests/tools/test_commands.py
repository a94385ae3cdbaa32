import json
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from gpuflow.cli.app import app
from gpuflow.errors import GpuflowError
from tests.support import ROOT, command, write
from tests.tools.support import N, X, branches, floats, kernel, spec


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_help_imports_no_heavy_library():
    code = (
        "import sys; from gpuflow.cli.app import app\n"
        "for name in ([], ['profile'], ['verify'], ['tune']): app([*name, '--help'], standalone_mode=False)\n"
        "heavy = {'numpy', 'cuda', 'gpuflow.spec.models', 'networkx', 'torch', 'onnx', 'nvtx'}\n"
        "sys.exit(' '.join(heavy & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_pipeline_without_statements_imports_none_of_their_functions():
    code = (
        "import sys, gpuflow; gpuflow.load(sys.argv[1]).plan()\n"
        "sys.exit('gpuflow.compute.functions' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code, ROOT / "pipelines/vector_add/pipeline.yaml"])
    assert done.returncode == 0


def test_the_starter_runs_and_verifies_at_once(backend, tmp_path):
    invoke("new", folder := tmp_path / "deep/er")
    flags = folder / "pipeline.yaml", "--backend", backend
    assert "as expected" in invoke("run", *flags).stdout
    assert "starter: ok" in invoke("verify", *flags, "-p", "n=1000").stdout
    assert "may overlap" in invoke("plan", flags[0], "--why", "scale", "smooth").stdout


def test_new_overwrites_nothing(tmp_path):
    (tmp_path / "kernels.cu").write_text("mine")
    done = command("new", tmp_path)
    assert (done.returncode, [file.name for file in tmp_path.iterdir()]) == (2, ["kernels.cu"])
    assert (tmp_path / "kernels.cu").read_text() == "mine"


def test_dump_saves_intermediates_whose_memory_would_be_shared(backend, tmp_path):
    names = ["x", "a", "b", "c", "y"]
    chain = [kernel(f"to_{later}", "twice", names[i], later, N) for i, later in enumerate(names[1:])]
    path = write(tmp_path, spec(X, *map(floats, names[1:]), *chain))
    np.save(tmp_path / "in.npy", data := np.arange(3 * N, dtype=np.float32).reshape(3, N))
    dumps = [f"--dump={name}={tmp_path}/{name}.npy" for name in names]
    invoke("run", path, "--backend", backend, "-i", f"x={tmp_path}/in.npy", *dumps)
    for power, name in enumerate(names):
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), data * 2**power)


def test_check_prints_hints_and_still_passes(tmp_path):
    nodes = kernel("loose", "twice_without_const", "x", "a", N), kernel("other", "twice", "x", "y", N)
    done = invoke("check", write(tmp_path, spec(X, floats("a"), floats("y"), *nodes)), "--json")
    (result,) = json.loads(done.stdout)
    assert (done.exit_code, result["ok"]) == (0, True)
    assert result["hints"][0] in done.stderr and "hint: 'loose' never writes 'x'" in done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --dump midle_0=a.npy", "did you mean 'middle_0'"),
        ("run --dump y=a.npy -o y=b.npy", "both name 'y'"),
        ("run --dump unused=a.npy", "--dump needs 'unused', but nothing has written it"),
        ("profile --html pipeline.yaml", "would overwrite"),
        ("profile --html same --trace same", "which --trace writes"),
        ("profile --html no/folder.html", "there is no folder"),
        ("profile --trace .", "is not one"),
        ("profile --nsys out.txt", "end in .nsys-rep"),
        ("profile --seconds nan", "above 0"),
        ("profile --items 0", "1 or more"),
        ("verify --device 0,1", "one GPU at a time"),
        ("verify -i z=x.npy", "no input 'z'"),
        ("tune --serial", "nothing to tune"),
        ("plan --dot --why a b", "choose one"),
    ],
)
def test_bad_usage(tmp_path, monkeypatch, line, message):
    pipeline = branches(1)
    pipeline["nodes"].append(floats("unused"))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GpuflowError, match=message) as caught:
        invoke(*line.split(), write(tmp_path, pipeline))
    assert caught.value.exit_status == 2
    assert [file.name for file in tmp_path.iterdir()] == ["pipeline.yaml"]


@pytest.mark.parametrize(
    ("name", "flags"), [("verify", []), ("profile", ["--seconds", "0.02", "--items", "3"])]
)
def test_items_from_stdin(tmp_path, name, flags):
    np.ones((3, N), np.float32).tofile(tmp_path / "x.raw")
    with (tmp_path / "x.raw").open() as data:
        done = command(name, write(tmp_path, branches(1)), "-i", "x=-", "--json", *flags, stdin=data)
    assert json.loads(done.stdout)["items"] == 3

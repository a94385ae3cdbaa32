import json
import os
import re

import numpy as np
import pytest

from gpuflow.compute.functions import FUNCTIONS
from gpuflow.compute.reader import ATTRIBUTES
from gpuflow.tools.verify.checks import verify
from tests.support import ROOT, command, write
from tests.tools.support import N, X, floats, kernel, spec, workload

PAGE = (ROOT / "docs/compute.md").read_text()


def test_the_manual_lists_every_function_and_no_other():
    section = PAGE.partition("## Functions")[2].partition("\n#")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|(?!=)", section, re.MULTILINE))
    listed = dict(re.findall(r"`(?:\w+, \w+ = )?([\w.]+)(?:\(.*?\))?`(†?)", cells))
    functions = {name: bool(mark) for name, mark in listed.items() if name not in ("and", "or", "not")}
    assert functions == {name: entry.method for name, entry in FUNCTIONS.items()}
    assert set(re.findall(r"`\.(\w+)`", section)) == set(ATTRIBUTES)


def mixed(*more):
    return spec(
        X,
        floats("doubled"),
        {"compute": "centre", "do": "centred = x - x.mean()"},
        {"compute": "square", "do": "squared = centred ** 2"},
        *more,
        {"compute": "pick", "do": "y = softmax(doubled)[argmax(x)]"},
    )


def test_verify_passes_statements_beside_a_kernel_and_finds_its_fault(backend):
    report = verify(workload(backend, mixed(kernel("double", "twice", "squared", "doubled", N))))
    assert report.items and not report.findings and not report.inexact

    (finding,) = verify(
        workload(backend, mixed(kernel("double", "twice", "squared", "doubled", N - 1)))
    ).findings
    assert (finding.fault, finding.node) == ("leaves unwritten", "double") and "'pick" in finding.message


def test_a_profile_names_the_fused_nodes(backend, tmp_path):
    path = write(tmp_path, mixed(kernel("double", "twice", "squared", "doubled", N)))
    finished = command("profile", path, "--backend", backend, "--items", 3, "--json")
    assert finished.returncode == 0, finished.stderr
    assert "centre + square" in [row["name"] for row in json.loads(finished.stdout)["steps"]]


def test_the_next_process_finds_its_kernels_in_the_cache(tmp_path):
    """Each index is a sum of values from the data, whose order must not follow their addresses."""
    starts = [{"allocate": name, "shape": [], "dtype": "int32", "init": 0} for name in "abcde"]
    text = "y = x[a : a + 9][b : b + 8][c : c + 7][d : d + 6][e : e + 5] + x[x > 0][1:-1][::-1].sum()"
    path, cache = write(tmp_path, spec(X, *starts, {"compute": "cut", "do": text})), tmp_path / "cache"

    def cached_after_a_check():
        finished = command("check", path, env=os.environ | {"GPUFLOW_CACHE_DIR": str(cache)})
        assert finished.returncode == 0, finished.stderr
        return set(cache.rglob("*"))

    first = cached_after_a_check()
    assert first and cached_after_a_check() == first


@pytest.mark.parametrize("devices", ["0", "0,0"])
def test_an_item_that_fails_on_the_device_can_be_skipped(backend, tmp_path, devices):
    text = """
        version: 1
        inputs: [i]
        outputs: [y]
        nodes:
          - {allocate: i, shape: [], dtype: int64}
          - {compute: look_up, do: "y = arange(10, 13)[i]"}
        """
    np.save(tmp_path / "i.npy", [0, 7, 2])
    flags = "-i", "i=i.npy", "-o", "y=y.jsonl", "--on-error", "skip", "--device", devices
    finished = command("run", write(tmp_path, text), "--backend", backend, *flags, cwd=tmp_path)
    assert finished.returncode == 0 and "compute 'look_up': the index 7 is outside" in finished.stderr
    lines = [json.loads(line) for line in (tmp_path / "y.jsonl").read_text().splitlines()]
    assert [(line["item"], line["y"]) for line in lines] == [(0, 10), (2, 12)]

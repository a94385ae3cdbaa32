"""Code of the user's that fails. Each run is a process of its own, since a fault spoils a GPU's context."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.failures.support import kernel, pipeline, quadrupling, ramp, run

FAULTS = {
    "address": "y[0] = x[0] == 40 ? *(volatile unsigned*)(size_t)(x[0] * 4) : 1;",
    "assert": "assert(x[0] != 40); y[0] = 1;",
}


def message(*flags, backend):
    """The last line. Before it, a GPU prints each failed assert itself."""
    ramp(20)
    Path("y.npy").write_text("older")
    finished = run("-i", "x=x.npy", "-o", "y=y.npy", *flags, backend=backend, status=1)
    *before, last = finished.stderr.splitlines()
    assert all("Assertion" in line for line in before), finished.stderr
    assert Path("y.npy").read_text() == "older"
    return last


@pytest.mark.parametrize(("fault", "flags"), [("address", []), ("assert", []), ("address", ["--device=0,0"])])
def test_a_fault_names_its_node(backend, fault, flags):
    pipeline(kernel("guilty", FAULTS[fault]))
    assert re.match(r"pipeline\.yaml:\d+:\d+: .*'guilty'", message(*flags, backend=backend))


def test_among_several_kernels_serial_finds_the_one(backend):
    pipeline(kernel("before", "y[1] = 1;"), kernel("guilty", FAULTS["address"]), kernel("after", "y[2] = 1;"))
    first = message(backend=backend)
    assert "'guilty'" in first or (backend == "cuda" and "--serial" in first)
    serial = message("--serial", backend=backend)
    assert "'guilty'" in serial and "'before'" not in serial and "'after'" not in serial


def test_an_exception_in_a_call_shows_the_users_frames_only(backend):
    Path("steps.py").write_text("def inner(x):\n    return {}['missing']\n\ndef outer(x):\n    inner(x)\n")
    quadrupling({"call": "lookup", "function": "steps.py:outer", "args": ["y"]})
    stderr = run(backend=backend, status=1).stderr
    assert re.findall(r'File ".*/(.*)", line (\d+)', stderr) == [("steps.py", "5"), ("steps.py", "2")]
    assert re.match(r"pipeline\.yaml:\d+:\d+: call 'lookup' raised KeyError", stderr.splitlines()[-1])


def test_a_wrong_result_on_the_default_data_is_a_failure():
    np.save("expected.npy", np.full(8, 9, np.uint32))
    quadrupling(expect={"y": {"file": "expected.npy"}})
    assert "it is 8, not 9" in run(status=1).stderr

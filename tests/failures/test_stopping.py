"""Runs that end early lose nothing that was there, and leave nothing half written."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.failures.support import (
    copying,
    folder_items,
    gated,
    holder,
    one_file_each,
    quadrupling,
    ramp,
    refusal,
    run,
    started,
    wait_until,
)
from tests.support import buffer, fold


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_signal_leaves_the_older_file(backend, number, status):
    gated(stop_at=900)
    ramp(1000)
    Path("y.npy").write_text("older")
    with started("-i", "x=x.npy", "-o", "y=y.npy", backend=backend) as process:
        holder(process)
        process.send_signal(number)
        assert process.wait(60) == status
        assert b"Traceback" not in process.stderr.read()
    assert Path("y.npy").read_text() == "older"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_after_a_signal_resume_does_only_the_rest(backend, number):
    gated(stop_at=150)
    items = ramp(200)
    with started("-i", "x=x.npy", "-o", "y=out/", backend=backend) as process:
        holder(process)
        wait_until(Path("out/000050.npy").exists, process)
        process.send_signal(number)
        process.wait(60)
    for hidden in Path("out").glob(".gpuflow-*.part"):  # where files cannot be made without a name
        hidden.unlink()
    finished = folder_items()
    assert_array_equal(finished, 4 * items[: len(finished)])

    Path("gate").unlink()
    np.save("out/000003.npy", np.zeros(8, np.uint32))
    report = run("-i", "x=x.npy", "-o", "y=out/", "--resume", backend=backend).stdout
    unnoted = number == signal.SIGKILL  # it may come between a file and its line in the journal
    assert any(f"\n{200 - len(finished) + more} items in" in report for more in (0, unnoted))
    items[3] = 0
    assert_array_equal(folder_items(), 4 * items)


def test_a_second_interrupt_ends_work_that_never_does():
    gated(stop_at=3)
    ramp(9)
    # With two devices the function runs on a thread of its own, which no signal reaches.
    with started("--device", "0,0", "-i", "x=x.npy", "-o", "y=y.npy") as process:
        holder(process)
        process.send_signal(signal.SIGINT)
        assert b"interrupt again" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert not Path("y.npy").exists()


def test_a_bad_file_at_item_900(backend):
    quadrupling()
    one_file_each(items := ramp(1000))
    bad = Path("in/000900.npy")
    whole = bad.read_bytes()
    bad.write_bytes(whole[:-5])
    Path("y.npy").write_text("older")
    for destination in ("y.npy", "out/"):
        assert "in/000900.npy" in refusal("-i", "x=in", "-o", f"y={destination}", backend=backend)
    assert Path("y.npy").read_text() == "older"
    assert_array_equal(folder_items(), 4 * items[:900])

    bad.write_bytes(whole)
    assert "\n100 items in" in run("-i", "x=in", "-o", "y=out/", "--resume", backend=backend).stdout
    assert_array_equal(folder_items(), 4 * items)


@pytest.mark.parametrize("destination", ["y.npy", "y.npz", "out/"])
def test_running_out_of_room(destination):
    copying(shape=[4096])
    ramp(50, 4096)
    os.mkdir("out")
    older = Path("out/000000.npy" if destination == "out/" else destination)
    older.write_text("older")
    before = sorted(Path().rglob("*"))

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    message = refusal("-i", "x=x.npy", "-o", f"y={destination}", status=1, preexec_fn=limit, env=environment)
    assert f"{older}: cannot write it" in message
    assert older.read_text() == "older" and sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    ("destination", "victim"), [("link.npy", "the input"), ("gain.npy", "pipeline uses")]
)
def test_what_the_run_reads_is_not_overwritten(destination, victim):
    np.save("gain.npy", np.ones(8, np.uint32))
    quadrupling(buffer("gain", init={"file": "gain.npy"}))
    ramp(3)
    os.symlink("x.npy", "link.npy")
    before = Path(destination).read_bytes()
    message = refusal("-i", "x=x.npy", "-o", f"y={destination}")
    assert "would overwrite" in message and victim in message
    assert Path(destination).read_bytes() == before


def test_resume_is_refused_for_written_state():
    quadrupling(buffer("total", init=0), fold("add", "x", "total"))
    ramp(3)
    assert "the state 'total'" in refusal("-i", "x=x.npy", "-o", "y=out/", "--resume")
    assert not os.path.exists("out")

"""Pipes and terminals."""

import json
import os
import pty
import select
import subprocess

import numpy as np
import pytest

from tests.failures.support import copying, kernel, pipeline, quadrupling, ramp, run, started, wait_until

CHATTY = kernel("chatty", 'printf("saw %u\\n", x[0]); for (int i = 0; i < 8; ++i) y[i] = x[i] + 1;')


def test_what_a_kernel_prints_stays_out_of_the_data(backend):
    pipeline(CHATTY)
    items = ramp(50)
    with started("-i", "x=-", "-o", "y=-", backend=backend) as process:
        data, said = process.communicate(items.tobytes(), 300)
    assert process.returncode == 0, said
    assert data == (items + 1).tobytes()
    assert said.count(b"saw ") == 50 and b"50 items in" in said


def test_what_a_kernel_prints_stays_out_of_json(backend):
    pipeline(CHATTY)
    finished = run("--json", backend=backend)
    assert json.loads(finished.stdout)["outputs"]["y"]["max"] == 3
    assert "saw 2" in finished.stderr


def test_a_reader_that_leaves_ends_the_run(backend):
    quadrupling()
    with started("--items", 10**9, "-o", "y=-", backend=backend) as process:
        assert process.stdout.read(32) == np.full(8, 8, np.uint32).tobytes()
        process.stdout.close()
        assert process.wait(60) == 1
        assert process.stderr.read().splitlines() == [b"stdout: cannot write it: Broken pipe"]


def test_a_summary_that_nobody_reads():
    copying()
    with started("-o", "y=y.npy") as process:
        process.stdout.close()
        assert process.wait(60) == 1
        assert process.stderr.read() == b""
    assert np.load("y.npy").tolist() == [2] * 8


@pytest.mark.parametrize("flags", [["-o", "y=-"], []])
def test_stdout_on_a_full_disk(flags):
    copying()
    with open("/dev/full", "wb") as full, started(*flags, stdout=full) as process:
        assert process.wait(60) == 1
        (message,) = process.stderr.read().splitlines()
    assert b"stdout: cannot write it: No space left on device" in message


@pytest.mark.parametrize("on_terminal", [True, False])
def test_a_long_run_shows_progress_on_a_terminal_only(on_terminal):
    copying()
    terminal, side = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    stderr = side if on_terminal else subprocess.PIPE
    with started("-i", "x=-", "-o", "y=-", "--items=9999", stderr=stderr, env=environment) as process:
        shown, sent = b"", 0

        def long_enough():
            nonlocal shown, sent
            process.stdin.write(bytes(32))
            process.stdin.flush()
            assert process.stdout.read(32) == bytes(32)
            sent += 1
            if select.select([terminal], [], [], 0.01)[0]:
                shown += os.read(terminal, 1 << 16)
            return "━".encode() in shown if on_terminal else sent > 100

        wait_until(long_enough, process)
        rest, said = process.communicate(timeout=60)
    os.close(terminal)
    os.close(side)
    assert process.returncode == 0 and rest == b""
    assert on_terminal or [line[:2] for line in said.splitlines()] == [b"y:", b"10"]

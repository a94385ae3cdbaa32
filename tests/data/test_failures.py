"""Real processes that are killed, interrupted, or run out of room."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gpuflow.data import atomic
from gpuflow.errors import InputError
from tests.data.support import assert_same, copy, port, ramp
from tests.support import visible

PROGRAM = """
import resource, sys
from gpuflow.errors import GpuflowError
from tests.data.support import copy, port

source, destination, room = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_FSIZE, (int(room), int(room)))
try:
    copy(source, destination, port([1024]))
except GpuflowError as error:
    sys.exit(f"{type(error).__name__}: {error}")
"""
ITEMS = ramp(1000, 1024)


def start(source, destination, room=1 << 30):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", PROGRAM, source, destination, str(room)],
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def stop_midway(destination, number):
    with start("-", destination) as process:
        process.stdin.write(ITEMS.tobytes())  # more than a pipe holds, so most has been read on return
        process.stdin.flush()
        process.send_signal(number)
        assert process.wait(30) == -number


def has_unnamed_files():
    descriptor = atomic._open_unnamed(Path())
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None


@pytest.mark.parametrize("name", ["out.npy", "out.npz"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_older_file_and_no_litter(name, number):
    Path(name).write_text("older")
    stop_midway(name, number)
    assert Path(name).read_text() == "older"
    assert os.listdir() == [name] or not has_unnamed_files()


def test_after_ctrl_c_a_folder_holds_whole_items():
    stop_midway("out/", signal.SIGINT)
    names = sorted(visible("out"))
    assert len(names) > 400
    assert_same([np.load(f"out/{name}") for name in names], ITEMS[: len(names)])


def test_ctrl_c_does_not_wait_for_a_stalled_reader():
    stop_midway("-", signal.SIGINT)


@pytest.mark.parametrize(
    ("name", "room"),
    [("out.npy", 100_000), ("out.npy", ITEMS.nbytes), ("out.npz", 100_000), ("out.npz", ITEMS.nbytes),
     ("out.safetensors", ITEMS.nbytes), ("out/000000.npy", 1000)],
)  # fmt: skip
def test_running_out_of_room(name, room):
    np.save("in.npy", ITEMS)
    os.mkdir("out")
    Path(name).write_text("older")
    before = sorted(Path().rglob("*"))
    errors = start("in.npy", os.path.dirname(name) or name, room).communicate()[1].decode()
    assert errors.startswith("RunError: ")
    assert errors.endswith(f"{name}: cannot write it: File too large\n")
    assert errors.count("\n") == 1
    assert Path(name).read_text() == "older"
    assert sorted(Path().rglob("*")) == before


def test_stdout_keeps_up_with_stdin_and_reports_a_closed_pipe():
    with start("-", "-") as process:
        process.stdin.write(ITEMS[1].tobytes())
        process.stdin.flush()
        assert process.stdout.read(4096) == ITEMS[1].tobytes()
        process.stdout.close()
        process.stdin.write(ITEMS[2].tobytes())
        process.stdin.close()
        assert process.stderr.read() == b"RunError: stdout: cannot write it: Broken pipe\n"


@pytest.mark.parametrize("unnamed", [True, False])
def test_a_bad_item_leaves_the_older_file(unnamed, monkeypatch):
    if not unnamed:
        monkeypatch.setattr(atomic, "_OPEN_FILES", "absent")
    np.save("in.npy", np.arange(1000))
    Path("out.npy").write_text("older")
    with pytest.raises(InputError, match="item 256"):
        copy("in.npy", "out.npy", port([], "uint8"))
    assert Path("out.npy").read_text() == "older"
    copy("in.npy", "out.npy", port([], "int16"))
    assert_same(np.load("out.npy"), ramp(1000, dtype="int16"))
    assert sorted(os.listdir()) == ["in.npy", "out.npy"]

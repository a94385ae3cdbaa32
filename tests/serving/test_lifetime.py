"""Executors that are dropped, forked or left open, and finalisers."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import gpuflow
from tests.serving.support import HELD, eventually, item, ledger, number_of, only_guarded
from tests.support import ROOT


def python(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done


def test_a_dropped_executor_finishes_its_futures_and_ends_its_threads(backend):
    before = set(threading.enumerate())
    executor = ledger(4).compile(backend, max_wait=1000)
    futures, lanes = [executor.submit(item(number)) for number in range(6)], weakref.ref(executor.lanes)
    del executor
    assert [number_of(future.result(100)) for future in futures] == list(range(6))
    eventually(lambda: set(threading.enumerate()) <= before and (gc.collect(), lanes())[1] is None)


@pytest.mark.parametrize("live", [False, True])
def test_a_stream_keeps_its_executor(backend, live):
    stream = ledger().compile(backend).stream(map(item, range(20)), live=live)
    gc.collect()
    assert list(map(number_of, stream)) == list(range(20))


@pytest.mark.parametrize("device", [0, [0, 0]])
def test_a_node_may_close_its_own_executor(backend, device, gate):
    with only_guarded().compile(backend, device=device) as executor:
        gate.action = lambda: executor.close() or True
        assert executor.run(item(HELD))["x"][0] == HELD
        with pytest.raises(gpuflow.UsageError, match="closed"):
            executor.submit(item(1))


@pytest.mark.parametrize("ending", ["", "del executor", "executor.close(); os._exit(0)"])
def test_futures_and_their_slow_callbacks_are_finished_before_the_process_ends(backend, ending):
    program = f"""
import os
from tests.serving.support import *
def save(future):
    time.sleep(2.5 * (number_of(future.result()) == 4))
    print(number_of(future.result()), flush=True)
executor = ledger(4).compile({backend!r}, max_wait=1000)
for number in range(6):
    executor.submit(item(number)).add_done_callback(save)
{ending}
"""
    assert sorted(python(program).stdout.split()) == list("012345")


def test_a_handler_closes_without_waiting_for_what_the_code_that_it_interrupts_holds(backend, gate):
    with ledger(guarded=True).compile(backend) as executor:
        future = executor.submit(item(HELD))
        previous = signal.signal(signal.SIGUSR1, lambda *_: executor.close())
        signal.raise_signal(signal.SIGUSR1)
        signal.signal(signal.SIGUSR1, previous)
        with pytest.raises(gpuflow.UsageError, match="closed"):
            executor.run(item(1))
        assert not future.done()
        gate.open.set()
    assert number_of(future.result(0)) == HELD


def test_a_forked_child_is_refused_and_frees_nothing(backend):
    program = f"""
import asyncio, gc, os, sys, pytest, gpuflow
from tests.serving.support import *
executor = ledger(4, 20_000).compile({backend!r}, max_wait=1000)
given = item(3, 20_000)
next(stream := executor.stream([given] * 40))
next(live := executor.stream([given] * 400, live=True))
time.sleep(0.2)
future = executor.submit(given)
if not (child := os.fork()):
    uses = [executor.run, executor.submit, executor.stream, lambda _: asyncio.run(executor.arun(given))]
    uses += [lambda _: executor.read("ledger"), lambda _: executor.reset(), lambda _: future.result()]
    for use in [*uses, lambda _: list(stream), lambda _: list(live)]:
        with pytest.raises(gpuflow.UsageError, match="parent process"):
            use([given] if use == executor.stream else given)
    executor.close()
    del executor, stream, live, uses, use
    gc.collect()
    with ledger().compile("cpu") as own:
        sys.exit(number_of(own.run(item(42))))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42
assert list(map(number_of, stream)) == [3] * 39 and list(map(number_of, live)) == [3] * 399
assert number_of(future.result()) == 3
"""
    assert "Traceback" not in python(program).stderr


@pytest.mark.parametrize("outputs_on", ["host", "device"])
def test_dropping_anything_runs_no_python_in_which_an_interrupt_could_be_lost(backend, outputs_on, tmp_path):
    from gpuflow.data.values import SharedFile

    executor = ledger(n=20_000).compile(backend, outputs_on=outputs_on)
    kept = [executor.run(item(1, 20_000)), gpuflow.pinned_empty(9), file := SharedFile(tmp_path), executor]
    descriptor, calls = file.descriptor, []
    del executor, file
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    kept.clear()
    sys.setprofile(None)
    assert calls == []
    with contextlib.suppress(FileNotFoundError):  # it is closed
        eventually(lambda: os.readlink(f"/proc/self/fd/{descriptor}") != str(tmp_path))


@pytest.mark.gpu
def test_an_abandoned_stream_is_done_with_its_borrowed_inputs():
    pinned = gpuflow.pinned_empty(1 << 22, np.uint32)
    with ledger(n=1 << 22, delay=2_000_000).compile("cuda") as executor:
        for _ in range(10):
            pinned[:] = 1
            next(executor.stream([{"x": pinned}] * 9))
            pinned[-1] = 2
        assert set(executor.read("ledger")) == {1}


@pytest.mark.gpu
def test_freeing_in_the_background_leaves_the_programs_own_capture_alone():
    torch = pytest.importorskip("torch")
    executor, before = ledger(n=20_000).compile("cuda"), threading.active_count()
    dropped = [gpuflow.pinned_empty(1 << 20), executor.run(item(1, 20_000)), executor]
    x, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    del executor
    with torch.cuda.graph(graph):
        x += 1
        dropped.clear()
        eventually(lambda: threading.active_count() <= before - 3)
        x += 1
    graph.replay()
    assert x.tolist() == [2] * 4


def test_closing_holds_though_it_comes_while_an_item_is_collected(monkeypatch):
    executor = ledger().compile("cpu")

    def fault(_):
        """Asked by the thread that collects. The core's own has begun to shut down when it returns."""
        executor.close()
        eventually(lambda: not executor._core.finishing)

    monkeypatch.setattr(type(executor.lanes), "fault", property(fault))
    assert number_of(executor.run(item(1))) == 1
    with pytest.raises(gpuflow.UsageError, match="closed"):
        executor.submit(item(2))

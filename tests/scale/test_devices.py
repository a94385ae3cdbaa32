import gc
import threading
import tracemalloc
from collections import deque

import numpy as np
import pytest

import gpuflow
from gpuflow.driver import device
from tests.failures.support import quadrupling, ramp, run
from tests.scale import promises
from tests.support import buffer, fold, load, mix

meeting = threading.Barrier(2)


def meet(x, y):
    if x[0] == 13:
        raise ValueError("unlucky")
    if x[0] < 2:
        meeting.wait(60)
    y[...] = x


def meeting_pipeline():
    call = {"call": "meet", "function": f"{__name__}:meet", "args": ["x", "y"], "writes": ["y"]}
    return load(buffer("x"), buffer("y"), call, inputs=["x"], outputs=["y"])


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("promise", promises.ALL)
def test_promises(backend, promise, batch):
    with promises.pipeline(batch).compile(backend, device=[0, 0]) as executor:
        assert executor.backend == backend and executor.description.startswith(f"2 x {backend}")
        promise(executor)


@pytest.mark.parametrize("batch", [None, 4])
@pytest.mark.parametrize("promise", promises.ALL)
def test_one_device_keeps_them_too(backend, promise, batch):
    with promises.pipeline(batch).compile(backend) as executor:
        promise(executor)


def test_devices_work_at_once_even_when_a_node_blocks_the_host(backend):
    with meeting_pipeline().compile(backend, device="0,0") as executor:
        assert [result["y"][0] for result in executor.stream(promises.numbered(range(6)))] == [*range(6)]


def test_a_failure_on_one_device_comes_in_its_turn(backend):
    with meeting_pipeline().compile(backend, device="0,0,0") as executor:
        results = []
        with pytest.raises(gpuflow.RunError, match="call 'meet' raised ValueError: unlucky"):
            results.extend(executor.stream(promises.numbered(range(2, 30))))
        assert [result["y"][0] for result in results] == [*range(2, 13)]
        assert executor.run({"x": [7] * 8})["y"][0] == 7


def test_large_items_ordinary_and_pinned(backend):
    n = 1 << 20
    nodes = buffer("x", [n]), buffer("y", [n]), mix("k", "x", "x", "y", n)
    arrays = [(gpuflow.pinned_empty if number % 3 else np.empty)((n,), np.uint32) for number in range(12)]
    for number, array in enumerate(arrays):
        array[:] = np.arange(n) + number
    with load(*nodes, inputs=["x"], outputs=["y"]).compile(backend, device="0,0") as executor:
        results = list(executor.stream({"x": array} for array in arrays))
    for array, result in zip(arrays, results, strict=True):
        assert np.array_equal(result["y"], 4 * array)


def test_memory_is_flat_and_closing_ends_the_threads(backend):
    before = set(threading.enumerate())
    with promises.pipeline().compile(backend, device="0,0") as executor:
        deque(executor.stream(promises.numbered(range(100))), maxlen=0)
        tracemalloc.start()
        deque(executor.stream(promises.numbered(range(2000))), maxlen=0)
        gc.collect()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < 200_000
    assert set(threading.enumerate()) <= before
    with pytest.raises(gpuflow.UsageError, match="closed"):
        executor.run()


@pytest.mark.parametrize("where", [{"device": "0,1"}, {"ray": "local"}])
def test_written_state_is_refused(where):
    pipeline = load(buffer("x", init=1), buffer("total", init=0), fold("add", "x", "total"), inputs=["x"])
    with pytest.raises(gpuflow.UsageError, match=r"nodes\[1\].* 'total' is written, so each item depends"):
        pipeline.compile("cpu", **where)


@pytest.mark.parametrize("given", ["0,", "a", "-1", [], [0, 1.5]])
def test_a_bad_list_of_devices(given):
    with pytest.raises(gpuflow.UsageError, match="several as in 0,1"):
        promises.pipeline().compile("cpu", device=given)


@pytest.mark.gpu
def test_a_missing_gpu_is_named():
    missing = len(device.devices())
    with pytest.raises(gpuflow.UsageError, match=f"there is no GPU {missing}"):
        promises.pipeline().compile(device=[0, missing])


def test_the_command(backend):
    quadrupling()
    items = ramp(101)
    assert (
        f"on 2 x {backend}" in run("-i", "x=x.npy", "-o", "y=y.npy", "--device=0,0", backend=backend).stdout
    )
    np.testing.assert_array_equal(np.load("y.npy"), 4 * items)

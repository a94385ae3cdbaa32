"""Memory shared with CuPy and PyTorch, and who frees what."""

import contextlib
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuflow
from gpuflow.driver import device
from gpuflow.driver.api import call, cu
from tests.running.test_executor import SIZES, filled, quadrupling
from tests.support import ROOT, buffer, fold, load, mix

pytestmark = pytest.mark.gpu
BUSY_CYCLES = 20_000_000


@pytest.mark.parametrize("memory", ["device", "mapped"])
@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("n", SIZES)
def test_pytorch_produces_and_consumes_on_streams_of_its_own(n, graph, memory):
    torch = pytest.importorskip("torch")
    producer, consumer = torch.cuda.Stream(), torch.cuda.Stream()
    sums = []
    with quadrupling(n, memory).compile("cuda", graph=graph, outputs_on="device") as executor:
        for value in range(1, 14):
            with torch.cuda.stream(producer):
                x = torch.zeros(n, dtype=torch.int32, device="cuda")
                torch.cuda._sleep(BUSY_CYCLES // 10)
                x += value
                # Host data in between switches the graph's own upload back on.
                result = executor.run({"x": x.view(torch.uint32)} if value % 3 else filled(n, value))
            with torch.cuda.stream(consumer):
                y = torch.from_dlpack(result.pop("y")).view(torch.int32)
                torch.cuda._sleep(BUSY_CYCLES)
                sums.append(y.sum())
                del y  # dropped while the sum has yet to run
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [4 * n * value for value in range(1, 14)]


@pytest.mark.parametrize("capture", [False, True])
@pytest.mark.parametrize("n", [8, 1 << 20])
def test_a_dropped_result_outlasts_its_readers_and_spoils_no_capture(n, capture):
    torch = pytest.importorskip("torch")
    consumer, graph, counter = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    kept = torch.zeros(200, dtype=torch.int32, device="cuda")

    def consume(executor):
        addresses = set()
        for value in range(len(kept)):
            result = executor.run(filled(n, value))["y"]
            addresses.add(result.tensor.address)
            y = torch.from_dlpack(result).view(torch.int32)
            with torch.cuda.stream(consumer):  # not the stream that the result was asked for on
                torch.cuda._sleep(BUSY_CYCLES // 4)
                kept[value : value + 1].copy_(y[-1:])
        return addresses

    with quadrupling(n).compile("cuda", outputs_on="device") as executor, ThreadPoolExecutor(1) as pool:
        torch.cuda.synchronize()
        with (
            torch.cuda.graph(graph, capture_error_mode="thread_local")
            if capture
            else contextlib.nullcontext()
        ):
            addresses = pool.submit(consume, executor).result()
            counter += 1
    if capture:
        graph.replay()
    torch.cuda.synchronize()
    assert kept.tolist() == list(range(0, 800, 4)) and counter.item() == 1
    assert len(addresses) < 80


def test_a_capture_that_forbids_other_threads_to_wait_fails_one_item():
    with quadrupling().compile("cuda") as executor, ThreadPoolExecutor(1) as pool, device.context(0):
        stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        error = pool.submit(executor.run).exception()
        cu.cuStreamEndCapture(stream)
        assert isinstance(error, gpuflow.RunError) and "thread_local" in str(error)
        assert executor.run()["y"].tolist() == [8] * 8


def test_a_result_is_copied_on_the_gpu_if_asked_and_never_if_forbidden():
    torch = pytest.importorskip("torch")
    with quadrupling().compile("cuda", outputs_on="device") as executor:
        result = executor.run()["y"]
    with torch.cuda.stream(torch.cuda.Stream()):
        shared = torch.from_dlpack(result).view(torch.int32)
        shared += 1
        torch.cuda._sleep(5 * BUSY_CYCLES)
        shared += 1
        copy = torch.from_dlpack(result, copy=True).view(torch.int32)
        assert copy.is_cuda and copy.data_ptr() != shared.data_ptr() and copy.tolist() == [10] * 8
    with pytest.raises(BufferError):
        np.from_dlpack(result, device="cpu", copy=False)


def test_cupy_arrays_may_be_strided_short_or_samples_of_a_batch():
    cupy = pytest.importorskip("cupy")
    nodes = buffer("n", [], "int32"), buffer("x", count="n"), buffer("y"), mix("k", "x", "x", "y")
    with cupy.cuda.Stream(non_blocking=True):
        values = cupy.arange(1, 17, dtype="uint32")
        with load(*nodes, inputs=["x"], outputs=["y"]).compile("cuda", outputs_on="device") as executor:
            results = [executor.run({"x": x})["y"] for x in (values[::2], values[:3], values[::-4])]
        with quadrupling(batch=True).compile("cuda") as executor:
            mixed = [{"x": values[i]} if i % 2 else {"x": i + 1} for i in range(11)]
            assert [int(result["y"]) for result in executor.stream(mixed)] == list(range(4, 48, 4))
            with pytest.raises(gpuflow.InputError, match="must match exactly"):
                executor.run({"x": cupy.zeros((), "float32")})
        expected = [range(1, 17, 2), [1, 2, 3, 0, 0, 0, 0, 0], [16, 12, 8, 4, 0, 0, 0, 0]]
        np.testing.assert_equal([cupy.from_dlpack(y).get() for y in results], 4 * np.array(expected))


@pytest.mark.parametrize("n", SIZES)
def test_gpu_and_host_inputs_take_turns_in_a_pipeline_with_state(n):
    cupy = pytest.importorskip("cupy")
    nodes = buffer("x", [n]), buffer("t", [n], init=0), fold("sum", "x", "t", n)
    total = np.zeros(n, np.uint32)
    with load(*nodes, inputs=["x"], outputs=["t"]).compile("cuda") as executor:
        ways = [executor.run, lambda item: next(executor.stream([item]))]
        turns = list(itertools.product(ways, (np, cupy)))
        for value, (way, library) in enumerate(itertools.chain(*itertools.product(turns, turns)), 1):
            total = 31 * total + value
            np.testing.assert_array_equal(way({"x": library.full(n, value, np.uint32)})["t"], total)


def test_a_caller_who_keeps_every_result_pins_a_bounded_amount():
    from gpuflow.backends.cuda.pools import Lease

    def is_pinned(array):
        while isinstance(array, np.ndarray):
            array = array.base
        return isinstance(getattr(array, "owner", None), Lease)

    with quadrupling(1 << 22).compile("cuda") as executor:
        kept = [result["y"] for result in executor.stream([{}] * 40)]
    assert 2 <= sum(map(is_pinned, kept)) <= 16 and all(y[-1] == 8 for y in kept)


CYCLES = """
import gc, json, sys
import gpuflow
from gpuflow.driver import memory
from tests.running.test_executor import filled, quadrupling
from tests.support import buffer, load

good = [quadrupling(1 << 20, kind) for kind in ("device", "mapped", "managed")]
failing = {"call": "c", "function": "math:sqrt", "args": ["x"], "arrays": "cupy", "capture": True}
bad = load(buffer("x", [1 << 20], init=1), buffer("h", [1 << 22], memory="pinned", init=1), failing)
def cycle(number):
    with good[number % 3].compile("cuda", outputs_on=["host", "device"][number % 2]) as executor:
        list(executor.stream([filled(1 << 20, 1)] * 3))
    try:
        bad.compile("cuda")
    except gpuflow.RunError:
        return
    sys.exit("the bad pipeline compiled")
def usage():
    gc.collect()
    live = sum(isinstance(it, memory.Allocation) and it.free.alive for it in gc.get_objects())
    resident = int(open("/proc/self/statm").read().split()[1]) * 4096
    return {"allocations": live, "resident": resident, "device": process_bytes()}
def process_bytes():
    from gpuflow.driver import device
    return device.device(0).total_bytes - device.context(0).free_bytes()
for number in range(6):
    cycle(number)
before = usage()
for number in range(200):
    cycle(number)
print(json.dumps([before, usage()]))
"""


@pytest.mark.alone
def test_200_cycles_leave_memory_where_it_began():
    pytest.importorskip("cupy")
    done = subprocess.run([sys.executable, "-c", CYCLES], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    print(before, after)
    assert before["allocations"] == after["allocations"] == 0
    assert after["device"] <= before["device"]
    assert after["resident"] - before["resident"] < 32 * 2**20  # each cycle pins at least 16 MiB

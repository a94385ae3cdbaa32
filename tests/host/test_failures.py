"""A kernel that crashes, hangs or is interrupted leaves the process usable."""

import os
import platform
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from gpuflow.errors import Location, RunError
from tests.host.support import launch, load, prepare

SOURCE = """
#include <assert.h>
#include <stdio.h>
__device__ __noinline__ int descend(int depth) {
    volatile int frame[64];
    frame[depth % 64] = depth;
    return depth < 0 ? 0 : descend(depth + 1) + frame[depth % 64];
}

__global__ void fail(int how, bool wait, int* null, int* out) {
    __shared__ int tile[4];
    if (wait) __syncthreads();
    if (blockIdx.x != 37 || threadIdx.x != 5 || threadIdx.y != 1) return;
    if (how == 0) assert(how > 0);
    if (how == 1) __trap();
    if (how == 2) null[4] = 1;
    if (how == 3) *(volatile int*)out = how / *out;
    if (how == 4) *out = descend(0);
    if (how == 5) for (int i = 0; i < 1 << 20; ++i) ((volatile int*)tile)[i] = i;
    if (how == 6) printf("%s", (char*)(null + 4));
    *out = 1;
}

__global__ void deadlock() {
    if (threadIdx.x == 35) __syncthreads();
    else __syncwarp();
}

__global__ void overrun() { extern __shared__ int words[]; words[threadIdx.x] = 1; }

__global__ void greet() { if (threadIdx.x == 1) printf("block %d says %.1f\\n", blockIdx.x, 1.5f); }

__global__ void endless(volatile int* started, int crash) {
    if (crash && blockIdx.x == 0) __trap();
    again: *started = 1;
    goto again;
}
"""
KERNELS = ("fail", "deadlock", "overrun", "greet", "endless")
CRASHES = [
    r"assert\(how > 0\) failed at pipeline.yaml:114",
    r"__trap\(\)",
    "illegal memory access at address 0x10",
    "integer division by zero",
    "stack overflow",
    "shared memory access out of bounds",
    "illegal memory access",
]


@pytest.fixture(scope="module")
def module():
    return load(SOURCE, *KERNELS, origin=Location("pipeline.yaml", 101, 7))


def fail(module, how, wait=False):
    out = np.zeros(1, np.int32)
    launch(module, "fail", 100, (8, 8), how, np.bool_(wait), bytes(8), out)
    return out[0]


@pytest.mark.parametrize("wait", [False, True])
@pytest.mark.parametrize("how", range(len(CRASHES)))
def test_a_crash_names_its_cause_block_and_thread(module, how, wait):
    if "division" in CRASHES[how] and platform.machine() != "x86_64":
        pytest.skip("only x86 traps on a division by zero")
    place = r"kernel 'fail' failed in block \(37, 0, 0\), thread \(5, 1, 0\): "
    with pytest.raises(RunError, match=place + CRASHES[how]):
        fail(module, how, wait)
    assert fail(module, -1, wait) == 1


def test_crashes_on_many_threads_do_not_disturb_other_launches(module):
    with ThreadPoolExecutor(4) as pool:
        results = [
            pool.submit(fail, module, 2 if number % 2 else -1, number % 3 == 0) for number in range(60)
        ]
    assert [result.result() for result in results[::2]] == [1] * 30
    assert all("0x10" in str(result.exception()) for result in results[1::2])


def test_deadlock(module):
    message = (
        r"thread \(32, 0, 0\): deadlock: .* 0xffffffff for thread \(35, 0, 0\), which waits at __syncthreads"
    )
    with pytest.raises(RunError, match=message):
        launch(module, "deadlock", 1, 64)
    assert fail(module, -1, wait=True) == 1


def test_too_little_dynamic_shared_memory(module):
    launch(module, "overrun", 2, 64, shared=256)
    with pytest.raises(RunError, match=r"block \(0, 0, 0\): it wrote past its 64 bytes .* 'shared'"):
        launch(module, "overrun", 1, 64, shared=64)


def test_printf_is_flushed_by_the_end_of_the_launch(module, capfd):
    launch(module, "greet", 2, 4)
    assert sorted(capfd.readouterr().out.splitlines()) == ["block 0 says 1.5", "block 1 says 1.5"]


def test_a_crash_ends_the_blocks_that_wait_for_it(module):
    with pytest.raises(RunError, match="__trap"):
        launch(module, "endless", 64, 1, np.zeros(1, np.int32), 1)


def test_closing_ends_a_launch_that_would_not():
    module, started = load(SOURCE, *KERNELS), np.zeros(1, np.int32)
    run = prepare(module, "endless", 8, 1, started, 0)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(run)
        while not started[0] and not result.done():
            threading.Event().wait(0.001)
        module.close()
    for call in (result.result, run):
        with pytest.raises(RunError, match="closed"):
            call()


def python(script, **environment):
    preamble = """
        import ctypes, faulthandler, os, signal, threading
        from tests.host.test_failures import *
        module = load(SOURCE, *KERNELS)
    """
    command = [sys.executable, "-c", textwrap.dedent(preamble) + textwrap.dedent(script)]
    settings = {"cwd": Path(__file__).parents[2], "env": os.environ | environment, "timeout": 120}
    return subprocess.run(command, capture_output=True, text=True, **settings)


def test_the_portable_fibers_wait_and_fail_like_the_fast_ones():
    script = """
        with pytest.raises(RunError, match="stack overflow"):
            fail(module, 4, wait=True)
        print(fail(module, -1, wait=True))
    """
    result = python(script, CXX=f"{os.environ.get('CXX', 'c++')} -DGPUFLOW_PORTABLE_FIBERS")
    assert result.stdout == "1\n", result.stderr


def test_ctrl_c_stops_an_endless_kernel_and_a_forked_child_can_launch():
    result = python("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        started = np.zeros(1, np.int32)
        def interrupt():
            while not started[0]: pass
            os.kill(os.getpid(), signal.SIGINT)
        threading.Thread(target=interrupt).start()
        try:
            launch(module, "endless", 8, 1, started, 0)
        except KeyboardInterrupt:
            print("interrupted", fail(module, -1), flush=True)
        launch(module, "overrun", 1, 1, shared=4)
        if not os.fork():
            launch(module, "overrun", 1, 1, shared=4)
            os._exit(int(fail(module, -1, wait=True)) + 6)
        print("child", os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert result.stdout == "interrupted 1\nchild 7\n", result.stderr


@pytest.mark.parametrize(
    ("before", "reports"),
    [
        ("faulthandler.enable()", 1),
        ("fail(module, -1); faulthandler.enable()", 1),
        ("fail(module, -1); faulthandler.enable(); fail(module, -1); faulthandler.disable()", 0),
    ],
)
def test_faulthandler_sees_python_crash_but_not_a_kernel(before, reports):
    result = python(f"""
        {before}
        with pytest.raises(RunError):
            fail(module, 2)
        print("survived", flush=True)
        ctypes.string_at(8)
    """)
    assert (result.stdout, result.returncode) == ("survived\n", -signal.SIGSEGV)
    assert result.stderr.count("Fatal Python error") == reports

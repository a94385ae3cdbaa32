"""Loading, variables, arguments, the cache and the choice of compiler."""

import ctypes
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpuflow.backends.cpu.host import HostModule
from gpuflow.errors import RunError, SpecError, UsageError
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Source
from tests.host.support import launch, prepare

SOURCE = """
namespace filter { __constant__ int taps[2]; }
static __device__ int calls = 10;
template <class T> __device__ T bias = 5;
struct Settings { char tag; double2 pair; int* out; };

__global__ void count(int* out) {
    static int own;
    __shared__ int before;
    before = ++own;
    __syncthreads();
    *out = ++calls + filter::taps[1] + 100 * before + bias<int>;
}
__global__ void unpack(char first, Settings given) { *given.out = first + given.tag + given.pair.y; }
"""


@pytest.fixture(scope="module")
def compiled():
    return compile_module(Source(SOURCE), ["count", "unpack"], "sm_90")


def count(module):
    out = np.zeros(1, np.int32)
    launch(module, "count", 1, 1, out)
    return out[0]


def test_instances_made_at_once_have_variables_of_their_own(compiled):
    with ThreadPoolExecutor(3) as pool:
        first, second, third = pool.map(HostModule, [compiled] * 3)
    ctypes.c_int.from_address(second.variable("filter::taps") + 4).value = 1000
    assert [count(first), count(first), count(second), count(third)] == [116, 217, 1116, 116]
    assert ctypes.c_int.from_address(first.variable("calls")).value == 12
    first.close()
    assert count(HostModule(compiled)) == 116


def test_every_variable_has_an_address(compiled):
    module = HostModule(compiled)
    count(module)
    values = [ctypes.c_int.from_address(module.variable(name)).value for name in compiled.variables]
    assert sorted(values) == [0, 1, 5, 11]


def test_a_launch_keeps_its_arguments_and_its_module(compiled):
    out = np.zeros(1, np.int32)
    layout = np.dtype({"names": ["tag", "y", "out"], "formats": ["i1", "f8", "u8"], "offsets": [0, 24, 32]})
    settings = np.array((20, 300, out.ctypes.data), layout).tobytes() + bytes(8)
    run = prepare(HostModule(compiled), "unpack", 1, 1, np.int8(1), settings)
    gc.collect()
    run()
    assert out[0] == 321


def test_an_empty_grid_does_nothing(compiled):
    module = HostModule(compiled)
    launch(module, "count", (4, 0), 1, bytes(8))
    assert count(module) == 116


def test_bad_requests(compiled):
    module = HostModule(compiled)
    with pytest.raises(SpecError, match="did you mean 'count'"):
        prepare(module, "cuont", 1, 1, bytes(8))
    with pytest.raises(UsageError, match=r"arguments of \[8\] bytes, got \[4\]"):
        prepare(module, "count", 1, 1, 0)
    with pytest.raises(SpecError, match="1 to 1024 threads"):
        prepare(module, "count", 1, (64, 32), bytes(8))
    with pytest.raises(SpecError, match="shared memory"):
        prepare(module, "count", 1, 1, bytes(8), shared=1 << 20)
    with pytest.raises(SpecError, match="did you mean 'calls'"):
        module.variable("call")
    module.close()
    module.close()
    with pytest.raises(RunError, match="closed"):
        module.variable("calls")


def test_a_cache_that_cannot_be_written(compiled, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path / "file/cache"))
    assert count(HostModule(compiled)) == 116


def test_cxx_names_the_compiler_and_the_cache_spares_it(compiled, tmp_path, monkeypatch):
    log, wrapper = tmp_path / "log", tmp_path / "wrapper"
    wrapper.write_text(f'#!/bin/sh\necho >> "{log}"\nexec "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("GPUFLOW_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", f"{wrapper} {os.environ.get('CXX') or shutil.which('c++')}")
    assert count(HostModule(compiled)) == 116
    log.unlink()
    assert count(HostModule(compiled)) == 116
    assert not log.exists()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("CXX", "no-such-c++", "'no-such-c\\+\\+', which was not found"), ("PATH", "", "none was found")],
)
def test_no_compiler(compiled, monkeypatch, name, value, message):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=f"{message}; install g"):
        HostModule(compiled)

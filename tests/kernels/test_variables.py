import pytest

from tests.kernels.helpers import build

CODE = """
#include <assert.h>
#include <stdio.h>
constexpr int unrelated = 3;
__constant__ float taps[2][4];
__constant__ int zero = 0;
static __constant__ float4 weights[2];
__device__ int counter, spare;
__managed__ double managed;
__device__ const int primes[3] = {2, 3, 5};
namespace filter { __device__ float history[2] = {1, 2}; }
namespace { __device__ short hidden; }
__device__ int* alias = &spare;

__device__ __noinline__ void bump() { atomicAdd(&counter, 1); }
__device__ __noinline__ void clear(float* target) { target[threadIdx.x] = 0; }
__device__ __noinline__ int sum(const int* values) { return values[threadIdx.x]; }
__device__ void poke() { hidden = 1; }
__device__ void (*table[2])() = {poke, bump};

__global__ void reads(float* out) {
  *out = filter::history[threadIdx.x] + taps[1][threadIdx.x] + weights[1].x;
}
__global__ void through_call() { bump(); }
__global__ void passes(int* out) { clear(filter::history); *out = sum(primes); }
__global__ void indirect(int which) { table[which](); }
__global__ void aliased() { *alias = 1; }
__global__ void leaks(int** out) { *out = &counter; }
__global__ void local(int* out) { static int calls; *out = calls++; }
__global__ void library(float* x) { printf("%f", sinf(*x)); assert(*x < 1); }
"""
ACCESS = {
    "reads": ({"filter::history", "taps", "weights"}, set()),
    "through_call": ({"counter"}, {"counter"}),
    "passes": ({"filter::history", "primes"}, {"filter::history"}),
    "aliased": ({"alias", "spare"}, {"spare"}),
    "leaks": ({"counter"}, {"counter"}),
    "local": ({"local::calls"}, {"local::calls"}),
    "library": (set(), set()),
}


@pytest.fixture(scope="module")
def module(compiler):
    return build(CODE, *ACCESS, "indirect", compiler=compiler)


def test_variables(module):
    found = {
        name: (one.size, one.constant, one.initialised, one.dtype and one.dtype.name)
        for name, one in module.variables.items()
    }
    assert found == {
        "taps": (32, True, False, "float32"),
        "zero": (4, True, True, "int32"),
        "weights": (32, True, False, "float32"),
        "counter": (4, False, False, "int32"),
        "spare": (4, False, False, "int32"),
        "managed": (8, False, False, "float64"),
        "primes": (12, False, True, "int32"),
        "filter::history": (8, False, True, "float32"),
        "hidden": (2, False, False, "int16"),
        "alias": (8, False, True, None),
        "table": (16, False, True, None),
        "local::calls": (4, False, False, None),
    }
    assert all(one.symbol.encode() + b"\0" in module.cubin for one in module.variables.values())


@pytest.mark.parametrize("function", ACCESS)
def test_access(module, function):
    kernel = module.kernels[function]
    assert (kernel.uses, kernel.writes) == ACCESS[function]


def test_access_through_function_pointers(module):
    assert module.kernels["indirect"].writes >= {"hidden", "counter"}

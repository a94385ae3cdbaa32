"""Sources as people have them: with host code, headers and macros, and with what the CPU must refuse."""

import ctypes

import numpy as np
import pytest

from gpuflow.errors import Location, SpecError
from gpuflow.kernels.toolkit import find_nvcc
from tests.host.support import launch, load

needs_nvcc = pytest.mark.skipif(not find_nvcc(), reason="needs nvcc")

PROGRAM = """
#include <cuda_runtime.h>
#include <cuda_occupancy.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utility>
using namespace std;

static int announce() { return puts("host code ran"); }
struct Noisy { Noisy() { puts("host code ran"); } };
int started = announce();
const Noisy out;
const int value = announce();
const cudaDeviceProp scale = {};
__attribute__((constructor)) void early() { announce(); }

const int offset(100), unused = 3;
enum Mode { plain, doubled = 2 };
constexpr int square(int x) { return x * x; }
typedef float (*Step)(float);
static __device__ float halve(float x) { return x / 2; }
__device__ Step steps[] = {halve};

template <class T> class Buffer {
  public:
    Buffer(cudaMemcpyKind kind) : data{nullptr}, count(kind) { cudaMalloc(&data, 4); }
    void upload(const T* from) { cudaMemcpy(data, from, count, cudaMemcpyHostToDevice); }
    __host__ __device__ T& operator[](int i) const { return data[i]; }
    __device__ T* begin() const { return data; }
    __device__ T* end() const;
    __device__ unsigned lane() { unsigned id; asm("mov.u32 %0, %%laneid;" : "=r"(id)); return id; }
    T* data;
    long count;
};
template <class T> __device__ T* Buffer<T>::end() const { return data + count; }
__device__ float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
template <int N, typename enable_if<N < 3, int>::type = 0> __device__ int small() { return N; }

namespace outer { namespace {
template <class T> static __global__ void __launch_bounds__(32) work(Buffer<T> out, float scale) {
    for (T& value : out) value = steps[0](scale) + offset + square(doubled) + small<2>();
    out[0] = (float2{1, 2} + float2{3, std::sqrt(16.0f)}).y;
}
} }

int main() {
    Buffer<float> buffer(cudaMemcpyDefault);
    outer::work<float><<<1, dim3(1), 0>>>(buffer, 1);
    printf(R"(a stray } and " and <<<)");
    return cudaDeviceSynchronize() != cudaSuccess;
}
"""


@needs_nvcc
def test_a_whole_program_gives_its_kernel_and_runs_no_host_code(capfd):
    module, out = load(PROGRAM, "outer::work<float>"), np.zeros(3, np.float32)
    launch(module, "outer::work<float>", 1, 1, np.uint64([out.ctypes.data, 3]).tobytes(), 5.0)
    assert out.tolist() == [6, 108.5, 108.5]
    assert ctypes.CDLL(None).fflush(None) == 0
    assert capfd.readouterr().out == ""


def test_headers_macros_and_the_device_path(tmp_path):
    folder = tmp_path / "höme, sweet höme"
    (folder / "more").mkdir(parents=True)
    (folder / "more/far.cuh").write_text("__device__ inline int far() { __shared__ int x; return x = 7; }")
    text = """
        #include "near.h"
        #include <far.cuh>
        typedef unsigned long long uint64_t;
        extern "C" __global__ void k(T* out) {
        #if defined(__CUDACC__) && __CUDA_ARCH__ == 900
            #pragma unroll
            for (uint64_t i = 0; i < 1; ++i) *out = far() + NEAR + block + EXTRA;
        #endif
        }
    """
    settings = {"defines": (("T", "int"), ("block", "20")), "options": ("-DEXTRA=300",)}
    for near in (1000, 2000):
        (folder / "near.h").write_text(f"#define NEAR {near}")
        module = load(text, "k", path=folder / "k.cu", include=(folder / "more",), **settings)
        out = np.zeros(1, np.int32)
        launch(module, "k", 1, 1, out)
        assert out[0] == near + 327


def test_a_source_may_use_names_that_the_c_library_has():
    text = """
        constexpr float M_PI = 3;
        __constant__ float gamma = 10;
        typedef unsigned long long ulong;
        __device__ float rand() { return 200; }
        static __device__ __forceinline__ float* same(float* index) { return index; }
        __global__ void time(float* __restrict__ out) { *same(out) = M_PI + gamma + rand() + ulong(1000); }
    """
    module, out = load(text, "time"), np.zeros(1, np.float32)
    launch(module, "time", 1, 1, out)
    assert (out[0], ctypes.c_float.from_address(module.variable("gamma")).value) == (1213, 10)


MIXED = """#include <cooperative_groups.h>
#include <mma.h>
using namespace nvcuda;
namespace cg = cooperative_groups;
__device__ int pick(int x) { asm volatile("mov.u32 %0, %%laneid;" : "=r"(x)); return x; }
__device__ int pick(float x) { asm volatile("" ::: "memory"); return x; }
__global__ void assembly(int* out) { *out = pick(1); }
__global__ void textured(float* out, cudaTextureObject_t image) { *out = tex2D<float>(image, 0, 0); }
__global__ void everyone() { cg::sync(cg::this_grid()); }
__global__ void clustered() { cg::this_cluster().sync(); }
__global__ void tensor() { wmma::fragment<wmma::accumulator, 16, 16, 16, float> c; fill_fragment(c, 0); }
__global__ void innocent(int* out) { *out = pick(4.0f) + cg::this_grid().size(); }
"""


@pytest.mark.parametrize(
    ("kernel", "feature", "line"),
    [
        ("assembly", "inline PTX", 5),
        ("textured", r"textures \('tex2D'\)", 8),
        ("everyone", "grid-wide synchronisation", 9),
        ("clustered", "thread block clusters", 10),
        ("tensor", "wmma", 11),
    ],
)
def test_refusals_name_the_feature_and_the_line(kernel, feature, line):
    with pytest.raises(SpecError, match=f"cannot run .*{feature}.*--backend cuda") as refusal:
        load(MIXED, kernel, origin=Location("pipeline.yaml", 101, 7))
    assert (refusal.value.location.file, refusal.value.location.line) == ("pipeline.yaml", 100 + line)


def test_what_other_kernels_need_is_not_refused():
    out = np.zeros(1, np.int32)
    launch(load(MIXED, "innocent"), "innocent", 1, 1, out)
    assert out[0] == 5


def test_a_fixed_cluster_size_is_refused():
    with pytest.raises(SpecError, match="clusters"):
        load("__global__ void __cluster_dims__(2, 1, 1) k() {}", "k")

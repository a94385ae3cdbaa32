"""Indexes, barriers, shared memory, atomics and warp operations."""

import os

import numpy as np
import pytest

from tests.host.support import launch, load

SOURCE = """
#include <cuda/atomic>
#define RANK (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z))
constexpr unsigned ALL = ~0u;

__global__ void places(uint3* threads, uint3* blocks, bool wait) {
    if (wait) __syncthreads();
    size_t block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    size_t i = block * blockDim.x * blockDim.y * blockDim.z + RANK;
    threads[i] = threadIdx;
    blocks[i] = blockIdx;
}

template <class T> __device__ T* scratch() { extern __shared__ __align__(16) char raw[]; return (T*)raw; }
template <class T> __global__ void reverse(T* data) {
    T* row = data + blockIdx.x * blockDim.x;
    extern __shared__ char bytes[];
    ((T*)bytes)[threadIdx.x] = row[threadIdx.x];
    __syncthreads();
    row[threadIdx.x] = scratch<T>()[blockDim.x - 1 - threadIdx.x];
}

extern __shared__ int words[];
extern __shared__ int words[];
__shared__ int at_file_scope;
template <class A, class B> struct Pair { A a; B b; };
__global__ void declarators(int* out) {
    __shared__ int tile[2][4], single, *pointer;
    static volatile __shared__ Pair<int, char> pair;
    __shared__ struct { int x, y; } unnamed;
    alignas(64) __shared__ char aligned[3];
    __shared__ int (*rows)[4];
    extern __shared__ short halves[][2];
    if (threadIdx.x == 1) {
        tile[1][3] = 1, single = 2, pointer = &single, pair.a = 3, unnamed.y = 4, rows = tile;
        words[1] = 0x50006, at_file_scope = 7;
    }
    __syncthreads();
    auto read = [] { return single; };
    int values[] = {rows[1][3], *pointer, pair.a, unnamed.y, halves[1][1], halves[1][0], at_file_scope,
                    int(size_t(aligned) % 64), sizeof tile, read()};
    out[threadIdx.x] = values[threadIdx.x];
}

__global__ void votes(int* out) {
    if (threadIdx.x % 4 == 3) return;
    int count = __syncthreads_count(threadIdx.x < 40);
    int all = __syncthreads_and(threadIdx.x % 4 != 3), none = __syncthreads_and(threadIdx.x);
    int any = __syncthreads_or(threadIdx.x == 70);
    if (threadIdx.x == 5) out[0] = count, out[1] = all, out[2] = none, out[3] = any;
}

__global__ void shuffles(double* out) {
    double mine = RANK + 0.5;
    out += 5 * RANK;
    out[0] = __shfl_sync(ALL, mine, 11, 8);
    out[1] = __shfl_up_sync(ALL, mine, 3, 16);
    out[2] = __shfl_down_sync(ALL, mine, 3, 16);
    out[3] = __shfl_xor_sync(ALL, mine, 5);
    out[4] = __shfl_xor_sync(ALL, mine, 8, 8);
}

__global__ void masks(unsigned* out) {
    int lane = threadIdx.x % 32, equal;
    out += 6 * threadIdx.x;
    if (lane % 2) out[0] = __reduce_add_sync(0xaaaaaaaa, lane);
    else out[0] = __reduce_min_sync(0x55555555, -lane);
    out[1] = __ballot_sync(ALL, lane < 3);
    out[2] = __match_any_sync(ALL, lane / 8);
    out[3] = __match_all_sync(ALL, 1.5, &equal) & -equal;
    if (lane >= 28) out[4] = __activemask();
    __syncwarp();
    out[5] = __activemask();
}

__global__ void atomics(int* whole, unsigned* wrapped, float* real, double* wide, unsigned long long* big) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    atomicAdd(whole, 2), atomicSub(whole + 1, 1), atomicMax(whole + 2, i), atomicMin(whole + 3, -i);
    atomicOr(whole + 4, 1 << i % 20), atomicXor_block(whole + 5, i ? 0 : 9);
    for (int seen = 0, old; (old = atomicCAS(whole + 6, seen, seen + 1)) != seen;) seen = old;
    cuda::atomic_ref<int, cuda::thread_scope_device>(whole[7]).fetch_add(3, cuda::memory_order_relaxed);
    atomicInc(wrapped, 999), atomicDec(wrapped + 1, 999);
    atomicAdd(real, 1), atomicAdd(wide, 0.5), atomicAdd(big, 1ULL << 33);
}

__device__ void finish(volatile int* sums, int t) {
    for (int offset = 16; offset; offset /= 2) sums[t] += sums[t + offset];
}
__global__ void in_step(int* out) {
    __shared__ int sums[64];
    volatile __shared__ int running[32];
    int t = threadIdx.x;
    sums[t] = running[t] = t, sums[t + 32] = 0;
    __syncthreads();
    finish(sums, t);
    for (int offset = 1; offset < 32; offset *= 2) if (t >= offset) running[t] += running[t - offset];
    if (t == 31) running[0] = -1;
    while (running[0] != -1) {}
    out[t] = t ? running[t] : sums[0];
}

__device__ bool is_turn(int* turn, int mine) { return atomicAdd(turn, 0) == mine; }
__global__ void relay(int* turn, int* order) {
    int mine = blockIdx.x * blockDim.x + blockDim.x - 1 - threadIdx.x;
    while (!is_turn(turn, mine)) {}
    order[mine] = threadIdx.x;
    __threadfence();
    atomicAdd(turn, 1);
}

__global__ void stacks(size_t* out, bool wait) {
    volatile int local = 0;
    if (wait) __syncthreads();
    out[threadIdx.x] = size_t(&local);
}

__global__ void rendezvous(int* arrived, int* met) {
    atomicAdd(arrived, 1);
    for (long long start = clock64(); clock64() - start < 30000000000 && !met[blockIdx.x];)
        met[blockIdx.x] = atomicAdd(arrived, 0) == gridDim.x;
}
"""
KERNELS = "places reverse<char> reverse<double> declarators votes shuffles masks atomics in_step relay"


@pytest.fixture(scope="module")
def module():
    return load(SOURCE, *KERNELS.split(), "stacks", "rendezvous")


@pytest.mark.parametrize("wait", [False, True])
def test_every_thread_of_every_block_runs_once_in_its_place(module, wait):
    grid, block = (7, 9, 11), (5, 3, 4)
    threads, blocks = np.full((2, 7 * 9 * 11, 60, 3), -1, np.int32)
    launch(module, "places", grid, block, threads, blocks, np.bool_(wait))
    assert (threads == [place[::-1] for place in np.ndindex(block[::-1])]).all()
    assert (blocks == [[place[::-1]] for place in np.ndindex(grid[::-1])]).all()


@pytest.mark.parametrize(("kernel", "dtype"), [("reverse<char>", np.int8), ("reverse<double>", np.float64)])
@pytest.mark.parametrize("threads", [1, 33, 1024])
def test_dynamic_shared_memory_in_templates(module, kernel, dtype, threads):
    data = np.random.default_rng(0).integers(100, size=(40, threads)).astype(dtype)
    expected = data[:, ::-1].copy()
    launch(module, kernel, 40, threads, data, shared=data[0].nbytes)
    assert (data == expected).all()


def test_every_way_to_declare_shared_memory(module):
    out = np.zeros(10, np.int32)
    launch(module, "declarators", 1, 10, out, shared=8)
    assert out.tolist() == [1, 2, 3, 4, 5, 6, 7, 0, 32, 2]


def test_barriers_count_only_threads_that_have_not_exited(module):
    out = np.zeros(4, np.int32)
    launch(module, "votes", 1, 100, out)
    assert out.tolist() == [30, 1, 0, 1]


def test_shuffles_keep_to_their_segments(module):
    out = np.zeros((64, 5))
    launch(module, "shuffles", 1, (8, 8), out)
    rank = np.arange(64)
    sources = [
        rank // 8 * 8 + 3,
        np.where(rank % 16 >= 3, rank - 3, rank),
        np.where(rank % 16 < 13, rank + 3, rank),
        rank ^ 5,
        rank & ~8,
    ]
    assert (sources == out.T - 0.5).all()


def test_warp_operations_with_masks(module):
    out = np.zeros((64, 6), np.uint32)
    launch(module, "masks", 1, 64, out)
    everyone = 2**32 - 1
    expected = [
        [
            256 if lane % 2 else 2**32 - 30,
            7,
            255 << lane // 8 * 8,
            everyone,
            15 << 28 if lane >= 28 else 0,
            everyone,
        ]
        for lane in range(32)
    ]
    assert out.tolist() == expected * 2


def test_atomics_lose_nothing_across_cores(module):
    count = 1001 * 256
    whole, wrapped = np.zeros(8, np.int32), np.zeros(2, np.uint32)
    real, wide, big = np.zeros(1, np.float32), np.zeros(1), np.zeros(1, np.uint64)
    launch(module, "atomics", 1001, 256, whole, wrapped, real, wide, big)
    assert whole.tolist() == [2 * count, -count, count - 1, 1 - count, 2**20 - 1, 9, count, 3 * count]
    assert wrapped.tolist() == [count % 1000, -count % 1000]
    assert (real[0], wide[0], big[0]) == (count, count / 2, count << 33)


def test_a_warp_moves_in_step_through_volatile_stores(module):
    out = np.zeros(32, np.int32)
    launch(module, "in_step", 1, 32, out)
    assert out.tolist() == [496, *np.arange(32).cumsum()[1:]]


def test_a_thread_may_spin_for_a_later_thread_or_an_earlier_block(module):
    turn, order = np.zeros(1, np.int32), np.zeros((6, 40), np.int32)
    launch(module, "relay", 6, 40, turn, order)
    assert (order == np.arange(40)[::-1]).all()


@pytest.mark.parametrize(("wait", "stacks"), [(False, 1), (True, 64)])
def test_only_threads_that_wait_get_a_stack_of_their_own(module, wait, stacks):
    addresses = np.zeros(64, np.uintp)
    launch(module, "stacks", 1, 64, addresses, np.bool_(wait))
    assert len(set(addresses)) == stacks


def test_every_core_runs_a_block_at_once(module):
    met = np.zeros(len(os.sched_getaffinity(0)), np.int32)
    launch(module, "rendezvous", len(met), 1, np.zeros(1, np.int32), met)
    assert met.all()

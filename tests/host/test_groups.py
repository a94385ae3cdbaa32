"""Cooperative groups."""

import numpy as np
import pytest

from tests.host.support import launch, load

SOURCE = """
#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
namespace cg = cooperative_groups;

template <int Size> __global__ void tiles(int* out) {
    auto tile = cg::tiled_partition<Size>(cg::this_thread_block());
    int rank = cg::this_grid().thread_rank();
    out += 7 * rank;
    out[0] = cg::reduce(tile, rank, cg::plus<int>());
    out[1] = cg::reduce(tile, rank, cg::greater<int>());
    out[2] = cg::inclusive_scan(tile, rank);
    out[3] = cg::exclusive_scan(tile, rank);
    out[4] = tile.shfl(rank, 1);
    out[5] = tile.any(rank == 3);
    out[6] = tile.meta_group_rank() * 1000 + tile.meta_group_size();
}

__global__ void coalesced(int* out) {
    if (threadIdx.x % 3) return;
    cg::coalesced_group active = cg::coalesced_threads();
    out += threadIdx.x / 3 * 5;
    out[0] = active.thread_rank();
    out[1] = active.shfl_down(make_int3(0, 0, threadIdx.x), 1).z;
    out[2] = active.ballot(threadIdx.x == 6);
    auto parity = cg::labeled_partition(active, threadIdx.x % 2);
    out[3] = cg::reduce(parity, (int)threadIdx.x, [](int a, int b) { return a + b; });
    out[4] = cg::tiled_partition(active, 4).size();
}

__device__ int total(cg::thread_group group, int* sums, int value) {
    int rank = group.thread_rank();
    for (int offset = group.size() / 2; offset; offset /= 2) {
        sums[rank] = value;
        group.sync();
        if (rank < offset) value += sums[rank + offset];
        cg::sync(group);
    }
    return value;
}

__global__ void any_group(const int* values, int* out) {
    __shared__ int staged[64], sums[64];
    cg::thread_block block = cg::this_thread_block();
    cg::memcpy_async(block, staged, values, sizeof staged);
    cg::wait(block);
    int rank = block.thread_rank();
    int whole = total(block, sums, staged[rank]);
    int part = total(cg::tiled_partition(block, 16), sums + rank / 16 * 16, staged[rank]);
    if (rank % 16 == 0) out[rank / 16] = part;
    if (rank == 0) out[4] = whole;
}
"""


@pytest.fixture(scope="module")
def module():
    return load(SOURCE, "tiles<4>", "tiles<32>", "tiles<128>", "coalesced", "any_group")


@pytest.mark.parametrize("size", [4, 32, 128])
def test_tiles(module, size):
    out = np.zeros((512 // size, size, 7), np.int32)
    launch(module, f"tiles<{size}>", 2, 256, out)
    rank = np.arange(512).reshape(-1, size)
    expected = np.broadcast_arrays(
        rank.sum(1, keepdims=True),
        rank[:, -1:],
        rank.cumsum(1),
        rank.cumsum(1) - rank,
        rank[:, 1:2],
        rank < size,
        rank % 256 // size * 1000 + 256 // size,
    )
    np.testing.assert_array_equal(out, np.stack(expected, -1))


def test_coalesced_groups(module):
    out = np.zeros((11, 5), np.int32)
    launch(module, "coalesced", 1, 32, out)
    expected = [[rank, min(3 * rank + 3, 30), 4, 75 if rank % 2 else 90, 4 - rank // 8] for rank in range(11)]
    assert out.tolist() == expected


def test_one_function_takes_a_block_or_a_tile(module):
    values, out = np.arange(64, dtype=np.int32), np.zeros(5, np.int32)
    launch(module, "any_group", 1, 64, values, out)
    assert out.tolist() == [*values.reshape(4, 16).sum(1), values.sum()]

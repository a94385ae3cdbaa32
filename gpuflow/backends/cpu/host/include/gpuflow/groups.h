// The kinds of cooperative group. The three that fit in a block differ only in how their threads meet.
#pragma once

namespace cooperative_groups {

class thread_group {
  public:
    unsigned size() const { return count; }
    unsigned num_threads() const { return count; }
    unsigned thread_rank() const { return rank; }

    GPUFLOW_INLINE void sync() const {
        if (kind == whole_block)
            __syncthreads();
        else if (kind == whole_grid)
            gpuflow::host::block->fail("the CPU back end cannot run grid-wide synchronisation");
        else
            meet(0);
    }

    // The rest is for these headers.
    enum Kind { some_lanes, some_warps, whole_block, whole_grid };
    Kind kind;
    unsigned count, rank, lanes = 0, meta_rank = 0, meta_size = 1;

    gpuflow::host::Meeting meet(uint64_t value) const {
        gpuflow::host::Block& block = *gpuflow::host::block;
        return kind == some_lanes ? block.meet_lanes(lanes, value) : block.meet_warps(count, value);
    }

    // Where a member's value is in a meeting.
    unsigned seat(unsigned member) const {
        if (kind != some_lanes) return member;
        const unsigned first = __builtin_ctz(lanes), run = lanes >> first;
        return run & (run + 1) ? __fns(lanes, 0, member + 1) : first + member;
    }

    bool attends(const gpuflow::host::Meeting& meeting, unsigned seat) const {
        return kind != some_lanes || (meeting.lanes >> seat & 1);
    }

    static thread_group of_lanes(unsigned lanes, unsigned meta_rank = 0, unsigned meta_size = 1) {
        const unsigned below = lanes & ((1u << gpuflow::host::lane()) - 1);
        return {some_lanes, unsigned(__popc(lanes)), unsigned(__popc(below)), lanes, meta_rank, meta_size};
    }

    thread_group tile(unsigned size) const {
        const unsigned number = rank / size, tiles = (count + size - 1) / size;
        if (size > warpSize) return {some_warps, size, rank % size, 0, number, tiles};
        if (kind != some_lanes)
            return of_lanes(~0u >> (warpSize - size) << (gpuflow::host::lane() & -size), number, tiles);
        unsigned mask = 0;
        for (unsigned member = number * size; member < min(number * size + size, count); ++member)
            mask |= 1u << seat(member);
        return of_lanes(mask, number, tiles);
    }
};

class thread_block : public thread_group {
  public:
    thread_block() : thread_group{whole_block, size(), thread_rank()} {}
    static void sync() { __syncthreads(); }
    static unsigned size() { return gpuflow::host::block->threads; }
    static unsigned num_threads() { return size(); }
    static unsigned thread_rank() { return gpuflow::host::block->rank; }
    static dim3 group_index() { return blockIdx; }
    static dim3 thread_index() { return threadIdx; }
    static dim3 group_dim() { return blockDim; }
    static dim3 dim_threads() { return blockDim; }

    // Nothing between the two may touch what other threads wrote, so all the waiting can be in the second.
    struct arrival_token {};
    static arrival_token barrier_arrive() { return {}; }
    static void barrier_wait(arrival_token&&) { sync(); }
};

class grid_group : public thread_group {
  public:
    grid_group() : thread_group{whole_grid, unsigned(size()), unsigned(thread_rank())} {}
    static GPUFLOW_INLINE void sync() { gpuflow::host::grid_sync(); }
    static bool is_valid() { return false; }
    static unsigned long long num_blocks() { return 1ULL * gridDim.x * gridDim.y * gridDim.z; }
    static unsigned long long block_rank() {
        return (1ULL * blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    }
    static unsigned long long size() { return num_blocks() * thread_block::size(); }
    static unsigned long long num_threads() { return size(); }
    static unsigned long long thread_rank() {
        return block_rank() * thread_block::size() + thread_block::thread_rank();
    }
    static dim3 block_index() { return blockIdx; }
    static dim3 group_dim() { return gridDim; }
    static dim3 dim_blocks() { return gridDim; }
    static dim3 dim_threads() {
        return {gridDim.x * blockDim.x, gridDim.y * blockDim.y, gridDim.z * blockDim.z};
    }

    static dim3 thread_index() {
        return {blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y,
                blockIdx.z * blockDim.z + threadIdx.z};
    }

    struct arrival_token {};
    static arrival_token barrier_arrive() { return {}; }
    static GPUFLOW_INLINE void barrier_wait(arrival_token&&) { sync(); }
};

// What tiles and coalesced groups have in common.
class collective_group : public thread_group {
  public:
    explicit collective_group(const thread_group& group) : thread_group(group) {}
    unsigned meta_group_rank() const { return meta_rank; }
    unsigned meta_group_size() const { return meta_size; }

    template <class T> T shfl(T value, unsigned source) const {
        const unsigned from = seat(source % count);
        char* bytes = reinterpret_cast<char*>(&value);
        for (size_t done = 0; done < sizeof value; done += 8) {
            const size_t part = min(sizeof value - done, size_t(8));
            uint64_t word = 0;
            memcpy(&word, bytes + done, part);
            const auto meeting = meet(word);
            if (attends(meeting, from)) memcpy(bytes + done, &meeting.values[from], part);
        }
        return value;
    }

    template <class T> T shfl_up(T value, unsigned delta) const {
        return shfl(value, rank >= delta ? rank - delta : rank);
    }
    template <class T> T shfl_down(T value, unsigned delta) const {
        return shfl(value, delta < count - rank ? rank + delta : rank);
    }
    template <class T> T shfl_xor(T value, unsigned flipped) const {
        return shfl(value, (rank ^ flipped) < count ? rank ^ flipped : rank);
    }

    int any(int vote) const {
        if (kind == some_lanes) return __any_sync(lanes, vote);
        const auto meeting = meet(vote != 0);
        for (unsigned member = 0; member < count; ++member)
            if (meeting.values[member]) return true;
        return false;
    }

    int all(int vote) const { return !any(!vote); }
    unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes, vote)); }
    template <class T> unsigned match_any(T value) const { return by_rank(__match_any_sync(lanes, value)); }
    template <class T> unsigned match_all(T value, int& equal) const {
        return by_rank(__match_all_sync(lanes, value, &equal));
    }

  private:
    unsigned by_rank(unsigned mask) const {
        unsigned result = 0;
        for (unsigned member = 0; member < count; ++member) result |= (mask >> seat(member) & 1) << member;
        return result;
    }
};

class coalesced_group : public collective_group {
  public:
    using collective_group::collective_group;
};

template <unsigned Size, class Parent = void> class thread_block_tile : public thread_block_tile<Size> {
  public:
    using thread_block_tile<Size>::thread_block_tile;
};

template <unsigned Size> class thread_block_tile<Size, void> : public collective_group {
  public:
    using collective_group::collective_group;
    static constexpr unsigned size() { return Size; }
    static constexpr unsigned num_threads() { return Size; }
    static unsigned thread_rank() { return thread_block::thread_rank() % Size; }
};

}  // namespace cooperative_groups

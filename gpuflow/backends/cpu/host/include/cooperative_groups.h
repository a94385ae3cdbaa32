// Making groups, and the operations that a group does together.
#pragma once

#include "gpuflow/groups.h"

#define _COOPERATIVE_GROUPS_H_

namespace gpuflow::host {

// The first member calls work with every member's variable, in order of rank, while the others wait.
template <class T, class Work>
T together(const cooperative_groups::collective_group& group, T value, Work work) {
    const Meeting meeting = group.meet(reinterpret_cast<uintptr_t>(&value));
    if (group.rank == 0) {
        T* members[most_threads];
        unsigned count = 0;
        for (unsigned member = 0; member < group.count; ++member)
            if (const unsigned seat = group.seat(member);
                group.attends(meeting, seat) && meeting.values[seat])
                members[count++] = reinterpret_cast<T*>(meeting.values[seat]);
        work(members, count);
    }
    group.sync();
    return value;
}

template <class Atomic, class T> auto store_in(Atomic& target, T value) -> decltype(target.store(value)) {
    target.store(value);
}
template <class T> void store_in(T* target, Given<T> value) { *target = value; }

template <class T> constexpr size_t copied_size = sizeof(T);
template <> inline constexpr size_t copied_size<void> = 1;

}  // namespace gpuflow::host

namespace cooperative_groups {

template <unsigned MostThreads = 1024> struct block_tile_memory {};

inline thread_block this_thread_block() { return {}; }
template <unsigned Threads> thread_block this_thread_block(block_tile_memory<Threads>&) { return {}; }
inline grid_group this_grid() { return {}; }
inline thread_block_tile<1> this_thread() { return thread_block_tile<1>(thread_block().tile(1)); }

GPUFLOW_INLINE coalesced_group coalesced_threads(unsigned line = __builtin_LINE()) {
    return coalesced_group(thread_group::of_lanes(__activemask(line)));
}

template <unsigned Size, class Parent> thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
    return thread_block_tile<Size, Parent>(parent.tile(Size));
}

inline thread_group tiled_partition(const thread_group& parent, unsigned size) { return parent.tile(size); }
inline coalesced_group tiled_partition(const coalesced_group& parent, unsigned size) {
    return coalesced_group(parent.tile(size));
}

template <class Label> coalesced_group labeled_partition(const collective_group& parent, Label label) {
    const unsigned lanes = __match_any_sync(parent.lanes, label), first = __builtin_ctz(lanes);
    const unsigned leaders = __ballot_sync(parent.lanes, gpuflow::host::lane() == first);
    return coalesced_group(
        thread_group::of_lanes(lanes, __popc(leaders & ((1u << first) - 1)), __popc(leaders)));
}

inline coalesced_group binary_partition(const collective_group& parent, bool vote) {
    const unsigned lanes = __match_any_sync(parent.lanes, vote);
    const bool undivided = lanes == parent.lanes;
    return coalesced_group(thread_group::of_lanes(lanes, undivided ? 0 : vote, undivided ? 1 : 2));
}

template <class Group> GPUFLOW_INLINE void sync(const Group& group) { group.sync(); }
template <class Group> GPUFLOW_INLINE void synchronize(const Group& group) { group.sync(); }
template <class Group> auto thread_rank(const Group& group) { return group.thread_rank(); }
template <class Group> auto group_size(const Group& group) { return group.size(); }

// Unlike the standard library's, less and greater give the value itself.
#define GPUFLOW_COMBINER(name, result) \
    template <class T> struct name { \
        T operator()(T a, T b) const { return result; } \
    };
GPUFLOW_COMBINER(plus, a + b)
GPUFLOW_COMBINER(less, b < a ? b : a)
GPUFLOW_COMBINER(greater, a < b ? b : a)
GPUFLOW_COMBINER(bit_and, a& b)
GPUFLOW_COMBINER(bit_or, a | b)
GPUFLOW_COMBINER(bit_xor, a ^ b)

// In the order of a tree of shuffles, so that floats round as they do on the device.
template <class T, class Combine> auto reduce(const collective_group& group, T value, Combine combine) {
    using Result = decltype(combine(value, value));
    return gpuflow::host::together<Result>(group, value, [&](Result** members, unsigned count) {
        for (unsigned offset = 1u << (31 - __clz(count)); offset; offset /= 2)
            for (unsigned low = 0; low < offset && low + offset < count; ++low)
                *members[low] = combine(*members[low], *members[low + offset]);
        for (unsigned member = 1; member < count; ++member) *members[member] = *members[0];
    });
}

template <class T, class Combine = plus<T>>
auto inclusive_scan(const collective_group& group, T value, Combine combine = {}) {
    using Result = decltype(combine(value, value));
    return gpuflow::host::together<Result>(group, value, [&](Result** members, unsigned count) {
        for (unsigned offset = 1; offset < count; offset *= 2)
            for (unsigned high = count - 1; high >= offset; --high)
                *members[high] = combine(*members[high - offset], *members[high]);
    });
}

template <class T, class Combine = plus<T>>
auto exclusive_scan(const collective_group& group, T value, Combine combine = {}) {
    const auto before = group.shfl_up(cooperative_groups::inclusive_scan(group, value, combine), 1);
    return group.rank ? before : decltype(before){};
}

template <class Target, class T, class Combine>
void reduce_update_async(const collective_group& group, Target&& target, T value, Combine combine) {
    const auto total = cooperative_groups::reduce(group, value, combine);
    if (group.rank) return;
    for (auto seen = target.load(); !target.compare_exchange_weak(seen, combine(seen, total));) {
    }
}

template <class Target, class T, class Combine>
void reduce_store_async(const collective_group& group, Target&& target, T value, Combine combine) {
    const auto total = cooperative_groups::reduce(group, value, combine);
    if (group.rank == 0) gpuflow::host::store_in(target, total);
}

template <class Group, class Function, class... Arguments>
void invoke_one(const Group& group, Function&& function, Arguments&&... arguments) {
    if (group.thread_rank() == 0) function(static_cast<Arguments&&>(arguments)...);
}

template <class Function, class... Arguments>
auto invoke_one_broadcast(const collective_group& group, Function&& function, Arguments&&... arguments) {
    decltype(function(static_cast<Arguments&&>(arguments)...)) result{};
    if (group.rank == 0) result = function(static_cast<Arguments&&>(arguments)...);
    return group.shfl(result, 0);
}

// The copy is made at once; waiting for it is only meeting the thread that made it.
template <class Group> void memcpy_async(const Group& group, void* to, const void* from, size_t bytes) {
    if (group.thread_rank() == group.size() - 1) memcpy(to, from, bytes);
}

template <class Group, class T>
void memcpy_async(const Group& group, T* to, size_t room, const T* from, size_t count) {
    cooperative_groups::memcpy_async(group, to, from, min(room, count) * gpuflow::host::copied_size<T>);
}

template <class Group> void wait(const Group& group) { group.sync(); }
template <unsigned Stages, class Group> void wait_prior(const Group& group) { group.sync(); }

}  // namespace cooperative_groups

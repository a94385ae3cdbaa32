// Shuffles, votes, matches and reductions, all made of one meeting of a warp's lanes.
#pragma once

namespace gpuflow::host {

inline unsigned lane() { return block->rank % warp_lanes; }

template <class T> Meeting meet(unsigned mask, const T& value) {
    static_assert(sizeof(T) <= sizeof(uint64_t));
    uint64_t word = 0;
    __builtin_memcpy(&word, &value, sizeof value);
    return block->meet_lanes(mask, word);
}

// What an absent lane gives is undefined. Hopper gives 0, and reductions in NVIDIA's own samples count on that.
template <class T> T shuffle(unsigned mask, T value, unsigned source) {
    const Meeting meeting = meet(mask, value);
    const uint64_t word = meeting.lanes >> source & 1 ? meeting.values[source] : 0;
    __builtin_memcpy(static_cast<void*>(&value), &word, sizeof value);
    return value;
}

inline unsigned lanes_with(const Meeting& meeting, uint64_t word) {
    unsigned found = 0;
    for (unsigned other = 0; other < warp_lanes; ++other)
        found |= unsigned(meeting.values[other] == word) << other;
    return found & meeting.lanes;
}

template <class T, class Combine> T reduce_lanes(unsigned mask, T value, Combine combine) {
    const Meeting meeting = meet(mask, value);
    for (unsigned rest = meeting.lanes & ~(1u << lane()); rest; rest &= rest - 1)
        value = combine(value, T(meeting.values[__builtin_ctz(rest)]));
    return value;
}

// CUDA has overloads rather than templates, so small integers are promoted and wrappers converted.
template <class T, If<is_number<T>> = 0> auto shuffled(T value) -> decltype(+value);
template <class T, If<!is_number<T>> = 0> T shuffled(T value);
template <class T> using Shuffled = decltype(shuffled(*static_cast<T*>(nullptr)));

}  // namespace gpuflow::host

inline void __syncwarp(unsigned mask = ~0u) { gpuflow::host::block->meet_lanes(mask, 0); }

GPUFLOW_INLINE unsigned __activemask(unsigned line = __builtin_LINE()) {
    return gpuflow::host::block->converge(line, true);
}

template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = warpSize) {
    using namespace gpuflow::host;
    return shuffle<Shuffled<T>>(mask, value, ((lane() & -width) | (source & (width - 1))) % warp_lanes);
}

template <class T> auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    using namespace gpuflow::host;
    delta %= warp_lanes;
    return shuffle<Shuffled<T>>(mask, value, (lane() & (width - 1)) >= delta ? lane() - delta : lane());
}

template <class T> auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = warpSize) {
    using namespace gpuflow::host;
    const unsigned source = lane() + delta % warp_lanes;
    return shuffle<Shuffled<T>>(mask, value, source <= (lane() | (width - 1)) % warp_lanes ? source : lane());
}

template <class T> auto __shfl_xor_sync(unsigned mask, T value, int flipped, int width = warpSize) {
    using namespace gpuflow::host;
    const unsigned source = (lane() ^ flipped) % warp_lanes;
    return shuffle<Shuffled<T>>(mask, value, source <= (lane() | (width - 1)) ? source : lane());
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
    return gpuflow::host::lanes_with(gpuflow::host::block->meet_lanes(mask, vote != 0), 1);
}

inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

template <class T> unsigned __match_any_sync(unsigned mask, T value) {
    const auto meeting = gpuflow::host::meet(mask, value);
    return gpuflow::host::lanes_with(meeting, meeting.values[gpuflow::host::lane()]);
}

template <class T> unsigned __match_all_sync(unsigned mask, T value, int* all_equal) {
    const auto meeting = gpuflow::host::meet(mask, value);
    *all_equal = gpuflow::host::lanes_with(meeting, meeting.values[gpuflow::host::lane()]) == meeting.lanes;
    return *all_equal ? mask : 0;
}

inline int __uni_sync(unsigned mask, int vote) {
    int all_equal;
    __match_all_sync(mask, vote != 0, &all_equal);
    return all_equal;
}

#define GPUFLOW_WARP_REDUCE(name, T, result) \
    inline T __reduce_##name##_sync(unsigned mask, T value) { \
        return gpuflow::host::reduce_lanes(mask, value, [](T a, T b) { return result; }); \
    }

GPUFLOW_WARP_REDUCE(add, int, a + b)
GPUFLOW_WARP_REDUCE(min, int, a < b ? a : b)
GPUFLOW_WARP_REDUCE(max, int, a > b ? a : b)
GPUFLOW_WARP_REDUCE(add, unsigned, a + b)
GPUFLOW_WARP_REDUCE(min, unsigned, a < b ? a : b)
GPUFLOW_WARP_REDUCE(max, unsigned, a > b ? a : b)
GPUFLOW_WARP_REDUCE(and, unsigned, a& b)
GPUFLOW_WARP_REDUCE(or, unsigned, a | b)
GPUFLOW_WARP_REDUCE(xor, unsigned, a ^ b)

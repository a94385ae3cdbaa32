// Atomics. They are templates so that a source's own overloads, for types that CUDA lacks, take precedence.
#pragma once

namespace gpuflow::host {

template <class T, class Change> T update(T* address, Change change) {
    T seen, wanted;
    __atomic_load(address, &seen, __ATOMIC_RELAXED);
    do wanted = change(seen);
    while (!__atomic_compare_exchange(address, &seen, &wanted, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED));
    return seen;
}

template <class T> T atomic_add(T* address, T value) {
    if constexpr (is_integer<T>)
        return __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST);
    else
        return update(address, [value](T seen) { return T(seen + value); });
}

// Vectors are atomic lane by lane, as on the device.
inline float2 atomic_add(float2* sum, float2 value) {
    return {atomic_add(&sum->x, value.x), atomic_add(&sum->y, value.y)};
}

inline float4 atomic_add(float4* sum, float4 value) {
    return {atomic_add(&sum->x, value.x), atomic_add(&sum->y, value.y), atomic_add(&sum->z, value.z),
            atomic_add(&sum->w, value.w)};
}

// Sixteen-byte atomics would need libatomic, so they take a lock.
template <class T> T compare_and_swap(T* address, T expected, T wanted) {
    if constexpr (sizeof(T) <= 8) {
        __atomic_compare_exchange(address, &expected, &wanted, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
        return expected;
    } else {
        static bool locked;
        // Any fault should come before the lock is taken.
        __atomic_fetch_or(reinterpret_cast<char*>(address), 0, __ATOMIC_RELAXED);
        while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) {
        }
        const T seen = *address;
        if (!__builtin_memcmp(&seen, &expected, sizeof(T))) *address = wanted;
        __atomic_clear(&locked, __ATOMIC_RELEASE);
        return seen;
    }
}

template <class T> T exchange(T* address, T wanted) {
    for (T expected = *address;;) {
        const T seen = compare_and_swap(address, expected, wanted);
        if (!__builtin_memcmp(&seen, &expected, sizeof(T))) return seen;
        expected = seen;
    }
}

}  // namespace gpuflow::host

#define GPUFLOW_ATOMIC(name, result) \
    template <class T> T name(T* address, gpuflow::host::Given<T> value) { return result; }
#define GPUFLOW_ATOMIC_UPDATE(name, wanted) \
    GPUFLOW_ATOMIC(name, gpuflow::host::update(address, [value](T seen) { return wanted; }))

#define GPUFLOW_ATOMICS(scope) \
    GPUFLOW_ATOMIC(atomicAdd##scope, gpuflow::host::atomic_add(address, value)) \
    GPUFLOW_ATOMIC(atomicExch##scope, gpuflow::host::exchange(address, value)) \
    GPUFLOW_ATOMIC(atomicSub##scope, __atomic_fetch_sub(address, value, __ATOMIC_SEQ_CST)) \
    GPUFLOW_ATOMIC(atomicAnd##scope, __atomic_fetch_and(address, value, __ATOMIC_SEQ_CST)) \
    GPUFLOW_ATOMIC(atomicOr##scope, __atomic_fetch_or(address, value, __ATOMIC_SEQ_CST)) \
    GPUFLOW_ATOMIC(atomicXor##scope, __atomic_fetch_xor(address, value, __ATOMIC_SEQ_CST)) \
    GPUFLOW_ATOMIC_UPDATE(atomicMin##scope, value < seen ? value : seen) \
    GPUFLOW_ATOMIC_UPDATE(atomicMax##scope, value > seen ? value : seen) \
    GPUFLOW_ATOMIC_UPDATE(atomicInc##scope, seen >= value ? 0 : seen + 1) \
    GPUFLOW_ATOMIC_UPDATE(atomicDec##scope, seen == 0 || seen > value ? value : seen - 1) \
    template <class T> \
    T atomicCAS##scope(T* address, gpuflow::host::Given<T> expected, gpuflow::host::Given<T> value) { \
        return gpuflow::host::compare_and_swap(address, expected, value); \
    }

GPUFLOW_ATOMICS()
GPUFLOW_ATOMICS(_block)
GPUFLOW_ATOMICS(_system)

// A thread's place in the launch, its block's barriers and shared memory, and how it prints and fails.
#pragma once

static __thread uint3 threadIdx, blockIdx;
static __thread dim3 blockDim{0, 0, 0}, gridDim{0, 0, 0};
constexpr int warpSize = gpuflow::host::warp_lanes;

namespace gpuflow::host {

static __thread Block* block;

// A core runs one block at a time, so rewrite.py makes each __shared__ variable a thread_local reference,
// bound to one of these two. The memory is fenced, and far from the heap that a stray index would otherwise
// damage.
struct DynamicShared {
    template <class T> operator T&() const { return *static_cast<T*>(block->dynamic_shared); }
};

struct StaticShared {
    template <class T> operator T&() const { return *static_cast<T*>(take(sizeof(T))); }

    __attribute__((noinline)) static void* take(size_t bytes) {
        constexpr size_t arena_bytes = 256 << 10, alignment = 1024;
        static __thread char* next;
        static __thread size_t left;
        bytes = (bytes + alignment - 1) / alignment * alignment;
        if (bytes > left) {
            left = bytes > arena_bytes ? bytes : arena_bytes;
            // A GPU forgives reading a little before an array.
            next = block->reserve_shared(left + alignment) + alignment;
        }
        left -= bytes;
        return (next += bytes) - bytes;
    }
};

// Goes in the condition of a loop that may be waiting for another thread, which must get its turn.
inline void spin() {
    static __thread unsigned rank, passes;
    passes = rank == block->rank ? passes + 1 : 1;
    rank = block->rank;
    if (passes % 256 == 0) block->yield();
}

// A struct need not be copyable while it is volatile.
template <class T> T copy_of(const volatile T& value) { return const_cast<const T&>(value); }
template <class T> constexpr bool is_struct = __is_class(T) || __is_union(T);

// A store to volatile memory. The lanes of a warp meet before it, having read their operands, and after it.
template <class T> struct StoreInStep {
    unsigned place;
    volatile T& target;

#define GPUFLOW_IN_STEP(op)                    \
    {                                          \
        auto held = copy_of(value);            \
        block->converge(2 * place, false);     \
        target op held;                        \
        block->converge(2 * place + 1, false); \
        return target;                         \
    }
    // A scalar's value is converted at the call, where 0 can still be a null pointer.
    template <class U = T> volatile T& operator=(If<!is_struct<U>, T> value) GPUFLOW_IN_STEP(=)
    template <class U = T, If<is_struct<T>, U>* = nullptr>
    volatile T& operator=(const U& value) GPUFLOW_IN_STEP(=)
#define GPUFLOW_UPDATE(op) template <class U> volatile T& operator op(const U& value) GPUFLOW_IN_STEP(op)
    GPUFLOW_UPDATE(+=) GPUFLOW_UPDATE(-=) GPUFLOW_UPDATE(*=) GPUFLOW_UPDATE(/=) GPUFLOW_UPDATE(%=)
    GPUFLOW_UPDATE(&=) GPUFLOW_UPDATE(|=) GPUFLOW_UPDATE(^=) GPUFLOW_UPDATE(<<=) GPUFLOW_UPDATE(>>=)
#undef GPUFLOW_UPDATE
#undef GPUFLOW_IN_STEP
};

// lockstep.py puts this around the target of each store.
template <class Target> struct InStep {
    static GPUFLOW_INLINE Target&& wrap(unsigned, Target&& target) { return static_cast<Target&&>(target); }
};
template <class T> struct InStep<volatile T&> {
    static StoreInStep<T> wrap(unsigned place, volatile T& target) { return {place, target}; }
};
template <class Target> GPUFLOW_INLINE decltype(auto) in_step(unsigned place, Target&& target) {
    return InStep<Target>::wrap(place, static_cast<Target&&>(target));
}

}  // namespace gpuflow::host

inline void __syncthreads() { gpuflow::host::block->barrier(false); }
inline int __syncthreads_count(int vote) { return gpuflow::host::block->barrier(vote).yes; }
inline int __syncthreads_or(int vote) { return __syncthreads_count(vote) != 0; }
inline int __syncthreads_and(int vote) { return __syncthreads_count(!vote) == 0; }

inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) { gpuflow::host::block->yield(); }

inline long long clock64() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

[[noreturn]] inline void __trap() {
    gpuflow::host::block->fail("__trap() was called");
    __builtin_unreachable();
}

[[noreturn]] inline void __brkpt() { __trap(); }

#ifndef __clang__
inline void __builtin_assume(bool) {}
#endif

// Cache hints mean nothing here, but for the two that promise to see other threads' writes.
template <class T> T __ldg(const T* address) { return *address; }
template <class T> T __ldca(const T* address) { return *address; }
template <class T> T __ldcs(const T* address) { return *address; }
template <class T> T __ldlu(const T* address) { return *address; }
template <class T> T __ldcg(const T* address) { return __threadfence_block(), *address; }
template <class T> T __ldcv(const T* address) { return __ldcg(address); }
template <class T> void __stwb(T* address, gpuflow::host::Given<T> value) { *address = value; }
template <class T> void __stcg(T* address, gpuflow::host::Given<T> value) { *address = value; }
template <class T> void __stcs(T* address, gpuflow::host::Given<T> value) { *address = value; }
template <class T> void __stwt(T* address, gpuflow::host::Given<T> value) { *address = value; }

// The linker sends the module's calls of these C library functions here.
extern "C" {

int __wrap_printf(const char* format, ...) {
    va_list values;
    va_start(values, format);
    const int length = gpuflow::host::block->print(format, values);
    va_end(values);
    return length;
}

void __wrap___assert_fail(const char* condition, const char* file, unsigned line, const char*) {
    gpuflow::host::block->fail("assert(%s) failed at %s:%u", condition, file, line);
}

void __wrap_abort() { gpuflow::host::block->fail("abort() was called"); }

long __wrap_clock() { return clock64(); }
}

// All that a compiled module and the runtime know of each other.
#pragma once

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

namespace gpuflow::host {

constexpr unsigned warp_lanes = 32;
constexpr unsigned most_threads = 1024;

struct Index {
    unsigned x, y, z;
};

// What the threads of a warp operation brought to it. Valid until the reader next waits.
struct Meeting {
    const uint64_t* values;  // by lane; for a tile of several warps, by rank, and 0 for the absent
    unsigned lanes;
};

struct Votes {
    unsigned yes, voters;
};

// The block that one core is running. The runtime implements it; all but the last three calls suspend the
// thread.
struct Block {
    Index index, size, grid;
    unsigned threads;
    // Threads below this rank have been started by some fiber.
    unsigned started;
    // The running thread's rank, and the module's threadIdx, which the runtime restores after a wait.
    unsigned rank;
    Index* thread_index;
    const Index* thread_indexes;
    void* const* arguments;
    void* dynamic_shared;

    virtual Votes barrier(bool vote) = 0;
    virtual Meeting meet_lanes(unsigned mask, uint64_t value) = 0;
    virtual Meeting meet_warps(unsigned tile_threads, uint64_t value) = 0;
    // Waits for the warp's other lanes to stop, and gives those that stopped at the same place.
    virtual unsigned converge(unsigned line, bool same_call) = 0;
    virtual void yield() = 0;

    virtual int print(const char* format, va_list values) = 0;
    // Fenced memory for __shared__ variables, which lasts as long as the module.
    virtual char* reserve_shared(size_t bytes) = 0;
    virtual void fail(const char* format, ...) = 0;
};

struct KernelEntry {
    // Runs, one after another, the threads of the block that no fiber has started.
    void (*run_threads)(Block*);
    const size_t* parameter_sizes;
    size_t parameter_count;
};

struct Exports {
    const KernelEntry* kernels;
    const volatile void* const* variables;
    const char *code_begin, *code_end;
};

}  // namespace gpuflow::host

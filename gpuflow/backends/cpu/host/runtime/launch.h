// A loaded module, a prepared launch, and one run of that launch.
#pragma once

#include <pthread.h>

#include "fiber.h"

namespace gpuflow::host {

template <class T> T load(const T& place) { return __atomic_load_n(&place, __ATOMIC_ACQUIRE); }
template <class T> void store(T& place, T value) { __atomic_store_n(&place, value, __ATOMIC_RELEASE); }

struct SharedArena {
    Fenced memory;
    SharedArena* next;
};

struct Library {
    void* handle;
    const Exports* exports;
    SharedArena* arenas = nullptr;
    bool closed = false;
};

// Filled in and owned by Python: see native.py.
struct Launch {
    Library* library;
    void* const* arguments;
    unsigned kernel;
    Index grid, block;
    unsigned shared_bytes;
    // Whether the last run was long enough to be worth waking other cores for.
    bool lengthy;
};

enum Outcome : int { finished, failed, interrupted, closed };

constexpr size_t message_bytes = 1024;

struct Run {
    Launch& launch;
    uint64_t blocks;
    bool interruptible;
    uint64_t next_block = 0;
    uint64_t chunk = 1;
    int64_t start_time = 0;
    bool printed = false;
    // Guarded by the pool's lock.
    bool wants_help = false;
    int helpers = 0;
    int64_t deadline = 0;
    Run* next = nullptr;

    int outcome = finished;
    char* message = nullptr;

    bool stopping() const { return load(outcome) != finished; }

    // Only the first reason to stop counts.
    bool stop(Outcome reason) {
        int expected = finished;
        return __atomic_compare_exchange_n(&outcome, &expected, reason, false, __ATOMIC_ACQ_REL,
                                           __ATOMIC_ACQUIRE);
    }
};

}  // namespace gpuflow::host

// Runs blocks on one operating-system thread.
//
// One fiber runs thread after thread and block after block. Only when a thread has to wait does it keep that
// fiber, and another takes over the threads not yet started: a kernel that never waits never switches.
#pragma once

#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "launch.h"
#include "waits.h"

namespace gpuflow::host {

// The pool's side of a run.
void consider_help(Run& run);
void hasten_stop();

class Worker final : public Block {
  public:
    // A key, since a thread_local of a shared library may allocate when a signal handler reads it.
    static inline pthread_key_t key;
    static Worker* current() { return static_cast<Worker*>(pthread_getspecific(key)); }

    const pthread_t thread = pthread_self();
    Worker* next = nullptr;
    // Set while this thread may be in a kernel.
    Run* run = nullptr;

    bool set_up() {
        if (!signal_stack.map(128 << 10) || !shared.map((256 << 10) + 8 * canary_words)) return false;
        stack_t stack;
        sigaltstack(nullptr, &stack);
        if (stack.ss_flags & SS_DISABLE) {
            stack = {signal_stack.begin, 0, signal_stack.bytes};
            sigaltstack(&stack, nullptr);
        }
        return true;
    }

    ~Worker() {
        stack_t stack;
        sigaltstack(nullptr, &stack);
        if (stack.ss_sp == signal_stack.begin) {
            stack.ss_flags = SS_DISABLE;
            sigaltstack(&stack, nullptr);
        }
        signal_stack.unmap();
        shared.unmap();
    }

    // Runs blocks until none is left or the run stops.
    void work(Run& job) {
        adopt(job.launch);
        if (!sigsetjmp(escape, 0)) {
            store(run, &job);
            if (next_block()) home.switch_to(fresh_fiber());
        }
        store<Run*>(run, nullptr);
    }

    [[noreturn]] void abandon() { siglongjmp(escape, 1); }

    const char* fenced_memory_at(const char* address) const {
        if (running && running->stack.fences(address)) return "stack overflow";
        bool in_shared = shared.fences(address);
        for (SharedArena* arena = load(run->launch.library->arenas); arena; arena = arena->next)
            in_shared |= arena->memory.fences(address);
        return in_shared ? "shared memory access out of bounds" : nullptr;
    }

    Votes barrier(bool vote) override {
        wait(at_barrier, 0, vote);
        return waits.votes;
    }

    Meeting meet_lanes(unsigned mask, uint64_t value) override {
        wait(at_lanes, mask, value);
        return {waits.values + rank / warp_lanes * warp_lanes, waits.partners[rank]};
    }

    Meeting meet_warps(unsigned tile_threads, uint64_t value) override {
        wait(at_warps, tile_threads, value);
        return {waits.values + rank / tile_threads * tile_threads, waits.partners[rank]};
    }

    unsigned converge(unsigned line, bool same_call) override {
        const uint32_t call = same_call ? reinterpret_cast<uintptr_t>(__builtin_return_address(0)) : 0;
        wait(at_convergence, uint64_t(line) << 32 | call, 0);
        return waits.partners[rank];
    }

    void yield() override { wait(at_yield, 0, 0); }

    // Formats first, so that a bad pointer faults while no lock is held.
    int print(const char* format, va_list values) override {
        char text[16 << 10];
        const int length = vsnprintf(text, sizeof text, format, values);
        if (length > 0) fwrite(text, 1, size_t(length) < sizeof text ? length : sizeof text - 1, stdout);
        store(run->printed, true);
        return length;
    }

    char* reserve_shared(size_t bytes) override {
        Fenced memory;
        if (!memory.map(bytes)) fail("no memory for shared variables");
        SharedArena*& arenas = run->launch.library->arenas;
        auto* arena = new SharedArena{memory, load(arenas)};
        while (!__atomic_compare_exchange_n(&arenas, &arena->next, arena, true, __ATOMIC_ACQ_REL,
                                            __ATOMIC_ACQUIRE)) {
        }
        return memory.begin;
    }

    [[noreturn]] void fail(const char* format, ...) override {
        if (run->stop(failed)) {
            const Index at = rank == unknown_rank ? Index{} : indexes[rank];
            const char* place =
                rank == unknown_rank ? "block (%u, %u, %u): " : "block (%u, %u, %u), thread (%u, %u, %u): ";
            const int length =
                snprintf(run->message, message_bytes, place, index.x, index.y, index.z, at.x, at.y, at.z);
            va_list values;
            va_start(values, format);
            vsnprintf(run->message + length, message_bytes - length, format, values);
            va_end(values);
            hasten_stop();
        }
        abandon();
    }

  private:
    static constexpr unsigned unknown_rank = ~0u;
    // Lies just past the dynamic shared memory that the launch asked for.
    static constexpr int canary_words = 8;
    static constexpr uint64_t canary_value = 0xfff7a5c3ffc5a3e1;
    uint64_t* canary;

    sigjmp_buf escape;
    Fenced signal_stack, shared;
    void (*run_threads)(Block*);
    uint64_t block_number, chunk_end;
    Context home;
    Fiber* running;
    unsigned fibers_used, idle_count;
    Waits waits;
    Index indexes[most_threads];
    Fiber* fiber_of[most_threads];
    Fiber* idle[most_threads];
    Fiber fibers[most_threads];

    void adopt(const Launch& launch) {
        if (size.x != launch.block.x || size.y != launch.block.y || size.z != launch.block.z) {
            size = launch.block;
            threads = 0;
            for (unsigned z = 0; z < size.z; ++z)
                for (unsigned y = 0; y < size.y; ++y)
                    for (unsigned x = 0; x < size.x; ++x) indexes[threads++] = {x, y, z};
        }
        grid = launch.grid;
        thread_indexes = indexes;
        arguments = launch.arguments;
        dynamic_shared = shared.begin;
        canary = reinterpret_cast<uint64_t*>(shared.begin + (launch.shared_bytes + 127) / 128 * 128);
        for (int word = 0; word < canary_words; ++word) canary[word] = canary_value;
        run_threads = launch.library->exports->kernels[launch.kernel].run_threads;
        block_number = chunk_end = 0;
        fibers_used = idle_count = 0;
        running = nullptr;
        waits.reset(threads);
    }

    // Blocks are handed out in order, so one may wait for an earlier one, as on a GPU.
    bool next_block() {
        if (run->stopping()) return false;
        if (++block_number < chunk_end) {
            if (++index.x == grid.x)
                index = index.y + 1 < grid.y ? Index{0, index.y + 1, index.z} : Index{0, 0, index.z + 1};
        } else {
            block_number = __atomic_fetch_add(&run->next_block, run->chunk, __ATOMIC_RELAXED);
            if (block_number >= run->blocks) return false;
            chunk_end = block_number + run->chunk < run->blocks ? block_number + run->chunk : run->blocks;
            const uint64_t row = block_number / grid.x;
            index = {unsigned(block_number % grid.x), unsigned(row % grid.y), unsigned(row / grid.y)};
            if (block_number && chunk_end < run->blocks) consider_help(*run);
        }
        started = rank = 0;
        return true;
    }

    static void fiber_main() { current()->serve(); }

    [[noreturn]] void serve() {
        for (;;) {
            run_threads(this);
            started = threads;
            Fiber* self = running;
            if (!waits.empty()) {
                idle[idle_count++] = self;
                leave(self);
                continue;
            }
            check_canary();
            if (!next_block()) self->context.switch_to(home);
        }
    }

    void check_canary() {
        uint64_t changed = 0;
        for (int word = 0; word < canary_words; ++word) changed |= canary[word] ^ canary_value;
        if (!changed) return;
        rank = unknown_rank;
        fail("it wrote past its %u bytes of dynamic shared memory; ask for more with 'shared'",
             run->launch.shared_bytes);
    }

    Context& fresh_fiber() {
        if (idle_count) {
            running = idle[--idle_count];
        } else {
            running = &fibers[fibers_used];
            if (!running->start(fibers_used++, fiber_main)) fail("no memory for a thread's stack");
        }
        return running->context;
    }

    __attribute__((always_inline)) void leave(Fiber* self) {
        if (!waits.any_ready()) {
            if (started < threads) return self->context.switch_to(fresh_fiber());
            if (run->stopping()) abandon();
            if (!waits.release()) report_deadlock();
        }
        rank = waits.take_ready();
        *thread_index = indexes[rank];
        running = fiber_of[rank];
        if (running != self) self->context.switch_to(running->context);
    }

    __attribute__((always_inline)) void wait(Reason reason, uint64_t key, uint64_t value) {
        if (started <= rank) started = rank + 1;
        waits.add(rank, reason, key, value);
        leave(fiber_of[rank] = running);
    }

    static const char* describe(char (&text)[64], Reason reason, unsigned key) {
        if (reason == at_barrier) return "__syncthreads()";
        snprintf(text, sizeof text,
                 reason == at_lanes ? "a warp operation with mask 0x%08x" : "a tile of %u threads", key);
        return text;
    }

    [[noreturn]] __attribute__((noinline)) void report_deadlock() {
        const Waits::Deadlock stuck = waits.deadlock();
        const Index absent = indexes[stuck.absent_rank];
        char here[64], there[64];
        rank = stuck.rank;
        fail("deadlock: it waits at %s for thread (%u, %u, %u), which waits at %s",
             describe(here, stuck.reason, stuck.key), absent.x, absent.y, absent.z,
             describe(there, stuck.absent_reason, stuck.absent_key));
    }
};

}  // namespace gpuflow::host

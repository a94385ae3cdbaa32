// The loop that runs a kernel for each thread of a block. build.py instantiates it for the requested kernels.
#pragma once

extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], __etext[];

namespace gpuflow::host {

// A thread's first use of the module's thread-local storage allocates it, and glibc before 2.40 loses the
// vector registers when it does. Across a call through a pointer, the compiler counts on none of them.
static void set_block(Block* own) { block = own; }
static void (*volatile enter)(Block*) = set_block;

template <auto Kernel, class... Parameters> struct Entry {
    static constexpr size_t sizes[] = {sizeof(Parameters)..., 0};

    // Peels off one parameter at a time, as a way to number them.
    template <class Next, class... Rest, class... Found>
    static GPUFLOW_INLINE void call(void* const* arguments, Found&... found) {
        if constexpr (sizeof...(Rest) == 0)
            Kernel(found...);
        else
            call<Rest...>(arguments + 1, found..., *static_cast<Next*>(*arguments));
    }

    static void run_threads(Block* own) {
        enter(own);
        blockIdx = {own->index.x, own->index.y, own->index.z};
        blockDim = {own->size.x, own->size.y, own->size.z};
        gridDim = {own->grid.x, own->grid.y, own->grid.z};
        own->thread_index = reinterpret_cast<Index*>(&threadIdx);
        const Index* const indexes = own->thread_indexes;
        void* arguments[sizeof...(Parameters) + 1];
        for (size_t number = 0; number != sizeof...(Parameters); ++number)
            arguments[number] = own->arguments[number];
        for (unsigned rank = own->started, threads = own->threads; rank < threads;) {
            own->rank = rank;
            threadIdx = {indexes[rank].x, indexes[rank].y, indexes[rank].z};
            // A fault must find the rank of the thread that caused it.
            asm volatile("" : "+m"(own->rank));
            call<Parameters..., void>(arguments);
            asm volatile("" ::: "memory");
            if (__builtin_expect(++rank < own->started, false)) rank = own->started;
        }
    }
};

template <auto Kernel, class... Parameters> constexpr KernelEntry entry(void (*)(Parameters...)) {
    using Chosen = Entry<Kernel, Parameters...>;
    return {Chosen::run_threads, Chosen::sizes, sizeof...(Parameters)};
}

}  // namespace gpuflow::host

// For the code that follows the user's, where any short name may be a macro.
using gpuflow_kernel_entry = gpuflow::host::KernelEntry;
using gpuflow_export_table = gpuflow::host::Exports;
template <auto Kernel> constexpr gpuflow_kernel_entry gpuflow_entry = gpuflow::host::entry<Kernel>(Kernel);
#define GPUFLOW_KERNEL(...) gpuflow_entry<&__VA_ARGS__>

// Fenced memory, stacks, and the switch between them.
#pragma once

#include <gpuflow/abi.h>
#include <sys/mman.h>

#if defined(GPUFLOW_PORTABLE_FIBERS) || !(defined(__x86_64__) || defined(__aarch64__))
#define GPUFLOW_UCONTEXT
#include <ucontext.h>
#endif

namespace gpuflow::host {

// Memory between two unreadable fences. Pages cost nothing until they are touched.
struct Fenced {
    static constexpr size_t fence = 64 << 10;
    char* begin = nullptr;
    size_t bytes = 0;

    bool map(size_t wanted, bool with_fences = true) {
        bytes = (wanted + fence - 1) / fence * fence;
        constexpr int usable = PROT_READ | PROT_WRITE;
        constexpr int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK;
        void* whole = mmap(nullptr, bytes + 2 * fence, with_fences ? PROT_NONE : usable, flags, -1, 0);
        if (whole == MAP_FAILED) return false;
        begin = static_cast<char*>(whole) + fence;
        if (with_fences && mprotect(begin, bytes, usable) != 0) unmap();
        return begin != nullptr;
    }

    void unmap() {
        if (begin) munmap(begin - fence, bytes + 2 * fence);
        begin = nullptr;
    }

    bool fences(const char* address) const {
        return begin && address >= begin - fence && address < begin + bytes + fence;
    }
};

#ifdef GPUFLOW_UCONTEXT

struct Context {
    ucontext_t state;

    void start(char* stack, size_t bytes, void (*function)()) {
        getcontext(&state);
        state.uc_stack.ss_sp = stack;
        state.uc_stack.ss_size = bytes;
        state.uc_link = nullptr;
        makecontext(&state, function, 0);
    }

    void switch_to(Context& next) { swapcontext(&state, &next.state); }
};

#else

extern "C" void gpuflow_switch_stack(void** save, void* load);

#ifdef __x86_64__
// Six registers, the address to return to, and a null return address that aligns the first frame.
constexpr int frame_words = 8, return_word = 6;
asm(R"(
    .pushsection .text
    .p2align 4
    .globl gpuflow_switch_stack
    .hidden gpuflow_switch_stack
    .type gpuflow_switch_stack, @function
gpuflow_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");
#else
// x19 to x30, of which the last is the address to return to, then d8 to d15.
constexpr int frame_words = 20, return_word = 11;
asm(R"(
    .pushsection .text
    .p2align 4
    .globl gpuflow_switch_stack
    .hidden gpuflow_switch_stack
    .type gpuflow_switch_stack, %function
gpuflow_switch_stack:
    sub sp, sp, #160
    stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]
    stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
    mov x2, sp
    str x2, [x0]
    mov sp, x1
    ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
    ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]
    ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
    .popsection
)");
#endif

struct Context {
    void* stack_pointer;

    void start(char* stack, size_t bytes, void (*function)()) {
        void** frame = reinterpret_cast<void**>(stack + bytes) - frame_words;
        for (int word = 0; word < frame_words; ++word) frame[word] = nullptr;
        frame[return_word] = reinterpret_cast<void*>(function);
        stack_pointer = frame;
    }

    void switch_to(Context& next) { gpuflow_switch_stack(&stack_pointer, next.stack_pointer); }
};

#endif

struct Fiber {
    // A GPU thread may have 512 KiB of local memory; the rest is for printf and for staggering.
    static constexpr size_t stack_bytes = 704 << 10;
    // Each fence splits a mapping, and a process may have only about 65,000 of those.
    static constexpr int most_fenced = 12000;
    static inline int mapped = 0;

    Context context;
    Fenced stack;

    bool start(unsigned number, void (*function)()) {
        if (!stack.begin) {
            if (!stack.map(stack_bytes, __atomic_load_n(&mapped, __ATOMIC_RELAXED) < most_fenced))
                return false;
            __atomic_fetch_add(&mapped, 1, __ATOMIC_RELAXED);
        }
        // Tops at the same offset in their pages would all compete for the same few cache sets.
        context.start(stack.begin, stack.bytes - number * 320 % (60 << 10), function);
        return true;
    }

    ~Fiber() {
        if (stack.begin) __atomic_fetch_sub(&mapped, 1, __ATOMIC_RELAXED);
        stack.unmap();
    }
};

}  // namespace gpuflow::host

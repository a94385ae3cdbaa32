// Turns a crash in a kernel into a failed run. Every other signal goes to the handler that was there before.
#pragma once

#include <ucontext.h>

#include "worker.h"

namespace gpuflow::host::signals {

using Handler = void (*)(int, siginfo_t*, void*);

// Sent to a thread whose kernel does not end although its run has stopped. Ignored by default.
constexpr int eviction = SIGURG;
constexpr int faults[] = {SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSEGV};

inline struct sigaction previous[NSIG];
inline pthread_t forwarder[NSIG];
inline bool interrupt_pending;

inline bool is_function(const struct sigaction& action) {
    return action.sa_handler != SIG_IGN && action.sa_handler != SIG_DFL;
}

// False if there is no one to hand on to. The earlier handler may hand back to this one, as faulthandler
// does.
inline bool forward(int number, siginfo_t* details, void* context) {
    const struct sigaction& action = previous[number];
    if (!is_function(action) || pthread_equal(load(forwarder[number]), pthread_self())) return false;
    store(forwarder[number], pthread_self());
    if (action.sa_flags & SA_SIGINFO)
        action.sa_sigaction(number, details, context);
    else
        action.sa_handler(number);
    store(forwarder[number], pthread_t());
    return true;
}

// A handler that has since been switched off returns without a cure, and the same fault comes back for ever.
inline bool is_endless(const siginfo_t& details) {
    static void* address;
    static int repeats;
    repeats = details.si_addr == address ? repeats + 1 : 0;
    address = details.si_addr;
    return repeats > 100'000;
}

inline void on_fault(int number, siginfo_t* details, void* context) {
    Worker* worker = Worker::current();
    const bool sent = details->si_code <= 0;
    if (!worker || !worker->run || sent) {
        if (sent && previous[number].sa_handler == SIG_IGN) return;
        if (!is_endless(*details) && forward(number, details, context)) return;
        signal(number, SIG_DFL);
        raise(number);
        return;
    }
    if (number == SIGFPE) worker->fail("integer division by zero, or overflow in a division");
    if (number == SIGILL || number == SIGTRAP)
        worker->fail(
            "illegal instruction, from a null pointer, a missing return or other undefined behaviour");
    if (details->si_code == SI_KERNEL) worker->fail("misaligned or illegal memory access");
    const char* address = static_cast<const char*>(details->si_addr);
    if (const char* what = worker->fenced_memory_at(address)) worker->fail("%s", what);
    worker->fail("illegal memory access at address 0x%zx", reinterpret_cast<size_t>(address));
}

inline const char* program_counter(void* context) {
    [[maybe_unused]] const mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#if defined(__x86_64__)
    return reinterpret_cast<const char*>(machine.gregs[REG_RIP]);
#elif defined(__aarch64__)
    return reinterpret_cast<const char*>(machine.pc);
#else
    return nullptr;
#endif
}

// Leaves only from the module's own code: elsewhere the thread may hold a lock, and the signal will come
// again.
inline void on_eviction(int number, siginfo_t* details, void* context) {
    Worker* worker = Worker::current();
    if (!worker || !worker->run || !worker->run->stopping()) return void(forward(number, details, context));
    const Exports& module = *worker->run->launch.library->exports;
    const char* place = program_counter(context);
    if (place >= module.code_begin && place < module.code_end) worker->abandon();
}

inline void on_interrupt(int number, siginfo_t* details, void* context) {
    forward(number, details, context);
    store(interrupt_pending, true);
    hasten_stop();
}

inline bool installed(int number, Handler handler) {
    struct sigaction action;
    sigaction(number, nullptr, &action);
    return action.sa_sigaction == handler;
}

// SA_NODEFER leaves the signal mask as it was, so that jumping out of a handler needs no system call.
inline void install(int number, Handler handler, int flags = SA_NODEFER | SA_RESTART) {
    if (installed(number, handler)) return;
    struct sigaction action = {};
    action.sa_sigaction = handler;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | flags;
    sigaction(number, &action, &previous[number]);
}

// Where Ctrl-C is ignored, or kills the process, it goes on doing so.
inline void watch_interrupts() {
    struct sigaction action;
    sigaction(SIGINT, nullptr, &action);
    if (action.sa_sigaction != on_interrupt && is_function(action))
        install(SIGINT, on_interrupt, action.sa_flags & SA_RESTART);
    store(interrupt_pending, false);
}

}  // namespace gpuflow::host::signals

// The threads that help callers with their runs, and the one that ends runs which will not end by themselves.
// All start on first need, and again after a fork.
#pragma once

#include <sched.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>

#include "signals.h"

namespace gpuflow::host {

inline int64_t nanoseconds() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * int64_t(1000000000) + now.tv_nsec;
}

class Pool {
  public:
    // Shorter runs end before another core has woken up.
    static constexpr int64_t worth_help = 50'000;
    // After Ctrl-C a run has this long to finish, since Python's handler may mean to carry on.
    static constexpr int64_t grace = 500'000'000;

    void set_up() {
        pthread_key_create(&Worker::key, [](void* worker) { instance.retire(static_cast<Worker*>(worker)); });
        pthread_atfork([] { pthread_mutex_lock(&instance.mutex); },
                       [] { pthread_mutex_unlock(&instance.mutex); }, [] { instance.reset(); });
        reset();
    }

    Outcome execute(Run& run) {
        Worker* worker = own_worker();
        if (!worker) {
            snprintf(run.message, message_bytes, "its first block: no memory for a thread's stack");
            return failed;
        }
        if (!enter(run)) return closed;
        if (run.blocks > 1) run.start_time = nanoseconds();
        if (run.blocks > 1 && load(run.launch.lengthy)) ask_for_help(run);
        worker->work(run);
        leave(run);
        if (run.blocks > 1) store(run.launch.lengthy, nanoseconds() - run.start_time > worth_help);
        return Outcome(run.outcome);
    }

    void ask_for_help(Run& run) {
        Lock lock(mutex);
        store(run.wants_help, true);
        const int wanted = run.blocks < uint64_t(cores) ? run.blocks - 1 : cores - 1;
        while (helpers < wanted && spawn([](void*) -> void* { return instance.help(); })) ++helpers;
        for (int woken = 0; woken < wanted; ++woken) pthread_cond_signal(&work_posted);
    }

    // Ends the library's runs, and refuses new ones. True for the first caller alone.
    bool close(Library& library) {
        Lock lock(mutex);
        const bool first = !library.closed;
        library.closed = true;
        for (Run* run = runs; run;) {
            if (run->launch.library != &library) {
                run = run->next;
                continue;
            }
            run->stop(closed);
            hasten_stop();
            pthread_cond_wait(&work_left, &mutex);
            run = runs;
        }
        return first;
    }

    void wake_warden() { sem_post(&stop_posted); }

    static Pool instance;

  private:
    struct Lock {
        pthread_mutex_t& mutex;
        explicit Lock(pthread_mutex_t& held) : mutex(held) { pthread_mutex_lock(&mutex); }
        ~Lock() { pthread_mutex_unlock(&mutex); }
    };

    pthread_mutex_t mutex;
    pthread_cond_t work_posted, work_left;
    sem_t stop_posted;
    Run* runs;
    Worker* workers;
    int cores, helpers;
    bool has_warden;

    void reset() {
        pthread_mutex_init(&mutex, nullptr);
        pthread_cond_init(&work_posted, nullptr);
        pthread_cond_init(&work_left, nullptr);
        sem_init(&stop_posted, 0, 0);
        cpu_set_t allowed;
        cores = sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN)
                                                               : CPU_COUNT(&allowed);
        runs = nullptr;
        helpers = 0;
        has_warden = false;
        workers = Worker::current();
        if (workers) workers->next = nullptr;
    }

    // The new thread leaves every signal that is not about its own work to Python's threads.
    static bool spawn(void* (*function)(void*)) {
        sigset_t blocked, before;
        sigfillset(&blocked);
        for (int number : signals::faults) sigdelset(&blocked, number);
        sigdelset(&blocked, signals::eviction);
        pthread_sigmask(SIG_SETMASK, &blocked, &before);
        pthread_t thread;
        const bool started = pthread_create(&thread, nullptr, function, nullptr) == 0;
        pthread_sigmask(SIG_SETMASK, &before, nullptr);
        if (started) {
            pthread_setname_np(thread, "gpuflow-cpu");
            pthread_detach(thread);
        }
        return started;
    }

    Worker* own_worker() {
        if (Worker* worker = Worker::current()) return worker;
        auto* worker = new Worker();
        if (!worker->set_up()) {
            delete worker;
            return nullptr;
        }
        pthread_setspecific(Worker::key, worker);
        Lock lock(mutex);
        worker->next = workers;
        return workers = worker;
    }

    template <class Node> static void unlink(Node*& head, Node* node) {
        Node** link = &head;
        while (*link != node) link = &(*link)->next;
        *link = node->next;
    }

    void retire(Worker* worker) {
        Lock lock(mutex);
        unlink(workers, worker);
        delete worker;
    }

    bool enter(Run& run) {
        // Anyone may have replaced the handlers since the last run: faulthandler.enable() and signal.signal()
        // do.
        const bool guarded = signals::installed(SIGSEGV, signals::on_fault);
        if (run.interruptible) signals::watch_interrupts();
        Lock lock(mutex);
        if (run.launch.library->closed) return false;
        if (!guarded)
            for (int number : signals::faults) signals::install(number, signals::on_fault);
        if (!has_warden) has_warden = spawn([](void*) -> void* { return instance.watch(); });
        const Index size = run.launch.block;
        const uint64_t even = run.blocks / (32 * cores), most = 8 * most_threads / (size.x * size.y * size.z);
        run.chunk = even < 1 ? 1 : even < most ? even : most;
        run.next = runs;
        runs = &run;
        return true;
    }

    void leave(Run& run) {
        Lock lock(mutex);
        while (run.helpers) pthread_cond_wait(&work_left, &mutex);
        unlink(runs, &run);
        if (run.launch.library->closed) pthread_cond_broadcast(&work_left);
    }

    void* help() {
        Worker* worker = own_worker();
        if (!worker) return nullptr;
        Lock lock(mutex);
        for (;;) {
            Run* run = runs;
            while (run && (!run->wants_help || run->stopping() || load(run->next_block) >= run->blocks))
                run = run->next;
            if (!run) {
                pthread_cond_wait(&work_posted, &mutex);
                continue;
            }
            ++run->helpers;
            pthread_mutex_unlock(&mutex);
            worker->work(*run);
            pthread_mutex_lock(&mutex);
            if (--run->helpers == 0) pthread_cond_broadcast(&work_left);
        }
    }

    void* watch() {
        for (;;) {
            sem_wait(&stop_posted);
            while (evict()) usleep(1000);
        }
    }

    // True while some stopped or interrupted run is still going.
    bool evict() {
        Lock lock(mutex);
        const bool interrupt = __atomic_exchange_n(&signals::interrupt_pending, false, __ATOMIC_ACQ_REL);
        bool any = false;
        for (Run* run = runs; run; run = run->next) {
            if (interrupt && run->interruptible && !run->deadline) run->deadline = nanoseconds() + grace;
            if (run->deadline && nanoseconds() > run->deadline) run->stop(interrupted);
            any |= run->deadline != 0;
            if (!run->stopping()) continue;
            any = true;
            signals::install(signals::eviction, signals::on_eviction);
            for (Worker* worker = workers; worker; worker = worker->next)
                if (load(worker->run) == run) pthread_kill(worker->thread, signals::eviction);
        }
        return any;
    }
};

inline Pool Pool::instance;

void consider_help(Run& run) {
    if (!load(run.wants_help) && nanoseconds() - run.start_time > Pool::worth_help)
        Pool::instance.ask_for_help(run);
}

void hasten_stop() { Pool::instance.wake_warden(); }

}  // namespace gpuflow::host

// Threads that share one copy or file read. Waking Python's threads takes about as long as the copy itself;
// these keep looking for work for a moment after each job, so that a stream of items never has to wake them.
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace {

constexpr size_t LEAST_CHUNK_BYTES = 32 * 1024, MOST_CHUNK_BYTES = 64 * 1024, PAGE_BYTES = 4096;
// The hardware's own prefetcher stops at the end of each page.
constexpr size_t PREFETCH_BYTES = 2 * PAGE_BYTES;
// A smaller job is over before a sleeping thread could join it.
constexpr size_t WORTH_WAKING_BYTES = 1024 * 1024;
constexpr int64_t ALERT_NANOSECONDS = 400'000;
constexpr int MOST_THREADS = 64;

void relax() {
#ifdef __SSE2__
    _mm_pause();
#endif
}

int64_t now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1'000'000'000LL + time.tv_nsec;
}

// The GPU reads the result, not this core: streaming stores spare the fetch of each line that is overwritten.
void copy_past_the_cache(char* to, const char* from, size_t bytes) {
    size_t done = 0;
#ifdef __SSE2__
    done = -(uintptr_t)to % 64 < bytes ? -(uintptr_t)to % 64 : bytes;
    memcpy(to, from, done);
    for (; done + 64 <= bytes; done += 64) {
        if (done + PREFETCH_BYTES < bytes) _mm_prefetch(from + done + PREFETCH_BYTES, _MM_HINT_T1);
        for (int part = 0; part < 4; ++part)
            _mm_stream_si128((__m128i*)(to + done) + part, _mm_loadu_si128((const __m128i*)(from + done) + part));
    }
    _mm_sfence();
#endif
    memcpy(to + done, from + done, bytes - done);
}

struct ThreadPool {
    // The job. It stays as it is while any of its chunks is unfinished.
    char* to;
    const char* from;
    int file;
    int64_t offset;
    size_t bytes, chunk_bytes;
    int64_t chunks;

    alignas(64) std::atomic<int64_t> unclaimed{0};
    alignas(64) std::atomic<int64_t> unfinished{0};
    std::atomic<int> sleeping{0};
    std::atomic<bool> failed{false}, closing{false};
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t woken = PTHREAD_COND_INITIALIZER;
    int64_t alarms = 0;  // under the lock
    int64_t last_job_end = 0;
    pthread_t threads[MOST_THREADS];
    int thread_count = 0;
    pid_t process = getpid();

    bool do_one_chunk() {
        int64_t left = unclaimed.load();
        while (left > 0 && !unclaimed.compare_exchange_weak(left, left - 1)) {
        }
        if (left <= 0) return false;
        size_t start = (chunks - left) * chunk_bytes;
        size_t length = std::min(bytes - start, chunk_bytes);
        if (from) copy_past_the_cache(to + start, from + start, length);
        else if (pread(file, to + start, length, offset + start) != (ssize_t)length) failed = true;
        --unfinished;
        return true;
    }

    void serve() {
        for (int64_t last_work = 0; !closing;) {
            if (do_one_chunk()) {
                last_work = now();
            } else if (now() - last_work < ALERT_NANOSECONDS) {
                for (int turn = 0; turn < 16; ++turn) relax();
            } else {
                pthread_mutex_lock(&lock);
                ++sleeping;
                for (int64_t heard = alarms; heard == alarms && unclaimed <= 0 && !closing;)
                    pthread_cond_wait(&woken, &lock);
                --sleeping;
                pthread_mutex_unlock(&lock);
                last_work = now();
            }
        }
    }

    void wake() {
        pthread_mutex_lock(&lock);
        ++alarms;
        pthread_mutex_unlock(&lock);
        pthread_cond_broadcast(&woken);
    }
};

void* serve(void* pool) {
    ((ThreadPool*)pool)->serve();
    return nullptr;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

ThreadPool* pool_open() { return new ThreadPool; }

// Starts threads until there are this many, if the system allows it.
void pool_grow(ThreadPool* pool, int helpers) {
    if (pool->process != getpid()) return;
    while (pool->thread_count < helpers && pool->thread_count < MOST_THREADS &&
           pthread_create(&pool->threads[pool->thread_count], nullptr, serve, pool) == 0)
        ++pool->thread_count;
}

// Copies from `from`, or if that is null reads from `file`. One caller at a time. False if a read fell short.
bool pool_move(ThreadPool* pool, char* to, const char* from, int file, int64_t offset, size_t bytes) {
    pool->to = to, pool->from = from, pool->file = file, pool->offset = offset, pool->bytes = bytes;
    size_t share = (bytes / (pool->thread_count + 1) + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    pool->chunk_bytes = std::clamp(share, LEAST_CHUNK_BYTES, MOST_CHUNK_BYTES);
    pool->chunks = (bytes + pool->chunk_bytes - 1) / pool->chunk_bytes;
    pool->failed = false;
    pool->unfinished = pool->chunks;
    pool->unclaimed = pool->chunks;
    bool in_a_burst = now() - pool->last_job_end < ALERT_NANOSECONDS;
    bool worth_waking = in_a_burst || bytes >= WORTH_WAKING_BYTES;
    if (worth_waking && pool->sleeping > 0 && pool->process == getpid()) pool->wake();
    while (pool->do_one_chunk()) {
    }
    // A helper may be waiting for a disk, or for this very core.
    for (int64_t start = now(); pool->unfinished > 0;) {
        if (now() - start < ALERT_NANOSECONDS) relax();
        else usleep(50);
    }
    pool->last_job_end = now();
    return !pool->failed;
}

// Reads files one behind the other until one does not fit, and gives their number. `places` gets the start and
// length of each. There is one read a file: the caller notices if that has fallen short.
int read_files(const char* const* paths, int count, char* room, int64_t bytes, int64_t (*places)[2]) {
    int64_t start = 0;
    for (int index = 0; index < count; ++index) {
        int file = open(paths[index], O_RDONLY | O_NONBLOCK | O_CLOEXEC);
        int64_t length = file < 0 ? 0 : std::max<int64_t>(pread(file, room + start, bytes - start, 0), 0);
        if (file >= 0) close(file);
        if (start + length >= bytes) return index;
        places[index][0] = start, places[index][1] = length;
        start += length;
    }
    return count;
}

// Each file's size, and the times of its last write and of its last change of any kind. Left as it is on an error.
void stat_files(const char* const* paths, int count, int64_t (*stamps)[3]) {
    const auto nanoseconds = [](const timespec& time) { return time.tv_sec * int64_t(1000000000) + time.tv_nsec; };
    struct stat status;
    for (int index = 0; index < count; ++index) {
        if (stat(paths[index], &status)) continue;
        stamps[index][0] = status.st_size;
        stamps[index][1] = nanoseconds(status.st_mtim), stamps[index][2] = nanoseconds(status.st_ctim);
    }
}

void pool_close(ThreadPool* pool) {
    if (pool->process != getpid()) return;  // a forked child has none of the threads
    pool->closing = true;
    pool->wake();
    for (int index = 0; index < pool->thread_count; ++index) pthread_join(pool->threads[index], nullptr);
    delete pool;
}
}

// What the profiler puts on a stream, between the pipeline's own work.

__device__ unsigned long long now() {
    unsigned long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

__global__ void gpuflow_nothing() {}

// Keeps the stream busy while the host queues what follows.
__global__ void gpuflow_hold(unsigned long long nanoseconds) {
    for (unsigned long long start = now(); now() - start < nanoseconds;) {}
}

// A tally is {the last mark, passes, time between marks 0 and 1, time between marks 1 and 2}.
__global__ void gpuflow_mark(unsigned long long* tally, int mark) {
    unsigned long long time = now();
    if (mark == 0) tally[1] += 1;
    else tally[1 + mark] += time - tally[0];
    tally[0] = time;
}

// Lists, in no fixed order, where each trace rises above the threshold. blockIdx.y is the trace.
// `found` goes on counting when the list is full, so that gpuflow reports the overflow.
__global__ void find_pulses(const float* traces, int samples, float threshold,
                            int2* pulses, int* found, int room) {
    int time = blockIdx.x * blockDim.x + threadIdx.x;
    if (time == 0 || time >= samples) return;
    const float* trace = traces + size_t(blockIdx.y) * samples;
    if (trace[time - 1] <= threshold && trace[time] > threshold) {
        int place = atomicAdd(found, 1);
        if (place < room) pulses[place] = make_int2(blockIdx.y, time);
    }
}

// Decides, on the GPU, which bodies of conditional graph nodes run.
#include <cuda_runtime.h>

using Handle = cudaGraphConditionalHandle;

__global__ void gpuflow_loop_begin(Handle loop, int* passes, const int* goes_on) {
    *passes = 0;
    cudaGraphSetConditional(loop, !goes_on || *goes_on);
}

// `next` is the loop again, or where its body holds two passes, the node around the second.
__global__ void gpuflow_loop_next(Handle loop, Handle next, int* passes, const int* goes_on, const int* ends, int times) {
    bool more = ++*passes < times && (!goes_on || *goes_on) && !(ends && *ends);
    if (!more) cudaGraphSetConditional(loop, 0);
    if (next != loop) cudaGraphSetConditional(next, more);
}

struct Bodies {
    struct {
        Handle handle;
        long long number;
    } each[32];
};

// One thread a body.
__global__ void gpuflow_choose(const int* choice, const __grid_constant__ Bodies bodies) {
    cudaGraphSetConditional(bodies.each[threadIdx.x].handle, bodies.each[threadIdx.x].number == *choice);
}

// Given `passes`, only if that is odd. Both buffers are aligned.
__global__ void gpuflow_exchange(char* one, char* other, long long bytes, const int* passes) {
    if (passes && *passes % 2 == 0) return;
    long long first = (long long)blockIdx.x * blockDim.x + threadIdx.x, words = bytes / sizeof(uint4);
    for (long long index = first; index < words; index += (long long)gridDim.x * blockDim.x) {
        uint4 held = ((uint4*)one)[index];
        ((uint4*)one)[index] = ((uint4*)other)[index];
        ((uint4*)other)[index] = held;
    }
    if (long long rest = words * sizeof(uint4) + first; rest < bytes) {
        char held = one[rest];
        one[rest] = other[rest];
        other[rest] = held;
    }
}

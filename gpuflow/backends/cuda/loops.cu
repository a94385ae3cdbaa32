// Decides, on the GPU, whether a conditional graph node runs its body again.
#include <cuda_runtime.h>

__global__ void gpuflow_loop_begin(cudaGraphConditionalHandle loop, int* passes) {
    *passes = 0;
    cudaGraphSetConditional(loop, 1);
}

__global__ void gpuflow_loop_next(cudaGraphConditionalHandle loop, int* passes, int times, const int* until) {
    int finished = ++*passes;
    if (finished >= times || (until && *until)) cudaGraphSetConditional(loop, 0);
}

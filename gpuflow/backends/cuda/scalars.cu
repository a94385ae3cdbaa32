// Hands the contents of scalar buffers to the next kernel in a graph, as its by-value arguments.
#include <cuda_runtime.h>

// The driver has it, and NVRTC's own headers leave it out.
extern "C" __device__ cudaError_t cudaGraphKernelNodeSetParam(cudaGraphDeviceNode_t, size_t, const void*, size_t);

struct Scalar {
    size_t offset;
    const void* value;
    size_t bytes;
};

__global__ void gpuflow_set_arguments(cudaGraphDeviceNode_t kernel, const Scalar* scalars, long long count) {
    for (const Scalar* each = scalars; each < scalars + count; ++each)
        if (cudaGraphKernelNodeSetParam(kernel, each->offset, each->value, each->bytes) != cudaSuccess) __trap();
}

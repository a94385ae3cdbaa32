#include <stdint.h>

// The mean of a sentence's real tokens, scaled to length 1. One block of whole warps a sentence.
// The scaling makes it needless to divide by the number of tokens.
__global__ void mean_pool(const float* hidden, const int64_t* mask, float* embeddings, int length, int width) {
    __shared__ float warp_squares[32];
    hidden += size_t(blockIdx.x) * length * width;
    mask += blockIdx.x * length;
    embeddings += blockIdx.x * width;

    float squares = 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        float sum = 0;
        for (int token = 0; token < length; ++token) {
            if (mask[token]) sum += hidden[token * width + i];
        }
        embeddings[i] = sum;
        squares += sum * sum;
    }

    for (int distance = 16; distance > 0; distance /= 2) {
        squares += __shfl_down_sync(0xffffffff, squares, distance);
    }
    if (threadIdx.x % 32 == 0) warp_squares[threadIdx.x / 32] = squares;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < blockDim.x / 32; ++warp) total += warp_squares[warp];

    // The padding of a short batch has no tokens, and stays zero.
    float scale = total > 0 ? rsqrtf(total) : 0;
    for (int i = threadIdx.x; i < width; i += blockDim.x) embeddings[i] *= scale;
}

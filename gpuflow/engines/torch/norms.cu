// Layer normalisation with a warp for each row, after the addition of a residual if one is given.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <typename T>
struct alignas(4 * sizeof(T)) Four {
    T at[4];
};

__device__ float over_the_warp(float value) {
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// A row has `groups` of four values, and each thread holds up to TURNS of those.
template <typename T, int TURNS>
__global__ void gpuflow_layer_norm(const Four<T>* x, const Four<T>* residual, const Four<T>* gain, const Four<T>* shift,
                                   Four<T>* sums, Four<T>* result, long long rows, int groups, float epsilon) {
    long long row = (long long)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    long long start = row * groups;
    Four<T> values[TURNS];
    float total = 0, squares = 0;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        int group = threadIdx.x % 32 + 32 * turn;
        if (group >= groups) continue;
        values[turn] = x[start + group];
        if (residual) {
            Four<T> other = residual[start + group];
            for (int i = 0; i < 4; ++i) values[turn].at[i] = T(float(values[turn].at[i]) + float(other.at[i]));
        }
        for (int i = 0; i < 4; ++i) total += float(values[turn].at[i]);
    }
    float mean = over_the_warp(total) / (4 * groups);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        if (threadIdx.x % 32 + 32 * turn >= groups) continue;
        for (int i = 0; i < 4; ++i) squares += (float(values[turn].at[i]) - mean) * (float(values[turn].at[i]) - mean);
    }
    float scale = rsqrtf(over_the_warp(squares) / (4 * groups) + epsilon);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        int group = threadIdx.x % 32 + 32 * turn;
        if (group >= groups) continue;
        Four<T> factors = gain[group], terms = shift[group], normed;
        for (int i = 0; i < 4; ++i)
            normed.at[i] = T((float(values[turn].at[i]) - mean) * scale * float(factors.at[i]) + float(terms.at[i]));
        if (sums) sums[start + group] = values[turn];
        result[start + group] = normed;
    }
}

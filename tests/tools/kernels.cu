#define I (blockIdx.x * blockDim.x + threadIdx.x)

__global__ void twice(const float* x, float* y, int n) {
    if (I < n) y[I] = 2 * x[I];
}

__global__ void twice_without_const(float* x, float* y, int n) {
    if (I < n) y[I] = 2 * x[I];
}

__global__ void shifted(const float* x, float* y, int n, int read_at, int write_at) {
    if (I < n) y[(int)I + write_at] = 2 * x[(int)I + read_at];
}

__global__ void clobber(const float* x, float* y, int n) {
    if (I < n) y[I] = 2 * x[I];
    if (I == 5) const_cast<float*>(x)[I] = -7;
}

__global__ void overflow_if_negative(const float* x, float* y, int n) {
    if (I < n) y[x[I] < 0 ? n : I] = 2 * x[I];
}

__global__ void add_to(const float* x, float* total, int n) {
    if (I < n) total[I] += x[I];
}

__global__ void sum(const float* x, float* total, int n) {
    if (I < n) atomicAdd(total, x[I]);
}

__global__ void histogram(const float* x, int* bins, int n) {
    if (I < n) atomicAdd(&bins[(int)(x[I] * 4)], 1);
}

__global__ void compact(const float* x, float* kept, int* count, int n) {
    if (I < n && x[I] > 0.5f) kept[atomicAdd(count, 1)] = x[I];
}

// Takes a time in proportion to `rounds`.
__global__ void churn(const float* x, float* y, int n, int rounds) {
    if (I >= n) return;
    float value = x[I];
    for (int round = 0; round < rounds; round++) value = value * value * 0.5f + 0.25f;
    y[I] = value;
}

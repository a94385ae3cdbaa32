extern "C" __global__ void scale(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2.0f * x[i] + 1.0f;
}

extern "C" __global__ void next(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[(i + 257) % n] + 1.0f;
}

// About 22 microseconds on an H100, however few blocks there are.
extern "C" __global__ void slow(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float value = x[i];
    for (int turn = 0; turn < 9000; ++turn) value = value * 0.9999f + 0.001f;
    y[i] = value;
}

// A cell's next value: the mean of its four neighbours, warmed by its heat. Beyond the edges it is 0.
__device__ float relaxed(const float* heat, const float* plate, int x, int y, int size) {
    int i = y * size + x;
    float above = y > 0 ? plate[i - size] : 0, below = y < size - 1 ? plate[i + size] : 0;
    float left = x > 0 ? plate[i - 1] : 0, right = x < size - 1 ? plate[i + 1] : 0;
    return (above + below + left + right + heat[i]) / 4;
}

// Counts the pass, and supposes that it is the last.
__global__ void sweep_there(const float* heat, const float* before, float* after, int size,
                            int* passes, int* converged) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= size || y >= size) return;
    after[y * size + x] = relaxed(heat, before, x, y, size);
    if (x == 0 && y == 0) {
        *passes += 1;
        *converged = 1;
    }
}

// Any cell that still moves asks for another pass. All write the same value, so no atomic is needed,
// and looking first spares most of the writes.
__global__ void sweep_back(const float* heat, const float* before, float* after, int size,
                           float tolerance, int* converged) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= size || y >= size) return;
    float value = relaxed(heat, before, x, y, size);
    after[y * size + x] = value;
    if (fabsf(value - before[y * size + x]) >= tolerance && *converged) *converged = 0;
}

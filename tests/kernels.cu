// A delay between a kernel's read and its write widens the window in which a missing edge shows.
__device__ void spin(int cycles) {
    if (cycles == 0) return;
    long long start = clock64();
    while (clock64() - start < cycles) {
    }
}

__global__ void mix(const unsigned* a, const unsigned* __restrict__ b, unsigned* out, unsigned salt, int n, int delay) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned early = b[i];
    spin(delay);
    out[i] = 3 * a[i] + (early ^ salt);
}

__global__ void fold(const unsigned* a, unsigned* total, int n, int delay) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n) return;
    unsigned before = total[i];
    spin(delay);
    total[i] = 31 * before + a[i];
}

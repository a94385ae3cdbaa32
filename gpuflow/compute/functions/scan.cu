// Running sums, products or extremes. LANES neighbouring threads share a row, an element each at a time.
template <long long ROWS, int LENGTH, int LANES, class T, T (*combine)(T, T)>
__device__ void scan(const T* __restrict__ values, T* __restrict__ sums) {
    const long long row = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / LANES;
    const int lane = threadIdx.x % LANES, first = threadIdx.x % 32 - lane;
    T carried = {};
#pragma unroll 4
    for (int start = 0; start < LENGTH; start += LANES) {
        const bool inside = row < ROWS && start + lane < LENGTH;
        T sum = inside ? values[row * LENGTH + start + lane] : T{};
        for (int distance = 1; distance < LANES; distance *= 2) {
            const T earlier = from_lane(sum, first + (lane < distance ? lane : lane - distance));
            if (lane >= distance) sum = combine(earlier, sum);
        }
        if (start) sum = combine(carried, sum);
        if (inside) sums[row * LENGTH + start + lane] = sum;
        carried = from_lane(sum, first + LANES - 1);
    }
}

// Greedy suppression of boxes that are sorted by score. A block of 32 warps takes an image, and 32 boxes at
// a time: each warp holds one against those that were kept and against the others of the 32.
__device__ inline bool overlaps(float4 a, float4 b, float iou) {
    const float width = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0.0f);
    const float shared = width * fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0.0f);
    return shared / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared) > iou;
}

// `order` has the indexes by falling score, with -1 at its start for NaN, and at its end for low scores.
template <int COUNT, int MOST>
__device__ void nms(const float* corners, const int* order, const long long* classes, const float* iou,
                    int* kept, int* found) {
    __shared__ unsigned rivals[32];
    __shared__ int candidates[32], total, end;
    const long long image = blockIdx.x;
    const float4* boxes = (const float4*)corners + image * COUNT;
    order += image * COUNT, classes += image * COUNT, kept += image * MOST;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (threadIdx.x == 0) end = 0;
    __syncthreads();
    for (int place = threadIdx.x; place < COUNT; place += blockDim.x) {
        if (order[place] >= 0 && (place + 1 == COUNT || order[place + 1] < 0)) end = place + 1;
    }
    __syncthreads();
    int so_far = 0;
    for (int start = 0; start < end && so_far < MOST; start += 32) {
        const int own = start + warp < COUNT ? order[start + warp] : -1;
        const int other = lane < warp && own >= 0 ? order[start + lane] : -1;
        auto loses_to = [&](int box) {
            return classes[box] == classes[own] && overlaps(boxes[box], boxes[own], *iou);
        };
        bool lost = own < 0;
        for (int slot = lane; slot < so_far && !lost; slot += 32) lost = loses_to(kept[slot]);
        lost = __any_sync(~0u, lost);
        const unsigned earlier = __ballot_sync(~0u, !lost && other >= 0 && loses_to(other));
        if (lane == 0) rivals[warp] = earlier, candidates[warp] = lost ? -1 : own;
        __syncthreads();
        if (threadIdx.x == 0) {
            unsigned winners = 0;
            for (int turn = 0; turn < 32 && so_far < MOST; ++turn) {
                if (candidates[turn] < 0 || rivals[turn] & winners) continue;
                winners |= 1u << turn;
                kept[so_far++] = candidates[turn];
            }
            total = so_far;
        }
        __syncthreads();
        so_far = total;
    }
    for (int slot = so_far + threadIdx.x; slot < MOST; slot += blockDim.x) kept[slot] = 0;
    if (threadIdx.x == 0) found[image] = so_far;
}

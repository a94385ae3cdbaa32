// Greedy suppression of boxes that are sorted by score. A block of 32 warps takes an image, and 32 boxes at
// a time: each warp holds one against those that were kept and against the others of the 32.
__device__ inline bool overlaps(float4 a, float4 b, float iou) {
    const float width = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0.0f);
    const float shared = width * fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0.0f);
    if (shared == 0 && iou >= 0) return false;  // most pairs, and a zero takes the slow path of a division
    return shared / ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared) > iou;
}

// `order` has the indexes by falling score, with -1 at its start for NaN, and at its end for low scores.
// The kept boxes and their classes are copied to the last two, where a warp reads them side by side.
template <int COUNT, int MOST>
__device__ void nms(const float* corners, const int* order, const long long* classes, const float* iou,
                    int* kept, int* found, float* kept_corners, long long* kept_classes) {
    constexpr int ROOM = COUNT < MOST ? COUNT : MOST;
    __shared__ unsigned rivals[32];
    __shared__ bool alive[32];
    __shared__ int end;
    const long long image = blockIdx.x;
    const float4* boxes = (const float4*)corners + image * COUNT;
    float4* kept_boxes = (float4*)kept_corners + image * ROOM;
    order += image * COUNT, classes += image * COUNT, kept += image * MOST, kept_classes += image * ROOM;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const float limit = *iou;
    if (threadIdx.x == 0) end = 0;
    __syncthreads();
    for (int place = threadIdx.x; place < COUNT; place += blockDim.x) {
        if (order[place] >= 0 && (place + 1 == COUNT || order[place + 1] < 0)) end = place + 1;
    }
    __syncthreads();
    int so_far = 0;
    for (int start = 0; start < end && so_far < MOST; start += 32) {
        const int other = start + lane < COUNT ? order[start + lane] : -1, own = from_lane(other, warp);
        const float4 other_box = boxes[other < 0 ? 0 : other], box = from_lane(other_box, warp);
        const long long other_class = classes[other < 0 ? 0 : other], own_class = from_lane(other_class, warp);
        bool lost = own < 0;
        for (int slot = lane; slot < so_far && !lost; slot += 32) {
            lost = (kept_classes[slot] == own_class) & overlaps(kept_boxes[slot], box, limit);
        }
        lost = __any_sync(~0u, lost);
        const bool is_rival = lane < warp && other_class == own_class && overlaps(other_box, box, limit);
        const unsigned earlier = __ballot_sync(~0u, is_rival);
        if (lane == 0) rivals[warp] = earlier, alive[warp] = !lost;
        __syncthreads();
        unsigned winners = 0, before;
        do {  // rivals come earlier, so each turn settles at least one more box
            before = winners;
            winners = __ballot_sync(~0u, alive[lane] && !(rivals[lane] & before));
        } while (winners != before);
        const int slot = so_far + __popc(winners & ((1u << warp) - 1));
        if (lane == 0 && winners >> warp & 1 && slot < MOST) {
            kept[slot] = own, kept_boxes[slot] = box, kept_classes[slot] = own_class;
        }
        so_far = minimum(so_far + __popc(winners), MOST);
        __syncthreads();
    }
    for (int slot = so_far + threadIdx.x; slot < MOST; slot += blockDim.x) kept[slot] = 0;
    if (threadIdx.x == 0) found[image] = so_far;
}

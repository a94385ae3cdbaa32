#include <cuda_fp16.h>
#include <math.h>

// Bilinear resize of square RGB photos into the normalised planes that ImageNet models take.
// One thread a pixel; blockIdx.z is the photo.
__global__ void preprocess(const unsigned char* __restrict__ photos, half* __restrict__ pixels,
                           int from, int to) {
    const float mean[3] = {0.485f, 0.456f, 0.406f};
    const float gain[3] = {1 / 0.229f, 1 / 0.224f, 1 / 0.225f};
    int x = blockIdx.x * blockDim.x + threadIdx.x;
    int y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= to || y >= to) return;
    photos += size_t(blockIdx.z) * from * from * 3;
    pixels += size_t(blockIdx.z) * to * to * 3;

    float step = float(from) / to;
    float u = fmaxf((x + 0.5f) * step - 0.5f, 0.0f);
    float v = fmaxf((y + 0.5f) * step - 0.5f, 0.0f);
    int left = int(u), right = min(left + 1, from - 1);
    int top = int(v), bottom = min(top + 1, from - 1);
    float across = u - left, down = v - top;

#pragma unroll
    for (int c = 0; c < 3; ++c) {
        auto at = [&](int row, int column) { return float(photos[(row * from + column) * 3 + c]); };
        float upper = at(top, left) * (1 - across) + at(top, right) * across;
        float lower = at(bottom, left) * (1 - across) + at(bottom, right) * across;
        float value = (upper * (1 - down) + lower * down) * (1 / 255.0f);
        pixels[(c * to + y) * to + x] = __float2half((value - mean[c]) * gain[c]);
    }
}

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffff;

struct Candidate {
    float logit;
    int index;
};

// The best of a warp's candidates, in every lane. The lower index wins a tie.
__device__ Candidate best_in_warp(Candidate best) {
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        Candidate other = {__shfl_xor_sync(ALL_LANES, best.logit, distance),
                           __shfl_xor_sync(ALL_LANES, best.index, distance)};
        if (other.logit > best.logit || (other.logit == best.logit && other.index < best.index)) best = other;
    }
    return best;
}

// The K likeliest classes and their probabilities. One warp a photo, with the logits in registers.
template <int CLASSES, int K>
__global__ void softmax_top(const half* __restrict__ logits, int* __restrict__ classes,
                            float* __restrict__ scores) {
    constexpr int EACH = (CLASSES + WARP - 1) / WARP;
    int photo = blockIdx.x, lane = threadIdx.x;

    float mine[EACH], peak = -INFINITY, total = 0;
#pragma unroll
    for (int i = 0; i < EACH; ++i) {
        int index = i * WARP + lane;
        mine[i] = index < CLASSES ? __half2float(logits[photo * CLASSES + index]) : -INFINITY;
        peak = fmaxf(peak, mine[i]);
    }
    peak = best_in_warp({peak, lane}).logit;
#pragma unroll
    for (int i = 0; i < EACH; ++i) total += __expf(mine[i] - peak);
    for (int distance = WARP / 2; distance > 0; distance /= 2) {
        total += __shfl_xor_sync(ALL_LANES, total, distance);
    }

    int taken = -1;
    for (int rank = 0; rank < K; ++rank) {
        Candidate best = {-INFINITY, lane};
#pragma unroll
        for (int i = 0; i < EACH; ++i) {
            int index = i * WARP + lane;
            if (index == taken) mine[i] = -INFINITY;
            if (mine[i] > best.logit) best = {mine[i], index};
        }
        best = best_in_warp(best);
        taken = best.index;
        if (lane == 0) {
            classes[photo * K + rank] = best.index;
            scores[photo * K + rank] = __expf(best.logit - peak) / total;
        }
    }
}

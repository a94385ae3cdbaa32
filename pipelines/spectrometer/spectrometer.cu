#include <stdint.h>

// A low-pass filter one channel wide: a sinc under a Hann window.
__global__ void design_filter(float* weights, int taps, int points) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, length = taps * points;
    if (i >= length) return;
    float time = (i - 0.5f * (length - 1)) / points;
    float sinc = time == 0 ? 1 : sinpif(time) / (3.14159265f * time);
    weights[i] = sinc * (0.5f - 0.5f * cospif(2.0f * i / (length - 1)));
}

// Each frame becomes a weighted sum of itself and the taps - 1 before it. `samples` starts with those of the first.
__global__ void polyphase(const int8_t* samples, const float* weights, float* filtered,
                          int taps, int frames, int points) {
    int point = blockIdx.x * blockDim.x + threadIdx.x;
    int frame = blockIdx.y * blockDim.y + threadIdx.y;
    if (point >= points || frame >= frames) return;
    float sum = 0;
    for (int tap = 0; tap < taps; ++tap) sum += weights[tap * points + point] * samples[(frame + tap) * points + point];
    filtered[frame * points + point] = sum;
}

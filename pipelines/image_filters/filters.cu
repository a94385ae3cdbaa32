#include <stdint.h>

__device__ int2 this_pixel() {
    return make_int2(blockIdx.x * blockDim.x + threadIdx.x, blockIdx.y * blockDim.y + threadIdx.y);
}

// The index of a pixel, or of the nearest one inside the image.
__device__ int nearest(int x, int y, int width, int height) {
    return min(max(y, 0), height - 1) * width + min(max(x, 0), width - 1);
}

// A 5 x 5 Gaussian blur of each colour.
__global__ void blur(const uint8_t* photo, uint8_t* blurred, int width, int height) {
    auto [x, y] = this_pixel();
    if (x >= width || y >= height) return;
    const int weights[5] = {1, 4, 6, 4, 1};
    int sums[3] = {};
    for (int row = 0; row < 5; ++row) {
        for (int column = 0; column < 5; ++column) {
            const uint8_t* rgb = photo + 3 * nearest(x + column - 2, y + row - 2, width, height);
            for (int c = 0; c < 3; ++c) sums[c] += weights[row] * weights[column] * rgb[c];
        }
    }
    for (int c = 0; c < 3; ++c) blurred[3 * (y * width + x) + c] = (sums[c] + 128) / 256;
}

__global__ void to_grey(const uint8_t* photo, uint8_t* grey, int width, int height) {
    auto [x, y] = this_pixel();
    if (x >= width || y >= height) return;
    const uint8_t* rgb = photo + 3 * (y * width + x);
    grey[y * width + x] = (77 * rgb[0] + 150 * rgb[1] + 29 * rgb[2] + 128) / 256;
}

__global__ void sobel(const uint8_t* grey, uint8_t* edges, int width, int height) {
    auto [x, y] = this_pixel();
    if (x >= width || y >= height) return;
    int across = 0, down = 0;
    for (int row = -1; row <= 1; ++row) {
        for (int column = -1; column <= 1; ++column) {
            int level = grey[nearest(x + column, y + row, width, height)];
            across += column * (2 - abs(row)) * level;
            down += row * (2 - abs(column)) * level;
        }
    }
    edges[y * width + x] = min((abs(across) + abs(down)) / 2, 255);
}

// Each block counts in shared memory, then adds its counts to the whole.
__global__ void count_levels(const uint8_t* grey, uint32_t* histogram, int pixels) {
    __shared__ uint32_t counts[256];
    for (int level = threadIdx.x; level < 256; level += blockDim.x) counts[level] = 0;
    __syncthreads();
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < pixels; i += gridDim.x * blockDim.x) {
        atomicAdd(&counts[grey[i]], 1);
    }
    __syncthreads();
    for (int level = threadIdx.x; level < 256; level += blockDim.x) {
        atomicAdd(&histogram[level], counts[level]);
    }
}

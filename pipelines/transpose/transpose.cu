constexpr int SIDE = 32;

// out[x][y] is the mean of the 3 x 3 elements that start at in[y][x]. A block is SIDE threads wide, and
// turns its square in shared memory so that both the reads and the writes run along rows.
__global__ void smooth_and_transpose(const float* in, int in_stride, float* out, int out_stride,
                                     int width, int height) {
    __shared__ float square[SIDE][SIDE + 1];  // the extra column avoids bank conflicts
    int left = blockIdx.x * SIDE, top = blockIdx.y * SIDE;

    for (int row = threadIdx.y; row < SIDE; row += blockDim.y) {
        int x = left + threadIdx.x, y = top + row;
        if (x >= width || y >= height) continue;
        float sum = 0;
        for (int down = 0; down < 3; ++down) {
            for (int across = 0; across < 3; ++across) sum += in[(y + down) * in_stride + x + across];
        }
        square[row][threadIdx.x] = sum / 9;
    }
    __syncthreads();
    for (int row = threadIdx.y; row < SIDE; row += blockDim.y) {
        int x = left + row, y = top + threadIdx.x;
        if (x < width && y < height) out[x * out_stride + y] = square[threadIdx.x][row];
    }
}

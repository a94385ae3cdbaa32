// Interleaved RGB bytes to one plane a colour, from -1 to 1. blockIdx.y is the photo.
__global__ void to_planes(const unsigned char* photos, float* pixels, int area) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= area) return;
    size_t start = size_t(blockIdx.y) * area * 3;
    for (int c = 0; c < 3; ++c) pixels[start + c * area + i] = photos[start + i * 3 + c] / 127.5f - 1;
}

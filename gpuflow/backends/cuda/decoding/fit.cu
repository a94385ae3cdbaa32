// Turns decoded pixels upright and fits them to a port. The arithmetic is that of Pillow's filters
// on bytes: weights of 22 bits, and a rounding to bytes after each direction.
#include <cuda_fp16.h>

enum Layout { GREY = 1, NV12 = 2, RGB = 3, RGBX = 4 };
enum Filter { NEAREST = 0, BILINEAR = 1, BICUBIC = 2 };  // how far each reaches

// One direction of the upright image, whose part from `first` to `last` becomes `count` pixels from `start`.
// Those may reach past the port's edges.
struct Axis {
    float first, last;
    int length, start, count, flipped;
    // Where its entries begin in the job's table, and their size: a position, a number, and the weights.
    int table, entry;
};

struct Job {
    unsigned char* pixels;
    const unsigned char* chroma;
    long long table;  // in words from the first job
    int pitch;
    short layout, filtered;
    Axis axes[2];  // down, across
    int transposed, down_first;
    // For NV12: black's level, luma's gain, and the shares of V in red, U and V in green, and U in blue.
    float black, gain, red_v, green_u, green_v, blue_u;
};

constexpr int BITS = 22, HALF = 1 << (BITS - 1);

__device__ int predicted(int filter, int left, int above, int corner) {
    int to_left = abs(above - corner), to_above = abs(left - corner), to_corner = abs(left + above - 2 * corner);
    int nearest = to_left <= min(to_above, to_corner) ? left : to_above <= to_corner ? above : corner;
    return filter == 4 ? nearest : filter == 3 ? (left + above) / 2 : filter == 2 ? above : filter ? left : 0;
}

// Undoes a PNG's filters, with a block for each image. A pixel needs those to its left and above it, so each
// thread takes a row, and keeps one pixel behind the thread above.
__global__ void gpuflow_unfilter(const Job* jobs) {
    const Job& job = jobs[blockIdx.x];
    if (!job.filtered) return;
    int height = job.axes[0].length, width = job.axes[1].length, bytes = job.layout, pitch = job.pitch;
    for (int top = 0; top < height; top += blockDim.x) {
        int y = top + threadIdx.x, rows = min(int(blockDim.x), height - top), left[3] = {}, corner[3] = {};
        unsigned char* line = job.pixels + (long long)min(y, height - 1) * pitch;
        int filter = line[-1];
        for (int step = 0; step < width + rows - 1; ++step) {
            int x = step - int(threadIdx.x);
            for (int channel = 0; channel < 3; ++channel) {
                if (y >= height || x < 0 || x >= width || channel >= bytes) break;
                unsigned char* sample = line + x * bytes + channel;
                int above = y ? sample[-pitch] : 0;
                left[channel] = *sample += predicted(filter, left[channel], above, corner[channel]);
                corner[channel] = above;
            }
            __syncthreads();
        }
    }
}

// Products are rounded by themselves, as on the host; a fused multiply-add could move a weight.
__device__ double weight_at(int filter, int position, double centre, double narrowing) {
    double x = fabs(__dmul_rn(position - centre + 0.5, narrowing));
    if (filter == BILINEAR) return fmax(1.0 - x, 0.0);
    if (x < 1) return __dmul_rn(__dmul_rn(__dmul_rn(1.5, x) - 2.5, x), x) + 1;
    return x < 2 ? (__dmul_rn(__dmul_rn(x - 5, x) + 8, x) - 4) * -0.5 : 0.0;
}

__global__ void gpuflow_weigh(Job* jobs, int filter) {
    const Job& job = jobs[blockIdx.z];
    const Axis& axis = job.axes[blockIdx.y];
    double scale = double(axis.last - axis.first) / axis.count, step = fmax(scale, 1.0), narrowing = 1.0 / step;
    for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < axis.count; index += gridDim.x * blockDim.x) {
        int* entry = (int*)jobs + job.table + axis.table + index * axis.entry;
        if (filter == NEAREST) {
            // Pillow adds its steps up, which decides where a centre falls on an edge.
            double centre = axis.first + scale * 0.5;
            for (int passed = 0; passed < index; ++passed) centre += scale;
            entry[0] = min(int(centre), axis.length - 1), entry[1] = 1, entry[2] = 1 << BITS;
            continue;
        }
        double centre = axis.first + __dmul_rn(index + 0.5, scale), reach = filter * step, total = 0;
        int from = max(int(centre - reach + 0.5), 0), number = min(int(centre + reach + 0.5), axis.length) - from;
        entry[0] = from, entry[1] = number;
        for (int tap = 0; tap < number; ++tap) total += weight_at(filter, from + tap, centre, narrowing);
        for (int tap = 0; tap < number; ++tap) {
            double weight = weight_at(filter, from + tap, centre, narrowing) / total * (1 << BITS);
            entry[2 + tap] = int(weight < 0 ? weight - 0.5 : weight + 0.5);
        }
    }
}

__device__ int level(float value) { return min(max(int(value + 0.5f), 0), 255); }

__device__ int3 stored_pixel(const Job& job, int row, int column) {
    const unsigned char* line = job.pixels + (long long)row * job.pitch;
    if (job.layout == GREY) return make_int3(line[column], line[column], line[column]);
    if (job.layout != NV12) {
        const unsigned char* pixel = line + column * job.layout;
        return make_int3(pixel[0], pixel[1], pixel[2]);
    }
    const unsigned char* pair = job.chroma + (long long)(row / 2) * job.pitch + (column & ~1);
    float y = (line[column] - job.black) * job.gain, u = pair[0] - 128.0f, v = pair[1] - 128.0f;
    return make_int3(
        level(y + job.red_v * v), level(y - job.green_u * u - job.green_v * v), level(y + job.blue_u * u));
}

__device__ int stored(const Axis& axis, int position) { return axis.flipped ? axis.length - 1 - position : position; }

__device__ int3 upright_pixel(const Job& job, int y, int x, bool grey) {
    y = stored(job.axes[0], y), x = stored(job.axes[1], x);
    int3 pixel = stored_pixel(job, job.transposed ? x : y, job.transposed ? y : x);
    if (grey) pixel.x = (pixel.x * 19595 + pixel.y * 38470 + pixel.z * 7471 + 0x8000) >> 16;
    return pixel;
}

__device__ void add(int3& sum, int3 pixel, int weight) {
    sum.x += pixel.x * weight, sum.y += pixel.y * weight, sum.z += pixel.z * weight;
}

__device__ int rounded(int sum) { return min(max(sum >> BITS, 0), 255); }

__device__ int3 rounded(int3 sum) { return make_int3(rounded(sum.x), rounded(sum.y), rounded(sum.z)); }

template <typename T>
__global__ void gpuflow_fit(const Job* __restrict__ jobs, T* images, int height, int width, int channels, float fill) {
    const Job job = jobs[blockIdx.z];
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || y >= height) return;
    T* result = images + (((long long)blockIdx.z * height + y) * width + x) * channels;
    y -= job.axes[0].start, x -= job.axes[1].start;
    if (y < 0 || y >= job.axes[0].count || x < 0 || x >= job.axes[1].count) {
        for (int channel = 0; channel < channels; ++channel) result[channel] = T(fill);
        return;
    }
    const int* table = (const int*)jobs + job.table;
    const int* down = table + job.axes[0].table + y * job.axes[0].entry;
    const int* across = table + job.axes[1].table + x * job.axes[1].entry;
    const int *inner = job.down_first ? down : across, *outer = job.down_first ? across : down;
    int3 sum = make_int3(HALF, HALF, HALF);
    // Photos in colour take a quicker way, by the bytes from one upright pixel to the next.
    bool is_plain = job.layout >= RGB && channels > 1;
    int by_row = job.transposed ? job.layout : job.pitch, by_column = job.transposed ? job.pitch : job.layout;
    const unsigned char* corner = job.pixels + (long long)stored(job.axes[0], down[0]) * by_row +
                                  (long long)stored(job.axes[1], across[0]) * by_column;
    if (job.axes[0].flipped) by_row = -by_row;
    if (job.axes[1].flipped) by_column = -by_column;
    int by_line = job.down_first ? by_column : by_row, by_tap = job.down_first ? by_row : by_column;
    for (int line = 0; line < outer[1]; ++line) {
        int3 part = make_int3(HALF, HALF, HALF);
        const unsigned char* pixel = corner + (long long)line * by_line;
        for (int tap = 0; is_plain && tap < inner[1]; ++tap, pixel += by_tap)
            add(part, make_int3(pixel[0], pixel[1], pixel[2]), inner[2 + tap]);
        for (int tap = 0; !is_plain && tap < inner[1]; ++tap) {
            int row = down[0] + (job.down_first ? tap : line), column = across[0] + (job.down_first ? line : tap);
            add(part, upright_pixel(job, row, column, channels == 1), inner[2 + tap]);
        }
        add(sum, rounded(part), outer[2 + line]);
    }
    sum = rounded(sum);
    result[0] = T(float(sum.x));
    if (channels > 1) result[1] = T(float(sum.y)), result[2] = T(float(sum.z));
    if (channels > 3) result[3] = T(255.0f);
}

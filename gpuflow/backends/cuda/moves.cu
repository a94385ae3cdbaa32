// Copies and fills as kernels: for strided regions, and where the copy engine takes longer to start than to finish.

constexpr int MOST_AXES = 17;

// Axes run from the innermost outwards. Strides are in bytes.
struct Walk {
    long long words;
    long long axes;
    long long length[MOST_AXES], source[MOST_AXES], destination[MOST_AXES];
};

struct Offsets {
    long long source, destination;
};

__device__ __forceinline__ Offsets locate(const Walk& walk, long long index) {
    Offsets at{0, 0};
    int axis = 0;
    for (; axis < walk.axes - 1; ++axis) {
        long long outer = index / walk.length[axis];
        long long inner = index - outer * walk.length[axis];
        at.source += inner * walk.source[axis];
        at.destination += inner * walk.destination[axis];
        index = outer;
    }
    return {at.source + index * walk.source[axis], at.destination + index * walk.destination[axis]};
}

__device__ __forceinline__ long long first_index() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ __forceinline__ long long index_step() { return (long long)gridDim.x * blockDim.x; }

template <class Word>
__global__ void gpuflow_copy(char* destination, const char* source, const __grid_constant__ Walk walk) {
    for (long long index = first_index(); index < walk.words; index += index_step()) {
        Offsets at = locate(walk, index);
        *(Word*)(destination + at.destination) = *(const Word*)(source + at.source);
    }
}

template <class Word>
__global__ void gpuflow_fill(char* destination, Word value, const __grid_constant__ Walk walk) {
    for (long long index = first_index(); index < walk.words; index += index_step())
        *(Word*)(destination + locate(walk, index).destination) = value;
}

// The strides are in bytes, and those of the sizes in elements.
struct Corners {
    long long images, height, width, image_stride, row_stride, pixel_bytes, size_stride, side_stride;
};

// Copies the top left corner of each image, a row a block. Rows are rounded up to whole words.
template <class Word>
__global__ void gpuflow_corners(char* destination, const char* source, const int* sizes, const __grid_constant__ Corners all) {
    for (long long line = blockIdx.x; line < all.images * all.height; line += gridDim.x) {
        long long image = line / all.height, row = line - image * all.height;
        const int* size = sizes + image * all.size_stride;
        if (row >= size[0]) continue;
        long long width = size[all.side_stride] < all.width ? size[all.side_stride] : all.width;
        long long start = image * all.image_stride + row * all.row_stride, step = blockDim.x * sizeof(Word);
        for (long long at = threadIdx.x * sizeof(Word); at < width * all.pixel_bytes; at += step)
            *(Word*)(destination + start + at) = *(const Word*)(source + start + at);
    }
}

struct Piece {
    char* destination;
    const char* source;
    long long bytes;
};

template <class Word>
__device__ __forceinline__ void copy_piece(Piece piece) {
    int words = piece.bytes / sizeof(Word);
    for (int index = threadIdx.x; index < words; index += blockDim.x)
        ((Word*)piece.destination)[index] = ((const Word*)piece.source)[index];
    int rest = words * sizeof(Word) + threadIdx.x;
    if (rest < piece.bytes) piece.destination[rest] = piece.source[rest];
}

// One block a piece.
__global__ void gpuflow_gather(const Piece* pieces) {
    Piece piece = pieces[blockIdx.x];
    unsigned long long addresses = (unsigned long long)piece.destination | (unsigned long long)piece.source;
    if (addresses % 16 == 0) copy_piece<uint4>(piece);
    else if (addresses % 4 == 0) copy_piece<unsigned>(piece);
    else copy_piece<char>(piece);
}

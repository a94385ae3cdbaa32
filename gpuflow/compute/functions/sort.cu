// A stable radix sort of rows, a byte at a time from the lowest. A block holds a tile of EACH keys a thread.
namespace sort {

ANY int digit_of(T value, int byte) { return key_of(value) >> 8 * byte & 255; }

// A warp holds one stretch of the tile. Behind the row's end come keys that stay last.
template <int THREADS, int EACH, bool PLACES, class T> struct Tile {
    static constexpr int WARPS = THREADS / 32, BINS = 256 / THREADS;
    struct Shared {
        Bits<T> passing[THREADS * EACH];
        int counts[WARPS][256], totals[WARPS];
    };
    T values[EACH];
    int places[EACH], length;

    static INLINE int index(int turn) { return threadIdx.x / 32 * 32 * EACH + turn * 32 + threadIdx.x % 32; }

    // Without `from`, the places count up from `first`.
    INLINE void load(const T* row, const int* from, int first) {
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn) {
            const int at = first + (index(turn) < length ? index(turn) : 0);
            values[turn] = row[at];
            if (PLACES) places[turn] = from ? from[at] : at;
        }
    }

    template <class V> static INLINE void move(V (&own)[EACH], const int (&ranks)[EACH], Shared& shared) {
        V* passing = (V*)shared.passing;
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn) passing[ranks[turn]] = own[turn];
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn) own[turn] = passing[index(turn)];
        __syncthreads();
    }

    // Afterwards `counts[0]` has the index at which each digit starts.
    INLINE void order_by(int byte, Shared& shared) {
        const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        int* counts = shared.counts[warp];
        for (int digit = lane; digit < 256; digit += 32) counts[digit] = 0;
        __syncwarp();
        int ranks[EACH];
        const auto digit_at = [&](int at) { return index(at) < length ? digit_of(values[at], byte) : 255; };
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn) {
            const int digit = digit_at(turn);
            uint32 alike = ~0u;
#pragma unroll
            for (int bit = 1; bit < 256; bit *= 2) {
                const uint32 votes = __ballot_sync(~0u, digit & bit);
                alike &= digit & bit ? votes : ~votes;
            }
            const int ahead = __popc(alike & ((1u << lane) - 1));
            const int earlier = ahead ? 0 : atomicAdd(&counts[digit], __popc(alike));
            ranks[turn] = __shfl_sync(~0u, earlier, __ffs(alike) - 1) + ahead;
            __syncwarp();
        }
        __syncthreads();
        const int first = threadIdx.x * BINS;
        int own = 0;
        for (int digit = first; digit < first + BINS; ++digit) {
            for (int other = 0; other < WARPS; ++other) own += shared.counts[other][digit];
        }
        int start = own;
        for (int distance = 1; distance < 32; distance *= 2) {
            const int earlier = __shfl_up_sync(~0u, start, distance);
            if (lane >= distance) start += earlier;
        }
        if (lane == 31) shared.totals[warp] = start;
        __syncthreads();
        start -= own;
        for (int other = 0; other < warp; ++other) start += shared.totals[other];
        for (int digit = first; digit < first + BINS; ++digit) {
            for (int other = 0; other < WARPS; ++other) {
                const int count = shared.counts[other][digit];
                shared.counts[other][digit] = start;
                start += count;
            }
        }
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < EACH; ++turn) ranks[turn] += counts[digit_at(turn)];
        move(values, ranks, shared);
        if (PLACES) move(places, ranks, shared);
    }
};

// For rows of one tile. The result is their places if PLACES, and else their values.
template <int LENGTH, int THREADS, int EACH, bool PLACES, class T, class Result>
__device__ void whole(const T* __restrict__ rows, Result* __restrict__ result) {
    using Own = Tile<THREADS, EACH, PLACES, T>;
    __shared__ typename Own::Shared shared;
    const long long start = (long long)blockIdx.x * LENGTH;
    Own tile;
    tile.length = LENGTH;
    tile.load(rows + start, nullptr, 0);
#pragma unroll 1
    for (int byte = 0; byte < sizeof(T); ++byte) tile.order_by(byte, shared);
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
        if (tile.index(turn) >= LENGTH) continue;
        result[start + tile.index(turn)] = PLACES ? Result(tile.places[turn]) : Result(tile.values[turn]);
    }
}

// For longer rows: how often each tile has each digit, as [row, digit, tile].
template <int LENGTH, int EACH, int BYTE, class T>
__device__ void count(const T* __restrict__ rows, int* counts) {
    constexpr int SIZE = 256 * EACH, TILES = (LENGTH + SIZE - 1) / SIZE;
    __shared__ int seen[256];
    const long long row = blockIdx.x / TILES;
    const int number = blockIdx.x % TILES, first = number * SIZE + threadIdx.x;
    T values[EACH];
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
        values[turn] = rows[row * LENGTH + minimum(first + turn * 256, LENGTH - 1)];
    }
    seen[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
        if (first + turn * 256 < LENGTH) atomicAdd(&seen[digit_of(values[turn], BYTE)], 1);
    }
    __syncthreads();
    counts[(row * 256 + threadIdx.x) * TILES + number] = seen[threadIdx.x];
}

// `ends` has the running sums of those counts, and `from` the places so far, if there are any.
template <int LENGTH, int EACH, int BYTE, bool PLACES, class T>
__device__ void spread(const T* __restrict__ rows, const int* __restrict__ ends, const int* __restrict__ from,
                       T* __restrict__ values, int* __restrict__ places = nullptr) {
    constexpr int SIZE = 256 * EACH, TILES = (LENGTH + SIZE - 1) / SIZE;
    using Own = Tile<256, EACH, PLACES, T>;
    __shared__ typename Own::Shared shared;
    const long long row = blockIdx.x / TILES, start = row * LENGTH;
    const int number = blockIdx.x % TILES, cell = threadIdx.x * TILES + number;
    const int before = cell ? ends[row * 256 * TILES + cell - 1] : 0;
    Own tile;
    tile.length = LENGTH % SIZE ? minimum(LENGTH - number * SIZE, SIZE) : SIZE;
    tile.load(rows + start, BYTE && PLACES ? from + start : nullptr, number * SIZE);
    tile.order_by(BYTE, shared);
    int* shifts = shared.counts[0];
    shifts[threadIdx.x] = before - shifts[threadIdx.x];
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
        if (tile.index(turn) >= tile.length) continue;
        const long long to = start + shifts[digit_of(tile.values[turn], BYTE)] + tile.index(turn);
        if (!PLACES || BYTE + 1 < sizeof(T)) values[to] = tile.values[turn];
        if (PLACES) places[to] = tile.places[turn];
    }
}

// Batcher's merge exchange, of which the compiler keeps what the result needs.
template <int P, int Q, int R, int D, int TOP, int COUNT, class T> INLINE void exchange(T (&values)[COUNT]) {
#pragma unroll
    for (int low = 0; low < COUNT - D; ++low) {
        if ((low & P) != R) continue;
        const T a = values[low], b = values[low + D];
        values[low] = a < b ? a : b, values[low + D] = a < b ? b : a;
    }
    if constexpr (Q != P) exchange<P, Q / 2, P, Q - P, TOP>(values);
    else if constexpr (P > 1) exchange<P / 2, TOP, 0, P / 2, TOP>(values);
}

// The value of this rank among a few; or NaN, if any is. TOP is the power of two below their number.
template <int RANK, int TOP, class T, class... Rest> INLINE T ranked(T first, Rest... rest) {
    T values[] = {first, rest...}, lost = T(0);
#pragma unroll
    for (const T value : values) lost = value != value ? value : lost;
    exchange<TOP, TOP, 0, TOP, TOP>(values);
    return lost != lost ? lost : values[RANK];
}

}  // namespace sort

// The K largest of each row, in order. A block takes a row.

// A key, and then the index turned round, so that no two are equal and the lower index wins.
struct Rank {
    unsigned long long key;
    unsigned place;
};

template <class T> __device__ Rank rank_of(const T* row, int index) {
    return {uint64(key_of(row[index])) << (64 - 8 * sizeof(T)), ~unsigned(index)};
}

__device__ inline bool precedes(Rank a, Rank b) { return a.key != b.key ? a.key > b.key : a.place > b.place; }

// For a few of a row that fits in registers: each round takes the best that comes after the last one taken.
template <int LENGTH, int K, int THREADS, class T>
__device__ void top_few(const T* __restrict__ rows, T* values, int* indexes) {
    constexpr int EACH = (LENGTH + THREADS - 1) / THREADS;
    const long long number = blockIdx.x;
    const T* row = rows + number * LENGTH;
    const auto better = [](Rank a, Rank b) { return precedes(a, b) ? a : b; };
    Rank own[EACH], last = {};
#pragma unroll
    for (int turn = 0; turn < EACH; ++turn) {
        const int index = turn * THREADS + threadIdx.x;
        own[turn] = index < LENGTH ? rank_of(row, index) : Rank{};
    }
    int index = 0;
    for (int slot = 0; slot < K; ++slot) {
        Rank best = {};
#pragma unroll
        for (const Rank rank : own) best = !slot || precedes(last, rank) ? better(rank, best) : best;
        last = across<THREADS, 1, THREADS>(best, better);
        if (threadIdx.x == slot) index = ~last.place;
    }
    if (threadIdx.x < K) {
        values[number * K + threadIdx.x] = row[index];
        indexes[number * K + threadIdx.x] = index;
    }
}

// The bits of a byte of the rank. Digits are counted from the key's first; the place's start at 8.
__device__ inline Rank digit_bits(int digit, unsigned byte) {
    if (digit < 8) return {(unsigned long long)byte << (56 - 8 * digit), 0};
    return {0, byte << (88 - 8 * digit)};
}

// The least rank, cut after as many digits as it takes, that just K of the row reach.
template <int LENGTH, int K, class T> __device__ Rank threshold(const T* row) {
    __shared__ int counts[256], chosen, still_wanted;
    Rank found = {}, known = {};
    int wanted = K;
    for (int digit = 0; digit < 12 && wanted; digit = digit + 1 == sizeof(T) ? 8 : digit + 1) {
        if (threadIdx.x < 256) counts[threadIdx.x] = 0;
        __syncthreads();
        for (int index = threadIdx.x; index < LENGTH; index += blockDim.x) {
            const Rank own = rank_of(row, index);
            if ((own.key & known.key) != found.key || (own.place & known.place) != found.place) continue;
            const unsigned byte = digit < 8 ? own.key >> (56 - 8 * digit) : own.place >> (88 - 8 * digit);
            atomicAdd(&counts[byte & 255], 1);
        }
        __syncthreads();
        if (threadIdx.x < 32) {  // each lane takes eight bytes, from the highest down
            const int highest = 255 - 8 * threadIdx.x;
            int own = 0;
            for (int step = 0; step < 8; ++step) own += counts[highest - step];
            int above = own;
            for (int distance = 1; distance < 32; distance *= 2) {
                const int earlier = __shfl_up_sync(~0u, above, distance);
                if (threadIdx.x >= distance) above += earlier;
            }
            above -= own;
            for (int step = 0; step < 8; ++step) {
                const int count = counts[highest - step];
                if (above < wanted && wanted <= above + count) {
                    chosen = highest - step;
                    still_wanted = wanted == above + count ? 0 : wanted - above;
                }
                above += count;
            }
        }
        __syncthreads();
        const Rank bits = digit_bits(digit, chosen), mask = digit_bits(digit, 255);
        found = {found.key | bits.key, found.place | bits.place};
        known = {known.key | mask.key, known.place | mask.place};
        wanted = still_wanted;
    }
    return found;
}

// Finds the K-th by the digits of the keys, collects those that reach it, and sorts them.
// ROOM is K rounded up to a power of two. `spare` is used where that is too much for shared memory.
template <int LENGTH, int K, int ROOM, bool IN_SHARED, class T>
__device__ void topk(const T* __restrict__ rows, T* values, int* indexes, unsigned long long* spare) {
    __shared__ Rank near[IN_SHARED ? ROOM : 1];
    __shared__ int taken;
    const long long number = blockIdx.x;
    const T* row = rows + number * LENGTH;
    Rank* best = IN_SHARED ? near : (Rank*)spare + number * ROOM;
    if (threadIdx.x == 0) taken = 0;
    const Rank least = K < LENGTH ? threshold<LENGTH, K>(row) : Rank{};
    for (int slot = K + threadIdx.x; slot < ROOM; slot += blockDim.x) best[slot] = Rank{};
    __syncthreads();
    for (int index = threadIdx.x; index < LENGTH; index += blockDim.x) {
        const Rank own = rank_of(row, index);
        if (!precedes(least, own)) best[K < LENGTH ? atomicAdd(&taken, 1) : index] = own;
    }
    __syncthreads();
    for (int run = 2; run <= ROOM; run *= 2) {  // a bitonic sort
        for (int distance = run / 2; distance; distance /= 2) {
            for (int pair = threadIdx.x; pair < ROOM / 2; pair += blockDim.x) {
                const int low = 2 * pair - (pair & (distance - 1));
                const Rank a = best[low], b = best[low + distance];
                if (precedes(b, a) == !(low & run)) best[low] = b, best[low + distance] = a;
            }
            __syncthreads();
        }
    }
    for (int slot = threadIdx.x; slot < K; slot += blockDim.x) {
        const int index = ~best[slot].place;
        values[number * K + slot] = row[index];
        indexes[number * K + slot] = index;
    }
}

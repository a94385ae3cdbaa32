// A filter with feedback, in the transposed direct form II. A thread takes a chunk of a row.
namespace recurrence {

// `taps` is [2, ORDER + 1]: b and a, each divided by a[0].
template <int ORDER, class T> struct Filter {
    T b[ORDER + 1], a[ORDER + 1];

    INLINE Filter(const T* taps) {
#pragma unroll
        for (int at = 0; at <= ORDER; ++at) b[at] = taps[at], a[at] = taps[ORDER + 1 + at];
    }

    INLINE T step(T x, T (&state)[ORDER]) const {
        const T y = add(state[0], multiply(b[0], x));
#pragma unroll
        for (int at = 1; at <= ORDER; ++at) {
            const T fed = multiply(x, b[at]);
            state[at - 1] = subtract(at < ORDER ? add(state[at % ORDER], fed) : fed, multiply(y, a[at]));
        }
        return y;
    }
};

// From each chunk's state in `starts` to that in `ends`. Past a row's end the state stays, and `ys` is 0.
template <long long ROWS, int LENGTH, int CHUNK, int ORDER, bool WRITES, class T, class S>
__device__ void run(const T* taps, const S* __restrict__ xs, const int* lengths, const T* starts, T* ends,
                    S* __restrict__ ys = nullptr) {
    constexpr int CHUNKS = (LENGTH + CHUNK - 1) / CHUNK, AHEAD = 16;
    const long long number = blockIdx.x * (long long)blockDim.x + threadIdx.x, row = number / CHUNKS;
    if (row >= ROWS) return;
    const Filter<ORDER, T> filter(taps);
    const int first = number % CHUNKS * CHUNK, last = minimum(first + CHUNK, LENGTH), length = lengths[row];
    T state[ORDER];
#pragma unroll
    for (int at = 0; at < ORDER; ++at) state[at] = starts[number * ORDER + at];
    for (int start = first; start < last; start += AHEAD) {
        S own[AHEAD];
#pragma unroll
        for (int at = 0; at < AHEAD; ++at) own[at] = xs[row * LENGTH + minimum(start + at, last - 1)];
#pragma unroll
        for (int at = 0; at < AHEAD; ++at) {
            const T y = start + at < minimum(last, length) ? filter.step(cast<T>(own[at]), state) : T{};
            if (WRITES && start + at < last) ys[row * LENGTH + start + at] = cast<S>(y);
        }
    }
#pragma unroll
    for (int at = 0; at < ORDER; ++at) ends[number * ORDER + at] = state[at];
}

// Each chunk's first state, from that of its row and what each chunk leaves when it starts at rest.
template <long long ROWS, int CHUNKS, int CHUNK, int ORDER, class T>
__device__ void carry(const T* taps, const T* firsts, const T* __restrict__ left, T* __restrict__ starts) {
    const long long row = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (row >= ROWS) return;
    const Filter<ORDER, T> filter(taps);
    T decay[ORDER][ORDER], state[ORDER];
    for (int from = 0; from < ORDER; ++from) {
        for (int at = 0; at < ORDER; ++at) decay[from][at] = cast<T>(double(at == from));
        state[from] = firsts[row * ORDER + from];
    }
    for (int turn = 0; turn < CHUNK; ++turn) {
        for (int from = 0; from < ORDER; ++from) filter.step(T{}, decay[from]);
    }
#pragma unroll 8
    for (long long number = row * CHUNKS; number < (row + 1) * CHUNKS; ++number) {
        T next[ORDER];
        for (int at = 0; at < ORDER; ++at) {
            starts[number * ORDER + at] = state[at];
            next[at] = left[number * ORDER + at];
            for (int from = 0; from < ORDER; ++from) {
                next[at] = add(next[at], multiply(decay[from][at], state[from]));
            }
        }
        for (int at = 0; at < ORDER; ++at) state[at] = next[at];
    }
}

}  // namespace recurrence

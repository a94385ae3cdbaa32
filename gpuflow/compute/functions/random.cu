// Random numbers. They use only what IEEE 754 rounds exactly, so every back end gives the same bits.
namespace random {

// Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
INLINE uint4 philox(uint64 low, uint64 high, uint64 key) {
    uint32 a = low, b = low >> 32, c = high, d = high >> 32, first = key, second = key >> 32;
#pragma unroll
    for (int turn = 0; turn < 10; ++turn) {
        const uint64 left = uint64(a) * 0xD2511F53u, right = uint64(c) * 0xCD9E8D57u;
        a = uint32(right >> 32) ^ b ^ first, b = right;
        c = uint32(left >> 32) ^ d ^ second, d = left;
        first += 0x9E3779B9u, second += 0xBB67AE85u;
    }
    return make_uint4(a, b, c, d);
}

// A block has four words for floats, or two for doubles.
template <class T> INLINE Bits<T> word(uint4 block, int lane) {
    const bool is_late = sizeof(T) == 4 ? lane & 2 : lane;
    const uint32 low = is_late ? block.z : block.x, high = is_late ? block.w : block.y;
    if constexpr (sizeof(T) == 4) return lane & 1 ? high : low; else return uint64(high) << 32 | low;
}

// From 0 to below 1, with so many binary digits.
template <class T, int DIGITS> INLINE T uniform(uint4 block, int lane) {
    return T(word<T>(block, lane) >> (8 * sizeof(T) - DIGITS)) * (1 / T(1ULL << DIGITS));
}

// Below the bound, for which 0 stands for 2 ** 64. With all 128 bits, no bound has a bias that could be seen.
INLINE uint64 below(uint4 block, uint64 bound) {
    const uint64 high = word<double>(block, 0), middle = high * bound;
    const bool carries = middle + __umul64hi(word<double>(block, 1), bound) < middle;
    return bound ? __umul64hi(high, bound) + carries : high;
}

INLINE float fused(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return fma(a, b, c); }

// Of a positive, normal number: by the series of atanh, on a fraction between 0.75 and 1.5.
ANY T logarithm(T x) {
    constexpr int DIGITS = sizeof(T) == 4 ? 23 : 52, ONE = sizeof(T) == 4 ? 127 : 1023;
    Bits<T> bits;
    memcpy(&bits, &x, sizeof x);
    const int power = int((bits + (Bits<T>(1) << (DIGITS - 1))) >> DIGITS) - ONE;
    bits -= Bits<T>(power) << DIGITS;
    memcpy(&x, &bits, sizeof x);
    // 1 / (x + 1) by Newton's steps, which need no branch as a division does.
    T inverse = fused(x, T(-0.225), T(0.7312)), sum = 0;
#pragma unroll
    for (int step = 0; step < (sizeof(T) == 4 ? 2 : 4); ++step) {
        inverse = fused(fused(-(x + 1), inverse, T(1)), inverse, inverse);
    }
    const T ratio = (x - 1) * inverse, square = ratio * ratio;
#pragma unroll
    for (int odd = sizeof(T) == 4 ? 9 : 23; odd > 0; odd -= 2) sum = fused(sum, square, T(2) / odd);
    return fused(T(power), T(0.6931471805599453), ratio * sum);
}

// With mean 1, and never negative. Large values come from small words, which have the finest steps.
ANY T exponential(Bits<T> bits) {
    constexpr T STEP = sizeof(T) == 4 ? 0x1p-32 : 0x1p-64;
    return T(0) - logarithm(fused(T(bits), STEP, STEP / 2));
}

ANY T waited(uint4 block, int lane) { return exponential<T>(word<T>(block, lane)); }

// The series of sin(x) / x from ORDER 1, or that of cos(x) from ORDER 0.
template <int ORDER, class T> INLINE T series(T square, T term) {
    if constexpr (ORDER > (sizeof(T) == 4 ? 7 : 15)) return term;
    else return fused(series<ORDER + 2>(square, -term / T((ORDER + 1) * (ORDER + 2))), square, term);
}

// Box and Muller's. Two lanes share a point: a radius, an angle within 45 degrees of 0, and three flips.
template <class T> INLINE T normal(uint4 block, int lane) {
    constexpr int SIZE = 8 * sizeof(T);
    const T radius = sqrt(2 * exponential<T>(word<T>(block, lane & 2)));
    const Bits<T> bits = word<T>(block, lane | 1);
    const T angle = T(bits >> 3) * (T(0.7853981633974483) / T(1ULL << (SIZE - 3)));
    const T sine = angle * series<1>(angle * angle, T(1)), cosine = series<0>(angle * angle, T(1));
    const T size = radius * ((bits ^ lane) & 1 ? sine : cosine);
    return bits & (lane & 1 ? 2 : 4) ? -size : size;
}

// The largest of logits plus these is a draw from their softmax. Small words give large values here too.
INLINE float gumbel(uint4 block, int lane) {
    const uint32 bits = word<float>(block, lane);
    const float near = fmaf(float(bits), 0x1p-32f, 0x1p-33f);
    return -logarithm(bits >> 20 ? exponential<float>(~bits) : fmaf(near / 2, near, near));
}

}  // namespace random

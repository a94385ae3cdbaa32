// Integer intrinsics, and min and max.
#pragma once

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned __brev(unsigned x) {
    x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
    x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
    return __builtin_bswap32((x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f));
}

inline unsigned long long __brevll(unsigned long long x) {
    return uint64_t(__brev(x)) << 32 | __brev(x >> 32);
}

inline unsigned __fns(unsigned mask, unsigned base, int offset) {
    if (offset == 0) return mask >> base & 1 ? base : ~0u;
    const int step = offset > 0 ? 1 : -1;
    for (unsigned bit = base; bit < 32; bit += step)
        if ((mask >> bit & 1) && (offset -= step) == 0) return bit;
    return ~0u;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = uint64_t(high) << 32 | low;
    unsigned result = 0;
    for (int byte = 0; byte < 4; ++byte)
        result |= unsigned(bytes >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
    return result;
}

inline int __mul24(int x, int y) {
    return unsigned(int(unsigned(x) << 8) >> 8) * unsigned(int(unsigned(y) << 8) >> 8);
}
inline unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
inline int __mulhi(int x, int y) { return int64_t(x) * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return uint64_t(x) * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return __int128(x) * y >> 64; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return __uint128_t(x) * y >> 64;
}
inline int __hadd(int x, int y) { return (int64_t(x) + y) >> 1; }
inline int __rhadd(int x, int y) { return (int64_t(x) + y + 1) >> 1; }
inline unsigned __uhadd(unsigned x, unsigned y) { return (uint64_t(x) + y) >> 1; }
inline unsigned __urhadd(unsigned x, unsigned y) { return (uint64_t(x) + y + 1) >> 1; }
inline unsigned __sad(int x, int y, unsigned sum) {
    return sum + (x > y ? unsigned(x) - y : unsigned(y) - x);
}
inline unsigned __usad(unsigned x, unsigned y, unsigned sum) { return sum + (x > y ? x - y : y - x); }

inline unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}

inline unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
    return (uint64_t(high) << 32 | low) >> (shift < 32 ? shift : 32);
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_lc(low, high, shift % 32);
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return __funnelshift_rc(low, high, shift % 32);
}

#define GPUFLOW_DOT_PRODUCTS(T, Byte, Short, Bytes, Shorts) \
    inline T __dp4a(Bytes a, Bytes b, T sum) { return sum + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; } \
    inline T __dp2a_lo(Shorts a, Bytes b, T sum) { return sum + a.x * b.x + a.y * b.y; } \
    inline T __dp2a_hi(Shorts a, Bytes b, T sum) { return sum + a.x * b.z + a.y * b.w; } \
    inline T __dp4a(T a, T b, T sum) { \
        return __dp4a(gpuflow::host::bits_as<Bytes>(a), gpuflow::host::bits_as<Bytes>(b), sum); \
    } \
    inline T __dp2a_lo(T a, T b, T sum) { return sum + Short(a) * Byte(b) + Short(a >> 16) * Byte(b >> 8); } \
    inline T __dp2a_hi(T a, T b, T sum) { return __dp2a_lo(a, b >> 16, sum); }

GPUFLOW_DOT_PRODUCTS(int, int8_t, int16_t, char4, short2)
GPUFLOW_DOT_PRODUCTS(unsigned, uint8_t, uint16_t, uchar4, ushort2)

// Plain overloads, as in CUDA, so that they win over std::min and a source's own templates.
#define GPUFLOW_EXTREMES(Result, A, B, least, greatest) \
    inline Result least(A a, B b) { return (Result)a < (Result)b ? (Result)a : (Result)b; } \
    inline Result greatest(A a, B b) { return (Result)a > (Result)b ? (Result)a : (Result)b; }
#define GPUFLOW_INTEGER_EXTREMES(T) \
    GPUFLOW_EXTREMES(T, T, T, min, max) \
    GPUFLOW_EXTREMES(unsigned T, unsigned T, unsigned T, min, max) \
    GPUFLOW_EXTREMES(unsigned T, unsigned T, T, min, max) \
    GPUFLOW_EXTREMES(unsigned T, T, unsigned T, min, max)

GPUFLOW_INTEGER_EXTREMES(int)
GPUFLOW_INTEGER_EXTREMES(long)
GPUFLOW_INTEGER_EXTREMES(long long)
GPUFLOW_EXTREMES(unsigned, unsigned, unsigned, umin, umax)
GPUFLOW_EXTREMES(long long, long long, long long, llmin, llmax)
GPUFLOW_EXTREMES(unsigned long long, unsigned long long, unsigned long long, ullmin, ullmax)

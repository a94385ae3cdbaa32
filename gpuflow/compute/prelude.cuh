// NumPy's types and element functions. Each is defined for all its inputs, as C++'s own are not.
#ifdef WITH_FLOAT8
#include <cuda_fp8.h>
#endif
#ifdef WITH_BFLOAT16
#include <cuda_bf16.h>
#endif
#if defined(WITH_FLOAT16) || defined(WITH_FLOAT8)
#include <cuda_fp16.h>
#endif

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
// These are only stored: all arithmetic is on floats.
struct float16 { uint16 bits; };
struct bfloat16 { uint16 bits; };
struct float8_e4m3fn { uint8 bits; };
struct float8_e5m2 { uint8 bits; };
template <class T> struct alignas(2 * sizeof(T)) Complex { T re, im; };
using complex64 = Complex<float>;
using complex128 = Complex<double>;

#define INLINE __device__ __forceinline__
#define ANY template <class T> INLINE

namespace gf {

template <class T> struct Traits {
    static constexpr bool real = T(0.5) * 2 == 1, has_sign = T(-1) < T(0);
};
template <int BYTES> struct Word { using Type = uint32; };
template <> struct Word<8> { using Type = uint64; };
// Unsigned arithmetic wraps round, as NumPy's integers do.
template <class T> using Bits = typename Word<sizeof(T)>::Type;
template <class T> struct To {};

template <class T, class S> INLINE T convert(S x, To<T>) {
    if constexpr (Traits<S>::real && !Traits<T>::real) {
        constexpr T most = T(~0ULL >> (64 - 8 * sizeof(T) + Traits<T>::has_sign)), least = ~most;
        return x != x ? T(0) : x <= S(least) ? least : x >= S(most) ? most : T(x);
    } else {
        return T(x);
    }
}
template <class S> INLINE bool convert(S x, To<bool>) { return x != S(0); }
template <class T, class S> INLINE Complex<T> convert(S x, To<Complex<T>>) { return {T(x), T(0)}; }
#ifdef WITH_FLOAT16
template <class S> INLINE float16 convert(S x, To<float16>) { return {__half_as_ushort(__float2half(x))}; }
INLINE float16 convert(double x, To<float16>) { return {__half_as_ushort(__double2half(x))}; }
INLINE float widen(float16 x) { return __half2float(__ushort_as_half(x.bits)); }
#endif
#ifdef WITH_BFLOAT16
ANY bfloat16 convert(T x, To<bfloat16>) { return {__bfloat16_as_ushort(__float2bfloat16(x))}; }
INLINE float widen(bfloat16 x) { return __uint_as_float(uint32(x.bits) << 16); }
#endif
#ifdef WITH_FLOAT8
#define FLOAT8(Type, KIND) \
    ANY Type convert(T x, To<Type>) { return {__nv_cvt_float_to_fp8(x, __NV_NOSAT, KIND)}; } \
    INLINE float widen(Type x) { return __half2float(__half(__nv_cvt_fp8_to_halfraw(x.bits, KIND))); }
FLOAT8(float8_e4m3fn, __NV_E4M3)
FLOAT8(float8_e5m2, __NV_E5M2)
#endif
ANY T widen(T x) { return x; }

template <class T, class S> INLINE T from_complex(Complex<S> x, To<T> to) { return convert(x.re, to); }
template <class S> INLINE bool from_complex(Complex<S> x, To<bool>) { return x.re != 0 || x.im != 0; }
template <class T, class S> INLINE Complex<T> from_complex(Complex<S> x, To<Complex<T>>) {
    return {T(x.re), T(x.im)};
}
template <class T, class S> INLINE T cast(S x) { return convert(widen(x), To<T>()); }
template <class T, class S> INLINE T cast(Complex<S> x) { return from_complex(x, To<T>()); }
template <class T, class S> INLINE T clamp(S x, T last) {
    return x < S(0) ? T(0) : Bits<S>(x) > Bits<T>(last) ? last : T(x);
}

#define WRAPPING(name, op) \
    ANY T name(T a, T b) { \
        if constexpr (Traits<T>::real) return a op b; else return T(Bits<T>(a) op Bits<T>(b)); \
    }
WRAPPING(add, +) WRAPPING(subtract, -) WRAPPING(multiply, *)
#define OPERATOR(Result, name, op) ANY Result name(T a, T b) { return a op b; }
OPERATOR(T, divide, /) OPERATOR(T, bitwise_and, &) OPERATOR(T, bitwise_or, |) OPERATOR(T, bitwise_xor, ^)
OPERATOR(bool, equal, ==) OPERATOR(bool, not_equal, !=) OPERATOR(bool, less, <) OPERATOR(bool, less_equal, <=)
OPERATOR(bool, greater, >) OPERATOR(bool, greater_equal, >=)
// The bits of a / b, in a third of the instructions if b is a constant. Nothing may overflow or underflow.
INLINE float divide_moderate(float a, float b) {
    const float inverse = 1 / b, near = a * inverse;
    return copysignf(fmaf(fmaf(-near, b, a), inverse, near), near);  // a zero keeps its sign
}
#define UNARY(name, c) \
    INLINE float name(float x) { return ::c##f(x); } \
    INLINE double name(double x) { return ::c(x); }
#define BINARY(name, c) \
    INLINE float name(float a, float b) { return ::c##f(a, b); } \
    INLINE double name(double a, double b) { return ::c(a, b); }
UNARY(sqrt, sqrt) UNARY(exp, exp) UNARY(log, log) UNARY(log2, log2) UNARY(log10, log10) UNARY(log1p, log1p)
UNARY(sin, sin) UNARY(cos, cos) UNARY(tan, tan) UNARY(sinh, sinh) UNARY(cosh, cosh) UNARY(tanh, tanh)
UNARY(arcsin, asin) UNARY(arccos, acos) UNARY(arctan, atan) UNARY(expm1, expm1) UNARY(erfc, erfc)
UNARY(erf, erf) UNARY(floor, floor) UNARY(ceil, ceil) UNARY(rint, rint) UNARY(absolute, fabs)
BINARY(arctan2, atan2) BINARY(hypot, hypot) BINARY(power, pow) BINARY(modulus, fmod)
BINARY(with_sign, copysign)

ANY T floor(T x) { return x; }
ANY T ceil(T x) { return x; }
ANY T positive(T x) { return x; }
ANY T conjugate(T x) { return x; }
ANY T negative(T x) { if constexpr (Traits<T>::real) return -x; else return subtract(T(0), x); }
ANY T absolute(T x) { return x < T(0) ? negative(x) : x; }
ANY T sign(T x) { return x != x ? x : T((x > T(0)) - (x < T(0))); }
ANY T invert(T x) { return ~x; }
INLINE bool invert(bool x) { return !x; }
ANY bool is_nan(T x) { return x != x; }
ANY bool is_finite(T x) { return x - x == 0; }
ANY T minimum(T a, T b) { return a < b || a != a ? a : b; }
ANY T maximum(T a, T b) { return a > b || a != a ? a : b; }
ANY T left_shift(T a, T b) { return uint64(b) < 8 * sizeof(T) ? T(Bits<T>(a) << b) : T(0); }
ANY T right_shift(T a, T b) { return uint64(b) < 8 * sizeof(T) ? T(a >> b) : T(a < T(0) ? -1 : 0); }

ANY T remainder(T a, T b) {
    T rest;
    if constexpr (Traits<T>::real) {
        if ((rest = modulus(a, b)) == 0) return with_sign(T(0), b);
    } else {
        if (b == 0 || (Traits<T>::has_sign && b == T(-1)) || (rest = a % b) == 0) return 0;
    }
    return (rest < T(0)) != (b < T(0)) ? T(rest + b) : rest;
}

ANY T floor_divide(T a, T b) {
    if constexpr (Traits<T>::real) {
        if (b == 0) return a / b;
        const T rest = modulus(a, b), near = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
        return near == 0 ? with_sign(T(0), a / b) : floor(near) + T(near - floor(near) > T(0.5));
    } else {
        if (b == 0 || (Traits<T>::has_sign && b == T(-1))) return multiply(a, b);
        return a / b - (a % b != 0 && (a < T(0)) != (b < T(0)));
    }
}

ANY T power(T base, T exponent) {
    T result = 1;
    for (; exponent > 0; exponent >>= 1, base = multiply(base, base)) {
        if (exponent & 1) result = multiply(result, base);
    }
    return result;
}

// Unsigned, and in the order of the values. NaN is the largest, and the two zeros are equal.
ANY Bits<T> key_of(T value) {
    constexpr Bits<T> TOP = Bits<T>(1) << (8 * sizeof(T) - 1), ALL = TOP | (TOP - 1);
    if constexpr (Traits<T>::real) {
        Bits<T> bits;
        value += T(0);
        memcpy(&bits, &value, sizeof value);
        return value != value ? ALL : bits & TOP ? ~bits : bits | TOP;
    } else {
        return (Bits<T>(value) ^ (Traits<T>::has_sign ? TOP : 0)) & ALL;
    }
}

#define C Complex<T>
ANY C joined(T re, T im) { return {re, im}; }
ANY T real(C x) { return x.re; }
ANY T imag(C x) { return x.im; }
ANY T absolute(C x) { return hypot(x.re, x.im); }
ANY C scale(C x, T factor) { return {x.re * factor, x.im * factor}; }
ANY C conjugate(C x) { return {x.re, -x.im}; }
ANY C negative(C x) { return {-x.re, -x.im}; }
ANY C rint(C x) { return {rint(x.re), rint(x.im)}; }
ANY C add(C a, C b) { return {a.re + b.re, a.im + b.im}; }
ANY C subtract(C a, C b) { return {a.re - b.re, a.im - b.im}; }
ANY C multiply(C a, C b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
ANY bool equal(C a, C b) { return a.re == b.re && a.im == b.im; }
ANY bool not_equal(C a, C b) { return !equal(a, b); }
ANY bool is_nan(C x) { return is_nan(x.re) || is_nan(x.im); }
ANY bool is_finite(C x) { return is_finite(x.re) && is_finite(x.im); }
ANY C sign(C x) { const T length = absolute(x); return length == 0 ? C{} : C{x.re / length, x.im / length}; }
ANY C exp(C x) { return x.im == 0 ? C{exp(x.re), x.im} : scale(C{cos(x.im), sin(x.im)}, exp(x.re)); }
ANY C log(C x) { return {log(absolute(x)), arctan2(x.im, x.re)}; }
ANY C log2(C x) { return scale(log(x), T(1.4426950408889634)); }
ANY C log10(C x) { return scale(log(x), T(0.4342944819032518)); }
ANY C log1p(C x) { return log(C{1 + x.re, x.im}); }
ANY C sin(C x) { return {sin(x.re) * cosh(x.im), cos(x.re) * sinh(x.im)}; }
ANY C cos(C x) { return {cos(x.re) * cosh(x.im), -sin(x.re) * sinh(x.im)}; }
ANY C sinh(C x) { return {sinh(x.re) * cos(x.im), cosh(x.re) * sin(x.im)}; }
ANY C cosh(C x) { return {cosh(x.re) * cos(x.im), sinh(x.re) * sin(x.im)}; }

ANY C expm1(C x) {
    const T half = sin(x.im / 2);
    return {expm1(x.re) * cos(x.im) - 2 * half * half, exp(x.re) * sin(x.im)};
}

ANY C divide(C a, C b) {  // by the larger part, so that nothing overflows early
    if (b.re == 0 && b.im == 0) return {a.re / T(0), a.im / T(0)};
    if (absolute(b.re) < absolute(b.im)) a = {a.im, -a.re}, b = {b.im, -b.re};
    const T ratio = b.im / b.re;
    return scale(C{a.re + a.im * ratio, a.im - a.re * ratio}, 1 / (b.re + b.im * ratio));
}

ANY C sqrt(C x) {
    const T larger = sqrt((absolute(x.re) + absolute(x)) / 2);
    const T smaller = larger == 0 ? 0 : absolute(x.im) / (2 * larger);
    return x.re >= 0 ? C{larger, with_sign(smaller, x.im)} : C{smaller, with_sign(larger, x.im)};
}

ANY C tanh(C x) {
    const T along = tanh(x.re), across = tan(x.im);
    return divide(C{along, across}, C{1, along * across});
}

ANY C tan(C x) { const C turned = tanh(C{-x.im, x.re}); return {turned.im, -turned.re}; }

ANY C power(C a, C b) {
    return equal(b, C{}) ? C{1, 0} : equal(a, C{}) && b.re > 0 ? a : exp(multiply(log(a), b));
}
#undef C

// Neighbouring elements in one access of up to 16 bytes.
template <class T, int COUNT> struct Pack { T at[COUNT]; };
template <int BYTES> struct Access { using Type = uint4; };
template <> struct Access<8> { using Type = uint2; };
template <> struct Access<4> { using Type = uint32; };
template <> struct Access<2> { using Type = uint16; };

template <int COUNT, bool STREAMED = false, class T> INLINE Pack<T, COUNT> load(const T* from) {
    const auto place = (const typename Access<COUNT * sizeof(T)>::Type*)from;
    const auto bytes = STREAMED ? __ldcs(place) : *place;
    Pack<T, COUNT> pack;
    memcpy(&pack, &bytes, sizeof pack);
    return pack;
}

template <class T, class... Values> INLINE void store(T* to, Values... values) {
    const Pack<T, sizeof...(Values)> pack = {{values...}};
    typename Access<sizeof pack>::Type bytes;
    memcpy(&bytes, &pack, sizeof pack);
    *(decltype(bytes)*)to = bytes;
}

ANY T from_lane(T value, int lane) {
    uint32 words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof value);
    for (uint32& word : words) word = __shfl_sync(~0u, word, lane);
    memcpy(&value, words, sizeof value);
    return value;
}

// Combines the values of LANES threads that are STRIDE apart, in a fixed order. Each of them gets the result.
template <int LANES, int STRIDE, int BLOCK, class T, class Combine>
INLINE T across(T value, Combine combine) {
    constexpr int TEAM = LANES * STRIDE;
#pragma unroll
    for (int distance = STRIDE; distance < (TEAM < 32 ? TEAM : 32); distance *= 2) {
        const T other = from_lane(value, threadIdx.x % 32 ^ distance);
        value = threadIdx.x & distance ? combine(other, value) : combine(value, other);
    }
    if constexpr (TEAM > 32) {
        __shared__ T parts[BLOCK / 32][STRIDE];
        const int first = threadIdx.x / TEAM * (TEAM / 32), beside = threadIdx.x % STRIDE;
        if (threadIdx.x % 32 < STRIDE) parts[threadIdx.x / 32][beside] = value;
        __syncthreads();
        value = parts[first][beside];
#pragma unroll
        for (int warp = 1; warp < TEAM / 32; ++warp) value = combine(value, parts[first + warp][beside]);
        __syncthreads();
    }
    return value;
}

}  // namespace gf

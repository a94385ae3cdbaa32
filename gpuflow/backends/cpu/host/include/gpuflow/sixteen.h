// A 16-bit floating-point type, its pair, and their functions. cuda_fp16.h and cuda_bf16.h each include this,
// having named the two types, their format, and the word that stands for them in the names of functions.
#define GPUFLOW_JOIN_(a, b, c) a##b##c
#define GPUFLOW_JOIN(a, b, c) GPUFLOW_JOIN_(a, b, c)
#define GPUFLOW_NAME(prefix, suffix) GPUFLOW_JOIN(prefix, GPUFLOW_WORD, suffix)
#define GPUFLOW_ONE_RAW GPUFLOW_JOIN(GPUFLOW_ONE, _raw, )
#define GPUFLOW_TWO_RAW GPUFLOW_JOIN(GPUFLOW_TWO, _raw, )

struct GPUFLOW_ONE_RAW {
    unsigned short x;
};
struct alignas(4) GPUFLOW_TWO_RAW {
    unsigned short x, y;
};

struct GPUFLOW_ONE {
    unsigned short __x;

    GPUFLOW_ONE() = default;
    constexpr GPUFLOW_ONE(GPUFLOW_ONE_RAW raw) : __x(raw.x) {}
    template <class T, gpuflow::host::If<gpuflow::host::is_number<T>> = 0> GPUFLOW_ONE(T value)
        : __x(GPUFLOW_FORMAT::encode(gpuflow::host::widen(value))) {}
    // From the other 16-bit type.
    template <class T, class = decltype(T::__x), gpuflow::host::If<sizeof(T) == 2> = 0>
    explicit GPUFLOW_ONE(T value) : GPUFLOW_ONE(float(value)) {}

    operator float() const { return GPUFLOW_FORMAT::decode(__x); }
    constexpr operator GPUFLOW_ONE_RAW() const { return {__x}; }

    // As in CUDA, volatile values go through the raw type.
    operator GPUFLOW_ONE_RAW() const volatile { return {__x}; }
    GPUFLOW_ONE& operator=(GPUFLOW_ONE_RAW raw) { return __x = raw.x, *this; }
    volatile GPUFLOW_ONE& operator=(GPUFLOW_ONE_RAW raw) volatile { return __x = raw.x, *this; }
};

struct alignas(4) GPUFLOW_TWO {
    GPUFLOW_ONE
    x, y;

    GPUFLOW_TWO() = default;
    constexpr GPUFLOW_TWO(GPUFLOW_ONE x, GPUFLOW_ONE y) : x(x), y(y) {}
    constexpr GPUFLOW_TWO(GPUFLOW_TWO_RAW raw) : x(GPUFLOW_ONE_RAW{raw.x}), y(GPUFLOW_ONE_RAW{raw.y}) {}
    constexpr operator GPUFLOW_TWO_RAW() const { return {x.__x, y.__x}; }
};

// Conversions.
#define GPUFLOW_NARROW(name, mode, From) \
    inline GPUFLOW_ONE name(From x) { \
        return GPUFLOW_ONE_RAW{uint16_t(GPUFLOW_FORMAT::encode(gpuflow::host::widen(x), mode))}; \
    }
#define GPUFLOW_WHOLE(name, mode, To) \
    inline To name(GPUFLOW_ONE x) { return gpuflow::host::to_integer<To, mode>(float(x)); }
#define GPUFLOW_EACH_NAMED(define, name, T) GPUFLOW_EACH_ROUNDING(define, name, T)
#define GPUFLOW_BOTH_WAYS(word, T) \
    GPUFLOW_EACH_NAMED(GPUFLOW_NARROW, GPUFLOW_NAME(__##word##2, ), T) \
    GPUFLOW_EACH_NAMED(GPUFLOW_WHOLE, GPUFLOW_NAME(__, 2##word), T)

GPUFLOW_EACH_NAMED(GPUFLOW_NARROW, GPUFLOW_NAME(__float2, ), float)
GPUFLOW_NARROW(GPUFLOW_NAME(__float2, ), gpuflow::host::rn, float)
GPUFLOW_NARROW(GPUFLOW_NAME(__double2, ), gpuflow::host::rn, double)
GPUFLOW_BOTH_WAYS(short, short)
GPUFLOW_BOTH_WAYS(ushort, unsigned short)
GPUFLOW_BOTH_WAYS(int, int)
GPUFLOW_BOTH_WAYS(uint, unsigned)
GPUFLOW_BOTH_WAYS(ll, long long)
GPUFLOW_BOTH_WAYS(ull, unsigned long long)
GPUFLOW_WHOLE(GPUFLOW_NAME(__, 2char_rz), gpuflow::host::rz, signed char)
GPUFLOW_WHOLE(GPUFLOW_NAME(__, 2uchar_rz), gpuflow::host::rz, unsigned char)

inline float GPUFLOW_NAME(__, 2float)(GPUFLOW_ONE x) { return x; }
inline short GPUFLOW_NAME(__, _as_short)(GPUFLOW_ONE x) { return x.__x; }
inline unsigned short GPUFLOW_NAME(__, _as_ushort)(GPUFLOW_ONE x) { return x.__x; }
inline GPUFLOW_ONE GPUFLOW_NAME(__ushort_as_, )(unsigned short bits) { return GPUFLOW_ONE_RAW{bits}; }
inline GPUFLOW_ONE GPUFLOW_NAME(__short_as_, )(short bits) { return GPUFLOW_ONE_RAW{uint16_t(bits)}; }

inline GPUFLOW_TWO GPUFLOW_NAME(make_, 2)(GPUFLOW_ONE x, GPUFLOW_ONE y) { return {x, y}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__halves2, 2)(GPUFLOW_ONE x, GPUFLOW_ONE y) { return {x, y}; }
inline GPUFLOW_TWO GPUFLOW_JOIN(GPUFLOW_NAME(__, 2), GPUFLOW_WORD, 2)(GPUFLOW_ONE x) { return {x, x}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__float2, 2_rn)(float x) { return {x, x}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__floats2, 2_rn)(float x, float y) { return {x, y}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__float22, 2_rn)(float2 pair) { return {pair.x, pair.y}; }
inline float2 GPUFLOW_NAME(__, 22float2)(GPUFLOW_TWO pair) { return {pair.x, pair.y}; }
inline float __low2float(GPUFLOW_TWO pair) { return pair.x; }
inline float __high2float(GPUFLOW_TWO pair) { return pair.y; }
inline GPUFLOW_ONE GPUFLOW_NAME(__low2, )(GPUFLOW_TWO pair) { return pair.x; }
inline GPUFLOW_ONE GPUFLOW_NAME(__high2, )(GPUFLOW_TWO pair) { return pair.y; }
inline GPUFLOW_TWO GPUFLOW_NAME(__low2, 2)(GPUFLOW_TWO pair) { return {pair.x, pair.x}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__high2, 2)(GPUFLOW_TWO pair) { return {pair.y, pair.y}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__lows2, 2)(GPUFLOW_TWO a, GPUFLOW_TWO b) { return {a.x, b.x}; }
inline GPUFLOW_TWO GPUFLOW_NAME(__highs2, 2)(GPUFLOW_TWO a, GPUFLOW_TWO b) { return {a.y, b.y}; }
inline GPUFLOW_TWO __lowhigh2highlow(GPUFLOW_TWO pair) { return {pair.y, pair.x}; }

// Each function is worked out in double, on a, b and c, and rounded once.
#define GPUFLOW_UNARY(one, two, result) \
    inline GPUFLOW_ONE one(GPUFLOW_ONE x) { \
        const double a = x; \
        return result; \
    } \
    inline GPUFLOW_TWO two(GPUFLOW_TWO x) { return {one(x.x), one(x.y)}; }
#define GPUFLOW_BINARY(name, suffix, result) \
    inline GPUFLOW_ONE __h##name##suffix(GPUFLOW_ONE x, GPUFLOW_ONE y) { \
        const double a = x, b = y; \
        return result; \
    } \
    inline GPUFLOW_TWO __h##name##2##suffix(GPUFLOW_TWO x, GPUFLOW_TWO y) { \
        return {__h##name##suffix(x.x, y.x), __h##name##suffix(x.y, y.y)}; \
    }
#define GPUFLOW_FUSED(suffix, result) \
    inline GPUFLOW_ONE __hfma##suffix(GPUFLOW_ONE x, GPUFLOW_ONE y, GPUFLOW_ONE z) { \
        const double a = x, b = y, c = z; \
        return result; \
    } \
    inline GPUFLOW_TWO __hfma2##suffix(GPUFLOW_TWO x, GPUFLOW_TWO y, GPUFLOW_TWO z) { \
        return {__hfma##suffix(x.x, y.x, z.x), __hfma##suffix(x.y, y.y, z.y)}; \
    }
#define GPUFLOW_OPERATOR(T, symbol, function) \
    inline T operator symbol(const T& a, const T& b) { return function(a, b); } \
    inline T& operator symbol## = (T & a, const T& b) { return a = function(a, b); }
#define GPUFLOW_ARITHMETIC(name, symbol) \
    GPUFLOW_BINARY(name, , a symbol b) \
    GPUFLOW_BINARY(name, _rn, a symbol b) \
    GPUFLOW_BINARY(name, _sat, min(max(a symbol b, 0.0), 1.0)) \
    GPUFLOW_OPERATOR(GPUFLOW_ONE, symbol, __h##name) \
    GPUFLOW_OPERATOR(GPUFLOW_TWO, symbol, __h##name##2)
#define GPUFLOW_FUNCTION(name, result) GPUFLOW_UNARY(h##name, h2##name, result)

GPUFLOW_ARITHMETIC(add, +)
GPUFLOW_ARITHMETIC(sub, -)
GPUFLOW_ARITHMETIC(mul, *)
GPUFLOW_ARITHMETIC(div, /)
GPUFLOW_BINARY(max, , max(a, b))
GPUFLOW_BINARY(max, _nan, a != a || b != b ? NAN : max(a, b))
GPUFLOW_BINARY(min, , min(a, b))
GPUFLOW_BINARY(min, _nan, a != a || b != b ? NAN : min(a, b))
GPUFLOW_FUSED(, a* b + c)
GPUFLOW_FUSED(_sat, min(max(a* b + c, 0.0), 1.0))
GPUFLOW_FUSED(_relu, a* b + c < 0 ? 0 : a * b + c)
GPUFLOW_UNARY(__habs, __habs2, fabs(a))
GPUFLOW_UNARY(__hneg, __hneg2, -a)
GPUFLOW_FUNCTION(sqrt, sqrt(a))
GPUFLOW_FUNCTION(rsqrt, 1 / sqrt(a))
GPUFLOW_FUNCTION(rcp, 1 / a)
GPUFLOW_FUNCTION(exp, exp(a))
GPUFLOW_FUNCTION(exp2, exp2(a))
GPUFLOW_FUNCTION(exp10, exp10(a))
GPUFLOW_FUNCTION(log, log(a))
GPUFLOW_FUNCTION(log2, log2(a))
GPUFLOW_FUNCTION(log10, log10(a))
GPUFLOW_FUNCTION(sin, sin(a))
GPUFLOW_FUNCTION(cos, cos(a))
GPUFLOW_FUNCTION(tanh, tanh(a))
GPUFLOW_FUNCTION(tanh_approx, tanh(a))
GPUFLOW_FUNCTION(ceil, ceil(a))
GPUFLOW_FUNCTION(floor, floor(a))
GPUFLOW_FUNCTION(rint, rint(a))
GPUFLOW_FUNCTION(trunc, trunc(a))

inline GPUFLOW_TWO __h2div(GPUFLOW_TWO a, GPUFLOW_TWO b) { return a / b; }

inline GPUFLOW_TWO __hcmadd(GPUFLOW_TWO a, GPUFLOW_TWO b, GPUFLOW_TWO c) {
    return {__hfma(__hneg(a.y), b.y, __hfma(a.x, b.x, c.x)), __hfma(a.y, b.x, __hfma(a.x, b.y, c.y))};
}

#define GPUFLOW_SIGNS_AND_STEPS(T, negate, ...) \
    inline T operator+(const T& a) { return a; } \
    inline T operator-(const T& a) { return negate(a); } \
    inline T& operator++(T& a) { return a += T(__VA_ARGS__); } \
    inline T& operator--(T& a) { return a -= T(__VA_ARGS__); } \
    inline T operator++(T& a, int) { \
        const T before = a; \
        return ++a, before; \
    } \
    inline T operator--(T& a, int) { \
        const T before = a; \
        return --a, before; \
    }
GPUFLOW_SIGNS_AND_STEPS(GPUFLOW_ONE, __hneg, 1)
GPUFLOW_SIGNS_AND_STEPS(GPUFLOW_TWO, __hneg2, 1, 1)

// Comparisons. Those whose names end in u also hold when either side is NaN.
#define GPUFLOW_TEST(name, result) \
    inline bool __h##name(GPUFLOW_ONE x, GPUFLOW_ONE y) { \
        const float a = x, b = y; \
        return result; \
    } \
    inline bool __hb##name##2(GPUFLOW_TWO a, GPUFLOW_TWO b) { \
        return __h##name(a.x, b.x) && __h##name(a.y, b.y); \
    } \
    inline GPUFLOW_TWO __h##name##2(GPUFLOW_TWO a, GPUFLOW_TWO b) { \
        return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; \
    } \
    inline unsigned __h##name##2_mask(GPUFLOW_TWO a, GPUFLOW_TWO b) { \
        return __h##name(a.x, b.x) * 0xffffu | __h##name(a.y, b.y) * 0xffff0000u; \
    }
#define GPUFLOW_COMPARISON(name, symbol, used_by_operator) \
    GPUFLOW_TEST(name, a == a && b == b && a symbol b) \
    GPUFLOW_TEST(name##u, a != a || b != b || a symbol b) \
    inline bool operator symbol(const GPUFLOW_ONE& a, const GPUFLOW_ONE& b) { \
        return __h##used_by_operator(a, b); \
    } \
    inline bool operator symbol(const GPUFLOW_TWO& a, const GPUFLOW_TWO& b) { \
        return __hb##used_by_operator##2(a, b); \
    }
GPUFLOW_COMPARISON(eq, ==, eq)
GPUFLOW_COMPARISON(ne, !=, neu)
GPUFLOW_COMPARISON(lt, <, lt)
GPUFLOW_COMPARISON(le, <=, le)
GPUFLOW_COMPARISON(gt, >, gt)
GPUFLOW_COMPARISON(ge, >=, ge)

inline bool __hisnan(GPUFLOW_ONE x) { return x != x; }
inline GPUFLOW_TWO __hisnan2(GPUFLOW_TWO x) { return {__hisnan(x.x), __hisnan(x.y)}; }
inline int __hisinf(GPUFLOW_ONE x) { return (float(x) == INFINITY) - (float(x) == -INFINITY); }

#undef GPUFLOW_ONE
#undef GPUFLOW_TWO
#undef GPUFLOW_WORD
#undef GPUFLOW_FORMAT

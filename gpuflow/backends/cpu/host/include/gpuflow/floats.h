// The mathematical functions that CUDA adds to C's, and C++'s overloads of C's own.
#pragma once

// The overloads are templates, which <cmath> may join without a clash, and then takes precedence over.
#define GPUFLOW_IF_FLOAT(T) template <class T, gpuflow::host::If<gpuflow::host::same<T, float>> = 0>
#define GPUFLOW_OVERLOAD1(name) \
    GPUFLOW_IF_FLOAT(T) auto name(T x) { return name##f(x); }
#define GPUFLOW_OVERLOAD2(name) \
    GPUFLOW_IF_FLOAT(T) T name(T x, T y) { return name##f(x, y); }
#define GPUFLOW_OVERLOAD_WITH(name, Second) \
    GPUFLOW_IF_FLOAT(T) T name(T x, gpuflow::host::Given<Second> y) { return name##f(x, y); }

GPUFLOW_OVERLOAD1(acos)
GPUFLOW_OVERLOAD1(acosh)
GPUFLOW_OVERLOAD1(asin)
GPUFLOW_OVERLOAD1(asinh)
GPUFLOW_OVERLOAD1(atan)
GPUFLOW_OVERLOAD1(atanh)
GPUFLOW_OVERLOAD1(cbrt)
GPUFLOW_OVERLOAD1(ceil)
GPUFLOW_OVERLOAD1(cos)
GPUFLOW_OVERLOAD1(cosh)
GPUFLOW_OVERLOAD1(erf)
GPUFLOW_OVERLOAD1(erfc)
GPUFLOW_OVERLOAD1(exp)
GPUFLOW_OVERLOAD1(exp2)
GPUFLOW_OVERLOAD1(exp10)
GPUFLOW_OVERLOAD1(expm1)
GPUFLOW_OVERLOAD1(fabs)
GPUFLOW_OVERLOAD1(floor)
GPUFLOW_OVERLOAD1(ilogb)
GPUFLOW_OVERLOAD1(lgamma)
GPUFLOW_OVERLOAD1(llrint)
GPUFLOW_OVERLOAD1(llround)
GPUFLOW_OVERLOAD1(log)
GPUFLOW_OVERLOAD1(log10)
GPUFLOW_OVERLOAD1(log1p)
GPUFLOW_OVERLOAD1(log2)
GPUFLOW_OVERLOAD1(logb)
GPUFLOW_OVERLOAD1(lrint)
GPUFLOW_OVERLOAD1(lround)
GPUFLOW_OVERLOAD1(nearbyint)
GPUFLOW_OVERLOAD1(rint)
GPUFLOW_OVERLOAD1(round)
GPUFLOW_OVERLOAD1(sin)
GPUFLOW_OVERLOAD1(sinh)
GPUFLOW_OVERLOAD1(sqrt)
GPUFLOW_OVERLOAD1(tan)
GPUFLOW_OVERLOAD1(tanh)
GPUFLOW_OVERLOAD1(tgamma)
GPUFLOW_OVERLOAD1(trunc)
GPUFLOW_OVERLOAD1(j0)
GPUFLOW_OVERLOAD1(j1)
GPUFLOW_OVERLOAD1(y0)
GPUFLOW_OVERLOAD1(y1)
GPUFLOW_OVERLOAD2(atan2)
GPUFLOW_OVERLOAD2(copysign)
GPUFLOW_OVERLOAD2(fdim)
GPUFLOW_OVERLOAD2(fmax)
GPUFLOW_OVERLOAD2(fmin)
GPUFLOW_OVERLOAD2(fmod)
GPUFLOW_OVERLOAD2(hypot)
GPUFLOW_OVERLOAD2(nextafter)
GPUFLOW_OVERLOAD2(pow)
GPUFLOW_OVERLOAD2(remainder)
GPUFLOW_OVERLOAD_WITH(ldexp, int)
GPUFLOW_OVERLOAD_WITH(scalbn, int)
GPUFLOW_OVERLOAD_WITH(frexp, int*)
GPUFLOW_OVERLOAD_WITH(modf, float*)
// The empty pack ranks it below the template in <cmath>, which it would otherwise tie with.
template <class T, class U, class... None>
gpuflow::host::If<gpuflow::host::same<T, float> && gpuflow::host::same<U, int>, T> pow(T x, U y, None...) {
    return powf(x, y);
}
GPUFLOW_IF_FLOAT(T) T fma(T x, T y, T z) { return fmaf(x, y, z); }
GPUFLOW_IF_FLOAT(T) T remquo(T x, T y, int* quotient) { return remquof(x, y, quotient); }
inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

template <class T, gpuflow::host::If<gpuflow::host::one_of<T, float, double, long, long long>> = 0>
T abs(T x) {
    if constexpr (gpuflow::host::is_real<T>)
        return fabs(x);
    else
        return x < 0 ? -x : x;
}

#undef isnan
#undef isinf
#undef isfinite
#undef signbit
#define GPUFLOW_CLASSIFY(name) \
    template <class T, gpuflow::host::If<gpuflow::host::is_real<T>> = 0> bool name(T x) { \
        return __builtin_##name(x); \
    }
GPUFLOW_CLASSIFY(isnan)
GPUFLOW_CLASSIFY(isinf)
GPUFLOW_CLASSIFY(isfinite)
GPUFLOW_CLASSIFY(signbit)

// Like fmin and fmax they pass over NaN, but need no call into the C library.
#define GPUFLOW_REAL_EXTREMES(Result, A, B) \
    inline Result min(A a, B b) { return a < b || b != b ? a : b; } \
    inline Result max(A a, B b) { return a > b || b != b ? a : b; }
GPUFLOW_REAL_EXTREMES(float, float, float)
GPUFLOW_REAL_EXTREMES(double, double, double)
GPUFLOW_REAL_EXTREMES(double, float, double)
GPUFLOW_REAL_EXTREMES(double, double, float)

namespace gpuflow::host {

// Reduces to a quarter turn first, exactly, so that whole and half arguments give exact results.
inline void sine_cosine_pi(double x, double* sine, double* cosine) {
    const double turn = fmod(x, 2.0), quarters = rint(2 * turn), angle = (turn - quarters / 2) * M_PI;
    const double values[] = {sin(angle), cos(angle), 0 - sin(angle), -cos(angle)};
    const int quarter = turn == turn ? int(quarters) & 3 : 0;
    *sine = values[quarter];
    *cosine = values[(quarter + 1) & 3];
}

inline double scaled_erfc(double x) {
    if (x < 25) return exp(x * x) * (1 + fma(x, x, -opaque(x * x))) * erfc(x);
    double sum = 1, term = 1;
    for (int n = 1; n < 9; ++n) sum += term *= (0.5 - n) / (x * x);
    return sum / x * (M_2_SQRTPI / 2);
}

// Newton's method on log(erfc), which is concave, so that it converges from the first guess above the root.
inline double inverse_erfc(double y) {
    if (y > 1) return -inverse_erfc(2 - y);
    if (!(y > 0)) return y == 0 ? INFINITY : NAN;
    double x = sqrt(-log(y));
    for (int step = 0; step < 7; ++step)
        x += (log(scaled_erfc(x)) - x * x - log(y)) * scaled_erfc(x) / M_2_SQRTPI;
    return x;
}

inline double inverse_erf(double y) {
    if (!(fabs(y) < 0.5)) return copysign(inverse_erfc(1 - fabs(y)), y);
    double x = y / M_2_SQRTPI;
    for (int step = 0; step < 5; ++step) x -= (erf(x) - y) * exp(x * x) / M_2_SQRTPI;
    return x;
}

inline double bessel_i(int order, double x) {
    double term = order ? x / 2 : 1, sum = term;
    for (int k = 1; fabs(term) > fabs(sum) * 1e-17; ++k) sum += term *= x * x / 4 / (k * double(k + order));
    return sum;
}

template <class T> double length(int count, const T* parts) {
    double total = 0;
    for (int part = 0; part < count; ++part) total = hypot(total, double(parts[part]));
    return total;
}

}  // namespace gpuflow::host

// With C linkage and noexcept, since the C library declares some of these names, more in each new version.
#define GPUFLOW_C_FUNCTION extern "C" inline
#define GPUFLOW_REAL1(name, result) \
    GPUFLOW_C_FUNCTION double name(double x) noexcept { return result; } \
    GPUFLOW_C_FUNCTION float name##f(float x) noexcept { return name(double(x)); } \
    GPUFLOW_OVERLOAD1(name)

GPUFLOW_C_FUNCTION void sincospi(double x, double* sine, double* cosine) noexcept {
    gpuflow::host::sine_cosine_pi(x, sine, cosine);
}

GPUFLOW_C_FUNCTION void sincospif(float x, float* sine, float* cosine) noexcept {
    double wide_sine, wide_cosine;
    sincospi(x, &wide_sine, &wide_cosine);
    *sine = wide_sine;
    *cosine = wide_cosine;
}

inline void sincospi(float x, float* sine, float* cosine) { sincospif(x, sine, cosine); }

GPUFLOW_REAL1(sinpi, ({
                  double sine, cosine;
                  sincospi(x, &sine, &cosine);
                  sine;
              }))
GPUFLOW_REAL1(cospi, ({
                  double sine, cosine;
                  sincospi(x, &sine, &cosine);
                  cosine;
              }))
GPUFLOW_REAL1(rsqrt, 1 / sqrt(x))
GPUFLOW_REAL1(rcbrt, 1 / cbrt(x))
GPUFLOW_REAL1(erfcx, gpuflow::host::scaled_erfc(x))
GPUFLOW_REAL1(erfinv, gpuflow::host::inverse_erf(x))
GPUFLOW_REAL1(erfcinv, gpuflow::host::inverse_erfc(x))
GPUFLOW_REAL1(normcdf, erfc(-x* M_SQRT1_2) / 2)
GPUFLOW_REAL1(normcdfinv, -M_SQRT2* erfcinv(2 * x))
GPUFLOW_REAL1(cyl_bessel_i0, gpuflow::host::bessel_i(0, x))
GPUFLOW_REAL1(cyl_bessel_i1, gpuflow::host::bessel_i(1, x))

#define GPUFLOW_NORMS(T, f) \
    inline T rhypot##f(T x, T y) { return 1 / hypot(double(x), double(y)); } \
    inline T norm##f(int count, const T* parts) { return gpuflow::host::length(count, parts); } \
    inline T rnorm##f(int count, const T* parts) { return 1 / gpuflow::host::length(count, parts); } \
    inline T norm4d##f(T x, T y, T z, T w) { \
        return hypot(hypot(double(x), double(y)), hypot(double(z), double(w))); \
    } \
    inline T norm3d##f(T x, T y, T z) { return norm4d##f(x, y, z, 0); } \
    inline T rnorm4d##f(T x, T y, T z, T w) { return 1 / norm4d(x, y, z, w); } \
    inline T rnorm3d##f(T x, T y, T z) { return 1 / norm3d(x, y, z); } \
    inline T fdivide##f(T x, T y) { return x / y; }
GPUFLOW_NORMS(double, )
GPUFLOW_NORMS(float, f)

// The fast intrinsics are as exact here as the functions that they stand for.
#define GPUFLOW_FAST(name) \
    GPUFLOW_C_FUNCTION float __##name(float x) noexcept { return name(x); }
GPUFLOW_FAST(expf)
GPUFLOW_FAST(exp10f)
GPUFLOW_FAST(logf)
GPUFLOW_FAST(log2f)
GPUFLOW_FAST(log10f)
GPUFLOW_FAST(sinf)
GPUFLOW_FAST(cosf)
GPUFLOW_FAST(tanf)
GPUFLOW_FAST(tanhf)
GPUFLOW_C_FUNCTION float __powf(float x, float y) noexcept { return x < 0 ? NAN : powf(x, y); }
GPUFLOW_C_FUNCTION void __sincosf(float x, float* sine, float* cosine) noexcept { sincosf(x, sine, cosine); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

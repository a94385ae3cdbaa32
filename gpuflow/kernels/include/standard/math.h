// Serves: math.h cmath
#ifndef GPUFLOW_MATH_H
#define GPUFLOW_MATH_H
// NVRTC has the functions built in.
#include <stddef.h>
#ifndef INFINITY
#define INFINITY (__builtin_huge_valf())
#endif
#ifndef NAN
#define NAN (__builtin_nanf(""))
#endif
#ifndef HUGE_VALF
#define HUGE_VALF (__builtin_huge_valf())
#endif
#ifndef HUGE_VAL
#define HUGE_VAL (__builtin_huge_val())
#endif
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_PI 3.14159265358979323846
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

namespace std {
using ::abs, ::isfinite, ::isinf, ::isnan, ::signbit;
#define GPUFLOW_BOTH(name) using ::name, ::name##f;
GPUFLOW_BOTH(acos) GPUFLOW_BOTH(acosh) GPUFLOW_BOTH(asin) GPUFLOW_BOTH(asinh) GPUFLOW_BOTH(atan)
GPUFLOW_BOTH(atan2) GPUFLOW_BOTH(atanh) GPUFLOW_BOTH(cbrt) GPUFLOW_BOTH(ceil) GPUFLOW_BOTH(copysign)
GPUFLOW_BOTH(cos) GPUFLOW_BOTH(cosh) GPUFLOW_BOTH(erf) GPUFLOW_BOTH(erfc) GPUFLOW_BOTH(exp)
GPUFLOW_BOTH(exp2) GPUFLOW_BOTH(expm1) GPUFLOW_BOTH(fabs) GPUFLOW_BOTH(fdim) GPUFLOW_BOTH(floor)
GPUFLOW_BOTH(fma) GPUFLOW_BOTH(fmax) GPUFLOW_BOTH(fmin) GPUFLOW_BOTH(fmod) GPUFLOW_BOTH(frexp)
GPUFLOW_BOTH(hypot) GPUFLOW_BOTH(ilogb) GPUFLOW_BOTH(ldexp) GPUFLOW_BOTH(lgamma) GPUFLOW_BOTH(llrint)
GPUFLOW_BOTH(llround) GPUFLOW_BOTH(log) GPUFLOW_BOTH(log10) GPUFLOW_BOTH(log1p) GPUFLOW_BOTH(log2)
GPUFLOW_BOTH(logb) GPUFLOW_BOTH(lrint) GPUFLOW_BOTH(lround) GPUFLOW_BOTH(modf) GPUFLOW_BOTH(nearbyint)
GPUFLOW_BOTH(nextafter) GPUFLOW_BOTH(pow) GPUFLOW_BOTH(remainder) GPUFLOW_BOTH(remquo) GPUFLOW_BOTH(rint)
GPUFLOW_BOTH(round) GPUFLOW_BOTH(scalbn) GPUFLOW_BOTH(sin) GPUFLOW_BOTH(sinh) GPUFLOW_BOTH(sqrt)
GPUFLOW_BOTH(tan) GPUFLOW_BOTH(tanh) GPUFLOW_BOTH(tgamma) GPUFLOW_BOTH(trunc)
#undef GPUFLOW_BOTH
}
#endif

#pragma once

#define CU_COMPLEX_H_

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

// Division goes through long double, whose range spares it the scaling.
#define GPUFLOW_COMPLEX(Complex, T, f) \
    inline Complex make_##Complex(T real, T imaginary) { return {real, imaginary}; } \
    inline T cuCreal##f(Complex z) { return z.x; } \
    inline T cuCimag##f(Complex z) { return z.y; } \
    inline T cuCabs##f(Complex z) { return hypot##f(z.x, z.y); } \
    inline Complex cuConj##f(Complex z) { return {z.x, -z.y}; } \
    inline Complex cuCadd##f(Complex a, Complex b) { return {a.x + b.x, a.y + b.y}; } \
    inline Complex cuCsub##f(Complex a, Complex b) { return {a.x - b.x, a.y - b.y}; } \
    inline Complex cuCmul##f(Complex a, Complex b) { \
        return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; \
    } \
    inline Complex cuCfma##f(Complex a, Complex b, Complex c) { return cuCadd##f(cuCmul##f(a, b), c); } \
    inline Complex cuCdiv##f(Complex a, Complex b) { \
        const long double x = b.x, y = b.y, square = x * x + y * y; \
        return {T((a.x * x + a.y * y) / square), T((a.y * x - a.x * y) / square)}; \
    }
GPUFLOW_COMPLEX(cuFloatComplex, float, f)
GPUFLOW_COMPLEX(cuDoubleComplex, double, )

inline cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex z) { return {z.x, z.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex z) { return {float(z.x), float(z.y)}; }

// Arithmetic and conversions with a named rounding, and reinterpretation of bits.
#pragma once

namespace gpuflow::host {

enum Rounding { rn, rz, ru, rd };

// Hides a value from the optimiser, which would fuse it into a multiply-add or move it past a change of mode.
template <class T> GPUFLOW_INLINE T opaque(T value) {
    asm volatile("" : "+m"(value) : : "memory");
    return value;
}

// Declared under another name, to keep <fenv.h> and its macros out of the user's way.
int set_rounding(int mode) asm("fesetround");

#if defined(__aarch64__)
constexpr int rounding_modes[] = {0, 0xc00000, 0x400000, 0x800000};
#elif defined(__x86_64__)
constexpr int rounding_modes[] = {0, 0xc00, 0x800, 0x400};
#else
#include <fenv.h>
constexpr int rounding_modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD};
#endif

template <Rounding Mode, class Operation, class... Values>
auto rounded(Operation operation, Values... values) {
    if (Mode != rn) set_rounding(rounding_modes[Mode]);
    const auto result = opaque(operation(opaque(values)...));
    if (Mode != rn) set_rounding(rounding_modes[rn]);
    return result;
}

// Saturates, as the device does. NaN gives 0 from float to 32 bits or fewer, and otherwise only the top bit.
template <class To, Rounding Mode, class From> To to_integer(From value) {
    constexpr To top_bit = To(1ULL << (8 * sizeof(To) - 1));
    constexpr To least = To(-1) < 0 ? top_bit : 0, greatest = To(~least);
    if (value != value) return sizeof(To) == 8 || sizeof(From) == 8 ? top_bit : 0;
    const double whole = Mode == rn   ? __builtin_rint(value)
                         : Mode == rz ? __builtin_trunc(value)
                         : Mode == ru ? __builtin_ceil(value)
                                      : __builtin_floor(value);
    return whole <= double(least) ? least : whole >= double(greatest) ? greatest : To(whole);
}

template <class T> T add(T x, T y) { return x + y; }
template <class T> T subtract(T x, T y) { return x - y; }
template <class T> T multiply(T x, T y) { return x * y; }
template <class T> T divide(T x, T y) { return x / y; }
template <class T> T reciprocal(T x) { return 1 / x; }
template <class To, class From> To convert(From x) { return To(x); }

}  // namespace gpuflow::host

// Each is a template only so that it costs nothing to compile unless it is used.
#define GPUFLOW_EACH_ROUNDING(define, name, ...) \
    define(name##_rn, gpuflow::host::rn, __VA_ARGS__) define(name##_rz, gpuflow::host::rz, __VA_ARGS__) \
        define(name##_ru, gpuflow::host::ru, __VA_ARGS__) define(name##_rd, gpuflow::host::rd, __VA_ARGS__)
#define GPUFLOW_ROUNDED1(name, mode, To, From, ...) \
    template <auto Mode = mode> To name(From x) { return gpuflow::host::rounded<Mode>(__VA_ARGS__, x); }
#define GPUFLOW_ROUNDED2(name, mode, T, operation) \
    template <auto Mode = mode> T name(T x, T y) { \
        return gpuflow::host::rounded<Mode>(gpuflow::host::operation<T>, x, y); \
    }
#define GPUFLOW_ROUNDED3(name, mode, T, operation) \
    template <auto Mode = mode> T name(T x, T y, T z) { \
        return gpuflow::host::rounded<Mode>(operation, x, y, z); \
    }
#define GPUFLOW_TO_INTEGER(name, mode, To, From) \
    template <auto Mode = mode> To name(From x) { return gpuflow::host::to_integer<To, Mode>(x); }
#define GPUFLOW_CONVERSION(name, To, From) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED1, name, To, From, gpuflow::host::convert<To, From>)

#define GPUFLOW_INTEGER_CONVERSIONS(T, integer, Integer) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_TO_INTEGER, __##T##2##integer, Integer, T) \
    GPUFLOW_CONVERSION(__##integer##2##T, T, Integer)

#define GPUFLOW_ROUNDED_FUNCTIONS(T, letter, suffix) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED2, __##letter##add, T, add) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED2, __##letter##sub, T, subtract) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED2, __##letter##mul, T, multiply) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED2, __##letter##div, T, divide) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED1, __##letter##rcp, T, T, gpuflow::host::reciprocal<T>) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED1, __##letter##sqrt, T, T, static_cast<T (*)(T)>(sqrt##suffix)) \
    GPUFLOW_EACH_ROUNDING(GPUFLOW_ROUNDED3, __fma##suffix, T, static_cast<T (*)(T, T, T)>(fma##suffix)) \
    GPUFLOW_INTEGER_CONVERSIONS(T, int, int) \
    GPUFLOW_INTEGER_CONVERSIONS(T, uint, unsigned) \
    GPUFLOW_INTEGER_CONVERSIONS(T, ll, long long) \
    GPUFLOW_INTEGER_CONVERSIONS(T, ull, unsigned long long)

GPUFLOW_ROUNDED_FUNCTIONS(float, f, f)
GPUFLOW_ROUNDED_FUNCTIONS(double, d, )
GPUFLOW_CONVERSION(__double2float, float, double)

inline int __float_as_int(float x) { return gpuflow::host::bits_as<int>(x); }
inline unsigned __float_as_uint(float x) { return __float_as_int(x); }
inline float __int_as_float(int x) { return gpuflow::host::bits_as<float>(x); }
inline float __uint_as_float(unsigned x) { return __int_as_float(x); }
inline long long __double_as_longlong(double x) { return gpuflow::host::bits_as<long long>(x); }
inline double __longlong_as_double(long long x) { return gpuflow::host::bits_as<double>(x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double(uint64_t(high) << 32 | unsigned(low));
}

// CUDA's vector types, with the device's alignment.
#pragma once

#define GPUFLOW_VECTOR4(name, T, alignment) \
    struct alignas(alignment) name { \
        T x, y, z, w; \
    }; \
    constexpr name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }

#define GPUFLOW_VECTORS(name, T) \
    struct name##1 { T x; }; \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct name##3 { T x, y, z; }; \
    constexpr name##1 make_##name##1(T x) { return {x}; } \
    constexpr name##2 make_##name##2(T x, T y) { return {x, y}; } \
    constexpr name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    GPUFLOW_VECTOR4(name##4, T, sizeof(T) < 4 ? 4 * sizeof(T) : 16)

#define GPUFLOW_WIDE_VECTORS(name, T) \
    GPUFLOW_VECTORS(name, T) \
    GPUFLOW_VECTOR4(name##4_16a, T, 16) \
    GPUFLOW_VECTOR4(name##4_32a, T, 32)

GPUFLOW_VECTORS(char, signed char)
GPUFLOW_VECTORS(uchar, unsigned char)
GPUFLOW_VECTORS(short, short)
GPUFLOW_VECTORS(ushort, unsigned short)
GPUFLOW_VECTORS(int, int)
GPUFLOW_VECTORS(uint, unsigned)
GPUFLOW_VECTORS(float, float)
GPUFLOW_WIDE_VECTORS(long, long)
GPUFLOW_WIDE_VECTORS(ulong, unsigned long)
GPUFLOW_WIDE_VECTORS(longlong, long long)
GPUFLOW_WIDE_VECTORS(ulonglong, unsigned long long)
GPUFLOW_WIDE_VECTORS(double, double)

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 size) : x(size.x), y(size.y), z(size.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

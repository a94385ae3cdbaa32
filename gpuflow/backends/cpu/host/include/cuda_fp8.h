#pragma once

#include "cuda_bf16.h"

#define __CUDA_FP8_H__
#define __CUDA_FP8_TYPES_EXIST__

typedef unsigned char __nv_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t;
typedef unsigned __nv_fp8x4_storage_t;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace gpuflow::host {

inline unsigned to_fp8(double x, __nv_fp8_interpretation_t kind,
                       __nv_saturation_t saturation = __NV_SATFINITE) {
    return kind == __NV_E4M3 ? Format<4, 3, false>::encode(x, rn, saturation)
                             : Format<5, 2>::encode(x, rn, saturation);
}

inline float from_fp8(uint8_t bits, __nv_fp8_interpretation_t kind) {
    return kind == __NV_E4M3 ? Format<4, 3, false>::decode(bits) : Format<5, 2>::decode(bits);
}

template <class Pair> unsigned to_fp8_pair(Pair pair, __nv_fp8_interpretation_t kind,
                                           __nv_saturation_t saturation = __NV_SATFINITE) {
    return to_fp8(pair.x, kind, saturation) | to_fp8(pair.y, kind, saturation) << 8;
}

}  // namespace gpuflow::host

#define GPUFLOW_TO_FP8(name, Storage, convert, From, Value) \
    inline Storage __nv_cvt_##name(From x, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) { \
        return gpuflow::host::convert(Value(x), kind, saturation); \
    }
GPUFLOW_TO_FP8(float_to_fp8, uint8_t, to_fp8, float, float)
GPUFLOW_TO_FP8(double_to_fp8, uint8_t, to_fp8, double, double)
GPUFLOW_TO_FP8(halfraw_to_fp8, uint8_t, to_fp8, __half_raw, __half)
GPUFLOW_TO_FP8(bfloat16raw_to_fp8, uint8_t, to_fp8, __nv_bfloat16_raw, __nv_bfloat16)
GPUFLOW_TO_FP8(float2_to_fp8x2, uint16_t, to_fp8_pair, float2, float2)
GPUFLOW_TO_FP8(double2_to_fp8x2, uint16_t, to_fp8_pair, double2, double2)
GPUFLOW_TO_FP8(halfraw2_to_fp8x2, uint16_t, to_fp8_pair, __half2_raw, __half2)
GPUFLOW_TO_FP8(bfloat16raw2_to_fp8x2, uint16_t, to_fp8_pair, __nv_bfloat162_raw, __nv_bfloat162)

inline __half_raw __nv_cvt_fp8_to_halfraw(uint8_t bits, __nv_fp8_interpretation_t kind) {
    return __half(gpuflow::host::from_fp8(bits, kind));
}

inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(uint16_t bits, __nv_fp8_interpretation_t kind) {
    return __half2(gpuflow::host::from_fp8(bits, kind), gpuflow::host::from_fp8(bits >> 8, kind));
}

#define GPUFLOW_FP8(name, kind) \
    struct __nv_fp8_##name { \
        uint8_t __x; \
        __nv_fp8_##name() = default; \
        template <class T, gpuflow::host::If<gpuflow::host::is_number<T> || sizeof(T) == 2> = 0> \
        explicit __nv_fp8_##name(T value) : __x(gpuflow::host::to_fp8(value, kind)) {} \
        template <class T, gpuflow::host::If<gpuflow::host::is_number<T> || \
                                             gpuflow::host::one_of<T, __half, __nv_bfloat16>> = 0> \
        explicit operator T() const { \
            using namespace gpuflow::host; \
            if constexpr (is_integer<T> && !same<T, bool>) \
                return to_integer<T, rz>(from_fp8(__x, kind)); \
            else \
                return T(from_fp8(__x, kind)); \
        } \
    }; \
    struct __nv_fp8x2_##name { \
        uint16_t __x; \
        __nv_fp8x2_##name() = default; \
        template <class Pair, class = decltype(Pair::y)> explicit __nv_fp8x2_##name(Pair pair) \
            : __x(gpuflow::host::to_fp8_pair(pair, kind)) {} \
        explicit operator __half2() const { return __nv_cvt_fp8x2_to_halfraw2(__x, kind); } \
        explicit operator float2() const { return __half22float2(__nv_cvt_fp8x2_to_halfraw2(__x, kind)); } \
    }; \
    struct __nv_fp8x4_##name { \
        unsigned __x; \
        __nv_fp8x4_##name() = default; \
        template <class Pair> explicit __nv_fp8x4_##name(Pair low, Pair high) \
            : __x(gpuflow::host::to_fp8_pair(low, kind) | gpuflow::host::to_fp8_pair(high, kind) << 16) {} \
        template <class Four, class = decltype(Four::w)> explicit __nv_fp8x4_##name(Four all) \
            : __nv_fp8x4_##name(double2{all.x, all.y}, double2{all.z, all.w}) {} \
        explicit operator float4() const { \
            using gpuflow::host::from_fp8; \
            return {from_fp8(__x, kind), from_fp8(__x >> 8, kind), from_fp8(__x >> 16, kind), \
                    from_fp8(__x >> 24, kind)}; \
        } \
    };
GPUFLOW_FP8(e4m3, __NV_E4M3)
GPUFLOW_FP8(e5m2, __NV_E5M2)

// The SIMD intrinsics, which treat a word as two or four small integers.
#pragma once

namespace gpuflow::host {

template <class Lane, class Operation> unsigned each_lane(unsigned x, unsigned y, Operation operation) {
    constexpr unsigned width = 8 * sizeof(Lane);
    unsigned result = 0;
    for (unsigned at = 0; at < 32; at += width)
        result |= (operation(Lane(x >> at), Lane(y >> at)) & ((1u << width) - 1)) << at;
    return result;
}

template <class Lane> unsigned sum_of_lanes(unsigned x) {
    return sizeof(Lane) == 2 ? (x >> 16) + (x & 0xffff) : __dp4a(x, 0x01010101u, 0u);
}

template <class Lane> int saturated(int x) { return to_integer<Lane, rz>(float(x)); }

}  // namespace gpuflow::host

#define GPUFLOW_PACKED_AS(name, T, result) \
    template <class Lane = T> unsigned name(unsigned x, unsigned y = 0) { \
        return gpuflow::host::each_lane<Lane>(x, y, \
                                              [](int a, [[maybe_unused]] int b) -> int { return result; }); \
    }
#define GPUFLOW_SIGNED(name, result) \
    GPUFLOW_PACKED_AS(__v##name##2, int16_t, result) \
    GPUFLOW_PACKED_AS(__v##name##4, int8_t, result)
#define GPUFLOW_UNSIGNED(name, result) \
    GPUFLOW_PACKED_AS(__v##name##2, uint16_t, result) \
    GPUFLOW_PACKED_AS(__v##name##4, uint8_t, result)
#define GPUFLOW_PACKED(name, result) \
    GPUFLOW_SIGNED(name##s, result) \
    GPUFLOW_UNSIGNED(name##u, result)
#define GPUFLOW_PACKED_ARITHMETIC(name, result) \
    GPUFLOW_SIGNED(name, result) \
    GPUFLOW_SIGNED(name##ss, gpuflow::host::saturated<Lane>(result))
#define GPUFLOW_PACKED_TEST(define, name, symbol) \
    define(cmp##name, -(a symbol b)) define(set##name, a symbol b)
#define GPUFLOW_PACKED_DISTANCE(kind, Lane) \
    inline unsigned __vsad##kind(unsigned x, unsigned y) { \
        return gpuflow::host::sum_of_lanes<Lane>(__vabsdiff##kind(x, y)); \
    }

GPUFLOW_PACKED_ARITHMETIC(add, a + b)
GPUFLOW_PACKED_ARITHMETIC(sub, a - b)
GPUFLOW_PACKED_ARITHMETIC(abs, abs(a))
GPUFLOW_PACKED_ARITHMETIC(neg, -a)
GPUFLOW_UNSIGNED(addus, gpuflow::host::saturated<Lane>(a + b))
GPUFLOW_UNSIGNED(subus, max(a - b, 0))
GPUFLOW_UNSIGNED(haddu, (a + b) >> 1)
GPUFLOW_PACKED(avg, (a + b + (a + b >= 0)) >> 1)
GPUFLOW_PACKED(min, min(a, b))
GPUFLOW_PACKED(max, max(a, b))
GPUFLOW_PACKED(absdiff, abs(a - b))
GPUFLOW_PACKED_TEST(GPUFLOW_UNSIGNED, eq, ==)
GPUFLOW_PACKED_TEST(GPUFLOW_UNSIGNED, ne, !=)
GPUFLOW_PACKED_TEST(GPUFLOW_PACKED, lt, <)
GPUFLOW_PACKED_TEST(GPUFLOW_PACKED, le, <=)
GPUFLOW_PACKED_TEST(GPUFLOW_PACKED, gt, >)
GPUFLOW_PACKED_TEST(GPUFLOW_PACKED, ge, >=)
GPUFLOW_PACKED_DISTANCE(s2, int16_t)
GPUFLOW_PACKED_DISTANCE(u2, int16_t)
GPUFLOW_PACKED_DISTANCE(s4, int8_t)
GPUFLOW_PACKED_DISTANCE(u4, int8_t)

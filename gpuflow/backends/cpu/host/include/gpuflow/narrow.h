// Binary floating-point formats of 16 bits or fewer, to and from double.
#pragma once

namespace gpuflow::host {

// A format without infinities uses its top exponent for numbers, all but the one pattern that is NaN.
template <int ExponentBits, int FractionBits, bool HasInfinity = true> struct Format {
    static constexpr int bias = (1 << (ExponentBits - 1)) - 1;
    static constexpr unsigned sign = 1u << (ExponentBits + FractionBits), one = 1u << FractionBits;
    static constexpr unsigned nan = sign - 1, overflow = HasInfinity ? sign - one : nan,
                              largest = overflow - 1;

    static float decode(unsigned bits) {
        if constexpr (ExponentBits == 8) return bits_as<float>(bits << 16);
        const unsigned magnitude = bits & nan;
        // Placed as a float's bits, the number is only off by the difference between the two biases.
        float value = bits_as<float>(magnitude << (23 - FractionBits)) * bits_as<float>((254 - bias) << 23);
        if (magnitude >= overflow) value = HasInfinity && magnitude == overflow ? INFINITY : NAN;
        return bits & sign ? -value : value;
    }

    static unsigned encode(double value, Rounding mode = rn, bool saturate = false) {
        if (value != value) return nan;
        const uint64_t bits = bits_as<uint64_t>(value);
        const unsigned negative = bits >> 63 ? sign : 0;
        if (value == 0) return negative;
        if (__builtin_isinf(value)) return negative | (saturate ? largest : overflow);
        const int exponent = int(bits >> 52 & 0x7ff) - 1023 + bias;
        const int shift = min(52 - FractionBits + max(1 - exponent, 0), 63);
        const uint64_t significand = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
        const uint64_t rest = significand & ((1ULL << shift) - 1), half_way = 1ULL << (shift - 1);
        unsigned result = max(exponent - 1, 0) * one + (significand >> shift);
        const bool outwards = mode == (negative ? rd : ru);
        result += mode == rn ? rest + (result & 1) > half_way : outwards && rest;
        if (result > largest) result = !saturate && (mode == rn || outwards) ? overflow : largest;
        return negative | result;
    }
};

using HalfFormat = Format<5, 10>;
using BfloatFormat = Format<8, 7>;

// Rounds to odd where a 64-bit integer is too long for a double, so that rounding again does no harm.
template <class T> double widen(T value) {
    if constexpr (is_integer<T> && sizeof(T) == 8) {
        const uint64_t magnitude = value < 0 ? 0 - uint64_t(value) : value;
        if (magnitude >> 53)
            return (value < 0 ? -4096.0 : 4096.0) * (magnitude >> 12 | (magnitude % 4096 != 0));
    }
    return value;
}

}  // namespace gpuflow::host

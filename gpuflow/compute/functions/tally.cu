// Many values that go to one element, combined so that their order cannot show.
namespace tally {

// A block's share of a target of SIZE elements. Where that is too large, a slot serves the first element that
// asks for it, so those that come often are likely to have one. Zero changes neither a sum nor a maximum.
template <class T, long long SIZE, int SLOTS, bool ADDS> struct Tally {
    static constexpr bool WHOLE = SIZE <= SLOTS;
    T values[SLOTS];
    uint64 owners[WHOLE ? 1 : SLOTS];

    INLINE void clear() {
        for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) {
            values[slot] = owners[WHOLE ? 0 : slot] = 0;
        }
    }

    static INLINE void combine(T* into, T value) {
        if constexpr (ADDS) atomicAdd(into, value); else if (value > *into) atomicMax(into, value);
    }

    INLINE void take(T* target, uint64 place, T value) {
        const int slot = WHOLE ? place : place % SLOTS;
        if constexpr (!WHOLE) {
            uint64 owner = owners[slot];
            if (!owner) owner = atomicCAS(&owners[slot], 0ULL, place + 1);
            if (owner && owner != place + 1) return combine(target + place, value);
        }
        if constexpr (ADDS && sizeof(T) == 8) {  // shared memory adds only 32 bits in one step
            uint32* halves = (uint32*)&values[slot];
            const uint32 low = value, high = uint32(value >> 32) + (atomicAdd(halves, low) + low < low);
            if (high) atomicAdd(halves + 1, high);
        } else {
            combine(&values[slot], value);
        }
    }

    INLINE void flush(T* target) {
        for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) {
            if (values[slot]) combine(target + (WHOLE ? slot : owners[slot] - 1), values[slot]);
        }
    }
};

// Undoes key_of. The key 0 gives the lowest value.
template <class T> INLINE T of_key(Bits<T> key) {
    constexpr Bits<T> TOP = Bits<T>(1) << (8 * sizeof(T) - 1);
    if constexpr (Traits<T>::real) {
        T value;
        const Bits<T> bits = key & TOP ? key ^ TOP : ~key;
        memcpy(&value, &bits, sizeof value);
        return key ? value : -T(__int_as_float(0x7f800000));
    } else {
        return T(key ^ (Traits<T>::has_sign ? TOP : 0));
    }
}

// Floats are added as integers, in units of 2 ** (exponent - BITS), by the largest exponent among the terms.
constexpr int BIAS = 1100, INFINITE = 2 * BIAS, NOT_A_NUMBER = INFINITE + 1;
INLINE float scaled(float x, int power) { return ldexpf(x, power); }
INLINE double scaled(double x, int power) { return ldexp(x, power); }

// Above 0, and |x| < 2 ** (it - BIAS).
ANY uint32 exponent(T x) {
    constexpr int DIGITS = sizeof(T) == 4 ? 23 : 52, ONE = sizeof(T) == 4 ? 127 : 1023;
    Bits<T> bits;
    memcpy(&bits, &x, sizeof x);
    const int own = bits >> DIGITS & (2 * ONE + 1);
    return x != x ? NOT_A_NUMBER : own > 2 * ONE ? INFINITE : own + 1 - ONE + BIAS;
}

// The digits of x from BITS * PART on. Beside an infinity, the two signs of those are counted instead.
template <int BITS, int PART, class T> INLINE uint64 fixed(T x, uint32 top) {
    if (top >= INFINITE) return is_finite(x) ? 0 : x > 0 ? 1 : 1ULL << 32;
    x = scaled(x, BITS + BIAS - int(top));
    for (int part = 0; part < PART; ++part) x = (x - rint(x)) * T(1ULL << BITS);
    return int64(rint(x));
}

template <int BITS, class... Parts> INLINE double total(uint32 top, Parts... given) {
    const uint64 parts[] = {given...};
    if (top >= INFINITE) {
        const bool rises = uint32(parts[0]), falls = parts[0] >> 32;
        const float size = __int_as_float(top == NOT_A_NUMBER || rises == falls ? 0x7fc00000 : 0x7f800000);
        return rises ? size : -size;
    }
    double sum = 0;
    for (int part = sizeof...(Parts); part--;) sum = sum / double(1ULL << BITS) + double(int64(parts[part]));
    return scaled(sum, int(top) - BIAS - BITS);
}

}  // namespace tally

// The little of <type_traits> that these headers need.
#pragma once

// A call that survives optimisation is a compile error, which diagnostics.py reports as a refusal.
#define GPUFLOW_REFUSED(what) __attribute__((error("gpuflow refuses [" what "]")))
#define GPUFLOW_INLINE inline __attribute__((always_inline))

namespace gpuflow::host {

template <bool Condition, class T> struct Enable {};
template <class T> struct Enable<true, T> {
    using type = T;
};
template <bool Condition, class T = int> using If = typename Enable<Condition, T>::type;
// Keeps a parameter out of template deduction.
template <class T> using Given = typename Enable<true, T>::type;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T, class... Options> constexpr bool one_of = (same<T, Options> || ...);
template <class T> constexpr bool is_real = one_of<T, float, double>;
template <class T> constexpr bool is_integer =
    one_of<T, bool, char, signed char, unsigned char, short, unsigned short, int, unsigned, long,
           unsigned long, long long, unsigned long long>;
template <class T> constexpr bool is_number = is_real<T> || is_integer<T> || __is_enum(T);

template <class To, class From> GPUFLOW_INLINE To bits_as(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
    return to;
}

GPUFLOW_REFUSED("inline PTX") void inline_ptx();
GPUFLOW_REFUSED("grid-wide synchronisation") void grid_sync();

}  // namespace gpuflow::host

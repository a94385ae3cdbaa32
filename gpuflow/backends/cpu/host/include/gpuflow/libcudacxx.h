// libcu++ follows the standard library, so the host's own stands in for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

namespace cuda {

namespace std {
using namespace ::std;
}

enum thread_scope { thread_scope_system, thread_scope_device, thread_scope_block, thread_scope_thread = 10 };

template <class A, class B> constexpr auto ceil_div(A a, B b) { return a / b + (a % b > 0); }
template <class A, class B> constexpr auto round_up(A a, B b) { return cuda::ceil_div(a, b) * b; }
template <class A, class B> constexpr auto round_down(A a, B b) { return a / b * b; }

template <class T = void> struct maximum {
    template <class A, class B> constexpr std::common_type_t<A, B> operator()(A a, B b) const {
        return a < b ? b : a;
    }
};

template <class T = void> struct minimum {
    template <class A, class B> constexpr std::common_type_t<A, B> operator()(A a, B b) const {
        return b < a ? b : a;
    }
};

template <size_t Alignment> struct aligned_size_t {
    static constexpr size_t align = Alignment;
    size_t value;
    explicit constexpr aligned_size_t(size_t bytes) : value(bytes) {}
    constexpr operator size_t() const { return value; }
};

}  // namespace cuda

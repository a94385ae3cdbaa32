// Serves: stdint.h cstdint inttypes.h cinttypes
#ifndef GPUFLOW_STDINT_H
#define GPUFLOW_STDINT_H
#include <stddef.h>

// The same types as libcu++ declares under NVRTC, since a source may include both.
typedef signed char int8_t, int_least8_t, int_fast8_t;
typedef unsigned char uint8_t, uint_least8_t, uint_fast8_t;
typedef signed short int16_t, int_least16_t, int_fast16_t;
typedef unsigned short uint16_t, uint_least16_t, uint_fast16_t;
typedef signed int int32_t, int_least32_t, int_fast32_t;
typedef unsigned int uint32_t, uint_least32_t, uint_fast32_t;
typedef signed long long int64_t, int_least64_t, int_fast64_t;
typedef unsigned long long uint64_t, uint_least64_t, uint_fast64_t;
typedef long long intptr_t, intmax_t;
typedef unsigned long long uintptr_t, uintmax_t;

namespace std {
using ::int8_t, ::int_least8_t, ::int_fast8_t;
using ::uint8_t, ::uint_least8_t, ::uint_fast8_t;
using ::int16_t, ::int_least16_t, ::int_fast16_t;
using ::uint16_t, ::uint_least16_t, ::uint_fast16_t;
using ::int32_t, ::int_least32_t, ::int_fast32_t;
using ::uint32_t, ::uint_least32_t, ::uint_fast32_t;
using ::int64_t, ::int_least64_t, ::int_fast64_t;
using ::uint64_t, ::uint_least64_t, ::uint_fast64_t;
using ::intptr_t, ::intmax_t, ::uintptr_t, ::uintmax_t;
}

#ifndef INT8_MAX
#define INT8_MAX 127
#define INT8_MIN (-INT8_MAX - 1)
#define UINT8_MAX 255
#define INT8_C(value) value
#define UINT8_C(value) value
#define INT16_MAX 32767
#define INT16_MIN (-INT16_MAX - 1)
#define UINT16_MAX 65535
#define INT16_C(value) value
#define UINT16_C(value) value
#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define UINT32_MAX 4294967295U
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_MAX 9223372036854775807LL
#define INT64_MIN (-INT64_MAX - 1)
#define UINT64_MAX 18446744073709551615ULL
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#define INTPTR_MAX INT64_MAX
#define INTPTR_MIN INT64_MIN
#define INTMAX_MAX INT64_MAX
#define INTMAX_MIN INT64_MIN
#define PTRDIFF_MAX INT64_MAX
#define PTRDIFF_MIN INT64_MIN
#define UINTPTR_MAX UINT64_MAX
#define UINTMAX_MAX UINT64_MAX
#define SIZE_MAX UINT64_MAX
#endif
#define PRId32 "d"
#define PRId64 "lld"
#define PRIu32 "u"
#define PRIu64 "llu"
#define PRIx32 "x"
#define PRIx64 "llx"
#endif

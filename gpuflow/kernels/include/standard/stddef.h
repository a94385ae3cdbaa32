// Serves: stddef.h cstddef stdbool.h
#ifndef GPUFLOW_STDDEF_H
#define GPUFLOW_STDDEF_H
#ifndef NULL
#define NULL 0
#endif
#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif
typedef decltype(nullptr) nullptr_t;
namespace std {
using ::nullptr_t;
using ::ptrdiff_t;
using ::size_t;
}
#endif

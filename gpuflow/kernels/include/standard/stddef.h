// Serves: stddef.h cstddef stdbool.h
#ifndef GPUFLOW_STDDEF_H
#define GPUFLOW_STDDEF_H
#ifndef NULL
#define NULL 0
#endif
// libcu++ may have defined one that is no constant expression.
#undef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
typedef decltype(nullptr) nullptr_t;
namespace std {
using ::nullptr_t;
using ::ptrdiff_t;
using ::size_t;
}
#endif

// Serves: stdio.h cstdio stdlib.h cstdlib string.h cstring
#ifndef GPUFLOW_LIBRARY_H
#define GPUFLOW_LIBRARY_H
// NVRTC has these functions built in.
#include <stddef.h>
namespace std {
using ::abs, ::labs, ::llabs;
using ::free, ::malloc, ::memcpy, ::memset, ::printf;
}
#endif

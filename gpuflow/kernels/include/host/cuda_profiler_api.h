// For nvcc from pip, which comes without this header. Host code is never linked, so declarations are enough.
#pragma once
#include <driver_types.h>

extern "C" cudaError_t cudaProfilerStart();
extern "C" cudaError_t cudaProfilerStop();

// Serves: assert.h cassert
#ifndef GPUFLOW_ASSERT_H
#define GPUFLOW_ASSERT_H
// NVRTC has assert built in.
#endif

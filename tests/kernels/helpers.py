from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Source

#: A kernel that needs more than 100 registers.
HUNGRY = """
extern "C" __global__ void hungry(float* x) {
  float kept[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) kept[i] = ((volatile float*)x)[i];
#pragma unroll
  for (int i = 0; i < 100; ++i) ((volatile float*)x)[i] = kept[99 - i];
}
"""


def build(text, *functions, arch="sm_90", compiler="nvrtc", **fields):
    return compile_module(Source(text, compiler=compiler, **fields), functions or ["k"], arch)

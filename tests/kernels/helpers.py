from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Source


def build(text, *functions, arch="sm_90", compiler="nvrtc", **fields):
    return compile_module(Source(text, compiler=compiler, **fields), functions or ["k"], arch)

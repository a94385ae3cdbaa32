"""What identifies the installed CUDA compilers, for the keys of the cache."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from gpuflow import cache
from gpuflow.driver.device import needs_cuda_12
from gpuflow.kernels import nvrtc
from gpuflow.kernels.toolkit import OWN_HEADERS, find_nvcc, wheel_roots


@functools.cache
def _installed() -> str:
    """Digest of NVIDIA's compiler wheels, by version, and of this package's code and headers."""
    prefixes = ("nvidia_cuda_", "nvidia_nvvm", "cuda_bindings")
    wheels = sorted(
        name for root in wheel_roots() for name in os.listdir(root.parent) if name.startswith(prefixes)
    )
    if not any("nvrtc" in name for name in wheels):
        wheels.append(nvrtc.version())
    own = sorted([*Path(__file__).parent.glob("*.py"), *OWN_HEADERS.glob("**/*.h")])
    return cache.digest(wheels, needs_cuda_12(), *(path.read_bytes() for path in own))


def fingerprint(with_nvcc: bool) -> str:
    """Changes whenever the same source could compile to something else."""
    nvcc = find_nvcc() if with_nvcc else None
    if nvcc is None:
        return _installed()
    status = nvcc.stat()
    settings = [os.environ.get(name) for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")]
    return cache.digest(_installed(), str(nvcc.resolve()), status.st_size, status.st_mtime_ns, settings)

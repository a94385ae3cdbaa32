"""The GPUs of this machine, and their primary contexts."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from gpuflow.driver.api import call, cu, failure
from gpuflow.errors import UsageError


@dataclass(frozen=True)
class Device:
    ordinal: int
    name: str
    capability: tuple[int, int]
    sm_count: int
    total_bytes: int

    @property
    def arch(self) -> str:
        return "sm_{}{}".format(*self.capability)


@functools.cache
def why_no_gpu() -> str | None:
    """None when there is a GPU to run on."""
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:
        return "no NVIDIA driver is installed"
    if status:
        return failure(status, "the NVIDIA driver did not start").message
    if driver_version()[0] < (needed := cu.CUDA_VERSION // 1000):
        return (
            f"the driver supports CUDA {driver_version()[0]}, but the CUDA {needed} packages are installed; "
            "pip install 'gpuflow[cu12]', or update the driver"
        )
    return None if call(cu.cuDeviceGetCount) else "no GPU is visible"


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    version = call(cu.cuDriverGetVersion)
    return version // 1000, version % 1000 // 10


def needs_cuda_12() -> bool:
    """Whether what CUDA 13 builds cannot run here: it needs its own driver, and sm_75 or later."""
    return bool(devices()) and (driver_version() < (13, 0) or devices()[0].capability < (7, 5))


@functools.cache
def devices() -> tuple[Device, ...]:
    return () if why_no_gpu() else tuple(map(_describe, range(call(cu.cuDeviceGetCount))))


def device(ordinal: int) -> Device:
    if reason := why_no_gpu():
        raise UsageError(f"the cuda back end needs a GPU, but {reason}; --backend cpu runs without one")
    if not 0 <= ordinal < len(devices()):
        known = ", ".join(f"{each.ordinal} ({each.name})" for each in devices())
        raise UsageError(f"there is no GPU {ordinal}; this machine has {known}")
    return devices()[ordinal]


def attribute(ordinal: int, name: str) -> int:
    which = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call(cu.cuDeviceGetAttribute, which, ordinal))


def _describe(ordinal: int) -> Device:
    return Device(
        ordinal,
        call(cu.cuDeviceGetName, 256, ordinal).partition(b"\0")[0].decode(),
        (attribute(ordinal, "COMPUTE_CAPABILITY_MAJOR"), attribute(ordinal, "COMPUTE_CAPABILITY_MINOR")),
        attribute(ordinal, "MULTIPROCESSOR_COUNT"),
        call(cu.cuDeviceTotalMem, ordinal),
    )


class Context:
    """A GPU's primary context, which CuPy and PyTorch use too. ``with`` makes it current on this thread."""

    def __init__(self, ordinal: int) -> None:
        self.device = device(ordinal)
        self.handle: Any = call(cu.cuDevicePrimaryCtxRetain, ordinal)

    def __enter__(self) -> None:
        cu.cuCtxPushCurrent(self.handle)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        cu.cuCtxPopCurrent()

    def free_bytes(self) -> int:
        with self:
            return int(call(cu.cuMemGetInfo)[0])


@functools.cache
def context(ordinal: int) -> Context:
    """Kept for the life of the process, so that results can outlive their executor."""
    return Context(ordinal)


def current_ordinal() -> int:
    status, current = cu.cuCtxGetDevice()
    return 0 if status else int(current)

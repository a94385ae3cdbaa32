"""What each GPU architecture allows in a launch, known without a GPU."""

from __future__ import annotations

from typing import NamedTuple

from gpuflow.errors import UsageError
from gpuflow.tensor import align

_SHARED_KIB = {
    "sm_70": 96, "sm_72": 96, "sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_87": 163, "sm_88": 99,
    "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_101": 227, "sm_103": 227, "sm_107": 227, "sm_110": 227,
    "sm_120": 99, "sm_121": 99,
}  # fmt: skip
#: The first generation with architecture-specific (``a``) and family-specific (``f``) targets.
_FIRST_WITH_SUFFIX = {"": 0, "a": 90, "f": 100}
#: A multiprocessor's registers come in four quarters. Each holds whole warps, at 8 registers a step.
_QUARTER_REGISTERS = 16384
_WARP = 32


class Limits(NamedTuple):
    max_threads: int
    max_block: tuple[int, int, int]
    max_grid: tuple[int, int, int]
    #: Static and dynamic bytes together, for a kernel that opts in to more than 48 KiB.
    max_shared: int


def check_arch(arch: str) -> None:
    base = arch.rstrip("af")
    first = _FIRST_WITH_SUFFIX.get(arch[len(base) :])
    if base not in _SHARED_KIB or first is None or int(base[3:]) < first:
        raise UsageError(f"unknown architecture '{arch}'; choose from {', '.join(_SHARED_KIB)}")


def generation(arch: str) -> int:
    """90 for ``sm_90`` and ``sm_90a``."""
    check_arch(arch)
    return int(arch.rstrip("af")[3:])


def fullest(arch: str) -> str:
    """The target with all of this GPU's instructions, such as ``wgmma``. Its code runs on no other."""
    return f"{arch}a" if arch[-1].isdigit() and generation(arch) >= _FIRST_WITH_SUFFIX["a"] else arch


def threads_for(registers: int) -> int:
    """The largest block of a kernel that has so many registers for each thread."""
    return min(1024, _QUARTER_REGISTERS // (align(max(registers, 1), 8) * _WARP) * 4 * _WARP)


def limits(arch: str) -> Limits:
    shared = _SHARED_KIB[f"sm_{generation(arch)}"] * 1024
    return Limits(1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535), shared)

"""The CUDA driver, with every status checked."""

from __future__ import annotations

from typing import Any

from cuda.bindings import driver as cu

from gpuflow.errors import OutOfMemoryError, RunError

__all__ = ["CudaError", "call", "check", "cu"]

#: After one of these, every call in the process's context fails.
_FATAL = frozenset({226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911})


class CudaError(RunError):
    """A driver call failed."""

    code = 0

    @property
    def fatal(self) -> bool:
        return self.code in _FATAL


def failure(status: Any, doing: str) -> RunError:
    failed, text = cu.cuGetErrorString(status)
    message = f"{doing}: {'unknown error' if failed else text.decode()} ({status.name})"
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        return OutOfMemoryError(message)
    error = CudaError(message)
    error.code = int(status)
    return error


def check(result: tuple[Any, ...], doing: str = "a CUDA call failed") -> Any:
    """What a binding returned after its status: nothing, one value, or a tuple."""
    if result[0]:
        raise failure(result[0], doing)
    return result[1] if len(result) == 2 else result[1:]


def call(function: Any, *arguments: Any) -> Any:
    return check(function(*arguments), function.__name__)

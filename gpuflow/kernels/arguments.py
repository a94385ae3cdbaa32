"""Which values and buffers fit a kernel's parameters, and the bytes that a launch passes for them."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from gpuflow.errors import SpecError
from gpuflow.kernels.model import CType
from gpuflow.tensor import DTYPES, DType, is_float

_COMPLEX_OF = {"float32": "complex64", "float64": "complex128"}


def accepts(pointee: CType, dtype: DType) -> bool:
    """Whether a buffer of ``dtype`` may be passed as a pointer to ``pointee``."""
    if pointee.kind == "pointer":
        return dtype.name in ("uint64", "int64")
    if pointee.dtype is None or pointee.dtype == dtype:
        return True
    if pointee.name == "char":
        return dtype.name in ("int8", "uint8")
    return pointee.size == dtype.itemsize and _COMPLEX_OF.get(pointee.dtype.name) == dtype.name


def pack_scalar(ctype: CType, value: float) -> bytes:
    """``value`` as the ``ctype.size`` bytes of a parameter."""
    if ctype.dtype is None:
        raise SpecError(f"a value of type '{ctype.name}' cannot be passed to a kernel")
    if is_float(ctype.dtype):
        return _pack_float(ctype.name, ctype.dtype, value)
    return _pack_integer(ctype, ctype.dtype, value)


def _pack_integer(ctype: CType, dtype: DType, value: float) -> bytes:
    if isinstance(value, float) and not value.is_integer():
        raise SpecError(f"'{ctype.name}' takes a whole number, got {value}; round it with int() or //")
    low, high = (0, 1) if dtype == DTYPES["bool"] else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= value <= high:
        raise SpecError(f"{_shown(value)} does not fit '{ctype.name}', which holds {low} to {high}")
    return int(value).to_bytes(ctype.size, "little", signed=low < 0)


def _pack_float(name: str, dtype: DType, value: float) -> bytes:
    """Rounds to nearest, but never a finite number to an infinite one, nor a non-zero one to zero."""
    info = ml_dtypes.finfo(dtype)
    too_large = SpecError(
        f"{_shown(value)} does not fit '{name}', whose largest value is {float(info.max):g}"
    )
    try:
        exact = float(value)
    except OverflowError:
        raise too_large from None
    with np.errstate(all="ignore"):
        packed = np.array(exact).astype(dtype)
    rounded = float(packed)
    if not math.isfinite(rounded) and not math.isnan(exact) and rounded != exact:
        raise too_large
    if rounded == 0 and exact != 0:
        smallest = float(info.smallest_subnormal)
        raise SpecError(f"{value} would become 0 as '{name}', whose smallest positive value is {smallest:g}")
    return packed.tobytes()


def _shown(value: float) -> str:
    # Python refuses to print integers with thousands of digits.
    huge = isinstance(value, int) and value.bit_length() > 256
    return f"a number near 2**{int(value).bit_length() - 1}" if huge else str(value)

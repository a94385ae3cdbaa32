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


def pack_scalar(ctype: CType, value: object) -> bytes:
    """``value`` as the ``ctype.size`` bytes of a parameter.

    A struct takes a nested list in member order, and its padding is zero. A pointer takes None.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if ctype.kind == "struct":
        return _pack_struct(ctype, value)
    if ctype.kind == "pointer":
        if value is not None:
            raise SpecError(f"'{ctype.name}' takes a buffer or null, got {value!r}")
        return bytes(ctype.size)
    if ctype.dtype is None:
        raise SpecError(f"a value of type '{ctype.name}' cannot be passed to a kernel")
    if not isinstance(value, int | float):
        raise SpecError(f"'{ctype.name}' takes a number, got {value!r}")
    if is_float(ctype.dtype):
        return _pack_float(ctype.name, ctype.dtype, value)
    return _pack_integer(ctype, ctype.dtype, value)


def _pack_struct(ctype: CType, value: object) -> bytes:
    if not ctype.members and not (ctype.size == 1 and value in ([], ())):
        raise SpecError(
            f"the members of '{ctype.name}' cannot be listed, so it cannot be passed by value; use a struct "
            "with no constructors, base classes, unions or bit-fields, or pass a pointer to it"
        )
    if not isinstance(value, list | tuple) or len(value) != len(ctype.members):
        names = [member.name for _, member in ctype.members]
        listed = ", ".join(names if len(names) <= 12 else [*names[:12], "..."])
        raise SpecError(f"'{ctype.name}' takes a list of {len(names)} values ({listed}), got {value!r}")
    data = bytearray(ctype.size)
    for (offset, member), item in zip(ctype.members, value, strict=True):
        data[offset : offset + member.size] = pack_scalar(member, item)
    return bytes(data)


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

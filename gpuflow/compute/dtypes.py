"""NumPy 2's promotion, with marks on the floats whose width nobody chose.

A marked dtype equals the bare one, so it passes through every function that keeps its operand's dtype.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuflow.tensor import DTYPES, DType, Width, is_float

INT32, INT64, UINT32, UINT64 = DTYPES["int32"], DTYPES["int64"], DTYPES["uint32"], DTYPES["uint64"]
FLOAT32, FLOAT64, COMPLEX64 = DTYPES["float32"], DTYPES["float64"], DTYPES["complex64"]
#: Kinds. Each can be assigned to those after it.
BOOLEAN, INTEGER, FLOAT, COMPLEX = range(4)


def marked(dtype: DType, width: Width) -> DType:
    return np.dtype(dtype.type) if width == "chosen" else np.dtype(dtype.type, metadata={"width": width})


def width_of(dtype: DType) -> Width:
    return dtype.metadata["width"] if dtype.metadata else "chosen"


def bare(dtype: DType) -> DType:
    return marked(dtype, "chosen") if dtype.metadata else dtype


def is_weak(dtype: DType) -> bool:
    return width_of(dtype) == "weak"


def is_double(dtype: DType) -> bool:
    """Whether it is float64 or complex128 by the user's choice."""
    return real(dtype) == FLOAT64 and not is_weak(dtype)


#: For each kind, the type of a number that has no operand beside it.
DEFAULTS = (DTYPES["bool"], INT64, marked(FLOAT64, "weak"), marked(DTYPES["complex128"], "weak"))
_SINGLE = {FLOAT: FLOAT32, COMPLEX: COMPLEX64}


def kind(dtype: DType) -> int:
    return FLOAT if is_float(dtype) else {"b": BOOLEAN, "c": COMPLEX}.get(dtype.kind, INTEGER)


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize < 4 and is_float(dtype)


def computing(dtype: DType) -> DType:
    return FLOAT32 if is_narrow(dtype) else dtype


def real(dtype: DType) -> DType:
    return marked(np.finfo(bare(dtype)).dtype, width_of(dtype)) if dtype.kind == "c" else dtype


def inexact(dtype: DType) -> DType:
    """What a function such as ``sqrt`` or ``mean`` gives for it."""
    return dtype if kind(dtype) >= FLOAT else FLOAT32 if dtype.itemsize < 4 else DEFAULTS[FLOAT]


def is_small_integer(dtype: DType) -> bool:
    return kind(dtype) == INTEGER and dtype.itemsize < 4


def promote(given: Sequence[DType], plain: int = BOOLEAN) -> DType:
    """``plain`` is the highest kind among the plain numbers."""
    strong = [own for own in given if not is_weak(own)]
    narrow = set(filter(is_narrow, strong))
    dtype = bare(np.result_type(bool, *(np.float16 if own in narrow else own for own in strong)))
    highest = max([kind(dtype), plain, *map(kind, given)])
    if not any(kind(own) >= FLOAT for own in strong):
        if highest == kind(dtype) < FLOAT:
            return dtype
        return _SINGLE[highest] if is_small_integer(dtype) else DEFAULTS[highest]
    if FLOAT64 in map(real, strong):
        return bare(DEFAULTS[highest])
    if is_narrow(dtype) and len(narrow) == 1 and highest == FLOAT:
        return narrow.pop()
    return marked(_SINGLE[highest], "preset" if {*map(width_of, strong)} == {"preset"} else "chosen")


def extreme(dtype: DType, highest: bool) -> float:
    if kind(dtype) == INTEGER:
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if kind(dtype) == BOOLEAN else np.inf if highest else -np.inf

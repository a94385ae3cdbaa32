"""NumPy 2's promotion, but for one thing: a float that no operand brings is float32."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuflow.tensor import DTYPES, DType, is_float

INT32, INT64, UINT64 = DTYPES["int32"], DTYPES["int64"], DTYPES["uint64"]
FLOAT32, FLOAT64, COMPLEX64 = DTYPES["float32"], DTYPES["float64"], DTYPES["complex64"]
#: Kinds. Each can be assigned to those after it.
BOOLEAN, INTEGER, FLOAT, COMPLEX = range(4)
#: For each kind, the type of a number that has no operand beside it.
DEFAULTS = (DTYPES["bool"], INT64, FLOAT32, COMPLEX64)


def kind(dtype: DType) -> int:
    return FLOAT if is_float(dtype) else {"b": BOOLEAN, "c": COMPLEX}.get(dtype.kind, INTEGER)


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize < 4 and is_float(dtype)


def computing(dtype: DType) -> DType:
    return FLOAT32 if is_narrow(dtype) else dtype


def real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def inexact(dtype: DType) -> DType:
    return dtype if kind(dtype) >= FLOAT else FLOAT32


def promote(strong: Sequence[DType], weak: int = BOOLEAN) -> DType:
    """``weak`` is the highest kind among the plain numbers."""
    narrow = set(filter(is_narrow, strong))
    dtype = np.result_type(bool, *(np.float16 if own in narrow else own for own in strong))
    if is_narrow(dtype):
        dtype = narrow.pop() if len(narrow) == 1 else FLOAT32
    elif kind(dtype) >= FLOAT and real(dtype) not in map(real, strong):
        dtype = DEFAULTS[kind(dtype)]
    if weak <= kind(dtype):
        return dtype
    return DTYPES["complex128"] if dtype == FLOAT64 else DEFAULTS[weak]


def extreme(dtype: DType, highest: bool) -> float:
    if kind(dtype) == INTEGER:
        return np.iinfo(dtype).max if highest else np.iinfo(dtype).min
    return highest if kind(dtype) == BOOLEAN else np.inf if highest else -np.inf

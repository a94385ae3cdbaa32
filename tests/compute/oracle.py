"""What a statement means, in NumPy: its own rules, and the few that docs/compute.md lists beside them."""

import operator
from typing import NamedTuple

import numpy as np

from gpuflow.tensor import DTYPES

NARROW = [DTYPES[name] for name in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2")]


class Known(NamedTuple):
    """An expression with its value. That of a narrow float is still float32."""

    text: str
    data: np.ndarray
    dtype: np.dtype
    #: It is float64, but gives way as a plain number does.
    weak: bool = False

    @classmethod
    def of(cls, text, data, weak=False):
        data = np.asarray(data)
        return cls(text, data.astype(np.float32) if data.dtype in NARROW else data, data.dtype, weak)

    def assigned(self):
        with np.errstate(all="ignore"):
            return self.data.astype(self.dtype)


def cast(data, dtype):
    with np.errstate(all="ignore"):
        if data.dtype.kind == "c" and dtype.kind not in "cb":
            data = data.real
        if data.dtype.kind == "f" and dtype.kind in "iu":
            ends = np.iinfo(dtype)
            whole = [0 if it != it else int(min(max(it, ends.min), ends.max)) for it in data.ravel().tolist()]
            return np.array(whole, dtype).reshape(data.shape)
        if dtype in NARROW[1:]:
            data = data.astype(np.float32)
        return np.asarray(data).astype(dtype)


def combined(text, function, *operands):
    """``function`` of `Known` arrays and plain numbers. It raises what NumPy raises."""
    arrays = [it for it in operands if isinstance(it, Known) and not it.weak]
    narrow = {it.dtype for it in arrays if it.dtype in NARROW}
    widths = {np.finfo(it.data.dtype).bits for it in arrays if it.data.dtype.kind in "fc"}
    has_number = len(arrays) < len(operands)
    whole = np.result_type(bool, *(it.data.dtype for it in arrays))
    small = whole.itemsize < 4 and not (whole.kind == "b" and has_number)
    if function is operator.truediv and operands[0].dtype.kind in "iu" and whole.kind in "iu":
        small |= operands[0].dtype.itemsize < 4

    def run(convert):
        return np.asarray(function(*(convert(it) if isinstance(it, Known) else it for it in operands)))

    def example(it):
        return 1.0 if it.weak else np.ones(1, np.float16 if it.dtype in NARROW else it.dtype)

    with np.errstate(all="ignore"):
        dtype = run(example).dtype
        floats = any(isinstance(it, float) or (isinstance(it, Known) and it.weak) for it in operands)
        inexact = bool(widths) or dtype.kind in "fc" or floats
        least = np.float32 if 64 not in widths and (widths or small) else np.float64
        data = run(
            lambda it: (
                it.data.astype(least) if inexact and (it.weak or it.data.dtype.kind in "biu") else it.data
            )
        )
    weak = not widths and data.dtype == np.float64
    return Known(text, data, narrow.pop() if dtype == np.float16 and len(narrow) == 1 else data.dtype, weak)


def specials(dtype, random, count):
    """Its extremes, zeros, NaN and infinities, among ordinary numbers."""
    if dtype.kind == "b":
        return random.random(count) < 0.5
    if dtype.kind in "iu":
        ends = np.iinfo(dtype)
        usual = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, 100, ends.max, ends.max - 1, ends.min]
        pool = np.array(usual + [-1, -2, -7, -100] * (dtype.kind == "i"), dtype)
        return random.choice(pool, count)
    if dtype.kind == "c":
        return (random.normal(0, 2, count) + 1j * random.normal(0, 2, count)).astype(dtype)
    pool = [0.0, -0.0, 1, -1, 0.5, 1.5, 2.5, -2.5, 300, -300, 3e9, -1e30, np.nan, np.inf, -np.inf]
    with np.errstate(all="ignore"):
        mixed = np.where(random.random(count) < 0.5, random.choice(pool, count), random.normal(0, 4, count))
        return mixed.astype(dtype)

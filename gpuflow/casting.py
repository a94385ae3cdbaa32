"""Which values survive a change of dtype. NumPy's own rules go by type, and call int64 to float64 safe."""

from __future__ import annotations

import functools
import sys

import numpy as np

from gpuflow.errors import InputError
from gpuflow.tensor import DTYPES, Array, DType

_EXTENSION_TYPES = tuple(DTYPES[name] for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"))


def is_extension(dtype: DType) -> bool:
    """True for the types that NumPy lacks, and saves as anonymous bytes."""
    return dtype in _EXTENSION_TYPES


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biufc" or is_extension(dtype)


def is_whole(dtype: DType) -> bool:
    return dtype.kind in "biu"


def recover(stored: DType, wanted: DType) -> DType:
    """``wanted`` if ``stored`` is the void type that NumPy saves it as, else ``stored``."""
    anonymous = stored.type is np.void and stored.names is None
    return wanted if anonymous and stored.itemsize == wanted.itemsize and is_extension(wanted) else stored


def may_round(source: DType, target: DType) -> bool:
    """Double precision is what Python and NumPy give unasked, so it alone may be rounded."""
    return (
        source.kind in "fc" and source.itemsize >= (16 if source.kind == "c" else 8) and not is_whole(target)
    )


@functools.cache
def always_exact(source: DType, target: DType) -> bool:
    if source == target or source.kind == "b":
        return True
    if is_extension(target) or (is_whole(source) and source.itemsize == 8 and not is_whole(target)):
        return False
    return bool(np.can_cast(np.float32 if is_extension(source) else source, target, "safe"))


def cast(array: Array, target: DType) -> tuple[Array, Array, Array]:
    """The one-dimensional ``array`` as ``target``, a mask of what changed, and a mask of what was ruined.

    A value is ruined when it changed by more than rounding to the nearest float.
    """
    with np.errstate(all="ignore"):
        array = _plain(array)
        if array.dtype.kind == "c":
            return _cast_complex(array, target)
        result = array.astype(target)
        if is_whole(target):
            changed = ~_representable(array, target)
            return result, changed, changed
        back = _plain(result).real
        if is_whole(array.dtype):
            changed = ~_representable(back, array.dtype) | (back.astype(array.dtype) != array)
        else:
            changed = (back != array) & ~np.isnan(array)
        return result, changed, changed & ~np.isfinite(back)


def _cast_complex(array: Array, target: DType) -> tuple[Array, Array, Array]:
    if target.kind != "c":
        result, changed, ruined = cast(array.real, target)
        imaginary = array.imag != 0
        return result, changed | imaginary, ruined | imaginary
    part = np.finfo(target).dtype
    _, real_changed, real_ruined = cast(array.real, part)
    _, imaginary_changed, imaginary_ruined = cast(array.imag, part)
    return array.astype(target), real_changed | imaginary_changed, real_ruined | imaginary_ruined


def _plain(array: Array) -> Array:
    return array.astype(np.float32) if is_extension(array.dtype) else array


def _representable(array: Array, whole: DType) -> Array:
    low, high = (0, 1) if whole.kind == "b" else (np.iinfo(whole).min, np.iinfo(whole).max)
    if array.dtype.kind == "b":
        return np.ones(array.shape, bool)
    if is_whole(array.dtype):
        return np.asarray((array >= low) & (array <= high))
    # Both bounds are powers of two or zero, which a float64 holds exactly; ``high`` itself may not be.
    return np.asarray(
        (array >= np.float64(low)) & (array < np.float64(high + 1)) & (array == np.trunc(array))
    )


def exact_scalar(value: object, dtype: DType, what: str) -> Array:
    """A number from a pipeline as a 0-d array. Only a float that goes into a float type may be rounded."""
    array = np.asarray(value if isinstance(value, int | float | complex | np.generic) else None)
    if isinstance(value, int) and array.dtype.kind == "O":  # wider than 64 bits
        if abs(value) > sys.float_info.max or float(value) != value:
            raise InputError(
                f"{what}: {dtype.name} cannot hold this {value.bit_length()}-bit integer exactly"
            )
        array = np.asarray(float(value))
    if not is_numeric(array.dtype):
        raise InputError(f"{what} is {value!r}; expected a number")
    result, changed, ruined = cast(array.reshape(1), dtype)
    if ruined[0] or (changed[0] and isinstance(value, int | np.integer)):
        remedy = "choose another value or dtype" if ruined[0] else f"write {value}.0 to have it rounded"
        raise InputError(f"{what} is {value}, which {dtype.name} cannot hold; {remedy}")
    return result.reshape(())

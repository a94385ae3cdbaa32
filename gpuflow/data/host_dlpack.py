"""NumPy views of DLPack tensors on the host, including the dtypes that NumPy's own importer refuses."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from gpuflow.tensor import DTYPES, Array, DType

_EXTENSION_CODES = {(4, 16): "bfloat16", (10, 8): "float8_e4m3fn", (12, 8): "float8_e5m2"}
_UNSIGNED_CODE = 1
_DTYPE_OFFSET = 20  # in a DLTensor, after the data pointer, the device and the number of axes


class _AsUnsigned:
    """Hands a tensor on with an extension type relabelled as unsigned integers, and remembers the type."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **_: object) -> Any:
        capsule = self.producer.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        code_and_bits = (ctypes.c_uint8 * 2).from_address(address + _DTYPE_OFFSET)
        if name := _EXTENSION_CODES.get((code_and_bits[0], code_and_bits[1])):
            self.dtype = DTYPES[name]
            code_and_bits[0] = _UNSIGNED_CODE
        return capsule


def host_array(producer: Any) -> Array:
    """A view that keeps the producer's memory alive."""
    try:
        return np.from_dlpack(producer)
    except (BufferError, RuntimeError):
        relabelled: Any = _AsUnsigned(producer)
        array = np.from_dlpack(relabelled)
        return array if relabelled.dtype is None else array.view(relabelled.dtype)

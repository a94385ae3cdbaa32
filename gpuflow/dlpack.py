"""Zero-copy exchange with other array libraries, for every dtype that gpuflow has."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from gpuflow.errors import InputError
from gpuflow.tensor import DTYPES, Array, DType, Shape, Tensor, dense_strides, describe

CPU, CUDA, CUDA_MANAGED = 1, 2, 13

_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_NAME_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e5m2": 12}


def _code(dtype: DType) -> int:
    return _NAME_CODES[dtype.name] if dtype.name in _NAME_CODES else _KIND_CODES[dtype.kind]


_DTYPES = {(_code(dtype), dtype.itemsize * 8): dtype for dtype in DTYPES.values()}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_VERSIONED_HEADER_BYTES = 32


def _described_by(capsule: object) -> _DLTensor:
    name = _capsule_name(capsule)
    header = _VERSIONED_HEADER_BYTES if name == b"dltensor_versioned" else 0
    return _DLTensor.from_address(_capsule_pointer(capsule, name) + header)


@dataclass(frozen=True)
class DeviceArray:
    """Finished data that any DLPack consumer can take without a copy. It keeps ``owner`` alive.

    ``device`` is a GPU's ordinal, or None for host memory.
    """

    tensor: Tensor
    device: int | None
    owner: object = None

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    def __repr__(self) -> str:
        place = "the host" if self.device is None else f"GPU {self.device}"
        return f"<DeviceArray {describe(self.shape, self.dtype)} on {place}>"

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        """NumPy would otherwise wrap it in an array of one object."""
        raise TypeError(f"take {self!r} with from_dlpack, as in numpy.from_dlpack(result, device='cpu')")

    def __dlpack_device__(self) -> tuple[int, int]:
        return (CPU, 0) if self.device is None else (CUDA, self.device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        moves = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if moves and (copy is False or tuple(dl_device or ()) != (CPU, 0)):
            raise BufferError(
                f"{self!r} can be shared where it is or, without copy=False, copied to the host"
            )
        if copy or moves:
            return self._copied(moves, stream).__dlpack__(max_version=max_version)
        # NumPy builds the capsule and its deleter; only the device and the type are then corrected.
        stand_in = np.dtype("complex128" if self.dtype.itemsize == 16 else f"u{self.dtype.itemsize}")
        capsule = self.tensor._replace(dtype=stand_in).numpy(self.owner).__dlpack__(max_version=max_version)
        described = _described_by(capsule)
        described.device_type, described.device_id = self.__dlpack_device__()
        described.code = _code(self.dtype)
        return capsule

    def _copied(self, to_host: bool, stream: int | None) -> DeviceArray:
        if self.device is not None:
            raise BufferError(f"{self!r} is shared in place: copy it with the library that takes it")
        array = self.tensor.numpy().copy()
        return DeviceArray(Tensor.of(array), None, array)


@dataclass(frozen=True, repr=False)
class Borrowed(DeviceArray):
    """A producer's memory, which is ready for work that is queued behind what ``stream`` now holds."""

    stream: int = 0


def _resolve_negation(producer: Any) -> Any:
    """PyTorch can hold a tensor as other values and a pending minus sign, which DLPack leaves behind."""
    return producer.resolve_neg() if hasattr(producer, "resolve_neg") else producer


class _AsUnsigned:
    """Hands a tensor on with a type that NumPy lacks relabelled as unsigned, and remembers the type."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.dtype: DType | None = None

    def __dlpack__(self, **_: object) -> Any:
        described = _described_by(capsule := self.producer.__dlpack__())
        if described.code in _NAME_CODES.values() and (described.code, described.bits) in _DTYPES:
            self.dtype, described.code = _DTYPES[described.code, described.bits], _KIND_CODES["u"]
        return capsule


def host_array(producer: Any) -> Array:
    """A view of a producer's host memory that keeps it alive."""
    producer = _resolve_negation(producer)
    try:
        return np.from_dlpack(producer)
    except (BufferError, RuntimeError):
        relabelled: Any = _AsUnsigned(producer)
        array = np.from_dlpack(relabelled)
        return array if relabelled.dtype is None else array.view(relabelled.dtype)


def on_gpu(value: Any) -> bool:
    return hasattr(value, "__dlpack_device__") and value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)


def borrow(value: Any, stream: int) -> Borrowed:
    try:
        capsule = _resolve_negation(value).__dlpack__(stream=stream)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"the array cannot be shared through DLPack: {error}") from error
    described = _described_by(capsule)
    dtype = _DTYPES.get((described.code, described.bits))
    if dtype is None or described.lanes != 1:
        raise InputError(f"the array's type (DLPack code {described.code}, {described.bits} bits) is unknown")
    shape = tuple(described.shape[: described.ndim]) if described.ndim else ()
    strides = dense_strides(shape, dtype.itemsize)
    if described.strides and shape:
        # CuPy divides a negative stride as an unsigned number; wrapping to 64 bits undoes that.
        steps = described.strides[: described.ndim]
        strides = tuple(ctypes.c_int64(step * dtype.itemsize).value for step in steps)
    tensor = Tensor((described.data or 0) + described.byte_offset, shape, strides, dtype)
    # A capsule that was never consumed calls the producer's deleter when it is dropped.
    return Borrowed(tensor, described.device_id, capsule, stream)

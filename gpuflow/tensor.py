"""Data types, buffers, regions of buffers, and tensors at real addresses."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from gpuflow.errors import Location, SpecError, suggest

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

#: ``module`` is a ``__device__`` or ``__constant__`` variable: its bytes belong to the compiled source.
Memory: TypeAlias = Literal["device", "pinned", "mapped", "managed", "host", "module"]
Role: TypeAlias = Literal["input", "state", "scratch"]
#: Where a float's width comes from. A ``weak`` one has 64 bits, but gives way to any other float, as a plain
#: number does. A ``preset`` one is the float32 of ``zeros`` and ``ones``.
Width: TypeAlias = Literal["chosen", "weak", "preset"]

ALIGNMENT = 256

_NUMPY_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
DTYPES: dict[str, DType] = {
    **{name: np.dtype(name) for name in (*_NUMPY_NAMES.split(), "complex64", "complex128")},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
}
_OTHER_SPELLINGS = {
    "float": "float32", "double": "float64", "half": "float16", "int": "int32", "fp32": "float32",
    "fp16": "float16", "bf16": "bfloat16",
}  # fmt: skip


def usual_spelling(name: str) -> str:
    return _OTHER_SPELLINGS.get(name, name)


def dtype_named(name: str) -> DType:
    if name not in DTYPES:
        raise SpecError(f"unknown dtype '{name}'{suggest(usual_spelling(name), DTYPES)}")
    return DTYPES[name]


def is_float(dtype: DType) -> bool:
    """True for real floating types, including those that NumPy files under another kind."""
    return "float" in dtype.name


def describe(shape: Sequence[object], dtype: DType) -> str:
    return f"{dtype.name}[{', '.join(map(str, shape))}]"


def align(count: int, multiple: int = ALIGNMENT) -> int:
    return -(-count // multiple) * multiple


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length
    return tuple(reversed(strides))


def is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether the elements lie in C order with no gaps."""
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != itemsize:
            return 0 in shape
        itemsize *= length
    return True


class Access(enum.Flag):
    READ = 1
    WRITE = 2
    BOTH = 3

    @property
    def reads(self) -> bool:
        return self is not Access.WRITE

    @property
    def writes(self) -> bool:
        return self is not Access.READ


@dataclass(eq=False)
class Buffer:
    """Storage that a pipeline names. ``storage_shape`` is ``shape`` rounded up by ``pad_to``."""

    name: str
    shape: Shape
    dtype: DType
    storage_shape: Shape
    memory: Memory = "device"
    role: Role = "scratch"
    init: Callable[[], Array] | None = field(default=None, repr=False)
    location: Location | None = field(default=None, repr=False)
    #: ``init`` reads a file, so two calls may differ.
    from_file: bool = False
    is_random: bool = False
    #: Where that file is an image: its height and width before ``fit``.
    original_size: Shape = ()
    width: Width = "chosen"
    #: Where it holds the sizes that pictures had before a ``fit``: which one that is.
    sizes_before: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.storage_shape) * self.dtype.itemsize

    @property
    def on_host(self) -> bool:
        return self.memory in ("pinned", "mapped", "host")

    def region(self) -> Region:
        """The buffer as files and arrays see it, without padding."""
        strides = dense_strides(self.storage_shape, self.dtype.itemsize)
        return Region(self, 0, self.shape, strides, self.dtype, self.name)

    def storage(self) -> Region:
        """The buffer as kernels see it, padding included."""
        strides = dense_strides(self.storage_shape, self.dtype.itemsize)
        return Region(self, 0, self.storage_shape, strides, self.dtype, self.name)


@dataclass(frozen=True, slots=True)
class Region:
    """Strided elements of a buffer. Offset and strides are in bytes; ``label`` is for messages."""

    buffer: Buffer
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType
    label: str = field(compare=False)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        return is_dense(self.shape, self.strides, self.dtype.itemsize)

    @property
    def end(self) -> int:
        """One past the last byte."""
        if 0 in self.shape:
            return self.offset
        reach = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + reach + self.dtype.itemsize

    def at(self, buffer_address: int) -> Tensor:
        return Tensor(buffer_address + self.offset, self.shape, self.strides, self.dtype)

    def covers(self, other: Region) -> bool:
        """True only if every byte of ``other`` is in this region."""
        if self.buffer is not other.buffer or other.offset < self.offset or other.end > self.end:
            return False
        return self.contiguous or self == other

    def overlaps(self, other: Region) -> bool:
        """Whether the two share a byte. Exact, but a layout too tangled to solve counts as shared."""
        if self.buffer is not other.buffer or max(self.offset, other.offset) >= min(self.end, other.end):
            return False
        if self == other or (self.contiguous and other.contiguous):
            return True
        try:
            # NumPy solves this from addresses and strides alone: neither array is read.
            left, right = self.at(ALIGNMENT).numpy(), other.at(ALIGNMENT).numpy()
            return bool(np.shares_memory(left, right, max_work=1_000_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


class _Exported:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__ = interface
        self.owner = owner


class Tensor(NamedTuple):
    """Strided elements at an address, on the host or on a GPU. Strides are in bytes. Owns nothing."""

    address: int
    shape: Shape
    strides: Shape
    dtype: DType

    @classmethod
    def dense(cls, address: int, shape: Shape, dtype: DType) -> Tensor:
        return cls(address, shape, dense_strides(shape, dtype.itemsize), dtype)

    @classmethod
    def of(cls, array: Array) -> Tensor:
        return cls(array.ctypes.data, array.shape, array.strides, array.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def contiguous(self) -> bool:
        return is_dense(self.shape, self.strides, self.dtype.itemsize)

    def numpy(self, owner: object = None) -> Array:
        """A view of the memory that keeps ``owner`` alive. Only host memory may be read through it."""
        interface = {
            "version": 3,
            "data": (self.address or ALIGNMENT, False),  # an empty tensor may have no address
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"|V{self.dtype.itemsize}",
        }
        return np.asarray(_Exported(interface, owner)).view(self.dtype)

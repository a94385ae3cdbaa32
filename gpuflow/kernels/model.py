"""What goes into the kernel compiler and what comes out. Plain data, with no handle to a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from gpuflow.errors import Location
from gpuflow.tensor import DType


@dataclass(frozen=True)
class Source:
    """CUDA C++ and how to compile it. Equal sources make one module, and share its variables."""

    text: str
    #: The file that holds ``text``; None for inline code.
    path: Path | None = None
    #: Where inline code starts in the pipeline file: its first line, and the column of every line.
    origin: Location | None = field(default=None, compare=False)
    defines: tuple[tuple[str, str], ...] = ()
    include: tuple[Path, ...] = ()
    options: tuple[str, ...] = ()
    compiler: Literal["auto", "nvrtc", "nvcc"] = "auto"


@dataclass(frozen=True)
class CType:
    """A C++ type as the device compiler lays it out.

    ``scalar`` has a ``dtype`` (enums too). ``pointer`` has a ``pointee``. ``struct`` (classes, arrays and
    CUDA's vector types) has ``members`` with their byte offsets, or none when they cannot be listed; a vector
    type also has the ``dtype`` of its lanes. ``void`` is only ever a pointee.
    """

    kind: Literal["scalar", "pointer", "struct", "void"]
    name: str
    size: int
    alignment: int
    const: bool = False
    dtype: DType | None = None
    pointee: CType | None = None
    members: tuple[tuple[int, CType], ...] = ()


@dataclass(frozen=True)
class Variable:
    """A ``__device__`` or ``__constant__`` variable."""

    #: As written in C++, with its namespaces.
    name: str
    #: As ``cuModuleGetGlobal`` knows it.
    symbol: str
    size: int
    constant: bool
    initialised: bool
    #: Of its innermost elements, when they are scalars or vectors.
    dtype: DType | None = None


@dataclass(frozen=True)
class Kernel:
    #: As the pipeline names it: ``reduce<float, 256>``.
    function: str
    #: As ``cuModuleGetFunction`` knows it.
    symbol: str
    parameters: tuple[CType, ...]
    static_shared: int = 0
    #: The most threads in a block that its launch bounds and registers allow.
    max_threads: int = 1024
    #: The cluster size that ``__cluster_dims__`` fixes.
    cluster: tuple[int, int, int] | None = None
    #: Names of the variables that it, or anything it calls, uses; and those of them that it may write.
    uses: frozenset[str] = frozenset()
    writes: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Module:
    """One source, compiled for one architecture."""

    source: Source
    arch: str
    #: Digest of the source, its headers, flags, functions, architecture and compiler.
    key: str
    compiler: Literal["nvrtc", "nvcc"]
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    kernels: Mapping[str, Kernel] = field(repr=False)
    variables: Mapping[str, Variable] = field(repr=False)
    #: The user's own headers that the source includes, directly or not.
    headers: tuple[Path, ...] = ()

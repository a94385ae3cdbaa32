"""Matrix products and Fourier transforms of dense arrays: by cuBLAS and cuFFT, or on the CPU by NumPy."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuflow.engines import capture, libraries
from gpuflow.engines.protocol import Runner
from gpuflow.errors import GpuflowError, OutOfMemoryError, RunError, UsageError
from gpuflow.tensor import Shape, Tensor


class Product(NamedTuple):
    """Of two stacks of matrices, each of which may be stored transposed. The result is a third."""

    turn_left: bool
    turn_right: bool


class Transform(NamedTuple):
    """Over the last axes, and not scaled. If one side is real, the other has half of the last axis."""

    lengths: Shape
    inverse: bool


Routine: TypeAlias = Product | Transform
#: ``cudaDataType``.
_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
#: cuBLAS would otherwise allocate while it is captured, which the body of a loop does not allow.
WORKSPACE_BYTES = 4 * 2**20


def library_of(routine: Routine) -> str:
    return "cuBLAS" if isinstance(routine, Product) else "cuFFT"


@dataclass
class _Bound:
    work: Callable[[], None]
    stream: int = 0
    close: Callable[[], None] = lambda: None
    capturable: bool = False

    def warm_up(self) -> None:
        self.capturable = capture.can_replay(self.enqueue, self.stream)

    def enqueue(self) -> None:
        self.work()


def bind(routine: Routine, tensors: Sequence[Tensor], device: int | None, stream: int) -> Runner:
    """``tensors`` are the operands, the result, and for a product a workspace."""
    if device is None:
        arrays = [tensor.numpy() for tensor in tensors]
        return _Bound(functools.partial(_on_host, routine, *arrays))
    libraries.require("nvmath", library_of(routine))
    with _reported(library_of(routine)):
        if isinstance(routine, Product):
            return _product(routine, tensors, stream)
        return _transform(routine, tensors[0], tensors[1], stream)


def _on_host(routine: Routine, *arrays: Any) -> None:
    with np.errstate(all="ignore"):
        if isinstance(routine, Product):
            *operands, result, _ = arrays
            left, right = (it.mT if turned else it for it, turned in zip(operands, routine, strict=True))
            np.matmul(
                left.astype(result.dtype, copy=False), right.astype(result.dtype, copy=False), out=result
            )
            return
        source, result = arrays[:2]
        name = "i" * routine.inverse + "r" * (source.dtype != result.dtype) + "fftn"
        axes, unscaled = range(-len(routine.lengths), 0), "forward" if routine.inverse else "backward"
        result[...] = getattr(np.fft, name)(source, routine.lengths, tuple(axes), unscaled)


@contextlib.contextmanager
def _reported(library: str) -> Iterator[None]:
    try:
        yield
    except GpuflowError:
        raise
    except Exception as error:
        if not hasattr(error, "status"):
            remedy = f"pip install {libraries.package('nvmath')}"
            raise UsageError(f"{library} fails to load ({error}): {remedy}") from error
        raise (OutOfMemoryError if "ALLOC_FAILED" in str(error) else RunError)(
            f"{library}: {error}"
        ) from error


def _transform(routine: Transform, source: Tensor, result: Tensor, stream: int) -> Runner:
    from nvmath.bindings import cufft

    rank, lengths = len(routine.lengths), list(routine.lengths)
    sides: list[Any] = []
    for side in (source, result):
        sides += list(side.shape[-rank:]), 1, math.prod(side.shape[-rank:]), _TYPES[side.dtype.name]
    precision = _TYPES[np.result_type(source.dtype, result.dtype).name]
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cufft.destroy, plan := cufft.create())
        cufft.xt_make_plan_many(plan, rank, lengths, *sides, math.prod(source.shape[:-rank]), precision)
        cufft.set_stream(plan, stream)

        def work() -> None:
            with _reported("cuFFT"):
                cufft.xt_exec(plan, source.address, result.address, 1 if routine.inverse else -1)

        return _Bound(work, stream, cleanup.pop_all().close)


def _product(routine: Product, tensors: Sequence[Tensor], stream: int) -> Runner:
    from nvmath.bindings import cublas

    left, right, result, workspace = tensors
    count, rows, columns = result.shape
    one, zero = np.ones(1, result.dtype), np.zeros(1, result.dtype)
    wide = np.finfo(result.dtype).bits == 64
    precision = (
        cublas.ComputeType.COMPUTE_64F if wide else cublas.ComputeType.COMPUTE_32F
    )  # which has no TF32

    def matrices(tensor: Tensor) -> tuple[int, ...]:
        return tensor.address, _TYPES[tensor.dtype.name], tensor.shape[2], tensor.shape[1] * tensor.shape[2]

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cublas.destroy, handle := cublas.create())
        cublas.set_stream(handle, stream)
        cublas.set_workspace(handle, workspace.address, workspace.nbytes)

        def work() -> None:
            # cuBLAS reads each matrix as its transpose, so the two change places.
            turns, terms = (
                (int(routine.turn_right), int(routine.turn_left)),
                left.shape[2 - routine.turn_left],
            )
            with _reported("cuBLAS"):
                cublas.gemm_strided_batched_ex(
                    *(handle, *turns, columns, rows, terms),
                    *(one.ctypes.data, *matrices(right), *matrices(left)),
                    *(zero.ctypes.data, *matrices(result), count, precision, cublas.GemmAlgo.DEFAULT),
                )

        return _Bound(work, stream, cleanup.pop_all().close)

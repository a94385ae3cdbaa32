"""Array libraries over gpuflow's memory, with their work directed to one stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, Protocol

from gpuflow.dlpack import DeviceArray
from gpuflow.engines import libraries
from gpuflow.engines.torch import workspaces
from gpuflow.errors import UsageError
from gpuflow.tensor import Tensor


class Arrays(Protocol):
    """One runner's use of a library. A ``private`` one gives no temporary to anyone else until ``close``."""

    def wrap(self, tensor: Tensor, writable: bool) -> Any: ...

    def view(self, array: Any) -> Any:
        """Another handle on the same memory, which may be reshaped without harm to the first."""

    def active(self) -> AbstractContextManager[None]:
        """While it is entered, this thread's work goes to the stream."""

    def close(self) -> None: ...


class NumpyArrays:
    def wrap(self, tensor: Tensor, writable: bool) -> Any:
        array = tensor.numpy()
        array.flags.writeable = writable
        return array

    def view(self, array: Any) -> Any:
        return array.view()

    def active(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def close(self) -> None:
        """NumPy holds nothing for a runner."""


class TorchArrays:
    def __init__(self, purpose: str, device: int | None, stream: int, *, private: bool) -> None:
        self._torch = torch = libraries.require_torch(purpose, device)
        self._device = device
        self._stream = self._pool = None
        if device is not None:
            self._stream = torch.cuda.ExternalStream(stream, device)
            with torch.cuda.device(device):
                self._pool = torch.cuda.MemPool() if private else None
            workspaces.users.add(self)

    def wrap(self, tensor: Tensor, writable: bool) -> Any:
        if not tensor.nbytes:
            place = "cpu" if self._device is None else f"cuda:{self._device}"
            return self._torch.empty(
                tensor.shape, dtype=getattr(self._torch, tensor.dtype.name), device=place
            )
        return self._torch.from_dlpack(DeviceArray(tensor, self._device).__dlpack__())

    def view(self, array: Any) -> Any:
        return array.detach()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._torch.no_grad())
            if self._stream is not None:
                stack.enter_context(self._torch.cuda.stream(self._stream))
            if self._pool is not None:
                stack.enter_context(self._torch.cuda.use_mem_pool(self._pool, self._device))
            yield

    def close(self) -> None:
        if self._stream is not None:
            self._stream = None
            workspaces.release(self._torch, self)
        self._pool = None


class CupyArrays:
    def __init__(self, purpose: str, device: int, stream: int, *, private: bool) -> None:
        self._cupy = cupy = libraries.require("cupy", purpose)
        self._purpose = purpose
        self._device = device
        self._handle = stream
        with cupy.cuda.Device(device):
            adopt = getattr(cupy.cuda.Stream, "from_external", None)  # CuPy 14 deprecates ExternalStream
            self._stream = adopt(self) if adopt else cupy.cuda.ExternalStream(stream, device)
        self._pool = cupy.cuda.MemoryPool() if private else None
        self._plans: dict[Any, Any] = {}

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._handle

    def wrap(self, tensor: Tensor, writable: bool) -> Any:
        cuda = self._cupy.cuda
        reach = sum(
            (length - 1) * stride for length, stride in zip(tensor.shape, tensor.strides, strict=True)
        )
        try:
            with cuda.Device(self._device):
                if not tensor.nbytes:
                    return self._cupy.empty(tensor.shape, tensor.dtype)
                memory = cuda.UnownedMemory(tensor.address, reach + tensor.dtype.itemsize, None, self._device)
                return self._cupy.ndarray(
                    tensor.shape, tensor.dtype, cuda.MemoryPointer(memory, 0), tensor.strides
                )
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{self._purpose}: CuPy has no {tensor.dtype.name} arrays ({error}); use 'arrays: torch'"
            ) from error

    def view(self, array: Any) -> Any:
        return array.view()

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        cuda = self._cupy.cuda
        pool = contextlib.nullcontext() if self._pool is None else cuda.using_allocator(self._pool.malloc)
        with cuda.Device(self._device), self._stream, pool, self._own_fft_plans():
            yield

    def close(self) -> None:
        self._plans.clear()
        self._pool = self._stream = None

    @contextlib.contextmanager
    def _own_fft_plans(self) -> Iterator[None]:
        """A plan owns working memory, so streams that shared one through CuPy's cache would race on it."""
        cache = self._cupy.fft.config.get_plan_cache()
        others = _swap_plans(cache, self._plans)
        try:
            yield
        finally:
            self._plans = _swap_plans(cache, others)


def _swap_plans(cache: Any, plans: dict[Any, Any]) -> dict[Any, Any]:
    previous = {key: entry.plan for key, entry in reversed(list(cache))}
    for key in previous:  # its clear() would run the garbage collector
        del cache[key]
    for key, plan in plans.items():
        cache[key] = plan
    return previous

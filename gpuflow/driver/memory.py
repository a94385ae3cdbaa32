"""Memory that is freed once: by ``free``, or with its last reference."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from gpuflow.driver import device
from gpuflow.driver.api import call, check, cu
from gpuflow.errors import UsageError, format_bytes
from gpuflow.garbage import Finalizer
from gpuflow.tensor import DTYPES, Array, Tensor
from gpuflow.threads import Job

Space = Literal["device", "pinned", "managed"]
#: Other threads, and engines on this one, may use CUDA while such a capture is open.
RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


@contextlib.contextmanager
def beside_captures(context: device.Context) -> Iterator[None]:
    """Allocating, waiting or freeing would otherwise spoil a capture that is open on another thread."""
    with context:
        _, mode = cu.cuThreadExchangeStreamCaptureMode(RELAXED)
        try:
            yield
        finally:
            cu.cuThreadExchangeStreamCaptureMode(mode)


def wait_for_all_streams(context: device.Context) -> None:
    """Freeing does this. ``cuCtxSynchronize`` and ``cuCtxRecordEvent`` would spoil every open capture."""
    with beside_captures(context):
        call(cu.cuMemFree, call(cu.cuMemAlloc, 1))


class _Releases:
    """Releasing can wait for the whole device, which may break a capture on any thread; it waits its turn."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._captures = self._starting = 0
        self._changed = threading.Condition(self._lock)
        self._waiting: deque[tuple[device.Context, Job]] = deque()

    def add(self, context: device.Context, release: Job) -> None:
        self._waiting.append((context, release))
        self._flush()

    def _flush(self) -> None:
        with self._lock:
            while self._waiting and not self._captures:
                context, release = self._waiting.popleft()
                with beside_captures(context):
                    release()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            self._changed.wait_for(lambda: not self._starting)
            self._captures += 1
        try:
            yield
        finally:
            with self._lock:
                self._captures -= 1
                self._changed.notify_all()
            self._flush()

    @contextlib.contextmanager
    def between_captures(self) -> Iterator[None]:
        """For the start of a library, which may wait for the whole device too."""
        with self._lock:
            self._changed.wait_for(lambda: not self._captures)
            self._starting += 1
        try:
            yield
        finally:
            with self._lock:
                self._starting -= 1
                self._changed.notify_all()


releases = _Releases()


class Allocation:
    """Pinned memory is mapped for every GPU, at the address that the host uses."""

    def __init__(self, context: device.Context, space: Space, nbytes: int) -> None:
        self.space = space
        self.nbytes = nbytes
        size = max(nbytes, 1)
        with beside_captures(context):
            if space == "pinned":
                result = cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP)
            elif space == "managed":
                result = cu.cuMemAllocManaged(size, cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
            else:
                result = cu.cuMemAlloc(size)
        self.address = int(check(result, f"cannot allocate {format_bytes(nbytes)} of {space} memory"))
        # This fails only in a context that a kernel fault has already lost.
        release = functools.partial(cu.cuMemFreeHost if space == "pinned" else cu.cuMemFree, self.address)
        self.free = Finalizer(self, functools.partial(releases.add, context, release))


def pinned_empty(shape: int | Sequence[int], dtype: Any = "float32") -> Array:
    """An array in pinned memory, which is uploaded from where it is. Without a GPU, an ordinary array."""
    try:
        layout = np.broadcast_to(np.empty((), DTYPES.get(str(dtype), dtype)), shape)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot make an array of shape {shape!r} and dtype {dtype!r}: {error}") from None
    if layout.dtype not in DTYPES.values():
        raise UsageError(f"{layout.dtype} is not one of gpuflow's dtypes: {', '.join(DTYPES)}")
    if device.why_no_gpu():
        return np.empty(layout.shape, layout.dtype)
    memory = Allocation(device.context(device.current_ordinal()), "pinned", layout.nbytes)
    return Tensor.dense(memory.address, layout.shape, layout.dtype).numpy(memory)


def is_pinned(array: Array) -> bool:
    """Whether the array is, or is a view of, one that ``pinned_empty`` made."""
    base: Any = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(getattr(base, "owner", None), Allocation)

"""Everything that a machine owns on a GPU, released once and in reverse order."""

from __future__ import annotations

import contextlib
import copy
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gpuflow import tracing
from gpuflow.driver.api import call, cu
from gpuflow.driver.device import Context
from gpuflow.driver.memory import Allocation, Space, beside_captures, releases
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Module, Source
from gpuflow.kernels.programmatic import programmatic_cubin
from gpuflow.tensor import Array, DType, Shape, Tensor

#: The type that moves this many bytes at once.
WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "uint2", 16: "uint4"}
#: The element types of the ports that a GPU fits images to.
FIT_TYPES = {"uint8": "unsigned char", "float16": "__half", "float32": "float"}
_OWN_KERNELS = {
    "moves.cu": [
        "gpuflow_gather",
        *(f"gpuflow_{action}<{word}>" for action in ("copy", "fill", "corners") for word in WORDS.values()),
    ],
    "conditions.cu": ["gpuflow_loop_begin", "gpuflow_loop_next", "gpuflow_choose", "gpuflow_exchange"],
    "scalars.cu": ["gpuflow_set_arguments"],
    "decoding/fit.cu": [
        "gpuflow_unfilter",
        "gpuflow_weigh",
        *(f"gpuflow_fit<{name}>" for name in FIT_TYPES.values()),
    ],
}


def own_module(file: str, arch: str) -> Module:
    path = Path(__file__).parent / file
    return compile_module(Source(path.read_text(), path, compiler="nvrtc"), _OWN_KERNELS[file], arch)


class Resources:
    """``programmatic`` are the modules whose kernels get a wait; ``None`` is gpuflow's copies."""

    def __init__(
        self,
        context: Context,
        programmatic: Collection[Module | None],
        shared_streams: dict[tuple[str, int], Any] | None = None,
    ) -> None:
        self.context = context
        self.device = context.device
        self.cleanup = self._lasting = contextlib.ExitStack()
        self.streams: list[Any] = []
        #: By name and turn. Libraries keep working memory for each stream, which buckets thereby share.
        self._shared_streams = {} if shared_streams is None else shared_streams
        self._turns: Counter[str] = Counter()
        self._programmatic = set(programmatic)
        self._modules: dict[Module, Any] = {}
        self._own: dict[str, Module] = {}

    def child(self) -> Resources:
        """To be closed sooner. It has the same modules, and so the same variables."""
        child = copy.copy(self)
        child.cleanup, child.streams, child._shared_streams = contextlib.ExitStack(), [], {}
        return child

    def own(self, handle: Any, destroy: Any) -> Any:
        """The status of ``destroy`` is ignored: it fails only after a fault that has been reported."""
        self.cleanup.callback(destroy, handle)
        return handle

    def allocate(self, space: Space, nbytes: int) -> int:
        memory = Allocation(self.context, space, nbytes)
        self.cleanup.callback(lambda: memory.free())  # the closure keeps it from being collected before
        return memory.address

    def pinned(self, shape: Shape, dtype: DType) -> Array:
        tensor = Tensor.dense(0, shape, dtype)
        array = tensor._replace(address=self.allocate("pinned", tensor.nbytes)).numpy()
        array[...] = 0
        return array

    def table(self, data: Array, stream: Any) -> int:
        """The address of a copy on the GPU."""
        address = self.allocate("device", data.nbytes)
        call(cu.cuMemcpyHtoDAsync, address, data.ctypes.data, data.nbytes, stream)
        call(cu.cuStreamSynchronize, stream)
        return address

    def stream(self, name: str, urgent: bool = False) -> Any:
        """The blocks of an ``urgent`` stream's kernels start before those that wait on other streams."""
        self._turns[name] += 1
        if (stream := self._shared_streams.get(key := (name, self._turns[name]))) is None:
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            stream = self.own(call(cu.cuStreamCreateWithPriority, flags, -urgent), cu.cuStreamDestroy)
            tracing.name_stream(int(stream), f"gpuflow {name}")
            self._shared_streams[key] = stream
        self.streams.append(stream)
        return stream

    def event(self) -> Any:
        return self.own(call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING), cu.cuEventDestroy)

    def module(self, module: Module) -> Any:
        if module not in self._modules:
            cubin = programmatic_cubin(module) if module in self._programmatic else module.cubin
            self._modules[module] = call(cu.cuModuleLoadData, cubin)
            self._lasting.callback(cu.cuModuleUnload, self._modules[module])
        return self._modules[module]

    def function(self, module: Module, name: str) -> Any:
        return call(cu.cuModuleGetFunction, self.module(module), module.kernels[name].symbol.encode())

    def own_function(self, name: str) -> Any:
        file = next(file for file, names in _OWN_KERNELS.items() if name in names)
        if file not in self._own:
            self._own[file] = own_module(file, self.device.arch)
            if file == "moves.cu" and None in self._programmatic:
                self._programmatic.add(self._own[file])
        return self.function(self._own[file], name)

    def drain(self) -> Any:
        """Waits for all of the streams. Returns the first status that is not success, if any."""
        statuses = [cu.cuStreamSynchronize(stream)[0] for stream in self.streams]
        return next(filter(None, statuses), None)

    def close(self) -> None:
        with beside_captures(self.context):
            self.drain()
        self.streams.clear()
        releases.add(self.context, self.cleanup.close)

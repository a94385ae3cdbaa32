"""A TensorRT execution context, bound to gpuflow's buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from gpuflow.driver.access import MemoryAccess
from gpuflow.engines.binding import Binding, bound_shape, unpacked_shape
from gpuflow.engines.capture import can_replay, without_programmatic_edges
from gpuflow.engines.protocol import ModelInfo, TensorInfo
from gpuflow.engines.tensorrt.build import declared_name, library
from gpuflow.errors import RunError
from gpuflow.tensor import ALIGNMENT, Shape, Tensor, align


def _output_allocator(trt: Any, memory: MemoryAccess) -> Any:
    """Memory for an output whose size TensorRT learns only as it runs."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        address = capacity = 0
        shape: Shape = ()

        def reallocate_output(self, _name: str, _memory: int, size: int, alignment: int) -> int:
            if size > self.capacity or not self.address:
                # Doubling bounds the outgrown blocks, which queued work may still use, by the last one.
                capacity, alignment = max(size, 2 * self.capacity), max(alignment, ALIGNMENT)
                try:
                    self.address = align(memory.allocate(capacity + alignment), alignment)
                except RunError:
                    return 0  # an exception cannot cross TensorRT, which now fails the run itself
                self.capacity = capacity
            return self.address

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, _stream: Any
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, _name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()


class TensorRtRunner:
    """``tensors`` go by the engine's own names."""

    def __init__(self, context: Any, profile: int, tensors: ModelInfo, binding: Binding) -> None:
        self.capturable = False
        self._context = context
        self._binding = binding
        self._allocators: dict[TensorInfo, Any] = {}
        #: An output that updates an input in place starts as a copy of it, so the input's buffer is kept.
        self._updates: dict[str, tuple[int, str]] = {}
        self._sources: dict[str, Tensor] = {}
        if profile:
            stream = binding.memory.stream
            self._must(f"use profile {profile} of", context.set_optimization_profile_async, profile, stream)
        self._inputs = tensors.inputs
        self.take(binding.inputs)
        for info in tensors.outputs:
            self._bind_output(info)

    def take(self, inputs: Mapping[str, Tensor]) -> None:
        context = self._context
        for info in self._inputs:
            tensor = inputs[declared_name(info.name, inputs)]
            shape = unpacked_shape(info, tensor.shape)
            self._must("take the shapes of", context.set_input_shape, info.name, shape)
            if info.name not in self._sources:
                self._must("take the inputs of", context.set_tensor_address, info.name, tensor.address)
            self._sources[info.name] = tensor
        self._must("work out the shapes of", lambda: not context.infer_shapes())

    def warm_up(self) -> None:
        if not self._allocators:
            self.capturable = can_replay(self.enqueue, self._binding.memory.stream)

    def enqueue(self) -> None:
        binding = self._binding
        for address, source in self._updates.values():
            binding.memory.copy(address, self._sources[source].address, self._sources[source].nbytes)
        # On an H100, TensorRT-RTX 1.4's kernels race across such edges when other graphs share the GPU.
        stream = binding.memory.stream
        with without_programmatic_edges(stream) if library().is_rtx else contextlib.nullcontext():
            self._must("run", self._context.execute_async_v3, stream)
        for name, (_, source) in self._updates.items():
            binding.set_count(name, self._sources[source].shape)
        for info, allocator in self._allocators.items():
            if info.name in binding.outputs:
                binding.deliver(info.name, allocator.address, bound_shape(info, allocator.shape))

    def close(self) -> None:
        self._context = None
        self._allocators.clear()

    def _bind_output(self, info: TensorInfo) -> None:
        binding, context, name = self._binding, self._context, info.name
        shape = tuple(context.get_tensor_shape(name))
        # TensorRT has had such outputs since 10.15.
        updates = getattr(context.engine, "get_aliased_input_tensor", lambda _: None)(name)
        if not updates and (-1 in shape or name in binding.counts):
            self._allocators[info] = _output_allocator(library().trt, binding.memory)
            self._must("take the outputs of", context.set_output_allocator, name, self._allocators[info])
            return
        shape = bound_shape(info, shape)
        if name in binding.outputs:
            binding.check_output(name, shape)
            address = binding.outputs[name].address
        else:  # TensorRT writes every output, wanted or not
            address = binding.memory.allocate(Tensor.dense(0, shape, info.dtype).nbytes)
        self._must("take the outputs of", context.set_tensor_address, name, address)
        if updates:
            self._updates[name] = address, updates
            self._must("take the inputs of", context.set_tensor_address, updates, address)

    def _must(self, action: str, method: Callable[..., object], *arguments: object) -> None:
        if not library().attempt(method, *arguments):
            reason = library().take_errors()
            raise RunError(f"{library().name} could not {action} {self._binding.model}: {reason}")

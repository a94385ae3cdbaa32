"""Copies and fills, by the method that the plan chose."""

from __future__ import annotations

import functools
import itertools
import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.backends.cuda.launching import Action, KernelLaunch, driver_action, in_order, pointer
from gpuflow.backends.cuda.resources import WORDS, Resources
from gpuflow.driver import compat
from gpuflow.driver.api import cu
from gpuflow.ops import CopyOptions
from gpuflow.plan import methods
from gpuflow.plan.model import Method
from gpuflow.plan.strides import Axis, Walk, collapse
from gpuflow.tensor import Array, Region, Tensor

_MOST_AXES = 17
_THREADS = 256
_PIECE_BYTES = 16 * 1024


def packed_walk(walk: Walk, word: int) -> tuple[int, bytes]:
    """The number of words, and the kernels' ``Walk``."""
    axes = [Axis(walk.width // word, word, word), *reversed(walk.axes)]
    if len(axes) > 1 and axes[0].length == 1:
        del axes[0]
    words = math.prod(axis.length for axis in axes)
    columns = ([*column, *[0] * (_MOST_AXES - len(axes))] for column in zip(*axes, strict=True))
    return words, struct.pack(f"<{2 + 3 * _MOST_AXES}q", words, len(axes), *itertools.chain(*columns))


def gather_table(pairs: Sequence[tuple[Tensor, Tensor]]) -> Array:
    """The gather kernel's pieces, for contiguous (source, destination) pairs."""
    pieces = [
        (destination.address + start, source.address + start, min(_PIECE_BYTES, source.nbytes - start))
        for source, destination in pairs
        for start in range(0, source.nbytes, _PIECE_BYTES)
    ]
    return np.array(sorted(pieces, key=lambda piece: piece[1]), np.uint64)


def option_runs(options: Sequence[CopyOptions]) -> list[tuple[int, CopyOptions]]:
    """Each run of equal options, with the index at which it starts."""
    return [(index, own) for index, own in enumerate(options) if not index or own != options[index - 1]]


@dataclass(frozen=True)
class Copies:
    """Makes actions for one stream."""

    resources: Resources
    stream: Any
    programmatic: bool = False

    def bind(
        self, op: ops.Copy, method: Method, locate: Callable[[Region], Tensor], in_graph: bool
    ) -> Action:
        tensors = [(locate(pair.source), locate(pair.destination)) for pair in op.pairs]
        if method.name == "gather":
            return self._gather(tensors)
        if method.name == "kernel":
            return in_order([self.by_kernel(*both) for both in tensors])
        actions, batch = [], []
        batching = len(op.pairs) > 1 and not in_graph and compat.has_batch_copy()
        for pair, both in zip(op.pairs, tensors, strict=True):
            route = methods.route(pair)
            if batching and route == "linear":
                batch.append((*both, pair.options))
            elif route == "bounce":
                actions.append(self._bounce(*both, upward=pair.source.buffer.memory == "host"))
            elif route == "rectangle":
                actions.append(self._rectangle(*both, pair))
            else:
                actions.append(
                    {"linear": self.linear, "kernel": self.by_kernel, "host": on_host}[route](*both)
                )
        return in_order([*actions, self._batch(batch, method.blocking)] if batch else actions)

    def linear(self, source: Tensor, destination: Tensor) -> Action:
        addresses = cu.CUdeviceptr(destination.address), cu.CUdeviceptr(source.address)
        return driver_action(cu.cuMemcpyAsync, *addresses, source.nbytes, self.stream)

    def reader(self, scalar: Tensor) -> Callable[[], Array]:
        """For a scalar in any memory. Each reading waits for the stream."""
        here = self.resources.pinned(scalar.shape, scalar.dtype)
        copy, wait = self.linear(scalar, Tensor.of(here)), driver_action(cu.cuStreamSynchronize, self.stream)

        def read() -> Array:
            copy()
            wait()
            return here

        return read

    def by_kernel(self, source: Tensor, destination: Tensor) -> Action:
        walk = collapse(source, destination)
        word = walk.word(source.address, destination.address)
        return self._walk("copy", destination, pointer(source.address), walk, word)

    def fill(self, destination: Tensor, value: bytes) -> Action:
        walk = collapse(destination, destination)
        word = walk.word(destination.address)
        return self._walk("fill", destination, value * (word // len(value)), walk, word)

    def corners(self, source: Tensor, destination: int, sizes: Tensor) -> Action:
        """Copies a corner of each image to the same place in a block. Both are contiguous."""
        batched = len(sizes.shape) - 1
        images, (height, width) = math.prod(source.shape[:batched]), source.shape[batched:][:2]
        row = source.nbytes // (images * height)
        word = math.gcd(max(WORDS), row, source.address, destination)
        steps = (it // sizes.dtype.itemsize for it in (sizes.strides[0], sizes.strides[-1]))
        packed = struct.pack("<8q", images, height, width, height * row, row, row // width, *steps)
        return KernelLaunch(
            self.resources.own_function(f"gpuflow_corners<{WORDS[word]}>"),
            (min(images * height, 32 * self.resources.device.sm_count), 1, 1),
            (_THREADS, 1, 1),
            [pointer(destination), pointer(source.address), pointer(sizes.address), packed],
            self.stream,
        )

    def _walk(self, kernel: str, destination: Tensor, second: bytes, walk: Walk, word: int) -> Action:
        words, packed = packed_walk(walk, word)
        blocks = min(-(-words // _THREADS), 32 * self.resources.device.sm_count)
        return KernelLaunch(
            self.resources.own_function(f"gpuflow_{kernel}<{WORDS[word]}>"),
            (blocks, 1, 1),
            (_THREADS, 1, 1),
            [pointer(destination.address), second, packed],
            self.stream,
            programmatic=self.programmatic,
        )

    def _gather(self, tensors: Sequence[tuple[Tensor, Tensor]]) -> Action:
        table = gather_table(tensors)
        address = self.resources.table(table, self.stream)
        function = self.resources.own_function("gpuflow_gather")
        return KernelLaunch(function, (len(table), 1, 1), (_THREADS, 1, 1), [pointer(address)], self.stream)

    def _rectangle(self, source: Tensor, destination: Tensor, pair: ops.Pair) -> Action:
        walk = collapse(source, destination)
        rows, planes = walk.axes[-1], walk.axes[0] if len(walk.axes) == 2 else None
        copy = cu.CUDA_MEMCPY3D()
        copy.WidthInBytes, copy.Height, copy.Depth = walk.width, rows.length, planes.length if planes else 1
        for side, column, tensor, region in (
            ("src", 1, source, pair.source),
            ("dst", 2, destination, pair.destination),
        ):
            place = "Host" if region.buffer.on_host else "Device"
            setattr(copy, f"{side}MemoryType", getattr(cu.CUmemorytype, f"CU_MEMORYTYPE_{place.upper()}"))
            setattr(copy, side + place, tensor.address)
            setattr(copy, f"{side}Pitch", rows[column])
            setattr(copy, f"{side}Height", planes[column] // rows[column] if planes else rows.length)
        return driver_action(cu.cuMemcpy3DAsync, copy, self.stream)

    def _bounce(self, source: Tensor, destination: Tensor, upward: bool) -> Action:
        middle = Tensor.of(self.resources.pinned(source.shape, source.dtype))
        if upward:
            return in_order([on_host(source, middle), self.by_kernel(middle, destination)])
        wait = driver_action(cu.cuStreamSynchronize, self.stream)
        return in_order([self.by_kernel(source, middle), wait, on_host(middle, destination)])

    def _batch(self, copies: list[tuple[Tensor, Tensor, CopyOptions]], waited_for: bool) -> Action:
        runs = option_runs([options for _, _, options in copies])
        return functools.partial(
            compat.copy_batch,
            [cu.CUdeviceptr(destination.address) for _, destination, _ in copies],
            [cu.CUdeviceptr(source.address) for source, _, _ in copies],
            [source.nbytes for source, _, _ in copies],
            [self._attributes(options, waited_for) for _, options in runs],
            [start for start, _ in runs],
            self.stream,
        )

    def _attributes(self, options: CopyOptions, waited_for: bool) -> Any:
        attributes = cu.CUmemcpyAttributes()
        # Reading the source out of stream order is safe only once the host has waited for its writers.
        order = options.src_access_order if waited_for else "stream"
        attributes.srcAccessOrder = getattr(
            cu.CUmemcpySrcAccessOrder, f"CU_MEMCPY_SRC_ACCESS_ORDER_{order.upper()}"
        )
        hints = (
            (attributes.srcLocHint, options.src_location_hint),
            (attributes.dstLocHint, options.dst_location_hint),
        )
        for location, hint in hints:
            if hint:
                location.type = getattr(cu.CUmemLocationType, f"CU_MEM_LOCATION_TYPE_{hint.upper()}")
                location.id = self.resources.device.ordinal
        if options.overlap_mode != "default":
            attributes.flags = int(cu.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE)
        return attributes


def on_host(source: Tensor, destination: Tensor) -> Action:
    return functools.partial(np.copyto, destination.numpy(), source.numpy())

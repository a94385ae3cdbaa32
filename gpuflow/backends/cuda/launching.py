"""Kernel launches, prepared once."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gpuflow import ops
from gpuflow.backends.cuda.resources import Resources
from gpuflow.driver.api import call, cu, failure
from gpuflow.errors import SpecError

#: Queues work on the stream that it was made for.
Action: TypeAlias = Callable[[], None]
ONE = (1, 1, 1)

_Attribute = cu.CUfunction_attribute
_PORTABLE_CLUSTER = 8


def driver_action(function: Any, *arguments: Any) -> Action:
    def action() -> None:
        if status := function(*arguments)[0]:
            raise failure(status, function.__name__)

    return action


def in_order(actions: Sequence[Action]) -> Action:
    def action() -> None:
        for each in actions:
            each()

    return actions[0] if len(actions) == 1 else action


def pointer(address: int) -> bytes:
    return address.to_bytes(8, "little")


class KernelLaunch:
    def __init__(
        self,
        function: Any,
        grid: ops.Triple,
        block: ops.Triple,
        arguments: Sequence[bytes],
        stream: Any,
        *,
        shared: int = 0,
        programmatic: bool = False,
        cooperative: bool = False,
        cluster: ops.Triple | None = None,
        updatable: bool = False,
    ) -> None:
        self._function = function
        self._values = [ctypes.create_string_buffer(argument) for argument in arguments]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._values))
        self._address = ctypes.addressof(self._pointers) if arguments else 0
        self._config = config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared
        config.hStream = stream

        attributes = []

        def value_of(name: str) -> Any:
            attributes.append(attribute := cu.CUlaunchAttribute())
            attribute.id = getattr(cu.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attribute.value

        if programmatic:
            value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        if cooperative:
            value_of("COOPERATIVE").cooperative = 1
        if cluster:
            size = value_of("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = cluster
        if updatable:
            value_of("DEVICE_UPDATABLE_KERNEL_NODE").deviceUpdatableKernelNode.deviceUpdatable = 1
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

    def __call__(self) -> None:
        if status := cu.cuLaunchKernelEx(self._config, self._function, self._address, 0)[0]:
            raise failure(status, "the launch failed")

    def device_node(self) -> int:
        """For an ``updatable`` one: the handle by which kernels know its captured node."""
        return int(self._config.attrs[-1].value.deviceUpdatableKernelNode.devNode)

    def give_arguments_to(self, node: Any) -> None:
        """``node`` is a captured launch of the same function."""
        parameters = call(cu.cuGraphKernelNodeGetParams, node)
        parameters.kernelParams = self._address
        call(cu.cuGraphKernelNodeSetParams, node, parameters)


def launch(
    op: ops.Launch,
    arguments: Sequence[bytes],
    resources: Resources,
    stream: Any,
    programmatic: bool,
    updatable: bool = False,
) -> KernelLaunch:
    function = resources.function(op.module, op.kernel.function)
    dynamic_limit = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if op.shared > call(cu.cuFuncGetAttribute, dynamic_limit, function):
        call(cu.cuFuncSetAttribute, function, dynamic_limit, op.shared)
    if math.prod(op.cluster or op.kernel.cluster or ()) > _PORTABLE_CLUSTER:
        call(
            cu.cuFuncSetAttribute, function, _Attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1
        )
    if op.cooperative:
        each = call(cu.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, math.prod(op.block), op.shared)
        if math.prod(op.grid) > each * resources.device.sm_count:
            raise SpecError(
                f"a cooperative grid must be resident at once, and this GPU holds {each} of these blocks on "
                f"each SM, not {math.prod(op.grid)} in all; use 'grid: [{each} * sm_count]' or fewer"
            )
    return KernelLaunch(
        function,
        op.grid,
        op.block,
        arguments,
        stream,
        shared=op.shared,
        programmatic=programmatic,
        cooperative=op.cooperative,
        cluster=op.cluster,
        updatable=updatable,
    )

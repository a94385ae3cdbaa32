"""The driver calls whose signatures differ between CUDA 12 and 13."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gpuflow.driver.api import call, cu
from gpuflow.driver.device import driver_version

_CUDA_13 = cu.CUDA_VERSION >= 13000


def has_batch_copy() -> bool:
    return driver_version() >= (12, 8)


def copy_batch(
    destinations: list[Any],
    sources: list[Any],
    sizes: list[int],
    attributes: list[Any],
    starts: list[int],
    stream: Any,
) -> None:
    """CUDA 12 also returns the index of a copy that failed."""
    call(
        cu.cuMemcpyBatchAsync,
        destinations,
        sources,
        sizes,
        len(sizes),
        attributes,
        starts,
        len(starts),
        stream,
    )


def prefetch(address: int, nbytes: int, ordinal: int, stream: Any) -> None:
    location = cu.CUmemLocation()
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    call(
        cu.cuMemPrefetchAsync if _CUDA_13 else cu.cuMemPrefetchAsync_v2, address, nbytes, location, 0, stream
    )


def capture_position(stream: Any) -> tuple[Any, list[Any]]:
    """The graph being captured, and the nodes that the stream's next work will follow."""
    found = call(cu.cuStreamGetCaptureInfo if _CUDA_13 else cu.cuStreamGetCaptureInfo_v3, stream)
    # The driver's list is valid only until the next call on the stream.
    return found[2], [cu.CUgraphNode(int(node)) for node in found[3]]


def add_node(graph: Any, after: Sequence[Any], parameters: Any) -> Any:
    return call(
        cu.cuGraphAddNode if _CUDA_13 else cu.cuGraphAddNode_v2, graph, after, None, len(after), parameters
    )


def continue_capture_after(stream: Any, node: Any) -> None:
    update = cu.cuStreamUpdateCaptureDependencies if _CUDA_13 else cu.cuStreamUpdateCaptureDependencies_v2
    call(
        update,
        stream,
        [node],
        None,
        1,
        cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES,
    )

"""The driver calls that differ between versions of CUDA, from 12.0 on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gpuflow.driver.api import call, cu
from gpuflow.driver.device import Context, driver_version

T = TypeVar("T")


def latest(name: str, suffix: str) -> Any:
    """CUDA 13 gives a call's plain name to the form that has ``suffix`` in CUDA 12."""
    return getattr(cu, name if cu.CUDA_VERSION >= 13000 else name + suffix)


def in_context(context: Context, work: Callable[[], T]) -> Callable[[], T]:
    def within() -> T:
        with context:
            return work()

    return within


def for_stream(context: Context, work: Callable[[], T]) -> Callable[[], T]:
    """For graphs, copies, events and waits, whose context a CUDA 13 driver takes from their stream."""
    return work if driver_version() >= (13, 0) else in_context(context, work)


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
    """Only a hint, which a driver without this form of the call goes without."""
    if driver_version() < (12, 2):
        return
    location = cu.CUmemLocation()
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, ordinal
    call(latest("cuMemPrefetchAsync", "_v2"), address, nbytes, location, 0, stream)


def capture_position(stream: Any) -> tuple[Any, list[Any]]:
    """The graph being captured, and the nodes that the stream's next work will follow."""
    found = call(latest("cuStreamGetCaptureInfo", "_v3"), stream)
    # The driver's list is valid only until the next call on the stream.
    return found[2], [cu.CUgraphNode(int(node)) for node in found[3]]


def _ordinary_edges(count: int) -> list[Any] | None:
    """The bindings of CUDA 12 refuse None for these."""
    return None if cu.CUDA_VERSION >= 13000 else [cu.CUgraphEdgeData() for _ in range(count)]


def add_node(graph: Any, after: Sequence[Any], parameters: Any) -> Any:
    return call(
        latest("cuGraphAddNode", "_v2"), graph, after, _ordinary_edges(len(after)), len(after), parameters
    )


def continue_capture_after(stream: Any, nodes: list[Any]) -> None:
    update = latest("cuStreamUpdateCaptureDependencies", "_v2")
    replacing = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    call(update, stream, nodes, _ordinary_edges(len(nodes)), len(nodes), replacing)

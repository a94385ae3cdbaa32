"""Finds out whether work can be replayed from a CUDA graph, by recording it once and reading the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpuflow import garbage
from gpuflow.driver import compat
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import RELAXED, releases
from gpuflow.errors import RunError, log
from gpuflow.tensor import Tensor


def can_replay(enqueue: Callable[[], None], stream: int, bound: Sequence[Tensor] | None = None) -> bool:
    """Runs the work, then records it. False when either fails, as recording does for work that waits.

    Given the ``bound`` tensors, it is also False when the work calls back to the host or copies other host
    memory: a replay would do that again after the library had freed or refilled the memory behind it.
    """
    if not succeeds(enqueue):
        return False
    call(cu.cuStreamSynchronize, stream)
    with releases.held(), garbage.collection_paused():  # a finaliser could wait for the device
        call(cu.cuStreamBeginCapture, stream, RELAXED)
        try:
            recorded = succeeds(enqueue)
        finally:
            status, graph = cu.cuStreamEndCapture(stream)
    if status:
        # The CUDA runtime keeps the error of a broken recording, and would report it at the first item.
        succeeds(enqueue)
        return False
    try:
        return recorded and (bound is None or _stays_on_device(graph, bound))
    finally:
        call(cu.cuGraphDestroy, graph)


def succeeds(enqueue: Callable[[], None]) -> bool:
    """A trial's data is all zeros, which a model may refuse. A true fault comes back with the first item."""
    try:
        enqueue()
    except RunError as error:
        log.debug("not capturable: %s", error)
        return False
    return True


@contextlib.contextmanager
def without_programmatic_edges(stream: int) -> Iterator[None]:
    """If the stream is being captured, each kernel added meanwhile waits for the end of those before it."""
    if not call(cu.cuStreamIsCapturing, stream):
        yield
        return
    graph, _ = compat.capture_position(stream)
    earlier = set(map(int, graph_nodes(graph)))
    yield
    edges, remove, add = (
        compat.latest(f"cuGraph{name}", "_v2")
        for name in ("GetEdges", "RemoveDependencies", "AddDependencies")
    )
    *columns, _ = call(edges, graph, call(edges, graph, 0)[-1])
    for source, target, data in zip(*(column or () for column in columns), strict=True):
        if data.type and int(target) not in earlier:
            call(remove, graph, [source], [target], [data], 1)
            call(add, graph, [source], [target], [cu.CUgraphEdgeData()], 1)


def graph_nodes(graph: Any) -> Sequence[Any]:
    _, count = call(cu.cuGraphGetNodes, graph, 0)
    return call(cu.cuGraphGetNodes, graph, count)[0] if count else ()


def _stays_on_device(graph: Any, bound: Sequence[Tensor]) -> bool:
    for node in graph_nodes(graph):
        kind = call(cu.cuGraphNodeGetType, node)
        if kind == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_HOST:
            log.debug("not capturable: it calls back to the host")
            return False
        if kind == cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMCPY:
            copy = call(cu.cuGraphMemcpyNodeGetParams, node)
            ends = (
                (copy.srcMemoryType, copy.srcHost, copy.srcDevice),
                (copy.dstMemoryType, copy.dstHost, copy.dstDevice),
            )
            for memory, host, device in ends:
                address = int(host if memory == cu.CUmemorytype.CU_MEMORYTYPE_HOST else device)
                if not _on_device(address) and not any(0 <= address - t.address < t.nbytes for t in bound):
                    log.debug("not capturable: it copies host memory")
                    return False
    return True


def _on_device(address: int) -> bool:
    status, memory = cu.cuPointerGetAttribute(
        cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address
    )
    return not status and memory == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE

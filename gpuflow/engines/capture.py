"""Finds out whether work can be replayed from a CUDA graph, by recording it once and reading the graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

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
    with releases.held():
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

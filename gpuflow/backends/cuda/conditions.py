"""Loops and branches as conditional graph nodes. Their actions are run once, while the stream captures."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from gpuflow import ops
from gpuflow.backends.binding import Addresses
from gpuflow.backends.cuda.launching import ONE, Action, KernelLaunch, in_order, pointer
from gpuflow.backends.cuda.queue import Queue, capturing
from gpuflow.backends.cuda.resources import Resources
from gpuflow.backends.protocol import NotCapturable
from gpuflow.driver import compat
from gpuflow.driver.api import call, cu
from gpuflow.engines.capture import graph_nodes
from gpuflow.spec import limits

_THREADS = 256


def loop(
    op: ops.Repeat, bodies: Sequence[Queue], addresses: Addresses, resources: Resources, stream: Any
) -> Action:
    """With two bodies, which take turns, the node holds the first and an ``if`` around the second."""
    passes = resources.allocate("device", 4)
    goes_on, ends = (addresses.of(flag).address if flag else 0 for flag in (op.while_, op.until))
    begin, proceed = (resources.own_function(f"gpuflow_loop_{name}") for name in ("begin", "next"))
    first, *others = bodies
    swap = exchange(op, addresses, resources, *((stream, passes) if others else (first.origin(), 0)))

    def end_pass(handle: Any, following: Any, origin: Any) -> None:
        addresses = map(pointer, (int(handle), int(following), passes, goes_on, ends))
        KernelLaunch(proceed, ONE, ONE, [*addresses, struct.pack("<i", op.times)], origin)()

    def record() -> None:
        handle = _handle(resources, stream)
        KernelLaunch(begin, ONE, ONE, list(map(pointer, (int(handle), passes, goes_on))), stream)()
        (graph,) = _add_nodes("WHILE", [handle], resources, stream)
        with _filled(op, graph, first) as origin:
            if not others:
                swap()
                end_pass(handle, handle, origin)
                return
            end_pass(handle, second := _handle(resources, origin), origin)
            with _filled(op, _add_nodes("IF", [second], resources, origin)[0], others[0]) as inner:
                end_pass(handle, handle, inner)
        swap()

    return record


def branch(
    op: ops.Branch, bodies: Sequence[Queue], addresses: Addresses, resources: Resources, stream: Any
) -> Action:
    """An ``if`` node for each body, side by side. Nodes with several bodies would need a newer driver."""
    choose, choice = resources.own_function("gpuflow_choose"), addresses.of(op.choice).address
    numbers = [number for number, body in enumerate(bodies) if body.schedule.steps]

    def record() -> None:
        handles = [_handle(resources, stream) for _ in numbers]
        table = b"".join(struct.pack("<Qq", int(it), n) for it, n in zip(handles, numbers, strict=True))
        arguments = [pointer(choice), table.ljust(16 * limits.BUCKETS, b"\0")]
        KernelLaunch(choose, ONE, (len(numbers), 1, 1), arguments, stream)()
        for number, graph in zip(numbers, _add_nodes("IF", handles, resources, stream), strict=True):
            with _filled(op, graph, bodies[number]):
                pass

    return record


def exchange(
    op: ops.Repeat, addresses: Addresses, resources: Resources, stream: Any, passes: int = 0
) -> Action:
    """Moves the contents of what the loop swaps: always, or if the int32 at ``passes`` is odd."""
    launches: list[Action] = []
    for one, other in ((addresses.of(it.storage()) for it in pair) for pair in op.swaps):
        blocks = min(one.nbytes // (16 * _THREADS) + 1, 8 * resources.device.sm_count)
        arguments = list(map(pointer, (one.address, other.address, one.nbytes, passes)))
        function = resources.own_function("gpuflow_exchange")
        launches.append(KernelLaunch(function, (blocks, 1, 1), (_THREADS, 1, 1), arguments, stream))
    return in_order(launches)


def _handle(resources: Resources, stream: Any) -> Any:
    graph, _ = compat.capture_position(stream)
    return call(cu.cuGraphConditionalHandleCreate, graph, resources.context.handle, 0, 0)


def _add_nodes(kind: str, handles: Sequence[Any], resources: Resources, stream: Any) -> list[Any]:
    """Adds a node for each handle to the stream's capture, side by side. Gives their bodies."""
    position, nodes, graphs = compat.capture_position(stream), [], []
    for handle in handles:
        parameters = cu.CUgraphNodeParams()
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node = parameters.conditional
        node.type = getattr(cu.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        node.handle, node.size, node.ctx = handle, 1, resources.context.handle
        nodes.append(compat.add_node(*position, parameters))
        graphs.append(cu.CUgraph(int(parameters.conditional.phGraph_out[0])))
    compat.continue_capture_after(stream, nodes)
    return graphs


@contextlib.contextmanager
def _filled(op: ops.Control, graph: Any, body: Queue) -> Iterator[Any]:
    """Captures the body into the graph, and gives the stream on which more can follow it."""
    with capturing(origin := body.origin(), graph):
        for segment in body.schedule.segments:
            body.record(segment, origin)
        yield origin
    allocation = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEM_ALLOC
    if any(cu.cuGraphNodeGetType(node)[1] == allocation for node in graph_nodes(graph)):
        raise NotCapturable([op.name])

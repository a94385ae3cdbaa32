"""``repeat``: a conditional graph node, or a loop on the host."""

from __future__ import annotations

import struct
from typing import Any

from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.launching import Action, KernelLaunch, driver_action, in_order, pointer
from gpuflow.backends.cuda.queue import Queue, capturing
from gpuflow.backends.cuda.resources import Resources
from gpuflow.driver import compat
from gpuflow.driver.api import call, cu
from gpuflow.tensor import Tensor

_ONE = (1, 1, 1)


def graph_loop(body: Queue, times: int, until: Tensor | None, resources: Resources, stream: Any) -> Action:
    """The action is run once, while ``stream`` captures."""
    passes = pointer(resources.allocate("device", 4))
    begin, proceed = (resources.own_function(f"gpuflow_loop_{name}") for name in ("begin", "next"))
    (segment,) = body.schedule.segments

    def record() -> None:
        graph, _ = compat.capture_position(stream)
        handle = call(cu.cuGraphConditionalHandleCreate, graph, resources.context.handle, 0, 0)
        KernelLaunch(begin, _ONE, _ONE, [pointer(int(handle)), passes], stream)()

        parameters = cu.CUgraphNodeParams()
        parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        loop = parameters.conditional
        loop.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
        loop.handle, loop.size, loop.ctx = handle, 1, resources.context.handle
        compat.continue_capture_after(stream, compat.add_node(*compat.capture_position(stream), parameters))

        origin = body.origin(segment)
        with capturing(origin, parameters.conditional.phGraph_out[0]):
            body.record(segment, origin)
            arguments = [
                pointer(int(handle)),
                passes,
                struct.pack("<i", times),
                pointer(until.address if until else 0),
            ]
            KernelLaunch(proceed, _ONE, _ONE, arguments, origin)()

    return record


def host_loop(body: Queue, times: int, until: Tensor | None, pageable: bool, resources: Resources) -> Action:
    """With ``until``, the host waits for each pass and reads the flag."""
    flag, look = None, []
    if until:
        flag = until.numpy() if pageable else resources.pinned(until.shape, until.dtype)
        look = [] if pageable else [Copies(resources, body.main).linear(until, Tensor.of(flag))]
        look.append(driver_action(cu.cuStreamSynchronize, body.main))

    def run() -> None:
        one_pass = in_order([*body.actions, *look])
        for _ in range(times):
            one_pass()
            if flag is not None and flag.item():
                break

    return run

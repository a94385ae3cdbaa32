"""A ``Launch`` with all that must come before it: symbols, textures, and scalars that it takes by value."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gpuflow import ops
from gpuflow.backends.binding import Addresses
from gpuflow.backends.cuda import launching, textures
from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.launching import ONE, Action, KernelLaunch, pointer
from gpuflow.driver import compat
from gpuflow.driver.api import call, cu


def bind(op: ops.Launch, addresses: Addresses, copies: Copies, in_graph: bool) -> Action:
    locate = addresses.of
    actions = [copies.linear(locate(pair.source), locate(pair.destination)) for pair in op.symbols]
    arguments: list[ops.Packed] = []
    for argument in op.arguments:
        if isinstance(argument, ops.Sampled):
            handle, refresh = textures.bind(argument, locate(argument.region), copies)
            argument = ops.Packed(pointer(handle))
            actions.append(refresh)
        arguments.append(argument)
    on_host = [] if in_graph else [locate(region) for *_, region in op.scalars]
    readers = {scalar: copies.reader(scalar) for scalar in on_host}
    read = (lambda scalar: readers[scalar]()) if readers else None

    def prepare() -> KernelLaunch:
        values = [addresses.fill_in(argument, read) for argument in arguments]
        updatable = in_graph and bool(op.scalars)
        return launching.launch(op, values, copies.resources, copies.stream, copies.programmatic, updatable)

    launch = prepare()
    if read:
        actions.append(lambda: prepare()())
    else:
        actions.append(_after_setter(op, prepare, addresses, copies) if op.scalars else launch)
    return launching.in_order(actions)


def _after_setter(
    op: ops.Launch, prepare: Callable[[], KernelLaunch], addresses: Addresses, copies: Copies
) -> Action:
    """For a capture: a small kernel rewrites the launch's arguments, each time that the graph comes to it."""
    resources, stream = copies.resources, copies.stream
    kernel = resources.function(op.module, op.kernel.function)
    rows = [
        (
            call(cu.cuFuncGetParamInfo, kernel, position)[0] + offset,
            addresses.of(it).address,
            it.nbytes,
        )
        for position, offset, it in op.scalars
    ]
    table = resources.table(np.array(rows, np.uint64), stream)
    function = resources.own_function("gpuflow_set_arguments")

    def setter(node: int) -> KernelLaunch:
        return KernelLaunch(function, ONE, ONE, list(map(pointer, (node, table, len(rows)))), stream)

    def record() -> None:
        setter(0)()
        (captured,) = compat.capture_position(stream)[1]
        (launch := prepare())()  # the driver writes the handle into it, so it serves for one node
        setter(launch.device_node()).give_arguments_to(captured)

    return record

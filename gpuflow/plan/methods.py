"""Chooses how each op is carried out on a GPU, and guesses how long it takes."""

from __future__ import annotations

from typing import assert_never

from gpuflow import ops
from gpuflow.plan.model import Method, Route, Schedule
from gpuflow.plan.options import GRAPH_DRIVER, UPDATE_DRIVER, Options, Rewrite
from gpuflow.plan.strides import MIN_ROW_BYTES, collapse

#: Up to here, a kernel moves the bytes sooner than the copy engine starts.
SMALL_COPY_BYTES = 64 * 1024
#: Up to this mean size, one kernel beats a batch of separate copies.
GATHER_BYTES = 256 * 1024


def is_pageable(pair: ops.Pair) -> bool:
    return "host" in (pair.source.buffer.memory, pair.destination.buffer.memory)


def is_blocking(pair: ops.Pair) -> bool:
    return is_pageable(pair) or pair.options.src_access_order == "during_api_call"


def route(pair: ops.Pair) -> Route:
    sides_on_host = pair.source.buffer.on_host + pair.destination.buffer.on_host
    if sides_on_host == 2:
        # The driver would make this copy on the calling thread.
        return "host" if is_pageable(pair) else "kernel"
    walk = collapse(pair.source, pair.destination)
    if not walk.axes:
        return "linear"
    # Within a device, the driver may refuse pitches that it did not choose.
    if sides_on_host and walk.rectangular and walk.width >= MIN_ROW_BYTES:
        return "rectangle"
    return "bounce" if is_pageable(pair) else "kernel"


def choose(op: ops.Op, options: Options, bodies: tuple[Schedule, ...], nested: bool) -> Method:
    match op:
        case ops.Copy():
            return _copy(op, options, nested)
        case ops.Upload() | ops.Download():
            return _transfer(op, options)
        case ops.Fill():
            pageable = op.destination.buffer.memory == "host"
            return Method("host", capturable=False, blocking=True) if pageable else Method("kernel")
        case ops.Launch():
            pageable = any(map(is_pageable, op.symbols))
            why = _why_read_on_host(op, options, pageable)
            return Method("kernel", not (pageable or why), bool(pageable or why), why=why)
        case ops.Infer() if op.lengths:
            return Method(
                "engine", False, True, why="the model sees the exact length, which 'buckets' would not"
            )
        case ops.Infer():
            return Method("engine", capturable=not op.counts and op.name not in options.direct)
        case ops.Library():
            return Method("library", capturable=op.name not in options.direct)
        case ops.Call():
            return Method(op.arrays, op.capture and op.name not in options.direct, op.arrays == "numpy")
        case ops.Repeat():
            alternates = bool(op.swaps) and op.times > 1 and options.allows("swap-addresses")
            if why := _why_not_conditional(op, options, "graph-loop", bodies):
                return Method("host loop", capturable=False, why=why, alternates=alternates)
            return Method("graph loop", rewrite="graph-loop", alternates=alternates)
        case ops.Branch():
            if why := _why_not_conditional(op, options, "graph-branch", bodies):
                return Method("host branch", capturable=False, why=why)
            return Method("graph branch", rewrite="graph-branch")
    assert_never(op)


def needs_driver(version: tuple[int, int], options: Options) -> str:
    return "need a driver for CUDA {}.{}; this one is for {}.{}".format(*version, *options.driver)


def _why_no_graph(options: Options) -> str:
    if options.driver < GRAPH_DRIVER:
        return f"graphs {needs_driver(GRAPH_DRIVER, options)}"
    return "" if options.graph else "graphs are off"


def _why_read_on_host(op: ops.Launch, options: Options, pageable: bool) -> str:
    if not op.scalars:
        return ""
    if options.driver < UPDATE_DRIVER:
        return f"arguments that are set on the GPU {needs_driver(UPDATE_DRIVER, options)}"
    return _why_no_graph(options) or "its 'symbols' are in pageable memory" * pageable


def _why_not_conditional(
    op: ops.Control, options: Options, rewrite: Rewrite, bodies: tuple[Schedule, ...]
) -> str:
    if why := _why_no_graph(options) or f"{rewrite} is disabled" * (not options.allows(rewrite)):
        return why
    if op.name in options.direct:
        return "a library allocates GPU memory within it, which a conditional node cannot"
    for step in (step for body in bodies for step in body.steps):
        inner, name = step.op, ops.node_of(step.op)
        if not step.method.capturable:
            return step.method.why if step.bodies else f"'{name}' cannot be captured"
        if isinstance(inner, ops.Launch):
            if any(pair.source.buffer.memory == "managed" for pair in inner.symbols):
                return f"'{name}' has 'symbols' in managed memory, which a conditional node cannot copy"
            if any(isinstance(argument, ops.Sampled) for argument in inner.arguments):
                return f"'{name}' has a texture, which a conditional node cannot fill"
    pageable = (use.region.label for use in op.uses if use.region.buffer.memory == "host")
    return next((f"'{label}' is in pageable memory" for label in pageable), "")


def _copy(op: ops.Copy, options: Options, nested: bool) -> Method:
    if any(map(is_blocking, op.pairs)):
        return Method("batch" if len(op.pairs) > 1 else route(op.pairs[0]), capturable=False, blocking=True)
    total = sum(pair.source.nbytes for pair in op.pairs)
    if len(op.pairs) > 1:
        dense = all(pair.source.contiguous and pair.destination.contiguous for pair in op.pairs)
        if dense and options.allows("gather-kernel") and total <= GATHER_BYTES * len(op.pairs):
            return Method("gather", rewrite="gather-kernel")
    if nested and options.graph and (options.allows("graph-loop") or options.allows("graph-branch")):
        return Method("kernel")  # a conditional node restricts the copies in its body
    if len(op.pairs) > 1:
        return Method("batch")
    way = route(op.pairs[0])
    if way != "kernel" and options.allows("small-copies") and total <= SMALL_COPY_BYTES:
        return Method("kernel", rewrite="small-copies")
    return Method(way)


def _transfer(op: ops.Transfer, options: Options) -> Method:
    buffer = op.region.buffer
    if buffer.memory == "host":
        return Method("linear" if op.on_device else "host", capturable=False, blocking=True)
    if op.on_device:
        return Method("linear", capturable=False)
    if buffer.on_host:
        return Method("kernel")
    if options.graph and options.allows("small-copies") and op.region.nbytes <= SMALL_COPY_BYTES:
        return Method("kernel", rewrite="small-copies")
    # The caller's address changes from item to item, so it stays outside the graph.
    return Method("linear", capturable=False)


def microseconds(op: ops.Op) -> float:
    """A rough guess, good only for telling which path is the longest."""
    if op.bodies:
        return op.passes * max(sum(map(microseconds, body)) for body in op.bodies)
    crosses_link = isinstance(op, ops.Transfer) or any(use.region.buffer.on_host for use in op.uses)
    return op.start_microseconds + sum(use.region.nbytes for use in op.uses) / (50e3 if crosses_link else 2e6)

"""Builds the machines of all buckets, so that they share what they can."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from gpuflow import ops
from gpuflow.backends.binding import Shared
from gpuflow.backends.protocol import Machine
from gpuflow.data.decoding import Decoder
from gpuflow.engines.protocol import Request
from gpuflow.errors import told_once
from gpuflow.runtime.lanes.buckets.lanes import BucketLanes
from gpuflow.runtime.lanes.local import LocalLanes
from gpuflow.runtime.lanes.spread import on_all

#: Builds the machine for a bucket's program, on the device at a position.
Build: TypeAlias = Callable[[int, ops.Program, Shared], Machine]


def bucket_lanes(programs: Sequence[ops.Program], build: Build, decoder: Decoder) -> BucketLanes:
    """``programs`` has the pipeline as each device runs it."""
    shared = [Shared(_shared_requests(it.each_bucket)) for it in programs]
    built: dict[int, LocalLanes] = {}
    with contextlib.ExitStack() as cleanup, told_once():
        # The largest comes first, so that the working memory which it takes will do for the others.
        for number in reversed(range(len(programs[0].each_bucket))):
            machine = on_all(
                lambda at, number=number: build(at, programs[at].each_bucket[number], shared[at]),  # type: ignore[misc]
                len(programs),
            )
            built[number] = cleanup.enter_context(contextlib.closing(LocalLanes(machine, decoder)))
        each = (built[number] for number in sorted(built))
        groups = [[next(each) for _ in group] for group in programs[0].buckets]
        return BucketLanes(programs[0], groups, cleanup.pop_all())


def _shared_requests(programs: Sequence[ops.Program]) -> dict[str, Request]:
    """For each node whose model differs from bucket to bucket only in its shapes, a request for them all."""
    by_node: dict[str, list[Request]] = {}
    for op in (it for program in programs for it in program.find(ops.Infer)):
        by_node.setdefault(op.name, []).append(op.request)

    def outline(request: Request) -> str:
        sides = (
            {key: (len(it[0]), it[1]) for key, it in side.items()}
            for side in (request.inputs, request.outputs)
        )
        return repr((*sides, replace(request, inputs={}, outputs={})))

    shared = {}
    for name, requests in by_node.items():
        shapes = {repr(it.inputs): {key: shape for key, (shape, _) in it.inputs.items()} for it in requests}
        if len(shapes) > 1 and len(set(map(outline, requests))) == 1 and not requests[0].varying:
            shared[name] = replace(requests[-1], each_shape=tuple(shapes.values()))
    return shared

"""The ``item-groups`` rewrite: one graph that runs several small items, one after the other."""

from __future__ import annotations

from gpuflow import ops
from gpuflow.backends.binding import Addresses
from gpuflow.backends.cuda.copies import Copies
from gpuflow.backends.cuda.launching import Action
from gpuflow.backends.cuda.queue import Queue
from gpuflow.backends.cuda.resources import Resources
from gpuflow.backends.protocol import Group
from gpuflow.tensor import Array, Tensor


def capture_group(queue: Queue, resources: Resources, addresses: Addresses, items: int) -> Group:
    """The items share the slot's device memory. Each has a row of staging to itself, on both sides."""
    staging: dict[str, Array] = {}
    results: dict[str, Array] = {}
    passes: list[dict[int, Action]] = [{} for _ in range(items)]
    for index, step in enumerate(queue.schedule.steps):
        if isinstance(op := step.op, ops.Transfer):
            upward, on_gpu = isinstance(op, ops.Upload), addresses.of(op.region)
            rows = resources.pinned((items, *op.region.shape), op.region.dtype)
            (staging if upward else results)[op.port] = rows
            copies = Copies(resources, queue.stream(step.stream, capture=True), step.programmatic)
            for row, actions in enumerate(passes):
                ends = Tensor.of(rows[row, ...]), on_gpu
                actions[index] = copies.by_kernel(*(ends if upward else ends[::-1]))
    (segment,) = queue.schedule.segments
    return Group(items, staging, results, queue.instantiate(segment, passes=passes))

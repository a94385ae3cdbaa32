"""The values that state starts with: from its ``init``, or as ``setup`` leaves it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from gpuflow import ops
from gpuflow.backends.protocol import Slot
from gpuflow.errors import GpuflowError, located
from gpuflow.plan.model import Plan
from gpuflow.tensor import Array, Buffer, Region


class InitialState:
    """Gives the state buffers that a machine must set, with their first values in their padded shapes.

    A file is read once, as it may change: state that nothing writes is not given again, and the rest is kept.
    """

    def __init__(self, plan: Plan) -> None:
        self._buffers = [it for it in plan.layout.places if it.role == "state" and it.nbytes]
        self._written = set(plan.program.written_state)
        self._kept: dict[Buffer, Array] = {}

    def __iter__(self) -> Iterator[tuple[Buffer, Array]]:
        for buffer in self._buffers:
            data = self._kept[buffer] if buffer in self._kept else _padded_init(buffer)
            if buffer.from_file and buffer in self._written:
                self._kept[buffer] = data
            yield buffer, data
        self._buffers = [it for it in self._buffers if not it.from_file or it in self._kept]

    def set_up(self, setup: ops.Program, slot: Slot, read: Callable[[Region], Array]) -> None:
        """Runs ``setup``, which is bound in the slot. What it writes takes the place of an ``init``."""
        try:
            slot.submit((), True)
            slot.wait()
        except GpuflowError as error:
            raise slot.recover(error) or error from error.__cause__
        if setup.failures and (failure := setup.failure_in(np.asarray(slot.take(ops.FAILURES)), set())):
            raise failure
        made = set(setup.written_state)
        self._buffers = [it for it in self._buffers if it not in made or it in self._written]
        self._kept.update((it, read(it.storage())) for it in self._buffers if it in made)


def _padded_init(buffer: Buffer) -> Array:
    if not buffer.init:
        return np.broadcast_to(np.zeros((), buffer.dtype), buffer.storage_shape)
    with located(buffer.location):
        data = buffer.init()
    if buffer.shape == buffer.storage_shape:
        return data
    padded = np.zeros(buffer.storage_shape, buffer.dtype)
    padded[tuple(map(slice, buffer.shape))] = data
    return padded

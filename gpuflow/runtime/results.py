"""Turns what a slot holds into results: without padding, trimmed, and as one block where they can be."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpuflow import ops
from gpuflow.data.record import Rows
from gpuflow.data.text import spelt
from gpuflow.dlpack import DeviceArray
from gpuflow.errors import RunError
from gpuflow.plan.model import Plan
from gpuflow.tensor import Array, Shape, Tensor

#: NumPy arrays, or with ``outputs_on="device"`` DLPack producers.
Result: TypeAlias = dict[str, Any]
Outcome: TypeAlias = Result | Exception
#: The outcome of one item, or the results of several.
Piece: TypeAlias = Outcome | Rows


#: Turns the ids in a result into text, and leaves an error as it is.
Speller: TypeAlias = Callable[[Any], Any]


def speller(plan: Plan) -> Speller | None:
    """None if there is no text among the outputs, or they stay on the GPU."""
    ports = [it for name in plan.program.outputs if (it := plan.program.endpoints[name].port).tokenizer]

    def spell(outcome: Outcome) -> Outcome:
        if isinstance(outcome, Exception):
            return outcome
        return outcome | {it.name: spelt(outcome[it.name], it) for it in ports}

    return spell if ports and plan.options.outputs_on == "host" else None


def part(data: Array | DeviceArray, index: tuple[Any, ...]) -> Array | DeviceArray:
    if isinstance(data, DeviceArray):
        return type(data)(Tensor.of(data.tensor.numpy()[index]), data.device, data.owner)
    view: Array = data[index]
    return view if view.flags.c_contiguous else view.copy()


def trimmed(endpoint: ops.Endpoint, shape: Shape, data: Array | DeviceArray, count: Any) -> Any:
    """``data`` is ``shape`` with padding; ``count`` holds its used length, if it has one."""
    if count is not None:
        if not 0 <= (length := int(count.item())) <= shape[0]:
            raise RunError(
                f"'{endpoint.count}' says that '{endpoint.port.name}' has {length} rows, but it has room for "
                f"{shape[0]}; the count must lie between 0 and that",
                endpoint.region.buffer.location,
            )
        shape = (length, *shape[1:])
    return data if shape == data.shape else part(data, tuple(map(slice, shape)))


def cornered(endpoint: ops.Endpoint, data: Array | DeviceArray, size: Array) -> Array | DeviceArray:
    (height, width), (rows, columns, *rest) = size[:2].tolist(), endpoint.port.shape
    if not (0 <= height <= rows and 0 <= width <= columns):
        raise RunError(
            f"'{endpoint.corner}' says that '{endpoint.port.name}' is {height} high and {width} wide, but it "
            f"has room for {rows} by {columns}; make it larger",
            endpoint.region.buffer.location,
        )
    corner = part(data, tuple(map(slice, (height, width, *rest))))
    # A view would hold on to the room of a whole batch.
    return corner.copy() if isinstance(corner, np.ndarray) and corner.base is not None else corner


class Unpacker:
    """It is given all that was fetched, in its padded shapes."""

    def __init__(self, program: ops.Program, on_host: bool) -> None:
        self._program, self._on_host = program, on_host
        self._outputs = {name: program.endpoints[name] for name in program.outputs}
        self._counted = any(end.count or end.corner for end in self._outputs.values())
        self._padded = any(end.storage is not end.region for end in self._outputs.values())
        #: What was fetched is the result already.
        self.is_idle = not (program.failures or self._counted or self._padded)
        self._told: set[ops.Failure] = set()
        #: How many items have got results though a loop ended at its bound.
        self.exhausted = 0

    def count_exhausted(self, flags: Array, items: int) -> None:
        if (places := self._program.exhaustions) and flags[places].any():
            self.exhausted += items

    def failure(self, flags: Array) -> RunError | None:
        """Of the checks that stand for a whole item or batch. It also gives their notices."""
        return self._program.failure_in(flags, self._told)

    def item(self, fetched: Mapping[str, Any]) -> Outcome:
        if self._program.failures and (flags := fetched[ops.FAILURES]).any():
            if failure := self.failure(flags):
                return failure
            self.count_exhausted(flags, 1)
        return self._trimmed(fetched)

    def rows(self, fetched: Mapping[str, Any], start: int, stop: int) -> list[Piece]:
        """Of items that passed every check, from arrays with a row for each."""
        on_host = self._on_host
        if stop - start == 1 and on_host and self.is_idle:
            return [{name: array[start, ...] for name, array in fetched.items()}]
        if stop - start > 1 and on_host and not self._counted:
            arrays: dict[str, Any] = {name: fetched[name][start:stop] for name in self._outputs}
            for name, end in self._outputs.items() if self._padded else ():
                arrays[name] = part(arrays[name], (slice(None), *map(slice, end.port.shape)))
            return [Rows(arrays, stop - start)]
        own = [(name, data) for name, data in fetched.items() if name != ops.FAILURES]
        return [self._trimmed({name: part(it, (row, ...)) for name, it in own}) for row in range(start, stop)]

    def _trimmed(self, fetched: Mapping[str, Any]) -> Outcome:
        try:
            return {
                name: cornered(end, fetched[name], fetched[end.corner])
                if end.corner
                else trimmed(end, end.port.shape, fetched[name], fetched.get(end.count or ""))
                for name, end in self._outputs.items()
            }
        except RunError as error:
            error.spoils_state = bool(self._program.written_state)
            return error

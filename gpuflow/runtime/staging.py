"""Puts an item's inputs into a slot."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gpuflow import dlpack, ops
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Slot
from gpuflow.data.convert import conform
from gpuflow.data.ports import FileSlice, Sample
from gpuflow.data.shapes import check_shape
from gpuflow.driver.memory import is_pinned
from gpuflow.errors import InputError, located, suggest
from gpuflow.plan.methods import SMALL_COPY_BYTES
from gpuflow.tensor import Array, Shape, Tensor


class Defaults:
    """Each input's ``init``, made when it is first missed."""

    def __init__(self, program: ops.Program) -> None:
        self._program = program
        self._rows: dict[str, list[Sample]] = {}

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            buffer = self._program.endpoints[name].region.buffer
            if buffer.init is None:
                raise InputError(
                    f"the input '{name}' has no data; give it some (-i {name}=FILE), or a default 'init'",
                    buffer.location,
                )

    def sample(self, name: str, row: int = 0) -> Sample:
        if name not in self._rows:
            endpoint = self._program.endpoints[name]
            buffer = endpoint.region.buffer
            self.require([name])
            assert buffer.init
            with located(buffer.location):
                data = buffer.init()
            rows = [data[index, ...] for index in range(len(data))] if self._program.batch else [data]
            self._rows[name] = [Sample(array, array.shape[:2] if endpoint.size else None) for array in rows]
        return self._rows[name][row]


def _zero_beyond(array: Array, used: Shape) -> None:
    for axis, length in enumerate(used):
        if length < array.shape[axis]:
            array[(slice(None),) * axis + (slice(length, None),)] = 0


class Stager:
    def __init__(self, program: ops.Program, slot: Slot, defaults: Defaults, copier: Copier) -> None:
        self._program = program
        self._slot = slot
        self._defaults = defaults
        self._copier = copier
        self._endpoints = {name: program.endpoints[name] for name in program.inputs}
        #: For each row of a batch (or the one row there is), where each input's sample goes.
        self._places = [
            {
                name: slot.staging[name][row, ...] if program.batch else slot.staging[name]
                for name in program.inputs
            }
            for row in range(program.batch or 1)
        ]
        self._batched = [
            *program.inputs,
            *filter(None, (endpoint.size for endpoint in self._endpoints.values())),
        ]
        copier.expect(max((place.nbytes for place in self._places[0].values()), default=0))
        #: Repeated data that the staging still holds.
        self._held: dict[str, Sample] = {}
        #: For each row, what an array must be to go straight into its place; and whether it could be lent.
        self._quick = [
            [(name, it, it.shape, it.dtype, it.nbytes > SMALL_COPY_BYTES) for name, it in row.items()]
            for row in (self._places if self._takes_plain_copies() else ())
        ]

    def _takes_plain_copies(self) -> bool:
        """Outside a batch, larger inputs have more to gain from not being copied again when they repeat."""
        return all(
            endpoint.storage is endpoint.region
            and not (endpoint.count or endpoint.size)
            and (self._program.batch or self._places[0][name].nbytes <= SMALL_COPY_BYTES)
            for name, endpoint in self._endpoints.items()
        )

    def put(self, item: Mapping[str, Any], row: int = 0) -> None:
        """Ordinary arrays are copied by the time this returns."""
        if self._quick and type(item) is dict and len(item) == len(quick := self._quick[row]):
            for name, place, shape, dtype, lendable in quick:
                value = item.get(name)
                if type(value) is Sample:
                    value = value.array
                if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                    break
                if not lendable:
                    place[...] = value
                elif is_pinned(value):
                    break
                else:
                    self._copier.copy(place, value)
            else:
                return
        self._check_names(item)
        # Everything is checked before anything is lent.
        values = {name: self._checked(name, item, row) for name in self._endpoints}
        counts: dict[str, tuple[int, str]] = {}
        for name, value in values.items():
            if count := self._endpoints[name].count:
                length = (value.array if isinstance(value, Sample) else value).shape[0]
                first, other = counts.setdefault(count, (length, name))
                if length != first:
                    raise InputError(
                        f"'{other}' and '{name}' share '{count}', but have {first} and {length} rows"
                    )
                self._slot.staging[count][...] = length
        for name, value in values.items():
            self._place(name, value, row)

    def finish_batch(self, samples: int) -> None:
        program, staging = self._program, self._slot.staging
        for name in self._batched:
            if samples < len(staging[name]):
                staging[name][samples:] = 0
        if program.batch_count:
            staging[program.batch_count][...] = samples

    def _check_names(self, item: Mapping[str, Any]) -> None:
        if not isinstance(item, Mapping):
            example = next(iter(self._endpoints), "name")
            raise InputError(
                f"an item is a mapping such as {{'{example}': array}}, not {type(item).__name__}"
            )
        for name in item:
            if name not in self._endpoints:
                raise InputError(f"the pipeline has no input '{name}'{suggest(name, self._endpoints)}")

    def _checked(
        self, name: str, item: Mapping[str, Any], row: int
    ) -> Sample | FileSlice | dlpack.DeviceArray:
        if name not in item:
            return self._defaults.sample(name, row)
        value, port, what = item[name], self._endpoints[name].port, f"input '{name}'"
        if isinstance(value, Sample | FileSlice):
            return value
        if isinstance(value, np.ndarray) or not dlpack.on_gpu(value):
            return conform(value, port, what)
        borrowed = self._slot.borrow(name, value)
        check_shape(borrowed.shape, borrowed.dtype, port, what)
        if borrowed.dtype != port.dtype or (port.fit and borrowed.shape != port.shape):
            raise InputError(
                f"{what} is {borrowed!r}, where it is not converted or resized; it must match exactly"
            )
        return borrowed

    def _place(self, name: str, value: Sample | FileSlice | dlpack.DeviceArray, row: int) -> None:
        if self._held.pop(name, None) is value:
            self._held[name] = value
            return
        slot, place = self._slot, self._places[row][name]
        shape = value.array.shape if isinstance(value, Sample) else value.shape
        if size := self._endpoints[name].size:
            original = value.original_size if isinstance(value, Sample) else None
            slot.staging[size][(row, slice(2)) if self._program.batch else slice(2)] = original or shape[:2]
        if shape != place.shape:
            _zero_beyond(place, shape)
            place = place[tuple(map(slice, shape))]

        if isinstance(value, FileSlice):
            self._copier.read(place, value)
        elif isinstance(value, dlpack.DeviceArray):
            slot.lend(name, value, place)
        elif (
            (array := value.array).nbytes > SMALL_COPY_BYTES and array.flags.c_contiguous and is_pinned(array)
        ):
            slot.lend(name, dlpack.DeviceArray(Tensor.of(array), None, array), place)
        else:
            self._copier.copy(place, array)
            # Only gpuflow makes a Sample, so the same one again has the same content.
            if name in slot.uploaded and not (self._quick or self._program.batch):
                self._held[name] = value

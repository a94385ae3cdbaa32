"""Copies prepared inputs into a slot's staging."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from gpuflow import ops
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Loan
from gpuflow.data.ports import FileSlice, Sample
from gpuflow.dlpack import DeviceArray
from gpuflow.runtime.inputs import Checked, Defaults, Prepared
from gpuflow.tensor import Array, Shape


def _zero_beyond(array: Array, used: Shape) -> None:
    for axis, length in enumerate(used):
        if length < array.shape[axis]:
            array[(slice(None),) * axis + (slice(length, None),)] = 0


class Stager:
    """With ``rows``, each array of the staging has that many samples or items along its leading axis.

    ``lasting`` are the inputs whose staging no step writes.
    """

    def __init__(
        self,
        program: ops.Program,
        staging: Mapping[str, Array],
        rows: int | None,
        lasting: Collection[str],
        defaults: Defaults,
        copier: Copier,
    ) -> None:
        self._program, self._staging, self._defaults, self._copier = program, staging, defaults, copier
        self._endpoints = {name: program.endpoints[name] for name in program.inputs}
        self._lasting = () if rows else lasting
        #: For each row, where each input goes, and its count and size.
        self._places = [
            {
                name: array[row, ...] if rows else array
                for name, array in staging.items()
                if name != program.batch_count
            }
            for row in range(rows or 1)
        ]
        self._plain = [
            [(name, copier.into(places[name])) for name in program.inputs] for places in self._places
        ]
        #: Repeated data that the staging still holds.
        self._held: dict[str, Sample] = {}
        #: By row. Filling a row replaces its own, so none outlives a fill that was cut short.
        self.loans: dict[int, list[Loan]] = {}

    def fill(self, inputs: Prepared, row: int) -> None:
        if self.loans:
            self.loans.pop(row, None)
        if type(inputs) is not dict:
            for name in self._endpoints:
                self._place(name, inputs.get(name) or self._default(name, row), row)
            return
        if self._held:
            self._held.clear()
        for name, copy in self._plain[row]:
            value = inputs[name]
            copy(value.array if type(value) is Sample else value)

    def loans_in(self, rows: int) -> list[Loan]:
        return [loan for row in range(rows) for loan in self.loans.get(row, ())]

    def finish_batch(self, samples: int) -> None:
        if samples < len(self._places):
            for name in self._places[0]:
                self._staging[name][samples:] = 0
        if count := self._program.batch_count:
            self._staging[count][...] = samples

    def unload(self, rows: int) -> list[Prepared]:
        """Copies of what the first rows were filled with."""
        return [self._unloaded(row) for row in range(rows)]

    def _unloaded(self, row: int) -> Checked:
        places, inputs = self._places[row], Checked()
        for name, end in self._endpoints.items():
            shape = (places[end.count].item(), *end.port.shape[1:]) if end.count else end.port.shape
            size = tuple(places[end.size][:2]) if end.size else None
            used: Any = (*map(slice, shape), ...)
            inputs[name] = Sample(places[name][used].copy(), size)
        inputs.update((loan.name, loan.source) for loan in self.loans.get(row, ()))
        return inputs

    def _default(self, name: str, row: int) -> Sample:
        return self._defaults.sample(name, row if self._program.batch else 0)

    def _place(self, name: str, value: Sample | FileSlice | DeviceArray, row: int) -> None:
        places, endpoint = self._places[row], self._endpoints[name]
        shape = value.array.shape if isinstance(value, Sample) else value.shape
        if endpoint.count:
            places[endpoint.count][...] = shape[0]
        if endpoint.size:
            places[endpoint.size][:2] = (isinstance(value, Sample) and value.original_size) or shape[:2]
        if self._held.pop(name, None) is value:
            self._held[name] = value
            return
        if shape != (place := places[name]).shape:
            _zero_beyond(place, shape)
            place = place[tuple(map(slice, shape))]

        if isinstance(value, FileSlice):
            self._copier.read(place, value)
        elif isinstance(value, DeviceArray):
            if place.size:
                self.loans.setdefault(row, []).append(Loan(name, value, place))
        else:
            self._copier.copy(place, value.array)
            # Only gpuflow makes a Sample, so the same one again has the same content.
            if name in self._lasting:
                self._held[name] = value

"""Copies prepared inputs into a slot's staging."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from gpuflow import ops
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Loan
from gpuflow.data.values import FileSlice, InputValue, Resident, Sample
from gpuflow.dlpack import DeviceArray
from gpuflow.runtime.inputs import Checked, Defaults, Prepared, shape_of
from gpuflow.tensor import Array, Shape, Tensor


def _zero_beyond(array: Array, used: Shape) -> None:
    for axis, length in enumerate(used):
        if length < array.shape[axis]:
            array[(slice(None),) * axis + (slice(length, None),)] = 0


class Stager:
    """With ``rows``, each array of the staging has that many samples or items along its leading axis.

    ``lasting`` are the inputs whose staging no step writes. Of those that are ``sparse``, the device gets
    only the corners that are in use, and makes the zeros itself.
    """

    def __init__(
        self,
        program: ops.Program,
        staging: Mapping[str, Array],
        rows: int | None,
        lasting: Collection[str],
        defaults: Defaults,
        copier: Copier,
        sparse: Collection[str] = (),
    ) -> None:
        self._sparse, self._has_rows = sparse, bool(rows)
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
        #: By row and input. Filling a row replaces its own, so none outlives a fill that was cut short.
        self.loans: dict[int, dict[str, Loan | Resident]] = {}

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
        """Rows that follow each other in a decoder's block are one loan."""
        loans: list[Loan] = []
        for name in self._endpoints:
            lent = [(row, it) for row in range(rows) if (it := self.loans.get(row, {}).get(name))]
            loans += (it for _, it in lent if isinstance(it, Loan))
            resident = ((row, it) for row, it in lent if isinstance(it, Resident))
            for _, run in itertools.groupby(
                resident, lambda pair: (id(pair[1].block), pair[1].row - pair[0])
            ):
                (row, first), *others = run
                loans.append(self._loan_of_rows(name, first, row, 1 + len(others)))
        return loans

    def _loan_of_rows(self, name: str, first: Resident, row: int, count: int) -> Loan:
        block, staging = first.block, self._staging[name]
        source = Tensor.of(block.tensor.numpy()[first.row : first.row + count])
        place = (staging if self._has_rows else staging[None])[
            (slice(row, row + count), *map(slice, source.shape[1:]))
        ]
        return Loan(name, DeviceArray(source, block.device, block), place, name in self._sparse)

    def finish_batch(self, samples: int) -> None:
        if samples < len(self._places):
            for name in self._places[0]:
                if not (name in self._sparse and name in self.loans.get(0, ())):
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
            lent = self.loans.get(row, {}).get(name)
            if isinstance(lent, Loan) and lent.source.owner is places[name]:  # a corner of the staging itself
                shape, lent = lent.source.shape, None
            used: Any = (*map(slice, shape), ...)
            held = lent.source if isinstance(lent, Loan) else lent
            inputs[name] = held or Sample(places[name][used].copy(), size)
        return inputs

    def _default(self, name: str, row: int) -> Sample:
        return self._defaults.sample(name, row if self._program.batch else 0)

    def _place(self, name: str, value: InputValue | DeviceArray, row: int) -> None:
        places, endpoint, shape = self._places[row], self._endpoints[name], shape_of(value)
        if endpoint.count:
            places[endpoint.count][...] = shape[0]
        if endpoint.size:
            places[endpoint.size][:2] = getattr(value, "original_size", None) or shape[:2]
        if self._held.pop(name, None) is value:
            self._held[name] = value
            return
        sparse = name in self._sparse
        if shape != (place := places[name]).shape:
            if not sparse:
                _zero_beyond(place, shape)
            place = place[tuple(map(slice, shape))]

        lent: Loan | Resident | None = None
        if isinstance(value, Resident):
            lent = value
        elif isinstance(value, FileSlice):
            self._copier.read(place, value)
        elif isinstance(value, DeviceArray):
            lent = Loan(name, value, place, sparse)
        else:
            self._copier.copy(place, value.array)
            if sparse:
                lent = Loan(name, DeviceArray(Tensor.of(place), None, places[name]), place, sparse)
            # Only gpuflow makes a Sample, so the same one again has the same content.
            elif name in self._lasting:
                self._held[name] = value
        if lent and place.size:
            self.loans.setdefault(row, {})[name] = lent

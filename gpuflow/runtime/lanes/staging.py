"""Copies prepared inputs into a slot's staging."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpuflow import ops
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Loan
from gpuflow.data.ragged import Ragged, Tokens
from gpuflow.data.record import Rows
from gpuflow.data.sources.numbers import has_data
from gpuflow.data.values import FileSlice, InputValue, Overfilled, Resident, Sample
from gpuflow.dlpack import DeviceArray
from gpuflow.runtime.inputs import Checked, Defaults, Prepared, shape_of
from gpuflow.tensor import Array, Shape, Tensor

#: The rows of a staging: whole, or each by itself where any has data that is lent.
Saved: TypeAlias = dict[str, Array] | list[Prepared]
#: A larger batch has no time to spare for each row's own shortcuts.
_PREPARED_ROWS = 4096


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
        self._endpoints = {name: program.endpoints[name] for name in program.taken}
        #: The inputs of which an image on a GPU leaves nothing to fill in here.
        self._only_pixels = {
            name for name, it in self._endpoints.items() if not (it.count or it.size or it.port.fit == "pad")
        }
        self._uploaded, self._lasting = lasting, () if rows else lasting
        self._own = {name: array for name, array in staging.items() if name != program.batch_count}
        #: For the first rows: where each input, count and size goes; and how to copy plain inputs there.
        self._places = [self._places_of(row) for row in range(min(rows or 1, _PREPARED_ROWS))]
        self._plain = [
            [(name, copier.into(places[name])) for name in program.taken] for places in self._places
        ]
        #: Repeated data that the staging still holds.
        self._held: dict[str, Sample] = {}
        #: By row and input. Filling a row replaces its own, so none outlives a fill that was cut short.
        self.loans: dict[int, dict[str, Loan | Resident]] = {}

    def fill(self, inputs: Prepared | Rows, row: int) -> None:
        if self.loans:
            self.loans.pop(row, None)
        if type(inputs) is not dict or row >= _PREPARED_ROWS:
            self._fill_block(inputs, row) if isinstance(inputs, Rows) else self._fill_row(inputs, row)
            return
        if self._held:
            self._held.clear()
        for name, copy in self._plain[row]:
            value = inputs[name]
            copy(value.array if type(value) is Sample else value)

    def _fill_row(self, inputs: Mapping[str, Any], row: int) -> None:
        for name in self._endpoints:
            if type(value := inputs.get(name)) is Resident and name in self._only_pixels:
                self.loans.setdefault(row, {})[name] = value
                self._held.pop(name, None)
                continue
            value = self._defaults.beside(inputs, name, row) if value is None else value
            self._place(name, Sample(value) if type(value) is np.ndarray else value, row)

    def _fill_block(self, block: Rows, first: int) -> None:
        rows = slice(first, first + block.count)
        is_listed = any(type(it) is list for it in block.arrays.values())
        if is_listed or self._sparse or not all(type(it) is Sample for it in block.shared.values()):
            for row, inputs in enumerate(block, first):
                self.loans.pop(row, None)
                self._fill_row(inputs, row)
            return
        for row in [row for row in self.loans if rows.start <= row < rows.stop]:
            del self.loans[row]
        for name, endpoint in self._endpoints.items():
            size = None
            if (source := block.arrays.get(name)) is None:
                one, size = block.shared.get(name) or self._defaults.sample(name)
                by_row = self._program.batch and not (has_data(block.arrays) or block.shared)
                source = (
                    self._defaults.rows(name)[rows]
                    if by_row
                    else np.broadcast_to(one, (block.count, *one.shape))
                )
            if (text := endpoint.port.tokenizer) and not isinstance(source, Ragged):
                source = Ragged.of_ids(source.load() if isinstance(source, FileSlice) else source, text.pad)
            if isinstance(source, Ragged):
                self._fill_ragged(endpoint, source, {it: own[rows] for it, own in self._own.items()})
                continue
            if endpoint.count:
                self._staging[endpoint.count][rows] = source.shape[1]
            if endpoint.size:
                self._staging[endpoint.size][rows, :2] = size or source.shape[1:3]
            if source.shape != (place := self._staging[name][rows]).shape:
                _zero_beyond(place, source.shape)
                place = place[tuple(map(slice, source.shape))]
            self._copier.read(place, source) if isinstance(source, FileSlice) else self._copier.copy(
                place, source
            )

    def _fill_ragged(self, endpoint: ops.Endpoint, source: Ragged, places: Mapping[str, Array]) -> None:
        place, text = places[endpoint.port.name], endpoint.port.tokenizer
        used, taken = source.spread(place.shape[1])
        place[...] = (text and text.pad) or 0
        place[(*map(slice, (*used.shape, *source.values.shape[1:])),)][used] = source.values[taken]
        if endpoint.count:
            places[endpoint.count][...] = source.lengths
        # With ``pad_to``, the storage of each may be of another width.
        for name, values in (
            (endpoint.mask, 1),
            (endpoint.types, 0 if source.types is None else source.types[taken]),
        ):
            if name:
                width = min(places[name].shape[1], used.shape[1])
                places[name][...] = 0
                places[name][: len(used), :width][used[:, :width]] = values

    def loans_in(self, rows: int) -> list[Loan]:
        """Rows that follow each other in a decoder's block are one loan."""
        loans: list[Loan] = []
        for name in self._endpoints:
            lent = [
                (row, it) for row in sorted(self.loans) if row < rows and (it := self.loans[row].get(name))
            ]
            loans += (it for _, it in lent if isinstance(it, Loan))
            resident = ((row, it) for row, it in lent if isinstance(it, Resident))
            sparse = name in self._sparse or self._is_resident(name, rows)
            for _, run in itertools.groupby(
                resident, lambda pair: (id(pair[1].block), pair[1].row - pair[0])
            ):
                (row, first), *others = run
                loans.append(self._loan_of_rows(name, first, row, 1 + len(others), sparse))
        return loans

    def _loan_of_rows(self, name: str, first: Resident, row: int, count: int, sparse: bool) -> Loan:
        block, staging = first.block, self._staging[name]
        source = Tensor.of(block.tensor.numpy()[first.row : first.row + count])
        place = (staging if self._has_rows else staging[None])[
            (slice(row, row + count), *map(slice, source.shape[1:]))
        ]
        return Loan(name, DeviceArray(source, block.device, block), place, sparse)

    def _is_resident(self, name: str, rows: int) -> bool:
        """Whether all those rows are on the device, which can then make the zeros behind them too."""
        if name not in self._uploaded or len(self.loans) < rows:
            return False
        return {type(self.loans.get(row, {}).get(name)) for row in range(rows)} == {Resident}

    def finish_batch(self, samples: int, copies: int = 0) -> None:
        """Behind the samples, and behind so many ``copies`` that count as padding, come zeros."""
        if samples + copies < self._program.rows:
            for name, staging in self._own.items():
                is_sparse = name in self._sparse and name in self.loans.get(0, ())
                if not (is_sparse or self._is_resident(name, samples + copies)):
                    staging[samples + copies :] = 0
        if count := self._program.batch_count:
            self._staging[count][...] = samples

    def items(self, rows: int) -> list[Prepared]:
        """Copies of what the first rows were filled with."""
        return [self._item(row) for row in range(rows)]

    def unload(self, rows: int) -> list[Prepared | Rows]:
        """As `items`, but as one block where that is what the staging holds."""
        ends = self._endpoints.values()
        if self.loans or rows < 2 or any(it.companions or it.storage is not it.region for it in ends):
            return [*self.items(rows)]
        return [Rows({name: self._staging[name][:rows].copy() for name in self._endpoints}, rows)]

    def save(self, rows: int) -> Saved:
        return self.items(rows) if self.loans else {name: it[:rows].copy() for name, it in self._own.items()}

    def restore(self, saved: Saved, rows: Array) -> None:
        """Fills the first rows with these of the saved ones."""
        self.loans.clear()
        if isinstance(saved, dict):
            for name, array in saved.items():
                self._staging[name][: len(rows)] = array[rows]
            return
        for place, row in enumerate(rows):
            self._fill_row(saved[row], place)

    def _places_of(self, row: int) -> dict[str, Array]:
        return {name: array[row, ...] if self._has_rows else array for name, array in self._own.items()}

    def _row(self, row: int) -> dict[str, Array]:
        return self._places[row] if row < _PREPARED_ROWS else self._places_of(row)

    def _item(self, row: int) -> Checked:
        places, inputs = self._row(row), Checked()
        for name, end in self._endpoints.items():
            shape = (places[end.count].item(), *end.port.shape[1:]) if end.count else end.port.shape
            size = tuple(places[end.size][:2]) if end.size else None
            lent = self.loans.get(row, {}).get(name)
            if (
                isinstance(lent, Loan) and lent.source.owner is self._staging[name]
            ):  # a corner of the staging itself
                shape, lent = lent.source.shape, None
            used: Any = (*map(slice, shape), ...)
            held = lent.source if isinstance(lent, Loan) else lent
            inputs[name] = held or Sample(places[name][used].copy(), size)
            if end.port.window and end.count and not held:
                inputs[name] = Overfilled.of(places[name][tuple(map(slice, end.port.shape))].copy(), shape[0])
            if end.port.tokenizer:
                length = np.count_nonzero(places[end.mask]) if end.mask else shape[0]
                types = places[end.types][:length].astype(np.uint8) if end.types else None
                inputs[name] = Tokens.of(places[name][:length].copy(), types)
        return inputs

    def _place(self, name: str, value: InputValue | DeviceArray, row: int) -> None:
        places, endpoint, shape = self._row(row), self._endpoints[name], shape_of(value)
        if text := endpoint.port.tokenizer:
            sample: Any = Sample(value.load()) if isinstance(value, FileSlice) else value
            self._fill_ragged(
                endpoint, Ragged.of_text(sample, text.pad), {it: own[None] for it, own in places.items()}
            )
            return
        if endpoint.count:
            places[endpoint.count][...] = value.length if type(value) is Overfilled else shape[0]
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
                lent = Loan(name, DeviceArray(Tensor.of(place), None, self._staging[name]), place, sparse)
            # Only gpuflow makes a Sample, so the same one again has the same content.
            elif name in self._lasting:
                self._held[name] = value
        if lent and place.size:
            self.loans.setdefault(row, {})[name] = lent

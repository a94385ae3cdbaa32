"""Which bucket holds a sample."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.data.ragged import Ragged
from gpuflow.data.record import Rows
from gpuflow.data.sources.numbers import has_data
from gpuflow.data.values import FileSlice, Resident
from gpuflow.dlpack import DeviceArray
from gpuflow.ports import shape_fits
from gpuflow.runtime.inputs import Checked, Prepared, shape_of
from gpuflow.tensor import Array, Shape, Tensor

#: In place of a bucket's number.
NONE = -1


class Chooser:
    """``programs`` have rising sizes. An item with no data at all takes the last, whose defaults it is."""

    def __init__(self, programs: Sequence[ops.Program]) -> None:
        self._ports = [{name: it.endpoints[name].port for name in it.taken} for it in programs]
        self._without_default = [
            {name for name in it.inputs if not it.endpoints[name].region.buffer.init} for it in programs
        ]
        self._padded = [name for name, port in self._ports[0].items() if port.fit == "pad"]
        self._known: dict[object, int] = {}

    def of_item(self, inputs: Prepared) -> tuple[int, Prepared]:
        if any(type(inputs.get(name)) is Resident for name in self._padded):
            inputs = Checked(
                {name: _cropped(it) if name in self._padded else it for name, it in inputs.items()}
            )
        key = tuple((name, shape_of(it)) for name, it in inputs.items())
        if key not in self._known:
            if len(self._known) > 4096:
                self._known.clear()
            self._known[key] = next(self._holding(dict(key), inputs), NONE)
        return self._known[key], inputs

    def of_block(self, block: Rows) -> Iterator[tuple[int, Array, Rows]]:
        """Each bucket with the places of its rows, and those rows."""
        ragged = {name: it for name, it in block.arrays.items() if isinstance(it, Ragged)}
        shapes = {name: it.shape[1:] for name, it in block.arrays.items() if name not in ragged}
        shapes |= {name: (0, *it.values.shape[1:]) for name, it in ragged.items()}
        shapes |= {name: shape_of(_cropped(it)) for name, it in block.shared.items()}
        numbers = np.full(block.count, NONE)
        for number in reversed(list(self._holding(shapes, shapes))):
            holds: Any = True
            for name, rows in ragged.items():
                holds = holds & (rows.lengths <= self._ports[number][name].shape[0])
            numbers[holds] = number
        shared = {name: _cropped(it) if name in self._padded else it for name, it in block.shared.items()}
        for number in np.unique(numbers).tolist():
            places, arrays = np.flatnonzero(numbers == number), block.arrays
            if len(places) < block.count:
                arrays = {
                    name: (it.load() if isinstance(it, FileSlice) else it)[places]
                    for name, it in arrays.items()
                }
            yield number, places, Rows(arrays, len(places), shared)

    def _holding(self, shapes: Mapping[str, Shape], given: Collection[str]) -> Iterator[int]:
        for number, ports in list(enumerate(self._ports))[0 if has_data(given) else -1 :]:
            has_the_rest = all(name in given for name in self._without_default[number])
            if has_the_rest and all(shape_fits(it, ports[name]) for name, it in shapes.items()):
                yield number


def _cropped(value: Any) -> Any:
    """A decoder's block is as large as the largest of its pictures."""
    if type(value) is not Resident:
        return value
    block, row, (height, width) = value
    return DeviceArray(Tensor.of(block.tensor.numpy()[row, :height, :width]), block.device, block)

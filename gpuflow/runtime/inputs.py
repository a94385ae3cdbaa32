"""Checks an item's inputs and brings them to their ports' types. It may run the caller's code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from gpuflow import dlpack, ops
from gpuflow.data.convert import conform
from gpuflow.data.decoding import Decoder
from gpuflow.data.values import Encoded, FileSlice, InputValue, Item, Resident, Sample
from gpuflow.dlpack import Borrowed, DeviceArray
from gpuflow.driver.memory import is_pinned
from gpuflow.errors import InputError, located, suggest
from gpuflow.plan.methods import SMALL_COPY_BYTES
from gpuflow.ports import check_shape, is_image_shape
from gpuflow.runtime import files
from gpuflow.tensor import Shape, Tensor

_READY = (Resident, Sample, FileSlice, Encoded)


Given: TypeAlias = InputValue | DeviceArray | Encoded


class Checked(dict[str, Given]):
    """The inputs that were given. What is on a GPU or pinned is borrowed; the rest is still to be copied."""


#: A ``Checked``; or a plain dict, the caller's own, of arrays and samples that are just what the ports hold.
Prepared: TypeAlias = dict[str, Any]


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
            size: Any = (buffer.original_size or rows[0].shape[:2]) if endpoint.size else None
            self._rows[name] = [Sample(array, size) for array in rows]
        return self._rows[name][row]


class Preparer:
    """Without ``borrow``, all data must be on the host. Without ``decoder``, images stay encoded."""

    def __init__(
        self, program: ops.Program, borrow: Callable[[str, Any], Borrowed] | None, decoder: Decoder | None
    ) -> None:
        self._decoder = decoder
        self.defaults = Defaults(program)
        self.has_borrowed = False
        self._borrow = borrow
        self._batched = bool(program.batch)
        self._endpoints = {name: program.endpoints[name] for name in program.inputs}
        self._ports = {name: end.port for name, end in self._endpoints.items()}
        self._plain = [
            (
                name,
                end.port.shape,
                end.port.dtype,
                end.region.nbytes // program.rows > SMALL_COPY_BYTES,
            )
            for name, end in self._endpoints.items()
        ]
        simple = all(
            end.storage is end.region and not (end.count or end.size) for end in self._endpoints.values()
        )
        self._plain_length = len(self._plain) if simple else -1

    def prepare(self, item: Item) -> Prepared:
        if type(item) is dict and len(item) == self._plain_length:
            for name, shape, dtype, large in self._plain:
                value = item.get(name)
                # Outside a batch, a large sample has more to gain from not being copied again if it repeats.
                if type(value) is Sample and (self._batched or not large):
                    value = value.array
                if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                    break
                if large and is_pinned(value):
                    break
            else:
                return item
        if type(item) is dict and len(item) == 1 == len(self._ports):
            ((name, value),) = item.items()
            if type(value) is Resident and name in self._ports:
                self.has_borrowed = True
                return Checked(item)
        self._check_names(item)
        checked = Checked((name, self._checked(name, item[name])) for name in self._endpoints if name in item)
        for name in self._endpoints:
            if name not in checked:
                self.defaults.sample(name)
        self._check_counts(checked)
        return checked

    def decoding(self, items: Iterator[Item], batch: int) -> Iterator[Item]:
        """The same items; but those of a batch that consist of image files are decoded together."""
        if not (self._decoder and batch > 1 and any(is_image_shape(it.shape) for it in self._ports.values())):
            return items
        return files.decoded_by_batch(items, batch, self._ports, self._decoder)

    def borrow(self, item: Item) -> Item:
        """Only what must happen on the caller's thread, whose stream a GPU array's producer asks for."""
        if not (self._borrow and isinstance(item, Mapping)):
            return item
        return {name: self._borrow(name, it) if dlpack.on_gpu(it) else it for name, it in item.items()}

    def _check_names(self, item: Item) -> None:
        if not isinstance(item, Mapping):
            example = next(iter(self._endpoints), "name")
            raise InputError(
                f"an item is a mapping such as {{'{example}': array}}, not {type(item).__name__}"
            )
        for name in item:
            if name not in self._endpoints:
                raise InputError(f"the pipeline has no input '{name}'{suggest(name, self._endpoints)}")

    def _checked(self, name: str, value: Any) -> Given:
        if isinstance(value, bytearray) and len(self._ports[name].shape) > 1:
            value = bytes(value)
        if isinstance(value, files.KINDS):
            value = files.read(value, port := self._ports[name])
            if isinstance(value, Encoded) and self._decoder:
                (value,) = self._decoder.load([value], port)
        if isinstance(value, _READY):
            self.has_borrowed |= type(value) is Resident
            return value
        if isinstance(value, InputError):
            raise value
        port, what = self._ports[name], f"input '{name}'"
        if isinstance(value, np.ndarray) or not (self._borrow and dlpack.on_gpu(value)):
            array, size = sample = conform(value, port, what)
            lendable = self._borrow and array.nbytes > SMALL_COPY_BYTES and array.flags.c_contiguous
            if not (lendable and is_pinned(array) and size in (None, array.shape[:2])):
                return sample
            borrowed = DeviceArray(Tensor.of(array), None, array)
        else:
            borrowed = value if isinstance(value, Borrowed) else self._borrow(name, value)
            check_shape(borrowed.shape, borrowed.dtype, port, what)
            if borrowed.dtype != port.dtype or (
                port.fit not in (None, "pad") and borrowed.shape != port.shape
            ):
                raise InputError(
                    f"{what} is {borrowed!r}, where it is not converted or resized; it must match exactly"
                )
        self.has_borrowed = True
        return borrowed

    def _check_counts(self, checked: Checked) -> None:
        counts: dict[str, tuple[int, str]] = {}
        for name, endpoint in self._endpoints.items():
            if count := endpoint.count:
                value = checked.get(name) or self.defaults.sample(name)
                if isinstance(value, Encoded):
                    continue
                length = shape_of(value)[0]
                first, other = counts.setdefault(count, (length, name))
                if length != first:
                    raise InputError(
                        f"'{other}' and '{name}' share '{count}', but have {first} and {length} rows"
                    )


def shape_of(value: InputValue | DeviceArray) -> Shape:
    if isinstance(value, Resident):
        return value.block.shape[1:]
    return (value.array if isinstance(value, Sample) else value).shape


def detached(inputs: Prepared) -> Checked:
    """With a copy of each ordinary array, so that the caller may refill it."""
    copies = Checked()
    for name, value in inputs.items():
        if isinstance(value, FileSlice):
            value = Sample(value.load())
        elif isinstance(value, Sample):
            value = Sample(value.array.copy(), value.original_size)
        elif isinstance(value, np.ndarray):
            value = Sample(value.copy())
        copies[name] = value
    return copies

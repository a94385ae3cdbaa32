"""Checks an item's inputs and brings them to their ports' types. It may run the caller's code."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np

from gpuflow import dlpack, ops
from gpuflow.data.convert import conform
from gpuflow.data.decoding import Decoder, read_now
from gpuflow.data.record import Item
from gpuflow.data.sources.numbers import has_data
from gpuflow.data.sources.sounds import as_file, is_sound, load_sound
from gpuflow.data.text import as_text
from gpuflow.data.values import Encoded, FileSlice, InputValue, Overfilled, Resident, Sample
from gpuflow.dlpack import Borrowed, DeviceArray
from gpuflow.driver.memory import is_pinned
from gpuflow.engines.tokenizers import Text
from gpuflow.errors import InputError, located, suggest
from gpuflow.plan.methods import SMALL_COPY_BYTES
from gpuflow.ports import ITEM, check_shape, is_image_shape
from gpuflow.tensor import Array, Shape, Tensor

_READY = (Resident, Sample, FileSlice, Encoded)
_FILES = bytes | bytearray | PurePath
#: What a decoder turns into an input's value: an image file, a text, or a pair.
_CODED = frozenset({Encoded, str, tuple})

Given: TypeAlias = InputValue | DeviceArray | Encoded | Text


class Checked(dict[str, Given]):
    """The inputs that were given. What is on a GPU or pinned is borrowed; the rest is still to be copied."""


#: A ``Checked``; or a plain dict, the caller's own, of arrays and samples that are just what the ports hold.
Prepared: TypeAlias = dict[str, Any]


class Defaults:
    """Each input's ``init``, made when it is first missed."""

    def __init__(self, program: ops.Program) -> None:
        self._program = program
        self._rows: dict[str, Array] = {}
        self._samples: dict[tuple[str, int], Sample] = {}

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            buffer = self._program.endpoints[name].region.buffer
            if buffer.init is None:
                raise InputError(
                    f"the input '{name}' has no data; give it some (-i {name}=FILE), or a default 'init'",
                    buffer.location,
                )

    def sample(self, name: str, row: int = 0) -> Sample:
        """The same object each time."""
        if (name, row) not in self._samples:
            data, endpoint = self.rows(name), self._program.endpoints[name]
            size: Any = (endpoint.region.buffer.original_size or data.shape[1:3]) if endpoint.size else None
            self._samples[name, row] = Sample(data[row, ...], size)
        return self._samples[name, row]

    def beside(self, given: Collection[str], name: str, row: int) -> Sample:
        """For an item in that row of its batch. Beside real data, it is always the first row's."""
        return self.sample(name, row if self._program.batch and not has_data(given) else 0)

    def rows(self, name: str) -> Array:
        """With a row for each sample of a batch, or else one."""
        if name not in self._rows:
            buffer = self._program.endpoints[name].region.buffer
            self.require([name])
            assert buffer.init
            with located(buffer.location):
                data = buffer.init()
            self._rows[name] = data if self._program.batch else data[None]
        return self._rows[name]


class Preparer:
    """Without ``borrow``, all data must be on the host. Without ``decoder``, images and texts stay so."""

    def __init__(
        self, program: ops.Program, borrow: Callable[[str, Any], Borrowed] | None, decoder: Decoder | None
    ) -> None:
        self._decoder = decoder
        self.defaults = Defaults(program)
        self.has_borrowed = False
        self._borrow = borrow
        self._batched, self._rows = bool(program.batch), program.most_rows
        self._endpoints = {name: program.endpoints[name] for name in program.taken}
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
            end.storage is end.region and not (end.companions or end.port.zooms or end.port.tokenizer)
            for end in self._endpoints.values()
        )
        self._plain_length = len(self._plain) if simple else -1

    def prepare(self, item: Item, decode: bool = True) -> Prepared:
        """Without ``decode``, image files are read, and left for `decode` as texts are."""
        if type(item) is dict and len(item) == self._plain_length:
            for name, shape, dtype, large in self._plain:
                value = item.get(name)
                # Outside a batch, a large sample has more to gain from not being copied again if it repeats.
                if type(value) is Sample and (self._batched or not large):
                    value = value.array
                if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
                    if shape or type(value) is not dtype.type:
                        break
                    item = {**item, name: np.asarray(value)}
                elif large and is_pinned(value):
                    break
            else:
                return item
        if type(item) is dict and len(item) == 1 == len(self._ports):
            ((name, value),) = item.items()
            if type(value) is Resident and name in self._ports:
                self.has_borrowed = True
                return Checked(item)
            if type(value) is bytes and not decode and name in self._ports:
                return Checked({name: self._checked(name, value)})
        self.check_names(item)
        checked = Checked((name, self._checked(name, item[name])) for name in self._endpoints if name in item)
        for name in self._endpoints:
            if name not in checked:
                self.defaults.sample(name)
        self._check_counts(checked)
        if decode and self.decodes(checked) and isinstance(error := self.decode([checked])[0], Exception):
            raise error
        return checked

    def decodes(self, inputs: Prepared) -> bool:
        return self._decoder is not None and not _CODED.isdisjoint(map(type, inputs.values()))

    def decode(self, items: list[Prepared | Exception]) -> list[Prepared | Exception]:
        """Each input's images or texts are decoded together. An item with a bad one becomes its error."""
        for name, port in self._ports.items() if self._decoder else ():
            coded = {
                at: it for at, it in enumerate(items) if type(it) is Checked and type(it.get(name)) in _CODED
            }
            assert self._decoder
            files: list[Any] = [it[name] for it in coded.values()]
            values: Iterable[Any] = ()
            if files and port.tokenizer:
                rows, errors = self._decoder.tokenise(files, port)
                values = (errors.get(position, it) for position, it in enumerate(rows))
            elif files:
                values = self._decoder.load(files, port)
            for (at, inputs), value in zip(coded.items(), values, strict=True):
                try:
                    inputs[name] = self._checked(name, value)
                    if port.counted:
                        self._check_counts(inputs)
                except InputError as error:
                    items[at] = error
        return items

    def share_size(self, item: Item, threads: int, queued: int) -> int:
        """How many items like this one each of so many threads should take from a full queue.

        If one took all of the files, their callers would move in step, and decoding overlap with nothing.
        """
        for name, value in item.items() if self._decoder and type(item) in (dict, Checked) else ():
            if (
                name in self._ports
                and isinstance(value, _FILES | Encoded)
                and not self._ports[name].tokenizer
            ):
                assert self._decoder
                content = value.data if isinstance(value, Encoded) else value
                ahead = self._decoder.read_ahead(
                    self._ports[name], 0 if isinstance(content, PurePath) else len(content)
                )
                return max(min(ahead.files, queued // threads), ahead.depth // threads, 1)
        return self._rows

    def decoding(self, items: Iterator[Any], batch: int) -> Iterator[Any]:
        """The same items; but those of a batch that consist of image files and texts are decoded together."""
        has_coded = any(is_image_shape(it.shape) or it.tokenizer for it in self._ports.values())
        if not (self._decoder and batch > 1 and has_coded):
            return items
        return self._decoded_by_batch(items, batch)

    def _decoded_by_batch(self, items: Iterator[Any], batch: int) -> Iterator[Any]:
        """No item is held past the end of its batch, nor one with an array, which its source may refill."""
        held: list[Prepared | Exception] = []

        def released() -> list[Item]:
            decoded, held[:] = self.decode(held.copy()), []
            return [
                {next(iter(self._ports)): it} if isinstance(it, Exception) else dict(it) for it in decoded
            ]

        for number in itertools.count(1):
            try:
                item = next(items)
            except Exception as error:
                yield from released()
                if isinstance(error, StopIteration):
                    return
                raise
            if (
                holding := isinstance(item, dict)
                and _is_unchanging(next(iter(item.values()), None))
                and all(name == ITEM or _is_unchanging(it) for name, it in item.items())
            ):
                try:
                    held.append(self.prepare(item, decode=False))
                except InputError as error:
                    held.append(error)
            if held and not (holding and number % batch):
                yield from released()
            if not holding:
                yield item

    def borrow(self, item: Item) -> Item:
        """Only what must happen on the caller's thread, whose stream a GPU array's producer asks for."""
        if not (self._borrow and isinstance(item, Mapping)):
            return item
        return {name: self._borrow(name, it) if dlpack.on_gpu(it) else it for name, it in item.items()}

    def check_names(self, item: Item) -> None:
        if not isinstance(item, Mapping):
            example = next(iter(self._endpoints), "name")
            raise InputError(
                f"an item is a mapping such as {{'{example}': array}}, not {type(item).__name__}"
            )
        for name in item:
            if name not in self._endpoints:
                known = [it for it in self._endpoints if it != ITEM]
                raise InputError(f"the pipeline has no input '{name}'{suggest(name, known)}")

    def _checked(self, name: str, value: Any) -> Given:
        if self._ports[name].tokenizer:
            if not isinstance(value, _READY) and (text := as_text(value, self._ports[name])) is not None:
                return text
            if dlpack.on_gpu(value):
                raise InputError(f"input '{name}' takes text, or ids on the host; this array is on a GPU")
        if type(value) is memoryview and (value.format, value.ndim) == ("B", 1):
            value = bytearray(value)
        if isinstance(value, bytes | bytearray) and is_sound(file := as_file(value, name), self._ports[name]):
            value = load_sound(file, self._ports[name])[0]
        if isinstance(value, bytearray) and len(self._ports[name].shape) > 1:
            value = bytes(value)
        if isinstance(value, bytes | PurePath):
            value = read_now(value, self._ports[name])
        if isinstance(value, _READY):
            self.has_borrowed |= type(value) is Resident
            return value
        if isinstance(value, InputError):
            raise value
        port, what = self._ports[name], f"input '{name}'"
        if isinstance(value, np.ndarray) or not (self._borrow and dlpack.on_gpu(value)):
            array, size = sample = conform(value, port, what)
            lendable = (
                self._borrow
                and not port.tokenizer
                and array.nbytes > SMALL_COPY_BYTES
                and array.flags.c_contiguous
            )
            if not (lendable and is_pinned(array) and size in (None, array.shape[:2])):
                return sample
            borrowed = DeviceArray(Tensor.of(array), None, array)
        else:
            borrowed = value if isinstance(value, Borrowed) else self._borrow(name, value)
            check_shape(borrowed.shape, borrowed.dtype, port, what)
            if borrowed.dtype != port.dtype or (
                port.fit not in (None, "pad") and (borrowed.shape != port.shape or port.zooms)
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
                value: Any = checked[name] if name in checked else self.defaults.sample(name)
                if type(value) in _CODED:
                    continue
                length = value.length if type(value) is Overfilled else shape_of(value)[0]
                first, other = counts.setdefault(count, (length, name))
                if length != first:
                    raise InputError(
                        f"'{other}' and '{name}' share '{count}', but have {first} and {length} rows"
                    )


def _is_unchanging(value: Any) -> bool:
    return isinstance(value, _FILES | str) or (
        type(value) in (tuple, list) and set(map(type, value)) == {str}
    )


def shape_of(value: InputValue | DeviceArray) -> Shape:
    if isinstance(value, Resident):
        return value.block.shape[1:]
    return (value.array if isinstance(value, Sample) else value).shape


def detached(inputs: Prepared) -> Prepared:
    """With a copy of each ordinary array, so that the caller may refill it."""
    copies = Checked()
    for name, value in inputs.items():
        if isinstance(value, FileSlice):
            value = Sample(value.load())
        elif type(value) is Sample:
            value = Sample(value.array.copy(), value.original_size)
        elif isinstance(value, np.ndarray):
            value = Sample(value.copy())
        copies[name] = value
    return copies

"""Blocks of texts and of files' bytes, on their way to becoming their ports' values."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gpuflow.data.background import read_ahead
from gpuflow.data.decoding import Decoder, ReadAhead
from gpuflow.data.record import Record, Rows
from gpuflow.data.sources.protocol import Records
from gpuflow.data.sources.sounds import Rate, is_sound, load_sound
from gpuflow.data.values import Encoded
from gpuflow.errors import InputError
from gpuflow.ports import Port, is_for_sound

#: While one call is in the tokenizer's own threads, the ids of the one before are read.
_TEXTS = ReadAhead(files=2048, threads=3, depth=4)
_SAMPLED = 16


def decoded(
    records: Iterable[Record], ports: Mapping[str, Port], decoder: Decoder, ahead: bool = True
) -> Records:
    """A list among a block's arrays holds texts, or files beside values that are ready."""
    records, work = iter(records), _Work(ports, decoder)
    for first in records:
        if not (columns := _lists(first)):
            yield first
            continue
        pace = min(_pace(ports[name], column, decoder) for name, column in columns.items())
        parts = (part for it in itertools.chain([first], records) for part in _parts(it, pace.files))
        if not ahead:
            yield from itertools.chain.from_iterable(map(work, parts))
            return
        with contextlib.closing(read_ahead(work, parts, pace.threads, pace.depth)) as done:
            yield from itertools.chain.from_iterable(done)


def _lists(record: Record) -> dict[str, list[Any]]:
    arrays = record.values.arrays if isinstance(record.values, Rows) else {}
    return {name: it for name, it in arrays.items() if type(it) is list}


def _pace(port: Port, column: list[Any], decoder: Decoder) -> ReadAhead:
    if port.tokenizer:
        return _TEXTS
    sizes = [len(it.data) for it in column[:_SAMPLED] if type(it) is Encoded]
    pace = decoder.read_ahead(port, sum(sizes) // max(len(sizes), 1))
    # The first sound then sets the rate for the rest.
    return pace._replace(threads=1) if is_for_sound(port) and not port.sample_rate else pace


def _parts(record: Record, most: int) -> Iterator[Record]:
    origin, rows = record
    if not isinstance(rows, Rows) or rows.count <= most:
        yield record
        return
    size = -(-rows.count // -(-rows.count // most))
    for start in range(0, rows.count, size):
        yield Record(origin.after(start), rows.part(start, min(start + size, rows.count)))


class _Work:
    def __init__(self, ports: Mapping[str, Port], decoder: Decoder) -> None:
        self._ports, self._decoder = ports, decoder
        self._rates: dict[str, Rate | None] = {}

    def __call__(self, record: Record) -> list[Record]:
        origin, rows = record
        if not (columns := _lists(record)):
            return [record]
        assert isinstance(rows, Rows)
        arrays, failed = dict(rows.arrays), dict[int, dict[str, InputError]]()
        for name, column in columns.items():
            if not (port := self._ports[name]).tokenizer:
                arrays[name] = self._files(column, port)
            elif not self._decoder.defers:
                arrays[name], errors = self._decoder.tokenise(column, port)
                failed |= {at: {name: it} for at, it in errors.items()}
        whole = Rows(arrays, rows.count, rows.shared)
        if any(not self._ports[name].tokenizer for name in columns):
            return [Record(origin.after(at), failed.get(at, it)) for at, it in enumerate(whole)]
        return [Record(origin.after(at), part or failed[at]) for at, part in whole.around(failed)]

    def _files(self, column: list[Any], port: Port) -> list[Any]:
        values, images, may_be_sound = list(column), [], is_for_sound(port)
        for at, file in enumerate(column):
            if type(file) is not Encoded:
                continue
            if may_be_sound and is_sound(file, port):
                values[at], self._rates[port.name] = load_sound(file, port, self._rates.get(port.name))
            elif self._decoder.defers:
                values[at] = file.alone()
            else:
                images.append(at)
        for at, image in zip(images, self._decoder.load([column[at] for at in images], port), strict=True):
            values[at] = image
        return values

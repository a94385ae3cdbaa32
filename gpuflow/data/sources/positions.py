"""Gives items their places in their files, for the inputs that have a ``position``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpuflow.data.record import Record, Rows
from gpuflow.data.sources.protocol import Records
from gpuflow.data.values import Sample
from gpuflow.ports import Port


def positions_of(ports: Mapping[str, Port]) -> dict[str, Port]:
    """By input. Only a piece's own source knows where it starts in a file."""
    return {name: it.position for name, it in ports.items() if it.position and not it.window}


def with_positions(records: Records, positions: Sequence[Port]) -> Records:
    with contextlib.closing(records):
        for origin, values in records:
            first = next(it for it in (origin.frame, origin.page, origin.row, origin.item) if it is not None)
            if isinstance(values, Rows):
                places = np.arange(first, first + values.count, dtype=np.int64)
                own = {it.name: places.reshape(-1, *it.shape) for it in positions}
                yield Record(
                    origin, Rows({**values.arrays, **own}, values.count, values.shared, values.origins)
                )
            else:
                yield Record(origin, values | {it.name: _at(first, it) for it in positions})


def numbered(items: Iterator[Any], ports: Mapping[str, Port]) -> Iterator[Any]:
    """The items of a program's stream, unless they say where they are."""
    if not (positions := positions_of(ports).values()):
        return items
    return (
        {**{it.name: _at(number, it) for it in positions}, **item} if isinstance(item, Mapping) else item
        for number, item in enumerate(items)
    )


def _at(place: int, port: Port) -> Sample:
    return Sample(np.full(port.shape, place, np.int64))

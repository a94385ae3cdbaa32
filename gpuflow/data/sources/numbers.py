"""Gives items the numbers from which their random draws follow."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from gpuflow.data.record import Origin, Record, Rows, count_of
from gpuflow.data.values import Sample
from gpuflow.ports import ITEM


def has_data(names: Collection[str]) -> bool:
    """Of an item with these values."""
    return len(names) > (ITEM in names)


def with_numbers(values: Any, first: int) -> Any:
    """An item or a block of them, counted from ``first``, unless it has its numbers."""
    if isinstance(values, Rows):
        numbers = np.arange(first, first + values.count, dtype=np.int64)
        return Rows({ITEM: numbers, **values.arrays}, values.count, values.shared, values.origins)
    if not isinstance(values, Mapping) or ITEM in values:
        return values
    return {**values, ITEM: Sample(np.array(first, np.int64))}


def by_origin(record: Record) -> Record:
    return Record(record.origin, with_numbers(record.values, _number_of(record.origin)))


def _number_of(origin: Origin) -> int:
    """That of a piece does not depend on which other files are read."""
    return origin.piece.file * 2**32 + origin.piece.number if origin.piece else origin.item


class Numbering:
    """In the order in which items are given, on any thread."""

    def __init__(self) -> None:
        self._next, self._lock = 0, threading.RLock()

    def one(self, values: Any) -> Any:
        with self._lock:
            first, self._next = self._next, self._next + count_of(values)
            return with_numbers(values, first)

    def each(self, items: Iterable[Any]) -> Iterator[Any]:
        return map(self.one, items)

    def restart(self) -> None:
        self._next = 0

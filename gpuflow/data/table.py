"""Inputs that are all rows of arrays, just as their ports hold them, and so can be taken several at once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from gpuflow.data.values import Item
from gpuflow.tensor import Array


class Table(Iterator[Item]):
    """Each of ``chunks`` has the same number of consecutive rows for every input."""

    def __init__(self, chunks: Iterator[Mapping[str, Array]]) -> None:
        self._chunks = chunks
        self._chunk: Mapping[str, Array] = {}
        self._row = self._rows = 0

    def __next__(self) -> Item:
        if self._row == self._rows:
            self._chunk = next(self._chunks)
            self._row, self._rows = 0, min(map(len, self._chunk.values()))
        self._row += 1
        return {name: rows[self._row - 1, ...] for name, rows in self._chunk.items()}

    def block(self, count: int) -> dict[str, Array] | None:
        """The next ``count`` items as one array for each input, if they have been read together."""
        if self._row + count > self._rows:
            return None
        self._row += count
        return {name: rows[self._row - count : self._row] for name, rows in self._chunk.items()}

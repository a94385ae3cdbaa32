"""Gives each result the origin of its item. Both may come in blocks, of other sizes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from gpuflow.data.record import Origin, Record, Rows
from gpuflow.data.sources.numbers import by_origin
from gpuflow.runtime.results import Piece


class Pairing:
    """One thread may take the items while another takes the results."""

    def __init__(self, numbers_items: bool) -> None:
        self._numbers_items = numbers_items
        #: Of the items that have no result yet, each with the number of items that it stands for.
        self._origins: deque[tuple[Origin, int]] = deque()

    def items(self, records: Iterable[Record]) -> Iterator[Any]:
        for origin, values in map(by_origin, records) if self._numbers_items else records:
            self._origins.append((origin, 1 if isinstance(values, dict) else values.count))
            yield values

    def results(self, pieces: Iterable[Piece]) -> Iterator[tuple[Origin, Piece]]:
        """A block stays one if its items are consecutive."""
        origins = self._origins
        for piece in pieces:
            # A table's block has its own kept columns, so results are cut where it ends.
            while isinstance(piece, Rows) and not origins[0][0].is_bare and 1 < origins[0][1] < piece.count:
                length = origins[0][1]
                yield self._take(length), piece.part(0, length)
                piece = piece.part(length, piece.count)
            if not isinstance(piece, Rows):
                yield self._take(1), piece
            elif origins[0][1] >= piece.count > 1 or (
                origins[0][0].is_bare and self._are_consecutive(piece.count)
            ):
                yield self._take(piece.count), piece
            elif (own := [self._take(1) for _ in range(piece.count)])[-1].item - own[0].item < piece.count:
                yield own[0], Rows(piece.arrays, piece.count, origins=own)
            else:
                yield from zip(own, piece, strict=True)

    @property
    def awaited(self) -> Origin | None:
        """That of the next result."""
        return self._origins[0][0] if self._origins else None

    def _are_consecutive(self, count: int) -> bool:
        """Joins the first origins, as far as they follow each other."""
        origins = self._origins
        while origins[0][1] < count:
            (first, length), (second, more) = origins[0], origins[1]
            if second.item != first.item + length or not second.is_bare:
                return False
            origins.popleft()
            origins[0] = first, length + more
        return True

    def _take(self, count: int) -> Origin:
        origin, length = self._origins.popleft()
        if length > count:
            self._origins.appendleft((origin.after(count), length - count))
        return origin

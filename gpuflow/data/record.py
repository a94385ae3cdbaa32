"""What sources give and sinks take: an item or a result with its origin, alone or as a block of rows."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuflow.data.ragged import Ragged
from gpuflow.data.values import FileSlice
from gpuflow.tensor import Array, Shape

#: The data for one run of a pipeline (under ``batch``, for one sample), by input name.
Item: TypeAlias = Mapping[str, Any]


_SAMPLED = 8
ORIGIN_KEYS = frozenset({"item", "source", "frame", "time"})


class Kept(NamedTuple):
    """The columns of a table that go to the results, and an item's row in them."""

    #: Each is a list of Python's values, or an Arrow array.
    columns: Mapping[str, Any]
    row: int

    @property
    def row_bytes(self) -> int:
        """About what the cells of a row take."""
        sizes = (
            sum(map(sys.getsizeof, it[:_SAMPLED])) // len(it[:_SAMPLED])
            if type(it) is list
            else it.nbytes // len(it)
            for it in self.columns.values()
        )
        return int(sum(sizes))


class PiecePlace(NamedTuple):
    """Where in its file a piece of a window lies."""

    #: The file's number.
    file: int
    #: That of each input's file. Of a sound, it is as long as has been read, which covers this piece.
    shapes: Mapping[str, Shape]
    #: Among the pieces, and in the first input's elements; along each axis that is cut.
    place: Shape = ()
    start: Shape = ()
    rate: int | None = None
    #: On stdin, none is known to be.
    is_last: bool = False
    #: How many pieces of the file come before it.
    number: int = 0


class Origin(NamedTuple):
    """Where an item comes from."""

    item: int
    source: str | None = None
    #: Of video: the frame's number and time in its clip, its time among all the clips, and how long it lasts.
    frame: int | None = None
    time: float = 0.0
    clock: float = 0.0
    duration: float = 0.0
    #: The width of its pixels over their height.
    aspect: float = 1.0
    #: Of a stack: the page's number in its file.
    page: int | None = None
    #: Of one table among several: the row's number in its file.
    row: int | None = None
    kept: Kept | None = None
    piece: PiecePlace | None = None

    @property
    def is_first(self) -> bool:
        """Of the several items of a file."""
        return not any(self.piece.place) if self.piece else 0 in (self.frame, self.page, self.row)

    @property
    def is_bare(self) -> bool:
        """It tells nothing but the item's number."""
        return self.source is None and self.kept is None and self.piece is None

    def after(self, count: int) -> Origin:
        """That of a later row of the same block."""
        if not count:
            return self
        if self.row is None and self.kept is None:
            return Origin(self.item + count)
        row = None if self.row is None else self.row + count
        kept = self.kept and Kept(self.kept.columns, self.kept.row + count)
        return Origin(self.item + count, self.source, row=row, kept=kept)

    def as_json(self) -> dict[str, Any]:
        found: dict[str, Any] = {"item": self.item}
        if self.source is not None:
            found["source"] = self.source
        if self.frame is not None:
            found |= {"frame": self.frame, "time": round(self.time, 6)}
        if self.page is not None:
            found["frame"] = self.page
        if self.row is not None:
            found["row"] = self.row
        if piece := self.piece:
            found["start"] = list(piece.start) if len(piece.start) > 1 else piece.start[0]
            found |= {"time": round(piece.start[0] / piece.rate, 6)} if piece.rate else {}
        return found


class Rows:
    """Consecutive items or results, as one array for each name. Each row is just what its port holds.

    An input's array may be a `FileSlice`, a `Ragged`, or a list of values, or of what is still to be decoded.
    ``shared`` has the values that are the same in every row.
    ``origins`` are given where the rows differ in more than their numbers.
    """

    __slots__ = ("arrays", "count", "origins", "shared")

    def __init__(
        self,
        arrays: Mapping[str, Any],
        count: int,
        shared: Item | None = None,
        origins: Sequence[Origin] = (),
    ) -> None:
        self.arrays, self.count, self.shared, self.origins = arrays, count, shared or {}, origins

    def part(self, start: int, stop: int) -> Rows:
        arrays = {name: array[start:stop] for name, array in self.arrays.items()}
        return Rows(arrays, stop - start, self.shared, self.origins[start:stop])

    def around(self, places: Collection[int]) -> Iterator[tuple[int, Rows | None]]:
        """In order, and each with its first row: None for each of those places, and the parts between."""
        start = 0
        for place in [*sorted(places), self.count]:
            if place > start:
                yield start, self.part(start, place)
            if place < self.count:
                yield place, None
            start = place + 1

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.arrays:
            return (dict(self.shared) for _ in range(self.count))
        if len(self.arrays) == 1 and not self.shared:
            ((name, array),) = self.arrays.items()
            return ({name: row} for row in rows_of(array))
        rows = zip(*map(rows_of, self.arrays.values()), strict=True)
        return (dict(zip(self.arrays, row, strict=True), **self.shared) for row in rows)


def rows_of(array: Array | FileSlice | Ragged | list[Any]) -> Iterator[Any]:
    """Views of them. Plain iteration would give scalars for an array with one axis."""
    if isinstance(array, FileSlice):
        return map(array.row, range(array.shape[0]))
    if isinstance(array, Ragged | list):
        return iter(array)
    return iter(array) if array.ndim > 1 else (array[row, ...] for row in range(len(array)))


def count_of(piece: object) -> int:
    """How many items a value of a record, or a result, stands for."""
    return piece.count if isinstance(piece, Rows) else 1


def singly(pieces: Iterable[Any]) -> Iterator[Any]:
    """With each block taken apart."""
    for piece in pieces:
        if isinstance(piece, Rows):
            yield from piece
        else:
            yield piece


class Cutter:
    """Takes any number of items from a series of single ones and blocks."""

    def __init__(self, pieces: Iterable[Any]) -> None:
        self._pieces = iter(pieces)
        self._rest: Rows | None = None

    def take(self, count: int) -> list[Any]:
        """Fewer only at the end."""
        taken: list[Any] = []
        while count and (piece := self._rest or next(self._pieces, None)) is not None:
            self._rest = None
            if isinstance(piece, Rows) and piece.count > count:
                piece, self._rest = piece.part(0, count), piece.part(count, piece.count)
            taken.append(piece)
            count -= count_of(piece)
        return taken


class Record(NamedTuple):
    #: Of a block, that of its first row.
    origin: Origin
    #: By name. In an item, an error stands for a value that cannot be read.
    values: dict[str, Any] | Rows

    @property
    def span(self) -> range:
        return range(self.origin.item, self.origin.item + count_of(self.values))

    def origins(self) -> Iterable[Origin]:
        if isinstance(self.values, Rows):
            if self.origin.is_bare and not self.values.origins:
                return map(Origin, self.span)
            return self.values.origins or map(self.origin.after, range(self.values.count))
        return (self.origin,)

    def rows(self) -> Iterator[tuple[Origin, dict[str, Any]]]:
        return zip(
            self.origins(), self.values if isinstance(self.values, Rows) else [self.values], strict=True
        )


def merged_spans(spans: Iterable[range]) -> list[range]:
    merged: list[range] = []
    for span in spans:
        if merged and merged[-1].stop == span.start:
            span = range(merged.pop().start, span.stop)
        merged.append(span)
    return merged


def spans_of(indexes: Array) -> list[range]:
    """The runs of consecutive numbers among rising ones."""
    breaks = np.flatnonzero(np.diff(indexes, prepend=-2, append=-2) != 1)
    return list(map(range, indexes[breaks[:-1]].tolist(), (indexes[breaks[1:] - 1] + 1).tolist()))

"""An index that finds the regions which share bytes with a given one, without looking at the rest."""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import Generic, TypeVar

from gpuflow.tensor import Buffer, Region

T = TypeVar("T")


def _row_bytes(region: Region, period: int) -> int:
    """The span of a region once all whole multiples of ``period`` are taken out of its addresses."""
    axes = zip(region.shape, region.strides, strict=True)
    reach = sum((length - 1) * stride for length, stride in axes if not period or stride % period)
    return reach + region.dtype.itemsize


def _period(region: Region) -> int:
    if region.contiguous:
        return 0
    return next(stride for length, stride in zip(region.shape, region.strides, strict=True) if length > 1)


class _Shelf:
    """Regions of like width, sorted by where they start: in the buffer, or in a row of ``period`` bytes.

    Columns of a matrix all span the same addresses, but differ in their place within a row.
    """

    def __init__(self, period: int, width: int) -> None:
        self.period = period
        self.width = width
        self.regions: list[Region] = []
        self.starts: list[int] = []

    def start(self, region: Region) -> int:
        return region.offset % self.period if self.period else region.offset

    def near(self, region: Region) -> list[Region]:
        low = self.start(region) - self.width + 1
        high = self.start(region) + _row_bytes(region, self.period)
        if not self.period:
            return self.between(low, high)
        if high - low >= self.period:
            return self.regions
        wrapped = (
            self.between(low + self.period, self.period) if low < 0 else self.between(0, high - self.period)
        )
        return self.between(low, high) + wrapped

    def between(self, low: int, high: int) -> list[Region]:
        return self.regions[bisect.bisect_left(self.starts, low) : bisect.bisect_left(self.starts, high)]

    def add(self, region: Region) -> None:
        position = bisect.bisect_right(self.starts, start := self.start(region))
        self.starts.insert(position, start)
        self.regions.insert(position, region)

    def remove(self, region: Region) -> None:
        position = self.regions.index(region, bisect.bisect_left(self.starts, self.start(region)))
        del self.starts[position], self.regions[position]


class RegionIndex(Generic[T]):
    """Maps regions that are not empty to values."""

    def __init__(self) -> None:
        self._values: dict[Region, T] = {}
        self._shelves: dict[Buffer, dict[tuple[int, int], _Shelf]] = {}

    def get(self, region: Region) -> T | None:
        return self._values.get(region)

    def put(self, region: Region, value: T) -> None:
        if region not in self._values:
            self._shelf(region).add(region)
        self._values[region] = value

    def remove(self, region: Region) -> None:
        del self._values[region]
        self._shelf(region).remove(region)

    def overlapping(self, region: Region) -> Iterator[tuple[Region, T]]:
        for shelf in self._shelves.get(region.buffer, {}).values():
            for other in shelf.near(region):
                if other is region or other.overlaps(region):
                    yield other, self._values[other]

    def _shelf(self, region: Region) -> _Shelf:
        period = _period(region)
        key = period, 1 << (_row_bytes(region, period) - 1).bit_length()
        shelves = self._shelves.setdefault(region.buffer, {})
        if key not in shelves:
            shelves[key] = _Shelf(*key)
        return shelves[key]

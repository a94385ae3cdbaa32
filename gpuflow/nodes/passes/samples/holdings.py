"""Which sample's data each byte of a buffer holds."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuflow import ops
from gpuflow.tensor import Array, Region, Shape

#: In an array of owners, beside the numbers of samples: no sample's data, and that of several.
NOBODY, SEVERAL = -1, -2
#: For each of some points, the sample that its value comes from. None if that is nobody at all of them.
Owners: TypeAlias = Array | None
#: With more parts than this, a buffer whose parts all lie alike counts as one.
_MOST_PARTS = 16


class Layout(NamedTuple):
    """The byte at ``offset`` belongs to sample ``(first + step * (offset // stride)) % batch``."""

    stride: int
    step: int = 1
    first: int = 0

    @property
    def is_plain(self) -> bool:
        return (self.step, self.first) == (1, 0)

    def owners(self, offsets: Array, batch: int) -> Array:
        return np.asarray((self.first + self.step * (offsets // self.stride)) % batch)


@dataclass(frozen=True)
class Holding:
    """With no layout, and not ``mixed``, it is no sample's data."""

    layout: Layout | None = None
    mixed: bool = False
    #: It comes by way of a step across the batch that is taken on trust, or that is allowed.
    crossed: bool = False
    #: The op that mixed the samples, or moved them to other rows.
    cause: ops.BaseOp | None = field(default=None, compare=False)

    @property
    def is_plain(self) -> bool:
        return not self.mixed and (self.layout is None or self.layout.is_plain)

    def owners(self, offsets: Array, batch: int) -> Owners:
        if self.mixed:
            return np.full(offsets.shape, SEVERAL)
        return self.layout and self.layout.owners(offsets, batch)


class Part(NamedTuple):
    region: Region
    holding: Holding
    #: Every byte of the region was written, so that nothing older shows through.
    exact: bool


#: What has been written to a buffer, the oldest first.
Parts: TypeAlias = tuple[Part, ...]


def join(first: Owners, second: Owners) -> Owners:
    """Of a value that is made from both."""
    if first is None or first is second:
        return second
    if second is None:
        return first
    agreed = (first == second) | (first == NOBODY) | (second == NOBODY)
    return np.where(agreed, np.where(first == NOBODY, second, first), SEVERAL)


def written(parts: Parts, new: Part) -> Parts:
    kept = [it for it in parts if not (it.region.size and new.exact and new.region.covers(it.region))]
    if len(kept) >= _MOST_PARTS and all(it.holding == new.holding for it in kept):
        return (Part(new.region.buffer.storage(), new.holding, False),)
    return (*kept, new) if new not in kept[-1:] else tuple(kept)


def owners_at(parts: Sequence[Part], offsets: Array, batch: int, every_point: bool) -> Owners:
    """Unless the offsets are ``every_point`` that is read, a part that they miss counts for all of them."""
    owners: Owners = None
    for region, holding, exact in parts:
        own, inside = holding.owners(offsets, batch), _inside(region, offsets)
        if not (every_point or inside.any()):
            owners = join(owners, own)
        elif inside.all():
            owners = own if exact else join(owners, own)
        elif (new := own if exact else join(owners, own)) is not None or owners is not None:
            owners = np.where(inside, NOBODY if new is None else new, NOBODY if owners is None else owners)
    return owners


def fit(owners: Owners, offsets: Array, shape: Shape, itemsize: int, batch: int) -> Holding:
    """The holding that gives these owners at these offsets of a dense array of that shape."""
    if owners is None:
        return Holding()
    owners, offsets = (it.ravel() for it in np.broadcast_arrays(owners, offsets))
    if (owners == SEVERAL).any():
        return Holding(mixed=True)
    offsets, owners = offsets[owners != NOBODY], owners[owners != NOBODY]
    if not owners.size:
        return Holding()
    for layout in _layouts(int(owners[0]), int(offsets[0]), shape, itemsize, batch):
        if np.array_equal(layout.owners(offsets, batch), owners):
            return Holding(layout)
    return Holding(mixed=True)


def blamed(holding: Holding, cause: ops.BaseOp | None, crossed: bool) -> Holding:
    return replace(holding, crossed=crossed, cause=None if holding.is_plain else cause)


def _layouts(owner: int, offset: int, shape: Shape, itemsize: int, batch: int) -> Iterator[Layout]:
    """Those that are right for one point, the likeliest first."""
    own = [math.prod(shape[axis + 1 :]) * itemsize for axis, length in enumerate(shape) if length == batch]
    yield from (Layout(stride) for stride in own if offset // stride % batch == owner)
    yield Layout(1, 0, owner)
    for step in (1, -1):
        for stride in (itemsize * it for it in _divisors(shape)):
            yield Layout(stride, step, (owner - step * (offset // stride)) % batch)


@functools.lru_cache(maxsize=256)
def _divisors(shape: Shape) -> list[int]:
    """Of the number of elements, the largest first."""
    found = {1}
    for length in shape:
        small = [it for it in range(1, math.isqrt(length) + 1) if not length % it]
        found = {old * new for old in found for it in small for new in (it, length // it)}
    return sorted(found, reverse=True)


def _inside(region: Region, offsets: Array) -> Array:
    rest = offsets - region.offset
    inside: Array = (rest >= 0) & (offsets < region.end)
    if region.contiguous:
        return inside
    for stride, length in sorted(zip(region.strides, region.shape, strict=True), reverse=True):
        if length > 1:
            place, rest = np.divmod(rest, stride)
            inside &= place < length
    return np.asarray(inside & (rest < region.dtype.itemsize))

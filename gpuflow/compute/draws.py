"""Which random bits a statement gets: a function of the seed, the statement, the item and the pass.

The generator is Philox 4x32-10. Its key is a hash of the seeds and the statement, plus the pass's number.
Its counter holds the item's number and the place in the array, which under ``batch`` is that in the sample.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gpuflow.compute import expr, indexes
from gpuflow.compute.dtypes import INT64, UINT64
from gpuflow.compute.expr import Expr
from gpuflow.compute.values import as_value, stored
from gpuflow.errors import Location, SpecError
from gpuflow.ports import ITEM
from gpuflow.tensor import Array, Buffer, Region, Shape

_SETUP = 2**64 - 1


@dataclass
class Passes:
    """Of a ``repeat``. The loop counts them only if a statement has drawn numbers inside it."""

    most: int
    counter: Region
    is_read: bool = False


class Draws:
    def __init__(self) -> None:
        #: That of the pipeline, and those of the used pipelines around the statement.
        self.seeds: tuple[int, ...] = ()
        self.loops: tuple[Passes, ...] = ()
        self.in_setup = self.batched = False
        #: The input with each item's number, once it is needed.
        self.items: Buffer | None = None
        self._shapes: dict[Shape, Location] = {}

    @contextlib.contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        outer, self.seeds = self.seeds, (*self.seeds, seed)
        try:
            yield
        finally:
            self.seeds = outer

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """A used pipeline's ``setup`` runs outside its caller's loops."""
        outer, self.loops, self.in_setup = (self.loops, self.in_setup), (), True
        try:
            yield
        finally:
            self.loops, self.in_setup = outer

    @contextlib.contextmanager
    def inside(self, loop: Passes) -> Iterator[None]:
        outer, self.loops = self.loops, (*self.loops, loop)
        try:
            yield
        finally:
            self.loops = outer

    def blocks(self, site: object, shape: Shape, each: int, location: Location) -> tuple[Expr, Expr]:
        """For an element of that shape: its block of bits, and its place among the ``each`` that share it."""
        digest = hashlib.blake2b(repr((self.seeds, site)).encode(), digest_size=8).digest()
        number = as_value(0, UINT64)
        for loop in self.loops:
            loop.is_read = True
            number = number * loop.most + as_value(stored(loop.counter), UINT64)
        key = number + as_value(int.from_bytes(digest, "little"), UINT64)
        position, item = indexes.axes(shape), expr.constant(_SETUP, UINT64)
        if not self.in_setup:
            self._shapes.setdefault(shape, location)
            lead = shape[: self.batched]
            if self.batched and not shape:
                self.require_batch(None)
            if not self.items:
                first = functools.partial(_first_numbers, lead)
                self.items = Buffer(ITEM, lead, INT64, lead, role="input", init=first)
            rows = (indexes.clamp(at, it) for at, it in zip(position, self.items.shape, strict=False))
            item = expr.cast(expr.load(self.items.region(), rows), UINT64)
            position, shape = position[len(lead) :], shape[len(lead) :]
        block, lane = indexes.divide(indexes.flatten(position, shape), each)
        return expr.call("random::philox", expr.BLOCK, expr.cast(block, UINT64), item, key.element), lane

    def require_batch(self, rows: int | None) -> None:
        for shape, location in self._shapes.items():
            if shape[:1] != (rows,) and (rows or not shape):
                raise SpecError(
                    f"under 'batch', each sample draws its own numbers, so their shape must start with the "
                    f"batch's size{f', {rows}' * bool(rows)}; this is {list(shape)}. "
                    "Draw what all samples share in 'setup'",
                    location,
                )


def _first_numbers(shape: Shape) -> Array:
    return np.arange(shape[0], dtype=INT64) if shape else np.zeros((), INT64)

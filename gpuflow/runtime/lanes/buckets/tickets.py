"""The samples of one flight on their way through several buckets, and their results in order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpuflow.data.record import Rows, count_of, singly
from gpuflow.runtime.inputs import Prepared
from gpuflow.runtime.results import Piece
from gpuflow.tensor import Array


class Ticket:
    """Once it has been put, only the router changes it, but for ``is_awaited``."""

    def __init__(self, inputs: list[Prepared | Rows], count: int) -> None:
        self.inputs, self.count = inputs, count
        #: Its place among all tickets.
        self.number = 0
        self.is_awaited = False
        #: Set when every sample has its outcome.
        self.pieces: list[Piece] | None = None
        self._left = count
        self._arrays: dict[str, Array] = {}
        self._singles: dict[int, Any] = {}

    def settle(self, places: Array, pieces: Sequence[Piece], can_stack: bool) -> None:
        """``pieces`` are the outcomes of the samples at those places."""
        if len(places) == self.count:
            self.pieces = [
                next(iter(it)) if count_of(it) == 1 and isinstance(it, Rows) else it for it in pieces
            ]
            return
        done = 0
        for piece in pieces:
            own, done = places[done : done + count_of(piece)], done + count_of(piece)
            if not can_stack or isinstance(piece, Exception):
                self._singles.update(zip(own.tolist(), singly([piece]), strict=True))
                continue
            is_block = isinstance(piece, Rows)
            for name, array in (piece.arrays if isinstance(piece, Rows) else piece).items():
                if name not in self._arrays:
                    self._arrays[name] = np.empty((self.count, *array.shape[is_block:]), array.dtype)
                self._arrays[name][own] = array
        self._left -= len(places)
        if not self._left:
            self.pieces = self._in_order()

    def _in_order(self) -> list[Piece]:
        return [
            self._singles[at] if part is None else part if part.count > 1 else next(iter(part))
            for at, part in Rows(self._arrays, self.count).around(self._singles)
        ]

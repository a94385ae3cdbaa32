"""What a window takes from a whole array: its pieces, with their margins and what lies outside."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpuflow.data.boxes import Box
from gpuflow.data.values import Overfilled, Sample
from gpuflow.errors import InputError
from gpuflow.ports import Port, Window, subject
from gpuflow.tensor import Array, Shape


class Run:
    """Pieces that follow each other along the last axis that is cut, and are read together.

    ``first`` is the place of the first in the grid of pieces. ``shape`` is the whole's, or as much as is
    known of it, which reaches at least as far as these pieces do.
    """

    def __init__(self, port: Port, shape: Shape, first: Shape, count: int) -> None:
        assert port.window
        self._port, self._window, self._shape, self._first, self._count = (
            port,
            port.window,
            shape,
            first,
            count,
        )
        counts = (*[1] * (len(first) - 1), count)
        axes = zip(first, counts, self._window.steps, self._window.margins, strict=True)
        self._wanted = [range(at * step - margin, (at + n) * step + margin) for at, n, step, margin in axes]
        inside = (_needed(it, length, self._window) for it, length in zip(self._wanted, shape, strict=False))
        #: What is to be read.
        self.box: Box = (*inside, *map(range, shape[len(first) :]))

    def pieces(self, read: Array) -> Iterator[Sample]:
        """They are views of one array."""
        port, window, axis = self._port, self._window, len(self._first) - 1
        pairs = list(zip(self._wanted, self.box, strict=False))
        widths = [(max(has.start - wants.start, 0), max(wants.stop - has.stop, 0)) for wants, has in pairs]
        if np.any(widths):
            mode = "constant" if window.edge == "zeros" else window.edge
            read = np.pad(read, widths + [(0, 0)] * (read.ndim - len(widths)), mode)
        spare = (max(wants.start - has.start, 0) for wants, has in pairs)
        filled = read[tuple(slice(at, at + len(it)) for at, it in zip(spare, self._wanted, strict=True))]
        for number in range(self._count):
            start = number * window.steps[axis]
            piece = filled[(slice(None),) * axis + (slice(start, start + port.shape[axis]),)]
            length = self._shape[0] - self._wanted[0].start - start * (not axis)
            yield Overfilled.of(piece, length) if port.counted and length < len(piece) else Sample(piece)


def _needed(wanted: range, length: int, window: Window) -> range:
    """A reflection may reach further in than the piece itself does."""
    start, stop = wanted.start, wanted.stop
    if window.edge == "reflect":
        start, stop = min(start, 2 * length - 1 - stop), max(stop, 1 - start)
    return range(max(start, 0), min(stop, length))


def grid_of(shape: Shape, window: Window) -> Shape:
    """How many pieces there are along each axis that is cut."""
    return tuple(-(-length // step) for length, step in zip(shape, window.steps, strict=False))


def require_some(shape: Shape, port: Port) -> None:
    if 0 in shape:
        raise InputError(f"{subject(port)} is empty, so it has no pieces")


def only_piece(whole: Array, port: Port) -> Sample:
    """Of what is no longer than one step of a window over the first axis."""
    require_some(whole.shape, port)
    run = Run(port, whole.shape, (0,), 1)
    return next(run.pieces(whole))

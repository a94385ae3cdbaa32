"""The results of a file's pieces, put together on the disk. Ordinary sinks then take them as one result."""

from __future__ import annotations

import contextlib
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from gpuflow.data.atomic import PendingFile, writing
from gpuflow.data.boxes import Box, write_box
from gpuflow.data.formats.base import Contents
from gpuflow.data.record import Origin, PiecePlace, Record
from gpuflow.data.sinks.protocol import Destination
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.values import bytes_of
from gpuflow.ports import Port
from gpuflow.tensor import Array, Shape

#: Pieces that lie side by side gather up to this size, as parts of rows take three times as long to write.
_STRIP_BYTES = 256 << 20
#: With each further so many bytes, the system is told to start putting them on the disk.
_BACKLOG_BYTES = 64 << 20


def placed(piece: PiecePlace, port: Port) -> tuple[Shape, Box]:
    """The shape of the joined result, as far as it is known, and the part that this piece is of it."""
    assert port.join
    axes = list(zip(piece.shapes[port.join.input], port.join.steps, port.shape, piece.place, strict=False))
    shape = (*(-(-length * own // step) for length, step, own, _ in axes), *port.shape[len(axes) :])
    starts = (*(at * own for _, _, own, at in axes), *[0] * (len(shape) - len(axes)))
    return shape, tuple(
        range(at, min(at + own, end)) for at, own, end in zip(starts, port.shape, shape, strict=True)
    )


def trimmed(result: Array, box: Box) -> Array:
    return result[tuple(slice(len(it)) for it in box)]


class Joined:
    """One result, in an unnamed file beside its destination. If the format allows, that becomes its file."""

    def __init__(self, place: Destination, syncing: ThreadPoolExecutor) -> None:
        self._place, self._syncing = place, syncing
        self._header = place.format.header if place.sink.takes_joined else None
        folder = {"folder": place.path, "file": place.path.parent}.get(place.kind) or Path(
            tempfile.gettempdir()
        )
        self.pending = PendingFile(folder / "joined")
        self.shape: Shape = ()
        self._start = self._synced = 0
        #: The pieces that are not yet written, and their part of the result.
        self._strip: Array | None = None
        self._box: Box = ()

    @property
    def is_whole_file(self) -> bool:
        return bool(self._header)

    def add(self, piece: PiecePlace, result: Array) -> None:
        port, axis = self._place.port, len(piece.place) - 1
        self.shape, box = placed(piece, port)
        if not any(piece.place) and self._header:
            self._start = len(self._header(self.shape, port.dtype))
        if not axis:
            self._write(box, trimmed(result, box))
            return
        if self._strip is None:
            across = min(max(_STRIP_BYTES // port.nbytes, 1) * port.shape[axis], self.shape[axis])
            self._strip = np.empty((*port.shape[:axis], across, *port.shape[axis + 1 :]), port.dtype)
        start = (self._box or box)[axis].start
        self._box = (*box[:axis], range(start, box[axis].stop), *box[axis + 1 :])
        trimmed(self._strip, self._box)[(slice(None),) * axis + (slice(box[axis].start - start, None),)] = (
            trimmed(result, box)
        )
        if len(self._box[axis]) == self._strip.shape[axis] or box[axis].stop == self.shape[axis]:
            self._write(self._box, trimmed(self._strip, self._box))
            self._box = ()

    def finish(self) -> None:
        self._strip = None
        if self._header:
            self.pending.file.write(self._header(self.shape, self._place.port.dtype))

    def contents(self) -> Contents:
        return Contents.in_file(self.pending.file, self._start, self.shape, self._place.port)

    def load(self) -> Array:
        array = np.empty(self.shape, self._place.port.dtype)
        self.pending.file.seek(self._start)
        self.pending.file.readinto(bytes_of(array))
        return array

    def _write(self, box: Box, array: Array) -> None:
        write_box(self.pending.file, self._start, self.shape, box, array)
        if all(it.stop == end for it, end in zip(box[1:], self.shape[1:], strict=True)) and self._header:
            done = box[0].stop * math.prod(self.shape[1:]) * array.itemsize
            if done - self._synced >= _BACKLOG_BYTES:
                own = os.dup(self.pending.file.fileno())
                self._syncing.submit(_start_syncing, own, self._synced, done - self._synced)
                self._synced = done


def _start_syncing(descriptor: int, start: int, nbytes: int) -> None:
    try:
        os.posix_fadvise(descriptor, start, nbytes, os.POSIX_FADV_DONTNEED)
    finally:
        os.close(descriptor)


class Joiner:
    """It is given the pieces in order. A file of which any is left out has no result."""

    def __init__(self, places: Sequence[Destination], wholes: Inputs, cleanup: contextlib.ExitStack) -> None:
        self._places, self._wholes, self._cleanup = places, wholes, cleanup
        self._syncing = cleanup.enter_context(ThreadPoolExecutor(1, "gpuflow-sync"))
        self._file = -1
        self._parts: dict[str, Joined] = {}
        #: A sink that has taken a result may need it until the run ends.
        self._is_kept = [it.port.name for it in places if it.kind == "file" and it.sink.takes_joined]
        cleanup.callback(self._drop)

    def results(self, pieces: Iterable[Record | Origin]) -> Iterator[Record | Origin]:
        """Of the files that these complete; or only the origin, for a file of which a piece was skipped.

        An origin alone stands for a piece that was skipped. Each result holds until the next is asked for.
        """
        for entry in pieces:
            for origin, values in entry.rows() if isinstance(entry, Record) else [(entry, None)]:
                piece = origin.piece
                assert piece
                if origin.is_first:
                    self._drop()
                    self._file = piece.file
                if piece.file != self._file:
                    continue
                if values is None:
                    self._drop()
                    yield self._wholes.origin(piece.file)
                    continue
                for place in self._places:
                    with writing(place.text):
                        if (name := place.port.name) not in self._parts:
                            self._parts[name] = Joined(place, self._syncing)
                        self._parts[name].add(piece, values[name])
                if piece.is_last:
                    yield from self.rest()

    def rest(self) -> Iterator[Record]:
        """Once all the pieces of the file in hand have come."""
        if not self._parts:
            return
        values: dict[str, Joined | Array] = {}
        for place in self._places:
            with writing(place.text):
                (joined := self._parts[place.port.name]).finish()
                values[place.port.name] = joined if place.sink.takes_joined else joined.load()
        for name in self._is_kept:
            self._cleanup.callback(self._parts.pop(name).pending.close)
        yield Record(self._wholes.origin(self._file), values)
        self._drop()

    def _drop(self) -> None:
        self._file = -1
        while self._parts:
            self._parts.popitem()[1].pending.close()

"""The files of an input with a window: open, and not yet read."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.data import media, registry
from gpuflow.data.background import Prefetched
from gpuflow.data.boxes import Box, BoxReader
from gpuflow.data.convert import check_numeric, convert_for_port
from gpuflow.data.decoding import Decoder, File, ReadAhead, decoding_threads
from gpuflow.data.formats import raw
from gpuflow.data.formats.base import reading
from gpuflow.data.pieces import require_some
from gpuflow.data.sound import samples
from gpuflow.data.sources import stdin
from gpuflow.data.sources.files import FileSource
from gpuflow.data.sources.inputs import Repeated
from gpuflow.data.sources.protocol import Selection, Source
from gpuflow.data.sources.sounds import Rate, first_rate, require_rate
from gpuflow.errors import InputError, UsageError
from gpuflow.ports import Port, Window, subject
from gpuflow.tensor import Array, Shape, describe

#: So many files are opened before their turn, and each sound among them is decoded so many bursts ahead.
_FILES_AHEAD, _BURSTS_AHEAD, _BURST_BYTES = 5, 5, 8 << 20
_REACH = 1 << 20


class Whole(ABC):
    """An array of any size, with its port's dtype."""

    #: Its shape is learnt bit by bit, and only the parts near its known end can be had.
    is_sequential = False

    def __init__(self, name: str, port: Port) -> None:
        self.name, self.port, self.rate = name, port, port.sample_rate

    @abstractmethod
    def shape(self, at_least: int) -> Shape:
        """Its first axis may be given as shorter than it is, but then as ``at_least`` so long."""

    @abstractmethod
    def reader(self, box: Box) -> Callable[[], Array]:
        """It can be called later, on any thread."""

    def close(self) -> None:  # noqa: B027
        """Parts that are being read still come."""


class _Addressed(Whole):
    def __init__(self, name: str, port: Port, shape: Shape, read: BoxReader) -> None:
        super().__init__(name, port)
        self._shape, self._read = shape, read

    def shape(self, at_least: int) -> Shape:
        return self._shape

    def reader(self, box: Box) -> Callable[[], Array]:
        return functools.partial(self._converted, box)

    def _converted(self, box: Box) -> Array:
        what = f"{subject(self.port)}, from {[it.start for it in box]} on,"
        with reading(self.name):
            return convert_for_port(self._read(box), self.port, what)


class _Streamed(Whole):
    """Only its end tells its length."""

    is_sequential = True

    def __init__(self, name: str, port: Port, parts: Any) -> None:
        super().__init__(name, port)
        #: Each comes with its rate.
        self._parts: Generator[tuple[int | None, Array], None, None] = parts
        self._held: deque[Array] = deque()
        self._start = self._stop = 0

    def shape(self, at_least: int) -> Shape:
        # The reflection at its end may reach back by as much as a piece.
        while self._held and self._start + len(self._held[0]) < at_least - 2 * self.port.shape[0] - 1:
            self._start += len(self._held.popleft())
        with reading(self.name):
            while self._stop < at_least and (found := next(self._parts, None)):
                rate, part = found
                self.rate = rate or self.rate
                self._held.append(part)
                self._stop += len(part)
        return (self._stop, *self.port.shape[1:])

    def reader(self, box: Box) -> Callable[[], Array]:
        parts = list(filter(len, self._within(box[0])))
        return lambda: np.concatenate(parts) if parts[1:] else parts[0]

    def _within(self, wanted: range) -> Iterator[Array]:
        start = self._start
        for part in self._held:
            if start >= wanted.stop:
                return
            yield part[max(wanted.start - start, 0) : wanted.stop - start]
            start += len(part)

    def close(self) -> None:
        self._parts.close()


def open_whole(path: str, key: str | None, port: Port, first: Rate | None = None) -> Whole:
    """A sound must have the rate of the ``first``."""
    with reading(path):
        registry.require_file(Path(path))
        if (kind := registry.kind_of(path, port)) == "audio":
            return _Streamed(path, port, Prefetched(_sound(path, port, first), _BURSTS_AHEAD))
        if kind == "image":
            from gpuflow.data.images.parts import Pictures

            _require_fit((pictures := Pictures(Path(path), port)).shape, port)
            return _Addressed(path, port, pictures.shape, pictures.read)
        stored = registry.inspect(Path(path), key, port)
        check_numeric(stored.dtype, port.dtype, subject(port))
        _require_fit(stored.shape, port)
        return _Addressed(path, port, stored.shape, stored.boxes())


def is_whole(path: str, key: str, port: Port) -> bool:
    """Whether a result of any extent can be read to its end. It may raise an `InputError` instead."""
    cut = len(port.join.steps) if port.join else 1
    if registry.format_for(registry.suffix_of(path)) in (raw.FORMAT, raw.COMPLEX):
        return os.path.getsize(path) > 0
    window = Window((0,) * cut, port.shape[:cut])
    # Only its end is in question, so nothing is resampled or converted.
    wide = np.dtype(np.complex128 if port.dtype.kind == "c" else np.float64)
    is_array = registry.kind_of(path, port) == "array"
    with contextlib.closing(
        open_whole(path, key, Port(port.name, port.shape, port.dtype if is_array else wide, window=window))
    ) as whole:
        for reach in itertools.count(1, _REACH):
            if (shape := whole.shape(reach))[0] < reach or not whole.is_sequential:
                break
        return whole.is_sequential or whole.reader(tuple(range(it - 1, it) for it in shape))().size == 1


def _sound(path: str, port: Port, first: Rate | None) -> Generator[tuple[int, Array], None, None]:
    """In large arrays, whose memory is quicker to get. At damage, it gives what lies before, and raises."""
    shape = max(_BURST_BYTES * port.shape[0] // port.nbytes, 1), *port.shape[1:]
    burst, used, rate = np.empty(shape, port.dtype), 0, 0
    try:
        with contextlib.closing(samples.parts_of(Path(path), path, port)) as parts:
            for rate, part in parts:
                require_rate(rate, first, port)
                if used + len(part) > len(burst):
                    yield rate, burst[:used]
                    burst, used = np.empty((max(shape[0], len(part)), *shape[1:]), port.dtype), 0
                burst[used : used + len(part)] = part
                used += len(part)
    except InputError:
        yield rate, burst[:used]
        raise
    yield rate, burst[:used]


def _require_fit(shape: Shape, port: Port) -> None:
    assert port.window
    cut = len(port.window.steps)
    if len(shape) != len(port.shape) or shape[cut:] != port.shape[cut:]:
        remedy = "; `margin` needs a number for each axis that is to be cut, as in [0, 0]"
        if len(shape) != len(port.shape):
            remedy = "; give the buffer as many axes" + ", with a first of length 1" * (
                len(shape) > len(port.shape)
            )
        wanted = describe([*["any"] * cut, *port.shape[cut:]], port.dtype)
        raise InputError(f"{subject(port)} is {list(shape)}; expected {wanted}{remedy}")
    require_some(shape, port)


class _Files(FileSource):
    """Each value is a `Whole`, which its taker closes."""

    def _pace(self, decoder: Decoder) -> ReadAhead:
        return ReadAhead(1, min(decoding_threads(), _FILES_AHEAD), _FILES_AHEAD)

    def _load(self, files: Sequence[File], decoder: Decoder) -> list[Any]:
        try:
            return [open_whole(str(it), self.selection.key, self._port, self._first) for it in files]
        except InputError as error:
            return [error.bare()]

    @functools.cached_property
    def _first(self) -> Rate | None:
        return first_rate(self._files, self._port)


class Opener(Repeated):
    """One file, or stdin. Its value is itself, since it is opened anew for each item."""

    def __init__(self, selection: Selection | None, port: Port) -> None:
        self._port, self.live = port, selection is None
        self.selection = selection or stdin.piped_selection(port.name)
        if self.live:
            raw.require_one_cut(port)
        elif registry.kind_of(path := self.selection.paths[0], port) in ("audio", "image"):
            registry.require_file(Path(path))
        else:
            _require_fit(registry.inspect(Path(path), self.selection.key, port).shape, port)

    def load(self, once: bool, decoder: Decoder) -> Any:
        return self

    def open(self) -> Whole:
        if not self.live:
            return open_whole(self.selection.paths[0], self.selection.key, self._port)
        port = self._port
        return _Streamed("stdin", port, ((port.sample_rate, it) for it in stdin.blocks(port, port.shape[1:])))


def open_wholes(selection: Selection | None, port: Port) -> Source | Repeated:
    """None stands for stdin."""
    kind = selection and registry.kind_of(selection.paths[0], port)
    if kind == "video":
        raise UsageError(f"'{port.name}' has a window, which cuts arrays, sounds and pictures, but no frames")
    if kind == "audio":
        media.pyav()
    if selection and selection.listed:
        return _Files(selection.paths, port, selection)
    return Opener(selection, port)

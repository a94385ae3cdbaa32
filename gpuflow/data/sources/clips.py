"""The frames of clips, one after another, as the items of an input."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path

from gpuflow.data import media, registry
from gpuflow.data.decoding import Decoder
from gpuflow.data.formats.base import reading
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import Resident
from gpuflow.data.video.clip import frames_of
from gpuflow.errors import InputError, Location
from gpuflow.ports import Port


class Clips(Source):
    """Where a clip is damaged, one item stands for all the rest of it, and is its error."""

    file_holds = "stretch"
    timed = True
    noun = "from video"

    def __init__(self, selection: Selection, port: Port, every: int) -> None:
        if not selection.listed:
            registry.require_file(Path(selection.paths[0]))
        media.pyav()
        self.selection, self._port, self._every = selection, port, every

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        (span,) = spans
        with contextlib.closing(self._records_from(span.start, decoder)) as records:
            yield from itertools.islice(records, len(span))

    def _records_from(self, start: int, decoder: Decoder) -> Records:
        """Frames before ``start`` are decoded too, since nothing else tells how many a clip has."""
        name, every, index, clock = self._port.name, self._every, 0, 0.0
        for path in self.selection.paths:
            first, source = index, self.selection.shown(path)
            frames = frames_of(Path(path), decoder.frame_makers(self._port), self._choice(start - first))
            end = 0.0
            try:
                with reading(path), contextlib.closing(frames):
                    for frame in frames:
                        end = frame.time + frame.duration
                        if isinstance(frame.value, InputError):
                            frame.value.location = Location(path)
                        elif frame.value:
                            decoder.count("gpu" if isinstance(frame.value, Resident) else "cpu")
                        if frame.value:
                            times = frame.time, clock + frame.time, frame.duration * every
                            origin = Origin(index, source, frame.number, *times, frame.aspect)
                            yield Record(origin, {name: frame.value})
                        index += frame.number % every == 0
                    if index == first:
                        raise InputError("the clip has no frames")
            except InputError as error:
                if index >= start:
                    origin = Origin(index, source, (index - first) * every, end, clock + end)
                    yield Record(origin, {name: error.bare()})
                index += 1
            clock += end

    def _choice(self, passed: int) -> Callable[[int], bool]:
        """Says which frames are items, past the clip's first ``passed``."""
        return lambda number: number % self._every == 0 and number // self._every >= passed

"""The frames of clips, one after another, as the items of an input."""

from __future__ import annotations

import bisect
import contextlib
import math
from array import array
from collections.abc import Callable, Generator, Iterable
from pathlib import Path
from typing import NamedTuple

from gpuflow.data import media
from gpuflow.data.decoding import Decoder
from gpuflow.data.formats.base import reading
from gpuflow.data.values import Loaded, Origin, Resident
from gpuflow.data.video.clip import frames_of
from gpuflow.errors import InputError, Location
from gpuflow.ports import Port


class _Begun(NamedTuple):
    #: The index of the clip's first item, and the seconds of all the clips before it.
    first: int
    clock: float


class Clips:
    """Where a clip is damaged, one item stands for all the rest of it, and is its error."""

    count = None

    def __init__(self, paths: list[str], port: Port, every: int) -> None:
        media.pyav()
        self.paths, self.port, self._every = paths, port, every
        self._begun: list[_Begun] = []
        self._times, self._durations = array("d"), array("f")

    def origin(self, index: int) -> Origin:
        """Of an item that has been read."""
        clip = bisect.bisect_right(self._begun, (index, math.inf)) - 1
        (first, clock), time = self._begun[clip], self._times[index]
        frame = (index - first) * self._every
        return Origin(index, self.paths[clip], frame, time, clock + time, self._durations[index])

    def items(self, indexes: Iterable[int], decoder: Decoder) -> Generator[Loaded, None, None]:
        """Frames before the first index are decoded too, since nothing else tells how many a clip has."""
        start = next(iter(indexes), 0)
        self._begun, self._times, self._durations = [], array("d"), array("f")
        clock = 0.0
        for path in self.paths:
            self._begun.append(_Begun(first := len(self._times), clock))
            frames = frames_of(Path(path), decoder.frame_makers(self.port), self._choice(start - first))
            end, latest, shift = 0.0, -math.inf, 0.0
            try:
                with reading(path), contextlib.closing(frames):
                    for frame in frames:
                        if frame.time + shift < latest:  # recordings that were joined each start again
                            shift = end - frame.time
                        latest = frame.time + shift
                        end = latest + frame.duration
                        if frame.number % self._every == 0:
                            self._note(latest, frame.duration * self._every)
                        if isinstance(frame.value, InputError):
                            frame.value.location = Location(path)
                        elif frame.value:
                            decoder.count("gpu" if isinstance(frame.value, Resident) else "cpu")
                        if frame.value:
                            yield frame.value
                    if len(self._times) == first:
                        raise InputError("the clip has no frames")
            except InputError as error:
                self._note(end, 0.0)
                if len(self._times) > start:
                    yield error.bare()
            clock += end

    def _choice(self, passed: int) -> Callable[[int], bool]:
        """Says which frames are items, past the clip's first ``passed``."""
        return lambda number: number % self._every == 0 and number // self._every >= passed

    def _note(self, time: float, duration: float) -> None:
        self._times.append(time)
        self._durations.append(duration)

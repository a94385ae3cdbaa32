"""The frames of clips, one after another, as the items of an input."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Generator
from pathlib import Path

from gpuflow.data import media, registry
from gpuflow.data.background import read_ahead
from gpuflow.data.decoding import Decoder, decoding_threads
from gpuflow.data.formats.base import reading
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import Resident
from gpuflow.data.video.clip import MOST_SESSIONS, Clip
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
        with contextlib.ExitStack() as stack:
            records = stack.enter_context(contextlib.closing(self._records_from(span.start, decoder, stack)))
            yield from itertools.islice(records, len(span))

    def _records_from(self, start: int, decoder: Decoder, stack: contextlib.ExitStack) -> Records:
        """Frames before ``start`` are decoded too, since nothing else tells how many a clip has."""
        name, every, index, clock = self._port.name, self._every, 0, 0.0
        clips = self._clips(decoder, lambda: index >= start)
        for path, clip in stack.enter_context(contextlib.closing(clips)):
            first, source, end = index, self.selection.shown(path), 0.0
            try:
                if isinstance(clip, InputError):
                    raise clip
                frames = clip.frames((start - first) * every)
                with reading(path), contextlib.closing(clip), contextlib.closing(frames):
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

    def _clips(
        self, decoder: Decoder, are_wanted: Callable[[], bool]
    ) -> Generator[tuple[str, Clip | InputError], None, None]:
        """Once all frames from there on ``are_wanted``, the next clips take the decoders that are left."""
        paths, makers = self.selection.paths, decoder.frame_makers(self._port)
        # One more than there are engines, since each clip starts by reading its header.
        room = MOST_SESSIONS + 1 if makers[0].on_gpu else min(MOST_SESSIONS + 1, decoding_threads())

        def opened(path: str) -> tuple[str, Clip | InputError]:
            try:
                with reading(path):
                    return path, Clip(Path(path), makers, self._every, len(paths))
            except InputError as error:
                return path, error.bare()

        begun: deque[tuple[str, Clip | InputError]] = deque()
        try:
            with contextlib.closing(read_ahead(opened, paths, room, room)) as clips:
                for path, clip in clips:
                    while begun and _sessions(clip) + sum(_sessions(it) for _, it in begun) > room:
                        yield begun[0]
                        begun.popleft()
                    if not are_wanted():
                        yield path, clip
                        continue
                    if isinstance(clip, Clip):
                        clip.begin()
                    begun.append((path, clip))
            while begun:
                yield begun[0]
                begun.popleft()
        finally:
            for _, clip in begun:
                if isinstance(clip, Clip):
                    clip.close()


def _sessions(clip: Clip | InputError) -> int:
    return clip.sessions if isinstance(clip, Clip) else 1

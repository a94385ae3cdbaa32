"""Many files, each of which is an item."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Sequence

from gpuflow.data.background import read_ahead
from gpuflow.data.decoding import Decoder, File, ReadAhead, cpu_read_ahead, is_image
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.values import Loaded
from gpuflow.ports import Port, is_for_sound

_SAMPLED_FILES = 16


class FileSource(Source):
    """A file is not opened until shortly before its turn. A program may give the content of images."""

    file_holds = "item"
    addressable = True

    def __init__(self, files: Sequence[File], port: Port, selection: Selection) -> None:
        self._files, self._port, self.selection, self.count = files, port, selection, len(files)
        self._has_images = not is_for_sound(port) and any(map(is_image, files))

    def _origin(self, index: int) -> Origin:
        file = self._files[index]
        return Origin(index, self.selection.shown(file) if isinstance(file, str) else None)

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        port, ahead = self._port, self._pace(decoder)

        def load(share: list[int]) -> list[Record]:
            values = self._load([self._files[index] for index in share], decoder)
            return [Record(self._origin(at), {port.name: it}) for at, it in zip(share, values, strict=True)]

        indexes = itertools.chain.from_iterable(spans)
        # The first shares are smaller, so that results come soon and the threads are out of step.
        sizes = (math.ceil(ahead.files * min(turn / ahead.threads, 1)) for turn in itertools.count(1))
        shares = itertools.takewhile(bool, (list(itertools.islice(indexes, size)) for size in sizes))
        with contextlib.closing(read_ahead(load, shares, ahead.threads, ahead.depth)) as loaded:
            yield from itertools.chain.from_iterable(loaded)

    def _pace(self, decoder: Decoder) -> ReadAhead:
        port = self._port
        return decoder.read_ahead(port, self._usual_bytes) if self._has_images else cpu_read_ahead(port)

    def _load(self, files: Sequence[File], decoder: Decoder) -> list[Loaded]:
        return decoder.load(files, self._port, self.selection.key)

    @functools.cached_property
    def _usual_bytes(self) -> int:
        sizes = []
        for file in self._files[:: math.ceil(len(self._files) / _SAMPLED_FILES)]:
            with contextlib.suppress(OSError):
                sizes.append(os.path.getsize(file) if isinstance(file, str) else len(file.data))
        return sum(sizes) // max(len(sizes), 1)

"""A folder with a file for each result."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from gpuflow.data import registry
from gpuflow.data.atomic import PendingFile, writing
from gpuflow.data.background import read_ahead
from gpuflow.data.formats.base import Contents, reading
from gpuflow.data.record import Record
from gpuflow.data.sinks.joining import Joined
from gpuflow.data.sinks.protocol import Destination, Renumber, ResumableSink, stale_path
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.sources.naming import index_stem
from gpuflow.data.sources.wholes import is_whole
from gpuflow.errors import InputError, counted, notice
from gpuflow.ports import result_fits
from gpuflow.tensor import Array
from gpuflow.threads import cores

_WIDEST_GAP = 10_000


class FolderSink(ResumableSink):
    """Each file is whole as soon as it is written. It can be pickled, for other processes to use."""

    takes_joined = True

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        (self.place,), self._stems = places, inputs.stems
        self.journal = self.final_journal = self.place.path / f".gpuflow{self.place.suffix}.job"

    def write(self, records: Sequence[Record]) -> None:
        self.write_first(records, lambda: None)

    def write_first(self, records: Sequence[Record], start_journal: Callable[[], None]) -> None:
        place = self.place
        for record in records:
            for origin, results in record.rows():
                with writing(path := self._path(origin.item)):
                    if path.parent != place.path:
                        path.parent.mkdir(parents=True, exist_ok=True)
                    with contextlib.closing(self._written(results[place.port.name], path)) as pending:
                        pending.file.flush()
                        start_journal()
                        pending.publish()

    def _written(self, result: Array | Joined, path: Path) -> PendingFile:
        if isinstance(result, Joined) and result.is_whole_file:
            result.pending.path = path
            return result.pending
        place = self.place
        contents = result.contents() if isinstance(result, Joined) else Contents.of(result, place.port)
        with contextlib.ExitStack() as on_failure:
            pending = on_failure.enter_context(contextlib.closing(PendingFile(path)))
            place.format.write(pending.file, {place.key: contents})
            on_failure.pop_all()
        return pending

    def earlier_journal(self) -> Path | None:
        return self.journal if any(self._results_there()) else None

    def keep(self, done: Iterable[int], renumber: Renumber) -> Array:
        items = [it for it in map(renumber, done) if it >= 0]
        if self.place.format.keeps_dtype:
            return np.fromiter(filter(self._is_whole, items), np.int64)
        return np.fromiter(
            itertools.compress(items, read_ahead(self._is_whole, items, cores(), 256)), np.int64
        )

    def keep_unrecorded(self) -> Array:
        return self.keep(range(len(self._stems)) or numbered_in(self.place), int)

    def set_aside(self, skipped: Iterable[int], is_past: Callable[[int], bool]) -> None:
        past = () if self._stems else filter(is_past, _in_series(numbered_in(self.place)))
        older = [path for path in map(self._path, {*skipped, *past}) if path.is_file()]
        for path in older:
            with writing(path):
                path.replace(stale_path(path))
        if older:
            notice(
                f"{self.place.text} had {counted(len(older), 'older result')} that this run has not "
                "replaced, now named *.stale"
            )

    def report_missing(self, count: int) -> None:
        """For when other machines wrote ``count`` items, perhaps each to a disk of its own."""
        if (found := sum(1 for _ in self._results_there())) < count:
            notice(
                f"{self.place.path} holds {found} of {count} results here; unless they were moved, "
                "the rest are in that folder on nodes that do not share it"
            )

    def _results_there(self) -> Iterator[str]:
        names = (name for _, _, files in os.walk(self.place.path) for name in files)
        return (name for name in names if name.endswith(self.place.suffix))

    def _is_whole(self, index: int) -> bool:
        path, place = self._path(index), self.place
        if not os.path.exists(path):
            return False
        port = place.port
        try:
            if place.is_joined or registry.kind_of(str(path), port) == "audio":
                return is_whole(str(path), place.key, port)
            with reading(path):
                stored = registry.inspect(path, place.key, replace(port, fit=None, window=None))
                if not place.format.keeps_dtype:  # its header does not tell its length
                    stored.load()
        except InputError:
            return False
        return result_fits(stored.shape, port) and (
            stored.dtype == port.dtype or not place.format.keeps_dtype
        )

    def _path(self, index: int) -> Path:
        return self.place.path / (
            (self._stems[index] if self._stems else index_stem(index)) + self.place.suffix
        )


def _in_series(numbers: Iterable[int]) -> Iterator[int]:
    """Those that count up from 0. One far beyond the others, such as 202401, is a name and no result."""
    last = 0
    for number in sorted(numbers):
        if number > last + _WIDEST_GAP:
            return
        yield (last := number)


def numbered_in(place: Destination) -> list[int]:
    """The items that have a file named by their number."""
    stems = (
        name.removesuffix(place.suffix) for name in os.listdir(place.path) if name.endswith(place.suffix)
    )
    return [
        int(it)
        for it in stems
        if it.isascii() and it.isdigit() and len(it) < 19 and index_stem(int(it)) == it
    ]

"""What JSON lines, CSV and Parquet have in common: a row for each item, in a file or on stdout."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import numpy as np

from gpuflow.data.atomic import writing
from gpuflow.data.record import ORIGIN_KEYS, Origin, Rows, singly
from gpuflow.data.sinks.part_file import PartFile, part_path
from gpuflow.data.sinks.protocol import CHANGED, Destination, Renumber, ResumableSink, entry_objection
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.stdout import open_stdout
from gpuflow.tensor import Array

#: An output with more goes into a row of text only if it is named.
_LINE_VALUES = 1 << 16

Part = TypeVar("Part", bound=PartFile)


class RowSink(ResumableSink, Generic[Part]):
    """Each row has its item's origin and kept columns too."""

    names_items = takes_kept = True

    def __init__(
        self,
        places: Sequence[Destination],
        inputs: Inputs,
        cleanup: contextlib.ExitStack,
        open_part: Callable[[], Part],
    ) -> None:
        self._places, self._place, self._inputs = places, places[0], inputs
        self._stdout: IO[bytes] | None = None
        if self._place.kind == "stdout":
            self._stdout = open_stdout(cleanup)
            return
        self._part = open_part()
        self.journal, self.final_journal = (it.with_name(f".{it.name}.job") for it in self.paths(self._place))
        if self._part.is_empty:
            self.journal.unlink(missing_ok=True)

    @classmethod
    def objection(cls, place: Destination) -> str | None:
        if place.key in ORIGIN_KEYS and not entry_objection(place):
            row = "line" if place.suffix == ".jsonl" else "row"
            return f"each {row} has a '{place.key}' of its own; give another key, as in F{place.suffix}:KEY"
        return entry_objection(place)

    @classmethod
    def misfit(cls, place: Destination, inputs: Inputs) -> str | None:
        if place.key == "start" and inputs.wholes is not inputs:
            return f"each piece has a 'start' of its own; give another key, as in F{place.suffix}:KEY"
        return None

    @classmethod
    def takes_unnamed(cls, place: Destination) -> bool:
        join = place.port.join
        return math.prod(place.port.shape) <= _LINE_VALUES and not (join and len(join.steps) > 1)

    @classmethod
    def has_keys(cls, place: Destination) -> bool:
        return True

    @classmethod
    def paths(cls, place: Destination) -> list[Path]:
        return [part_path(place.path), place.path]

    @classmethod
    def resumes(cls, place: Destination) -> bool:
        return place.kind == "file"

    def keep(self, done: Iterable[int], renumber: Renumber) -> Array:
        return self._part.keep(renumber, self._inputs)

    def keep_below(self, end: int) -> None:
        self._kept_below(end)

    def begin(self, first: Origin | None) -> None:
        with writing(self._place.text):
            self._part.begin()

    def finish(self) -> None:
        if not self._stdout:
            with writing(self._place.text):
                self._part.finish()

    def publish(self) -> None:
        if not self._stdout:
            with writing(self._place.text):
                self._part.publish()

    def _kept_below(self, end: int) -> Array:
        return self._part.keep(lambda index: index if index < end else CHANGED, self._inputs)


def column_of(pieces: Sequence[Any], name: str) -> Sequence[Array] | Array:
    if all(isinstance(it, Rows) for it in pieces) and len({it.arrays[name].shape[1:] for it in pieces}) == 1:
        return np.concatenate([it.arrays[name] for it in pieces])
    return [it[name] for it in singly(pieces)]

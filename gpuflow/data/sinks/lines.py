"""JSON lines: one for each item, in a file that can be resumed, or on stdout."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpuflow.data.atomic import writing
from gpuflow.data.record import ORIGIN_KEYS, Origin, Record, Rows
from gpuflow.data.sinks.numbers import as_lists
from gpuflow.data.sinks.part_file import PartFile, encoded, parsed, part_path
from gpuflow.data.sinks.protocol import CHANGED, Destination, Renumber, ResumableSink, entry_objection
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.stdout import open_stdout
from gpuflow.tensor import Array

#: An output with more goes into JSON lines only if it is named.
_LINE_VALUES = 1 << 16
#: Lines are made so many at a time, since they take far more memory than their arrays.
_VALUES_AT_ONCE = 1 << 18


class LinesSink(ResumableSink):
    is_text = names_items = True

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        self._places, self._place, self._inputs = places, places[0], inputs
        self._at_once = max(_VALUES_AT_ONCE // (8 + sum(math.prod(it.port.shape) for it in places)), 1)
        #: The last line of an earlier run with no journal, until it has been held against its item.
        self._last: dict[str, Any] = {}
        self._stdout: IO[bytes] | None = None
        if self._place.kind == "stdout":
            self._stdout = open_stdout(cleanup)
            return
        self._part = PartFile(self._place, cleanup)
        self.journal, self.final_journal = (it.with_name(f".{it.name}.job") for it in self.paths(self._place))
        if self._part.is_empty:
            self.journal.unlink(missing_ok=True)

    @classmethod
    def objection(cls, place: Destination) -> str | None:
        if place.key in ORIGIN_KEYS and not entry_objection(place):
            return f"each line has a '{place.key}' of its own; give another key, as in F.jsonl:KEY"
        return entry_objection(place)

    @classmethod
    def takes_unnamed(cls, place: Destination) -> bool:
        return math.prod(place.port.shape) <= _LINE_VALUES

    @classmethod
    def has_keys(cls, place: Destination) -> bool:
        return True

    @classmethod
    def paths(cls, place: Destination) -> list[Path]:
        return [part_path(place.path), place.path]

    @classmethod
    def resumes(cls, place: Destination) -> bool:
        return place.kind == "file"

    def write(self, records: Sequence[Record]) -> None:
        for is_block, run in itertools.groupby(records, lambda it: isinstance(it.values, Rows)):
            while group := list(itertools.islice(run, 1 if is_block else self._at_once)):
                if not isinstance(block := group[0].values, Rows):
                    results: list[Any] = [it.values for it in group]
                    columns = [[it[place.port.name] for it in results] for place in self._places]
                    self._write([it.origin.as_json() for it in group], columns)
                    continue
                for start in range(0, block.count, self._at_once):
                    part, first = (
                        block.part(start, min(start + self._at_once, block.count)),
                        group[0].origin.item + start,
                    )
                    lines = [it.as_json() for it in part.origins] or [
                        {"item": item} for item in range(first, first + part.count)
                    ]
                    self._write(lines, [part.arrays[place.port.name] for place in self._places])

    def _write(self, lines: list[dict[str, Any]], columns: Sequence[Any]) -> None:
        for place, column in zip(self._places, columns, strict=True):
            for line, value in zip(lines, as_lists(column, place.port), strict=True):
                line[place.key] = value
        if self._last:
            lines = [line for line in lines if line["item"] > self._last["item"]]
        with writing(self._place.text):
            if self._stdout:
                self._stdout.write(encoded(lines))
                self._stdout.flush()
            elif lines:
                self._part.append(lines)

    def finish(self) -> None:
        if not self._stdout:
            with writing(self._place.text):
                self._part.finish()

    def publish(self) -> None:
        if not self._stdout:
            with writing(self._place.text):
                self._part.publish()

    def earlier_journal(self) -> Path | None:
        if not (last := self._part.last_earlier_line()):
            return None
        line = parsed(last)
        if not line or line.keys() - ORIGIN_KEYS != {place.key for place in self._places}:
            self._place.refuse("--resume finds a last line there that these outputs did not write")
        return self.final_journal if self._part.is_empty else self.journal

    def keep(self, done: Iterable[int], renumber: Renumber) -> Array:
        return self._part.keep(renumber, self._inputs)

    def keep_below(self, end: int) -> None:
        self._part.keep(lambda index: index if index < end else CHANGED, self._inputs)

    def keep_unrecorded(self) -> Array:
        """All up to the last line. What a frame was shows only once it is read, so that one is run again."""
        last = parsed(self._part.last_earlier_line())
        assert last
        if self._inputs.count is None:
            self._last = last
        elif last["item"] < self._inputs.count:
            self._require_same(last, self._inputs.origin(last["item"]))
        self._part.keep_all(last["item"])
        return np.arange(last["item"] + (not self._last))

    def begin(self, first: Origin | None) -> None:
        if first and first.item == self._last.get("item"):
            self._require_same(self._last, first)
        with writing(self._place.text):
            self._part.begin()

    def _require_same(self, line: dict[str, Any], origin: Origin) -> None:
        was, now = (
            Path(str(it.get("source", "no file"))).name + f", frame {it.get('frame')}" * ("frame" in it)
            for it in (line, origin.as_json())
        )
        if was != now:
            self._place.refuse(
                f"its item {origin.item} was {was}, and is {now}; --resume needs the same inputs"
            )

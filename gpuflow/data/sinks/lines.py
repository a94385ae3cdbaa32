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
from gpuflow.data.record import ORIGIN_KEYS, Cutter, Origin, Record, Rows, count_of, singly
from gpuflow.data.sinks.kept import as_json, as_values, kept_columns
from gpuflow.data.sinks.line_file import LineFile, encoded, parsed
from gpuflow.data.sinks.numbers import as_text, as_texts
from gpuflow.data.sinks.part_file import journals, part_path
from gpuflow.data.sinks.protocol import CHANGED, Destination, Renumber, ResumableSink, entry_objection
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.stdout import open_stdout
from gpuflow.tensor import Array

#: An output with more goes into JSON lines only if it is named.
_LINE_VALUES = 1 << 16
#: So many become text at a time. As Python's lists, more would only keep the garbage collector busy.
_VALUES_AT_ONCE = 1 << 13


class RowSink(ResumableSink):
    """A file with a row for each item, which has the item's origin and kept columns too."""

    names_items = takes_kept = True

    @classmethod
    def objection(cls, place: Destination) -> str | None:
        if place.key in ORIGIN_KEYS and not entry_objection(place):
            row = "line" if place.suffix == ".jsonl" else "row"
            return f"each {row} has a '{place.key}' of its own; give another key, as in F{place.suffix}:KEY"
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


class LinesSink(RowSink):
    is_text = True

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        self._places, self._place, self._inputs = places, places[0], inputs
        self._at_once = max(_VALUES_AT_ONCE // (8 + sum(math.prod(it.port.shape) for it in places)), 1)
        #: The last line of an earlier run with no journal, until it has been held against its item.
        self._last: dict[str, Any] = {}
        self._stdout: IO[bytes] | None = None
        if self._place.kind == "stdout":
            self._stdout = open_stdout(cleanup)
            return
        self._part = LineFile(self._place, cleanup)
        self.journal, self.final_journal = journals(self._place)
        if self._part.is_empty:
            self.journal.unlink(missing_ok=True)

    def write(self, records: Sequence[Record]) -> None:
        origins = itertools.chain.from_iterable(it.origins() for it in records)
        cutter = Cutter(it.values for it in records)
        keys, done = [it.key for it in self._places], 0
        taken = {*keys, *(records[0].origin.as_json() if records else ())}
        kept = (
            {key: as_values(it) for key, it in kept_columns(records, taken).items()}
            if self._inputs.keep
            else {}
        )
        while pieces := cutter.take(self._at_once):
            heads = [it.as_json() for it in itertools.islice(origins, sum(map(count_of, pieces)))]
            columns: dict[str, Iterable[str]] = {
                key: map(as_text if isinstance(first, str) else repr, [it[key] for it in heads])
                for key, first in heads[0].items()
                if key not in keys
            }
            columns |= {key: map(as_json, it[done : done + len(heads)]) for key, it in kept.items()}
            done += len(heads)
            columns |= {it.key: as_texts(column_of(pieces, it.port.name), it.port) for it in self._places}
            form = "{" + ", ".join(f"{as_text(key).replace('%', '%%')}: %s" for key in columns) + "}"
            lines = [form % row for row in zip(*columns.values(), strict=True)]
            known = sum(it["item"] <= self._last["item"] for it in heads) if self._last else 0
            with writing(self._place.text):
                if self._stdout:
                    self._stdout.write(encoded(lines))
                    self._stdout.flush()
                elif known < len(lines):
                    self._part.append(lines[known:], heads[known]["item"], heads[-1]["item"])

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
        own = {place.key for place in self._places}
        if not line or not (line.keys() >= own and (self._inputs.tables or line.keys() <= own | ORIGIN_KEYS)):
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


def column_of(pieces: Sequence[Any], name: str) -> Sequence[Array] | Array:
    if all(isinstance(it, Rows) for it in pieces) and len({it.arrays[name].shape[1:] for it in pieces}) == 1:
        return np.concatenate([it.arrays[name] for it in pieces])
    return [it[name] for it in singly(pieces)]

"""JSON lines: one for each item, in a file that can be resumed, or on stdout."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.data.atomic import writing
from gpuflow.data.record import ORIGIN_KEYS, Cutter, Origin, Record, count_of
from gpuflow.data.sinks.kept import as_json, as_values, kept_columns
from gpuflow.data.sinks.line_file import LineFile, encoded, parsed
from gpuflow.data.sinks.numbers import as_text, as_texts
from gpuflow.data.sinks.protocol import Destination
from gpuflow.data.sinks.rows import RowSink, column_of
from gpuflow.data.sources.inputs import Inputs
from gpuflow.tensor import Array

#: So many become text at a time. As Python's lists, more would only keep the garbage collector busy.
_VALUES_AT_ONCE = 1 << 13


class LinesSink(RowSink[LineFile]):
    is_text = True

    def __init__(self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack) -> None:
        super().__init__(places, inputs, cleanup, lambda: LineFile(places[0], cleanup))
        self._at_once = max(_VALUES_AT_ONCE // (8 + sum(math.prod(it.port.shape) for it in places)), 1)
        #: The last line of an earlier run with no journal, until it has been held against its item.
        self._last: dict[str, Any] = {}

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
                    if self._inputs.cameras:  # its run has no end to wait for
                        self._part.publish()

    def earlier_journal(self) -> Path | None:
        if not (last := self._part.last_earlier_line()):
            return None
        line = parsed(last)
        own = {place.key for place in self._places}
        if not line or not (
            line.keys() >= own and (self._inputs.tables or line.keys() <= own | ORIGIN_KEYS | {"start"})
        ):
            self._place.refuse("--resume finds a last line there that these outputs did not write")
        return self.final_journal if self._part.is_empty else self.journal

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
        super().begin(first)

    def _require_same(self, line: dict[str, Any], origin: Origin) -> None:
        was, now = (
            Path(str(it.get("source", "no file"))).name + f", frame {it.get('frame')}" * ("frame" in it)
            for it in (line, origin.as_json())
        )
        if was != now:
            self._place.refuse(
                f"its item {origin.item} was {was}, and is {now}; --resume needs the same inputs"
            )

"""Keeps the journal of a sink whose results outlast a run, and takes those results up again."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gpuflow.data.atomic import close_quietly, writing
from gpuflow.data.record import Origin, Record, Rows, merged_spans, spans_of
from gpuflow.data.sinks.protocol import CHANGED, GONE, Destination, Renumber, ResumableSink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import notice
from gpuflow.jobs import identity, manifest
from gpuflow.jobs.journal import Journal, JournalFile, events, is_in_use
from gpuflow.runtime.definition import Definition
from gpuflow.tensor import Array


class Provenance:
    """What the journals of one run have in common. It is gathered on a thread, while the run starts."""

    def __init__(self, pipeline: Definition, every: int, resume: bool, inputs: Inputs) -> None:
        self.pipeline, self.inputs, self.every = pipeline, inputs, every
        pool = ThreadPoolExecutor(1, "gpuflow-journal")
        self.manifest = pool.submit(manifest.take, inputs, time.time_ns(), resume).result
        self.identity = pool.submit(identity.of_pipeline, pipeline).result
        pool.shutdown(wait=False)


class JournalledSink:
    """Nothing that is there changes before the first result, unless it is resumed."""

    def __init__(
        self,
        sink: ResumableSink,
        places: Sequence[Destination],
        provenance: Provenance,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.sink, self._places, self._provenance, self._cleanup = sink, places, provenance, cleanup
        self._inputs = provenance.inputs
        self._earlier: Journal | None = None
        self._has_results = self._has_begun = False
        self._file: JournalFile | None = None
        #: For each item up to the last that has one, whether it has a result from an earlier run.
        self._held = np.zeros(0, bool)
        self._skipped: list[int] = []
        self._clips: dict[int, int] = {}
        clips = self._inputs.opened[leader].selection if (leader := self._inputs.leader) else None
        self._clip_numbers = {clips.shown(path): at for at, path in enumerate(clips.paths)} if clips else {}
        self._end = 0
        #: Other processes write the results.
        self._delegated = False
        self._replaced: bytes | None = None
        #: The earlier items of each clip that is no longer there.
        self._gone: dict[str, range] = {}
        self._require_alone()

    @functools.cached_property
    def _identity(self) -> identity.Identity:
        home, every = self.sink.journal.parent, self._provenance.every
        return self._provenance.identity() | identity.of_places(self._inputs, every, self._places, home)

    def require_same_job(self) -> None:
        """It changes nothing."""
        place, path = self._places[0], self.sink.earlier_journal()
        self._has_results = path is not None
        if not (path and path.exists()):
            return
        try:
            self._earlier = Journal.read(path)
        except ValueError as problem:
            place.refuse(f"the record of its job, {path}, {problem}; run without --resume, or delete that")
        if found := list(
            identity.differences(self._earlier.identity, self._identity, self._provenance.pipeline)
        ):
            place.refuse(
                f"--resume finds the results of another job there: {'; '.join(found)}. "
                "Write elsewhere, or run without --resume to replace them"
            )
        earlier, now = self._earlier, self._provenance.manifest()
        self._gone = manifest.gone_clips(earlier.manifest, now, self._inputs, earlier.clips)
        if self._gone and not self.sink.names_items:
            place.refuse(
                f"{next(iter(self._gone))} is gone, and results there are numbered through all the clips, so "
                "--resume would write over its frames; put it back, or write elsewhere"
            )

    def take_up(self) -> Array:
        """Gives the items that need not be run for its sake."""
        if not self._has_results:
            return np.zeros(0, np.int64)
        if not (earlier := self._earlier):
            notice(
                f"{self._places[0].text} has no record of its job, so its results are taken to be this "
                "one's, and changed inputs go unnoticed"
            )
            return self._hold(self.sink.keep_unrecorded())
        now = self._provenance.manifest()
        same = manifest.unchanged_clips(earlier.manifest, now, self._inputs)
        self._clips = {clip: first for clip, first in earlier.clips.items() if clip < same}
        end = min((first for clip, first in earlier.clips.items() if clip >= same), default=sys.maxsize)
        # Results that were adopted do not say which clip they are of. Nor do those that took a stack for
        # one item.
        is_paged = self._inputs.leader and not self._inputs.timed
        if (same < sys.maxsize or is_paged) and 0 not in earlier.clips:
            end = 0
        program, gone = self._provenance.pipeline.program, list(self._gone.values())
        renumber = manifest.renumbering(earlier.manifest, now, self._inputs, end, gone, program.draws)
        held = (
            self._keep_batches(earlier, renumber, program.rows)
            if program.mixes_samples
            else self._keep(earlier, renumber)
        )
        self._start_journal()
        return np.concatenate([held, np.array(self._skipped, np.int64)])

    def _keep(self, earlier: Journal, renumber: Renumber) -> Array:
        held = self._hold(self.sink.keep(itertools.chain.from_iterable(earlier.done), renumber))
        if self.sink.names_items:
            passed = map(renumber, set(earlier.skipped))
            self._skipped = [it for it in passed if 0 <= it < len(self._held) and not self._held[it]]
        return held

    def _keep_batches(self, earlier: Journal, renumber: Renumber, rows: int) -> Array:
        """Only the whole batches before the first gap, since behind it a sample gets other neighbours."""
        changed = False

        def in_place(index: int) -> int:
            nonlocal changed
            changed |= (now := renumber(index)) != index
            return now if now in (index, GONE) else CHANGED

        held, count = self._keep(earlier, in_place), self._inputs.count
        if not changed and count is not None and np.sum(np.append(held, self._skipped) < count) == count:
            return held
        end = int(np.append(self._held, False).argmin()) // rows * rows
        self.sink.keep_below(end)
        self._skipped = []
        return self._hold(held[held < end])

    def delegate(self) -> None:
        """Workers may write at any time from now on, so no older journal may vouch for the files."""
        self._delegated = True
        if not self._file and self.sink.earlier_journal():
            with writing(path := self.sink.journal):
                self._replaced = path.read_bytes() if path.exists() else b""
            self._start_journal()

    def undo_delegation(self) -> None:
        with writing(path := self.sink.journal):
            if self._replaced is not None:
                path.write_bytes(self._replaced) if self._replaced else path.unlink()

    def write(self, records: Sequence[Record]) -> None:
        if len(self._held):
            records = [part for record in records for part in self._not_held(record)]
        if not records:
            return
        if self._clip_numbers:
            # A block of a table's rows lies within one file.
            own = (it.values.origins if isinstance(it.values, Rows) else () for it in records)
            self._note_clips(
                [first for it, each in zip(records, own, strict=True) for first in each or [it.origin]]
            )
        # Each file is noted at once, so that little is lost to a kill.
        at_once = self.sink.names_items or self._delegated
        for some in [records] if at_once else ([it] for it in records):
            if self._delegated:
                self._begin()
            elif self._has_begun:
                self.sink.write(some)
            else:
                self.sink.write_first(some, self._begin)
            if not self.sink.names_items:
                self._add(done=merged_spans(it.span for it in some))
        self._end = records[-1].span.stop

    def skip(self, origins: Sequence[Origin]) -> None:
        skipped = [it.item for it in origins if not self._is_held(it.item)]
        self._skipped += skipped
        self._note_clips(origins)
        self._add(skipped=skipped)

    def finish(self) -> None:
        if not self._has_begun:
            self.sink.begin(None)
            self._begin()
        self.sink.finish()
        assert self._file
        with writing(self.sink.journal):
            os.fsync(self._file.file.fileno())

    def publish(self) -> None:
        running, final = self.sink.journal, self.sink.final_journal
        with writing(self._places[0].text):
            if final != running:  # it must not be left to vouch for the new results
                final.unlink(missing_ok=True)
            self.sink.publish()
            if final != running:
                running.replace(final)
        self.sink.set_aside(self._skipped, lambda index: index >= self._end and not self._is_held(index))

    def _hold(self, items: Array) -> Array:
        self._held = np.zeros(int(items.max(initial=-1)) + 1, bool)
        self._held[items] = True
        return items

    def _is_held(self, index: int) -> bool:
        return index < len(self._held) and bool(self._held[index])

    def _not_held(self, record: Record) -> list[Record]:
        if not self._held[record.span.start : record.span.stop].any():
            return [record]
        rows = record.rows() if isinstance(record.values, Rows) else ()
        return [Record(*row) for row in rows if not self._is_held(row[0].item)]

    def _begin(self) -> None:
        self._has_begun = True
        if not self._file:
            self._start_journal()

    def _require_alone(self) -> None:
        """Runs may share a folder only if their results have different names."""
        if is_in_use(self.sink.journal):
            with contextlib.suppress(OSError, ValueError):
                theirs = Journal.read(self.sink.journal).manifest
                if manifest.may_share_names(theirs, self._provenance.manifest(), self._inputs):
                    self._places[0].refuse("another run is writing it")

    def _start_journal(self) -> None:
        self._require_alone()
        done = [] if self.sink.names_items else spans_of(np.flatnonzero(self._held))
        journal = Journal(self._identity, self._provenance.manifest(), done, self._skipped, self._clips)
        with writing(self.sink.journal):
            self._file = journal.write(self.sink.journal)
        self._cleanup.callback(close_quietly, self._file.file)

    def _note_clips(self, origins: Sequence[Origin]) -> None:
        starts = {self._clip_numbers[it.source]: it.item for it in origins if it.is_first and it.source}
        self._clips |= starts
        self._add(clips=starts.items())

    def _add(self, **happened: Any) -> None:
        if self._file:
            with writing(self.sink.journal):
                self._file.add(events(**happened))

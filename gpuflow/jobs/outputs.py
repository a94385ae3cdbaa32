"""All the sinks of a job: written behind the run, in files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from gpuflow.data.atomic import PendingFile
from gpuflow.data.background import WriteBehind
from gpuflow.data.record import Origin, Record, Rows, count_of, spans_of
from gpuflow.data.sinks.folder import FolderSink
from gpuflow.data.sinks.joining import Joiner
from gpuflow.data.sinks.protocol import Destination, ResumableSink, Sink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.sources.windows import Pieces
from gpuflow.errors import GpuflowError, notice
from gpuflow.jobs.refusals import is_resumable
from gpuflow.jobs.resuming import JournalledSink, Provenance
from gpuflow.tensor import Array

#: How long a failed run waits for a reader of stdout, which may never read again.
_STDOUT_PATIENCE_SECONDS = 2.0
_BURST_BYTES = 1 << 20


class Outputs:
    """Use it in a ``with``: single files are committed by a clean exit, and discarded by any other.

    Items that were handed to `write` reach their folders either way. ``batch`` results come at a time.
    """

    def __init__(
        self,
        places: Sequence[Destination],
        inputs: Inputs,
        provenance: Callable[[Inputs], Provenance],
        batch: int,
    ) -> None:
        self._inputs, self._per_item = inputs, [place for place in places if not place.final]
        self.uses_stdout = any(place.kind == "stdout" for place in places)
        self._sinks: list[Sink | JournalledSink] = []
        self._item_sinks: list[Sink | JournalledSink] = []
        self._joined_sinks: list[Sink | JournalledSink] = []
        self._joiner: Joiner | None = None
        #: The latest file of which a piece was skipped; and whether any file has come through whole.
        self._spoilt, self._has_joined = -1, False
        #: How many items, or joined files, an earlier run has done.
        self.resumed = 0
        self._final_sinks: dict[str, Sink | JournalledSink] = {}
        self._finals: Mapping[str, Array] = {}
        #: A single file appears only at the end, so its items can wait for each other.
        self._seen_early = any(place.sink.seen_early for place in self._per_item)
        #: The results of a batch come at once, unless stdin has let it leave early.
        self._together = 1 if inputs.live else batch
        self._behind: WriteBehind[Record | Origin] | None = None
        self._burst: list[Record | Origin] = []
        self._burst_items = self._most_items = self._item_bytes = 0
        self._new_folders: list[Path] = []
        with contextlib.ExitStack() as on_failure:
            #: The sinks add to it for as long as they live.
            self._cleanup = on_failure.enter_context(contextlib.ExitStack())
            self._cleanup.callback(_remove_empty, self._new_folders)
            self._open(places, functools.cache(provenance), self._cleanup)
            if joined := [it for it in places if it.is_joined]:
                self._joiner = Joiner(joined, inputs.wholes, self._cleanup)
            on_failure.pop_all()
        self._journalled = [it for it in self._sinks if isinstance(it, JournalledSink)]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        # What a camera has shown cannot be had again.
        if kind and issubclass(kind, GpuflowError) and self._inputs.cameras and self._most_items:
            self._sinks = self._item_sinks
            with contextlib.suppress(GpuflowError):  # that of a write, which may be the very cause
                self.__exit__(None)
            return
        with self._cleanup:
            if kind is None:
                self._hand_over()
            elif self._seen_early:
                with contextlib.suppress(GpuflowError):  # that of an earlier write
                    self._hand_over(wait=False)
            if self._behind:
                self._behind.close(_STDOUT_PATIENCE_SECONDS if kind and self.uses_stdout else None)
            if kind is None:
                self._commit()
            elif issubclass(kind, KeyboardInterrupt) and self._most_items:
                for text in dict.fromkeys(it.text for it in self._per_item if not it.sink.seen_early):
                    notice(f"interrupted, so {text} is not written; a folder would keep finished items")

    @property
    def takes_items(self) -> bool:
        return bool(self._per_item)

    def has_results(self, items: int) -> bool:
        """After so many items have run."""
        return self._has_joined if self._joiner and not self._item_sinks else bool(items)

    def resume(self) -> list[range]:
        """Takes up the results that are there, and gives the items still to do."""
        for each in self._journalled:
            each.require_same_job()
        inputs, of_items = self._inputs, [it for it in self._journalled if it not in self._joined_sinks]
        if self._joiner:
            assert isinstance(inputs, Pieces)
            files = self._pending(
                [it for it in self._journalled if it not in of_items], inputs.wholes, "files"
            )
            if not of_items:
                inputs.windows.files = files
                return [inputs.span] * bool(files)
            inputs.windows.again = files
        return self._pending(of_items, inputs, "items")

    def _pending(self, sinks: Sequence[JournalledSink], inputs: Inputs, noun: str) -> list[range]:
        done = functools.reduce(np.intersect1d, (np.unique(it.take_up()) for it in sinks))
        span, count = inputs.span, inputs.count
        finished = spans_of(done[done < span.stop])
        starts, stops = [0, *(it.stop for it in finished)], [*(it.start for it in finished), span.stop]
        pending = list(filter(None, map(range, starts, stops)))
        what = "finished or skipped" if any(it.sink.names_items for it in sinks) else "finished"
        if count is None:
            pending = list(filter(None, [span[pending[0].start if pending else span.stop :]]))
        self.resumed = len(span) - sum(map(len, pending))
        which = f"the first {self.resumed}" if count is None else f"{self.resumed} of {count}"
        notice(f"resuming: {which} {noun} are {what}")
        return pending

    def delegate(self) -> list[FolderSink]:
        """If all results go to folders, those. Workers then write them, and `write` only records it."""
        folders = [it.sink for it in self._journalled if isinstance(it.sink, FolderSink)]
        if len(folders) < len(self._item_sinks) or self._joiner:
            return []
        for each in self._journalled:
            each.delegate()
        return folders

    def leave_as_found(self) -> None:
        """For a run that is sure to have had no result."""
        for each in self._journalled:
            each.undo_delegation()

    def write(self, record: Record) -> None:
        """Queues it. Its arrays are not copied, so the caller must leave them unchanged.

        Records come in order; where a result is told by its position, from 0 and with no gaps.
        """
        values = record.values
        if self._joiner and not self._has_joined:
            ended = (it.piece for it in record.origins() if it.piece and it.piece.is_last)
            self._has_joined = any(it.file != self._spoilt for it in ended)
        if not self._burst:
            arrays = values.arrays if isinstance(values, Rows) else values
            self._item_bytes = sum(array.nbytes for array in arrays.values()) // count_of(values)
            self._item_bytes += record.origin.kept.row_bytes if record.origin.kept else 0
            most = max(_BURST_BYTES // max(self._item_bytes, 1024), 1)
            self._most_items = min(most, self._together) if self._seen_early else most
        self._burst.append(record)
        self._burst_items += 1 if type(values) is dict else count_of(values)
        if self._burst_items >= self._most_items:
            self._hand_over()

    def skip(self, origin: Origin) -> None:
        if self._joiner and origin.piece and origin.piece.file != self._spoilt:
            self._spoilt = origin.piece.file
            notice(f"{origin.source or 'stdin'} gets no joined result, as a piece of it is skipped")
        if self._journalled or self._joiner:
            self._burst.append(origin)
            self._hand_over()

    def write_final(self, arrays: Mapping[str, Array]) -> None:
        """The ``final`` buffers, of which those with a destination are written last."""
        self._finals = arrays

    def _open(
        self,
        places: Sequence[Destination],
        provenance: Callable[[Inputs], Provenance],
        cleanup: contextlib.ExitStack,
    ) -> None:
        sharing: dict[object, list[Destination]] = {}
        for place in places:
            with _opening(place):
                if place.folder:
                    _make_folder(place.folder, self._new_folders)
            sharing.setdefault((place.kind == "stdout" or place.path, place.suffix), []).append(place)
        for group in sharing.values():
            of_items = [it for it in group if not (it.final or it.is_joined)]
            first, inputs = group[0], self._inputs if of_items else group[0].items_of(self._inputs)
            with _opening(first):
                sink: Sink | JournalledSink = first.sink(group, inputs, cleanup)
            if isinstance(sink, ResumableSink) and is_resumable(first):
                sink = JournalledSink(sink, group, provenance(inputs), cleanup)
            self._sinks.append(sink)
            self._item_sinks += [sink] * bool(of_items)
            self._joined_sinks += [sink] * any(it.is_joined for it in group)
            self._final_sinks |= {it.port.name: sink for it in group if it.final}

    def _hand_over(self, wait: bool = True) -> None:
        burst, items, self._burst, self._burst_items = self._burst, self._burst_items, [], 0
        if burst:
            self._behind = self._behind or WriteBehind(
                self._write_now, bool(self._inputs.cameras) or (self._inputs.live and self.uses_stdout)
            )
            self._behind.put(burst, items * self._item_bytes, wait)

    def _write_now(self, burst: list[Record | Origin]) -> None:
        records = [it for it in burst if isinstance(it, Record)]
        if len(records) < len(burst):
            _skip(self._item_sinks, [it for it in burst if isinstance(it, Origin)])
        for sink in self._item_sinks:
            sink.write(records)
        if self._joiner:
            self._write_joined(self._joiner.results(burst))

    def _write_joined(self, results: Iterable[Record | Origin]) -> None:
        for result in results:
            if not isinstance(result, Record):
                _skip(self._joined_sinks, [result])
                continue
            for sink in self._joined_sinks:
                sink.write([result])

    def _commit(self) -> None:
        if self._behind:
            self._behind.check()
        if self._joiner and self._inputs.live:
            self._write_joined(self._joiner.rest())
        for name, array in self._finals.items():
            if name in self._final_sinks:
                self._final_sinks[name].write([Record(Origin(0), {name: array})])
        # No file takes its name until all are safely on disk.
        for sink in self._sinks:
            sink.finish()
        for sink in self._sinks:
            sink.publish()
        self._new_folders.clear()


def _skip(sinks: Iterable[Sink | JournalledSink], origins: Sequence[Origin]) -> None:
    for sink in sinks:
        if isinstance(sink, JournalledSink):
            sink.skip(origins)


@contextlib.contextmanager
def _opening(place: Destination) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        missing = isinstance(error, FileNotFoundError) and not place.folder and not place.path.parent.exists()
        place.refuse(
            f"there is no folder {place.path.parent}; make it first" if missing else str(error.strerror)
        )


def _make_folder(folder: Path, created: list[Path]) -> None:
    """Make sure that files can be made in ``folder``."""
    for path in reversed([folder, *folder.parents]):
        if not os.path.lexists(path):
            path.mkdir(exist_ok=True)
            created.append(path)
    PendingFile(folder / "probe").close()


def _remove_empty(folders: list[Path]) -> None:
    for folder in reversed(folders):
        with contextlib.suppress(OSError):
            folder.rmdir()

"""``-o NAME=DEST``: results written behind the run, in files that appear whole or not at all."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self, TypeAlias

from gpuflow.data import output_paths
from gpuflow.data.atomic import PendingFile, writing
from gpuflow.data.background import WriteBehind
from gpuflow.data.lines import LinesWriter
from gpuflow.data.output_paths import Destination
from gpuflow.data.output_writers import Column, FileWriter, FolderWriter, open_stdout
from gpuflow.data.sources import Inputs
from gpuflow.data.video.writing import VideoWriter
from gpuflow.errors import GpuflowError, RunError, UsageError, notice, suggest
from gpuflow.ports import Port
from gpuflow.tensor import Array

#: How long a failed run waits for a reader of stdout, which may never read again.
_STDOUT_PATIENCE_SECONDS = 2.0
_BURST_BYTES = 1 << 20
_USUAL_FPS = 30.0
#: The results of consecutive items.
Burst: TypeAlias = list[Mapping[str, Array]]


def open_outputs(
    bindings: Mapping[str, str],
    ports: Mapping[str, Port],
    final: Collection[str],
    inputs: Inputs,
    resume: bool = False,
    protected: Iterable[Path] = (),
    skipping: bool = False,
    fps: float | None = None,
    batch: int = 1,
) -> Outputs:
    """Check every destination, then open them. ``ports`` holds the ``final`` buffers too."""
    for name in bindings:
        if name not in ports:
            raise UsageError(f"the pipeline has no output '{name}'{suggest(name, ports)}")
    places = [output_paths.parse(text, ports[name], name in final) for name, text in bindings.items()]
    if resume and inputs.piped:
        raise UsageError("--resume cannot skip items on stdin; give the input as a file or a folder")
    if resume and all(place.final for place in places):
        raise UsageError(
            "--resume needs a folder or a .jsonl file with the finished items, as in -o NAME=out/"
        )
    if fps is not None and not 0.001 <= fps <= 1000:
        raise UsageError(f"--fps is {fps:g}; expected 0.001 to 1000")
    if fps and (inputs.has_video or not any(place.is_video for place in places)):
        notice("--fps has no effect here; it is for writing video from items that have no times of their own")
    output_paths.check(places, inputs, protected, resume, skipping)
    return Outputs(places, inputs, resume, fps or _USUAL_FPS, batch)


class Outputs:
    """Use it in a ``with``: single files are committed by a clean exit, and discarded by any other.

    Items that were handed to `write` reach their folders either way.
    """

    def __init__(
        self, places: Sequence[Destination], inputs: Inputs, resume: bool, fps: float, batch: int
    ) -> None:
        per_item = [place for place in places if not place.final]
        folders = [place for place in per_item if place.kind == "folder"]
        self.uses_stdout = any(place.kind == "stdout" for place in places)
        #: There are outputs for each item, and all go to folders, so that any process can write them.
        self.folders_only = bool(folders) and len(folders) == len(per_item)
        #: Whether `write` has any use for results.
        self.takes_items = bool(per_item)
        self._inputs, self._resume, self._fps = inputs, resume, fps
        self._names = [place.port.name for place in per_item]
        self._folder_writer = FolderWriter(folders, inputs.file_stems if folders else ())
        self._files: list[FileWriter] = []
        self._lines: list[LinesWriter] = []
        #: The writers that say which item each result is of.
        self._labelled: list[LinesWriter | VideoWriter] = []
        self._columns: dict[str, Column] = {}
        self._behind: WriteBehind[Burst] | None = None
        #: A single file appears only at the end, so its items can wait for each other.
        self._seen_early = any(place.kind != "file" or place.is_lines for place in per_item)
        #: The results of a batch come at once, unless stdin has let it leave early.
        self._together = 1 if inputs.piped else batch
        self._burst: Burst = []
        self._first = self._burst_items = self._item_bytes = 0
        self._new_folders: list[Path] = []
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove_empty, self._new_folders)
            self._open(places, inputs.many, cleanup)
            self._cleanup = cleanup.pop_all()
        self._streams = [(name, self._columns[name]) for name in self._names if name in self._columns]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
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
                self._new_folders.clear()
            elif issubclass(kind, KeyboardInterrupt):
                for file in (file for file in self._files if file.columns[0].count):
                    place = file.columns[0].destination.text
                    notice(f"interrupted, so {place} is not written; a folder would keep finished items")

    def pending(self) -> Sequence[int] | None:
        """The items still to do under ``resume``, else None. Video goes on from the first of them."""
        if not self._resume:
            return None
        in_lines = min((lines.next for lines in self._lines), default=sys.maxsize)
        everything, in_folders = self._inputs.indexes_from(0), self._folder_writer.is_finished
        rest = (index for index in everything if index >= in_lines or not in_folders(index))
        done = "finished or skipped" if self._lines else "finished"
        if (count := self._inputs.count) is None:
            start = next(rest, len(everything))
            notice(f"resuming: the first {start} items are {done}")
            return everything[start:]
        left = list(rest)
        notice(f"resuming: {count - len(left)} of {count} items are {done}")
        return left

    def write(self, index: int, results: Mapping[str, Array]) -> None:
        """Queue one item. Its arrays are not copied, so the caller must leave them unchanged.

        Items come in order; where a result is told by its position, from 0 and with no gaps.
        """
        if not self._names:
            return
        if not self._burst or index != self._first + len(self._burst):
            self._start_burst(index, results)
        self._burst.append(results)
        if len(self._burst) == self._burst_items:
            self._hand_over()

    def write_final(self, name: str, array: Array) -> None:
        """Write a ``final`` buffer, if it has a destination."""
        if name in self._columns:
            self._columns[name].extend([array])

    def folder_writer(self) -> FolderWriter:
        return self._folder_writer

    def _open(self, places: Sequence[Destination], many: bool, cleanup: contextlib.ExitStack) -> None:
        by_file: dict[Path, list[Destination]] = {}
        for place in places:
            with _opening(place):
                if place.folder:
                    _make_folder(place.folder, self._new_folders)
                if place.kind == "stdout" and not place.is_lines:
                    self._columns[place.port.name] = Column(place, open_stdout(cleanup), many)
                elif place.kind != "folder":
                    by_file.setdefault(place.path, []).append(place)
        for sharing in by_file.values():
            with _opening(first := sharing[0]):
                if first.is_lines:
                    self._lines.append(LinesWriter(sharing, self._inputs, self._resume, cleanup))
                elif first.is_video:
                    self._labelled.append(VideoWriter(first, self._inputs, self._fps, cleanup))
                else:
                    self._files.append(FileWriter(sharing, many, cleanup))
        self._labelled += self._lines
        for file in self._files:
            self._columns |= {column.destination.port.name: column for column in file.columns}

    def _start_burst(self, index: int, results: Mapping[str, Array]) -> None:
        self._hand_over()
        self._first, self._item_bytes = index, sum(array.nbytes for array in results.values())
        most = max(_BURST_BYTES // max(self._item_bytes, 1024), 1)
        self._burst_items = min(most, self._together) if self._seen_early else most

    def _hand_over(self, wait: bool = True) -> None:
        burst, self._burst = self._burst, []
        if burst:
            if self._behind is None:
                prompt = self._inputs.piped and self.uses_stdout
                self._behind = WriteBehind(self._write_now, self._flush, prompt)
            self._behind.put(self._first, burst, len(burst) * self._item_bytes, wait)

    def _write_now(self, first: int, burst: Burst) -> None:
        if self._folder_writer.paths:
            for index, results in enumerate(burst, first):
                self._folder_writer.write(index, results)
        for writer in self._labelled:
            for index, results in enumerate(burst, first):
                writer.write(index, results)
        for name, column in self._streams:
            if first != column.count:
                raise RunError(f"item {first} of '{name}' came out of order; expected item {column.count}")
            column.extend([results[name] for results in burst])

    def _flush(self) -> None:
        for lines in self._lines:
            lines.flush()
        for column in self._columns.values():
            if column.destination.kind == "stdout":
                with writing("stdout"):
                    column.stream.flush()

    def _commit(self) -> None:
        if self._behind:
            self._behind.check()
        self._flush()
        for name, column in self._columns.items():
            expected = 1 if column.destination.final else self._inputs.count
            if expected not in (None, column.count):
                place = column.destination.text
                raise RunError(f"'{name}' got {column.count} of {expected} results, so {place} is incomplete")
        # No file takes its name until all are safely on disk.
        files: list[FileWriter | LinesWriter | VideoWriter] = [*self._files, *self._labelled]
        for file in files:
            file.finish()
        for file in files:
            file.publish()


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

"""A file of JSON lines as it grows. Its part file is renamed at the end."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from array import array
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from gpuflow.data.atomic import PendingFile
from gpuflow.data.sinks.numbers import as_text
from gpuflow.data.sinks.part_file import PartFile, is_of_its_file
from gpuflow.data.sinks.protocol import CHANGED, GONE, Destination, Renumber, stale_path
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import counted, notice
from gpuflow.tensor import Array

_ITEM = re.compile(rb'\{"item": ?(\d{1,18})[,}]')
_TAIL_BYTES = 1 << 16


def encoded(lines: Sequence[str]) -> bytes:
    # A byte of a file's name that is not UTF-8 becomes the escape that Python reads back as it.
    return "\n".join([*lines, ""]).encode(errors="backslashreplace")


def parsed(line: bytes) -> dict[str, Any] | None:
    """None unless it is the line of an item."""
    with contextlib.suppress(KeyError, RecursionError, TypeError, ValueError):
        found: dict[str, Any] = json.loads(line)
        return found if type(found["item"]) is int and found["item"] >= 0 else None
    return None


class LineFile(PartFile):
    noun = "lines"

    def __init__(self, place: Destination, cleanup: contextlib.ExitStack) -> None:
        super().__init__(place, cleanup)
        #: The highest item among its lines, if they are in order.
        self._highest: int | None = -1
        self._sorted: PendingFile | None = None

    def last_earlier_line(self) -> bytes:
        with self._earlier() as file:
            return _last_line(file)[0]

    def keep_all(self, highest: int) -> None:
        with self._earlier() as file:
            self._keep_start(file, _last_line(file)[1])
        self._highest = highest

    def keep(self, renumber: Renumber, inputs: Inputs) -> Array:
        """The file is written anew only if a line changes or goes, other than at its end."""
        kept, start, same, gone = array("q"), 0, True, 0
        with self._earlier() as file, contextlib.ExitStack() as stack:
            new: PendingFile | None = None
            stale: IO[bytes] | None = None
            for line, item, renewed in self._judged(file, renumber, inputs):
                if item == GONE:
                    gone += 1
                    stale = stale or stack.enter_context(stale_path(self._place.path).open("ab"))
                    stale.write(line)
                same = same and renewed is line
                if item >= 0:
                    kept.append(item)
                if same:
                    start += len(line)
                elif item >= 0:
                    if not new:
                        new = stack.enter_context(contextlib.closing(PendingFile(self._path)))
                        _copy_start(file, new.file, start)
                    new.file.write(renewed)
            if stale:
                stale.flush()  # before its lines leave this file
            if new:
                self._replace_with(new)
            else:
                self._keep_start(file, start)
        if gone:
            notice(f"{counted(gone, 'line')} of files that are gone moved to {stale_path(self._place.path)}")
        items = np.array(kept, np.int64)
        self._highest = int(items.max(initial=-1)) if (np.diff(items) > 0).all() else None
        return items

    def append(self, lines: Sequence[str], first: int, last: int) -> None:
        """``first`` and ``last`` are the numbers of their items."""
        self._file.write(encoded(lines))
        self._file.flush()
        in_order = self._highest is not None and first > self._highest
        self._highest = last if in_order else None

    def finish(self) -> None:
        if self._highest is not None:
            os.fsync(self._file.fileno())
            return
        items, ends = array("q"), array("q", [self._file.seek(0)])
        for line in self._file:
            items.append(self._item_of(line))
            ends.append(ends[-1] + len(line))
        self._sorted = self._cleanup.enter_context(contextlib.closing(PendingFile(self._place.path)))
        for at in np.argsort(items, kind="stable"):
            self._sorted.file.write(os.pread(self._file.fileno(), ends[at + 1] - ends[at], ends[at]))
        self._sorted.sync()

    def publish(self) -> None:
        if self._sorted:
            self._sorted.publish()
            self._path.unlink()
        elif not self._published:
            with contextlib.suppress(FileNotFoundError, PermissionError):
                shutil.copymode(self._place.path, self._path)
            self._path.replace(self._place.path)
        self._published = True

    def _judged(
        self, file: IO[bytes], renumber: Renumber, inputs: Inputs
    ) -> Iterator[tuple[bytes, int, bytes]]:
        """Each whole line, its item's present number, and the line as it is to be, if it is kept."""
        file.seek(0)
        for line in file:
            if not line.endswith(b"\n"):
                return
            item = renumber(self._item_of(line)) if line.strip() else CHANGED
            if item < 0 or not inputs.item_files.paths or inputs.leader:
                yield line, item, line if item >= 0 else b""
                continue
            found, origin = parsed(line) or {}, inputs.origin(item).as_json()
            if not is_of_its_file(found.get("source"), item, inputs):
                yield line, CHANGED, b""
            else:
                yield (
                    line,
                    item,
                    line if origin.items() <= found.items() else encoded([as_text(found | origin)]),
                )

    def _item_of(self, line: bytes) -> int:
        if start := _ITEM.match(line):
            return int(start[1])
        if not (found := parsed(line)):
            self._place.refuse("--resume finds a line there that these outputs did not write")
        return int(found["item"])

    def _earlier(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        """The unfinished lines of an earlier run, or else its finished ones."""
        return self._place.path.open("rb") if self._follows_finished else contextlib.nullcontext(self._file)

    def _keep_start(self, earlier: IO[bytes], nbytes: int) -> None:
        if earlier is self._file:
            self._file.truncate(nbytes)
        else:
            try:
                _copy_start(earlier, self._file, nbytes)
                self._file.flush()
            except BaseException:
                os.truncate(self._path, 0)  # a part of the finished lines must not pass for all of them
                raise
        self._is_own = True


def _copy_start(source: IO[bytes], target: IO[bytes], nbytes: int) -> None:
    for start in range(0, nbytes, step := 1 << 22):
        target.write(os.pread(source.fileno(), min(step, nbytes - start), start))


def _last_line(file: IO[bytes]) -> tuple[bytes, int]:
    """The last one that has its end, and the place after that."""
    size, reach = file.seek(0, os.SEEK_END), _TAIL_BYTES
    while True:
        start = file.seek(max(size - reach, 0))
        whole, mark, _ = file.read().rpartition(b"\n")
        if not start or b"\n" in whole:
            return whole.rpartition(b"\n")[2], start + len(whole + mark)
        reach *= 4

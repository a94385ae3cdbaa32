"""The record of a job, in a hidden file beside its results: JSON lines that are only ever added to.

The first line has the version and the job's identity. Then come its input files, and what has happened:

| line | |
|---|---|
| ``{"input": NAME, "names": [...], "sizes": [...], "times": [...]}`` | some of an input's files, in order |
| ``{"done": [START, STOP]}`` | these items' results are written |
| ``{"skipped": ITEM}`` | |
| ``{"clip": NUMBER, "first": ITEM}`` | a clip's first item |
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpuflow.data.atomic import PendingFile
from gpuflow.jobs.identity import Identity
from gpuflow.jobs.manifest import Files, Manifest

VERSION = 1
_FILES_A_LINE = 4096


@dataclass
class Journal:
    identity: Identity
    manifest: Manifest
    done: list[range] = field(default_factory=list)
    skipped: list[int] = field(default_factory=list)
    clips: dict[int, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Journal:
        """Raises a `ValueError` that says what is wrong with it. A torn last line is left out."""
        manifest: dict[str, Files] = {}
        try:
            with path.open("rb") as file:
                lines = (json.loads(line) for line in file if line.endswith(b"\n"))
                if (version := (head := next(lines))["version"]) == VERSION:
                    journal = cls(head["job"], manifest)
                    for line in lines:
                        journal._add(line, manifest)
                    return journal
        except (LookupError, StopIteration, TypeError, ValueError):
            raise ValueError("is damaged") from None
        raise ValueError(f"is of version {version}, which needs a later gpuflow")

    def _add(self, line: dict[str, Any], manifest: dict[str, Files]) -> None:
        if "input" in line:
            for column, key in zip(
                manifest.setdefault(line["input"], Files([], [], [])), Files._fields, strict=True
            ):
                column += line[key]
        elif "done" in line:
            self.done.append(range(*line["done"]))
        elif "clip" in line:
            self.clips[line["clip"]] = line["first"]
        else:
            self.skipped.append(line["skipped"])

    def write(self, path: Path) -> JournalFile:
        """Replaces the one that is there, in one step."""
        with contextlib.closing(PendingFile(path)) as pending:
            pending.file.writelines(map(_encoded, self._lines()))
            pending.sync()
            pending.publish()
        return JournalFile(path)

    def _lines(self) -> Iterator[dict[str, Any]]:
        yield {"version": VERSION, "job": self.identity}
        for name, files in self.manifest.items():
            for start in range(0, len(files.names), _FILES_A_LINE):
                yield {"input": name} | {
                    key: it[start : start + _FILES_A_LINE] for key, it in files._asdict().items()
                }
        yield from events(self.done, self.skipped, self.clips.items())


def events(
    done: Iterable[range] = (), skipped: Iterable[int] = (), clips: Iterable[tuple[int, int]] = ()
) -> Iterator[dict[str, Any]]:
    return itertools.chain(
        ({"clip": clip, "first": first} for clip, first in clips),
        ({"done": [span.start, span.stop]} for span in done),
        ({"skipped": index} for index in skipped),
    )


class JournalFile:
    """Open for more lines. Its lock tells other runs that this one is under way."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("ab")
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(self.file, fcntl.LOCK_EX)

    def add(self, lines: Iterable[dict[str, Any]]) -> None:
        self.file.writelines(map(_encoded, lines))
        self.file.flush()


def is_in_use(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _encoded(line: dict[str, Any]) -> bytes:
    return json.dumps(line).encode() + b"\n"

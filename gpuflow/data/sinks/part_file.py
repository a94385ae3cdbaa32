"""``NAME.part``, in which a table's rows gather, and which stays to be resumed if the run fails."""

from __future__ import annotations

import contextlib
import fcntl
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO

from gpuflow.data.atomic import PendingFile, close_quietly
from gpuflow.data.sinks.protocol import Destination, Renumber
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import notice
from gpuflow.tensor import Array


def part_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.part")


def is_of_its_file(source: object, item: int, inputs: Inputs) -> bool:
    """Whether an earlier row that names this source is of the file that the item has now."""
    name = inputs.item_files.paths[item].removeprefix(inputs.item_files.root)
    return f"/{source}".endswith(f"/{name}")


class PartFile(ABC):
    """It is locked against other runs. What an earlier one left stays as it is until `begin`, or is kept."""

    noun = "rows"

    def __init__(self, place: Destination, cleanup: contextlib.ExitStack) -> None:
        self._place, self._path, self._cleanup = place, part_path(place.path), cleanup
        self._file = self._locked(self._path.open("a+b"))
        self.is_empty = not self._file.tell()
        #: Its rows are this run's.
        self._is_own = False
        self._published = False
        cleanup.callback(self._leave)

    @abstractmethod
    def keep(self, renumber: Renumber, inputs: Inputs) -> Array:
        """Takes up the earlier rows that still hold. Gives their items' present numbers."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def publish(self) -> None: ...

    def begin(self) -> None:
        if not (self._is_own or self.is_empty):
            notice(f"{self._path} is left from an unfinished run, and is begun again; --resume would go on")
            self._file.truncate(0)
        self._is_own = True

    @property
    def _follows_finished(self) -> bool:
        """The earlier rows are in the finished file."""
        return self.is_empty and not self._is_own and self._place.path.exists()

    def _replace_with(self, new: PendingFile) -> None:
        new.sync()
        self._locked(os.fdopen(os.dup(new.file.fileno()), "ab"))
        new.publish()
        self._file, self._is_own = self._path.open("a+b"), True
        self._cleanup.callback(close_quietly, self._file)

    def _locked(self, file: IO[bytes]) -> IO[bytes]:
        self._cleanup.callback(close_quietly, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._place.refuse("another run is writing it")
        return file

    def _leave(self) -> None:
        with contextlib.suppress(OSError):
            if not self._published and not self._path.stat().st_size:
                self._path.unlink()
            elif not self._published and self._is_own:
                use = ", for --resume" * self._place.can_resume
                notice(f"{self._place.text} is unfinished; its {self.noun} so far are in {self._path}{use}")

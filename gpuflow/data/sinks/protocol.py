"""What a sink provides."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar, Literal, NoReturn, TypeAlias

from gpuflow.data import registry
from gpuflow.data.formats.base import Format
from gpuflow.data.record import Origin, Record
from gpuflow.data.sources.inputs import Inputs
from gpuflow.errors import UsageError
from gpuflow.ports import Port
from gpuflow.tensor import Array

#: Gives the number that an item of an earlier run has now; or says that it must be run again, or is no more.
Renumber: TypeAlias = Callable[[int], int]
CHANGED, GONE = -1, -2


@dataclass(frozen=True)
class Destination:
    port: Port
    #: As the user wrote it.
    text: str
    kind: Literal["file", "folder", "stdout"]
    #: With links resolved, so that writing goes through them.
    path: Path
    suffix: str
    key: str
    final: bool
    sink: type[Sink]
    #: The folder that is made if it is missing: only one that the user gave as a folder.
    folder: Path | None = None
    #: Frames a second, for video from items that have no times of their own.
    fps: float | None = None
    #: Nothing about the job's pipeline or inputs rules --resume out.
    can_resume: bool = True
    #: The output has `join`, and the job cuts its input's files. It then has a result for each file.
    is_joined: bool = False

    @property
    def format(self) -> Format:
        found = registry.format_for(self.suffix)
        assert found
        return found

    def items_of(self, inputs: Inputs) -> Inputs:
        """Those that it has a result for."""
        return inputs.wholes if self.is_joined else inputs

    def refuse(self, reason: str) -> NoReturn:
        raise UsageError(f"cannot write '{self.port.name}' to {self.text}: {reason}")


class Sink(ABC):
    """Takes the results of the outputs that share one place. ``cleanup`` discards what is unpublished."""

    #: Only its place among the others tells which item a result is of.
    by_position: ClassVar[bool] = False
    #: Results can be seen, and are kept, before the run has ended.
    seen_early: ClassVar[bool] = True
    is_text: ClassVar[bool] = False
    takes_fps: ClassVar[bool] = False
    takes_kept: ClassVar[bool] = False
    #: It takes a joined result as it lies on the disk. Other sinks get an array.
    takes_joined: ClassVar[bool] = False

    @abstractmethod
    def __init__(
        self, places: Sequence[Destination], inputs: Inputs, cleanup: contextlib.ExitStack
    ) -> None: ...

    @classmethod
    def objection(cls, place: Destination) -> str | None:
        """Why it cannot hold this output at all. Most sinks leave that to their format."""
        return place.format.objection(replace(place.port, name=place.key), place.suffix)

    @classmethod
    def misfit(cls, place: Destination, inputs: Inputs) -> str | None:
        """Why it cannot hold the results of those items."""
        return None

    @classmethod
    def takes_unnamed(cls, place: Destination) -> bool:
        """Whether an output goes there without being named."""
        return True

    @classmethod
    def has_keys(cls, place: Destination) -> bool:
        """Whether several outputs can share it."""
        return False

    @classmethod
    def paths(cls, place: Destination) -> list[Path]:
        """What it writes, if that is known without the items."""
        return [place.path]

    @abstractmethod
    def write(self, records: Sequence[Record]) -> None:
        """They come in order, on one thread."""

    def finish(self) -> None:  # noqa: B027
        """Everything that can run out of room."""

    def publish(self) -> None:  # noqa: B027
        """Gives the results their name, once every sink has finished."""


class ResumableSink(Sink):
    """One whose results outlast a run that fails. A journal beside them says which job they are of."""

    #: Each result says which item it is of, so that a gap among them is an item that was skipped.
    names_items: ClassVar[bool] = False
    #: Where the journal lies while results are written, and once they are published.
    journal: Path
    final_journal: Path

    @classmethod
    def resumes(cls, place: Destination) -> bool:
        return True

    @abstractmethod
    def earlier_journal(self) -> Path | None:
        """Where that of the results that are there would be; None if there are none."""

    @abstractmethod
    def keep(self, done: Iterable[int], renumber: Renumber) -> Array:
        """Takes up the earlier results that still hold. Gives their items' present numbers."""

    @abstractmethod
    def keep_unrecorded(self) -> Array:
        """The same for results with no journal, as far as they can be judged by themselves."""

    def keep_below(self, end: int) -> None:
        """After `keep`: the items from this one on will be run again after all."""

    def begin(self, first: Origin | None) -> None:
        """Before the first result of this run is written, and its journal."""

    def write_first(self, records: Sequence[Record], start_journal: Callable[[], None]) -> None:
        """The journal is started as late as can be, but before any older result is replaced."""
        self.begin(records[0].origin)
        start_journal()
        self.write(records)

    def set_aside(self, skipped: Iterable[int], is_past: Callable[[int], bool]) -> None:
        """Marks the older results that this run has not replaced, so that none passes for one of its own."""


def stale_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.stale")


def entry_objection(place: Destination) -> str | None:
    """For a format that has an entry for each item."""
    if place.final:
        return f"{place.suffix} has an entry for each item, and this is read once, at the end; use .npy"
    if place.folder:
        return f"one {place.suffix} file holds all the items; name it, as in results{place.suffix}"
    return None

"""What a source provides."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Record

Records: TypeAlias = Generator[Record, None, None]
#: The numbers of the items that are wanted.
Spans: TypeAlias = Iterable[range]


class Selection(NamedTuple):
    """The files that one ``SRC`` stands for."""

    #: Absolute, and in their order.
    paths: Sequence[str] = ()
    #: The array that is meant, in a format with keys.
    key: str | None = None
    #: The folder that they lie in or below, with a slash at its end; and the rest of ``SRC``.
    root: str = ""
    pattern: str = ""
    #: They come from a folder or a glob.
    listed: bool = False
    #: What the user did not write of each path.
    implied: str = ""
    #: Subfolders were taken too.
    recursive: bool = False

    def shown(self, path: str) -> str:
        return path.removeprefix(self.implied)

    @property
    def folder(self) -> str | None:
        """If every data file in it is an item."""
        return os.path.normpath(self.root) if self.listed and not self.pattern else None


class Source(ABC):
    #: What one of its files holds: a part of every item, one item, or a stretch of consecutive items.
    file_holds: Literal["all", "item", "stretch"] = "all"
    #: Its items arrive when they are ready, and cannot be read again.
    live: bool = False
    #: It does not wait for the pipeline, and ends only when it is stopped.
    is_camera = False
    #: Its items are frames, with times of their own.
    timed: ClassVar[bool] = False
    #: Its items are rows. It may feed several inputs, and pass over so many rows that are empty.
    is_table: ClassVar[bool] = False
    empty_rows = 0
    #: For the first of those rows, the number of the next item.
    gaps: Sequence[int] = ()
    #: Where messages say that its items come from, if it has no count.
    noun: ClassVar[str] = "from stacks"
    selection: Selection = Selection()
    #: None where only reading to the end tells.
    count: int | None = None
    #: Another process can read any item without a pass over those before it.
    addressable: bool = False

    @abstractmethod
    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        """Blocks hold a multiple of ``unit`` rows where they can. Without a count, there is one span."""

    def has(self, count: int) -> bool:
        """Whether that many more items can be read without waiting for them to arrive."""
        return True

    @property
    def dropped(self) -> int:
        """How many frames a camera has left out."""
        return 0

    def stop(self) -> None:  # noqa: B027
        """Ends any wait for items to arrive. A signal handler may call it."""

"""Finds the line and column of any value in a loaded document."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeAlias

from gpuflow.errors import GpuflowError, Location, UseSite

#: A line and a column.
Mark: TypeAlias = tuple[int, int]


class MarkedDict(dict[Any, Any]):
    """A YAML mapping that knows where its keys and values are."""

    __slots__ = ("key_marks", "marks")

    def __init__(self) -> None:
        self.marks: dict[Any, Mark] = {}
        self.key_marks: dict[Any, Mark] = {}


class MarkedList(list[Any]):
    __slots__ = ("marks",)

    def __init__(self) -> None:
        self.marks: dict[int, Mark] = {}


class Cursor:
    """A value in a document. As a context manager, it locates the errors that have no location yet.

    Indexing never fails: a key that is absent stands where its parent does. A document that came from Python
    has no lines, so its locations are paths such as ``<pipeline>.nodes[2].shape``.
    """

    __slots__ = ("file", "key", "parent", "use", "value")

    def __init__(
        self, value: Any, file: str, parent: Cursor | None = None, key: Any = None, use: UseSite | None = None
    ) -> None:
        self.value = value
        self.file = file
        self.parent = parent
        self.key = key
        self.use = use

    def __contains__(self, key: Any) -> bool:
        if isinstance(self.value, dict):
            return key in self.value
        return isinstance(self.value, list | tuple) and isinstance(key, int) and key < len(self.value)

    def __getitem__(self, key: Any) -> Cursor:
        return Cursor(self.value[key], self.file, self, key, self.use) if key in self else self

    @property
    def location(self) -> Location:
        return self._located_by("marks")

    @property
    def key_location(self) -> Location:
        return self._located_by("key_marks")

    def _located_by(self, marks: str) -> Location:
        if self.parent is None:
            marked = isinstance(self.value, MarkedDict | MarkedList)
            return Location(self.file, 1, 1, self.use) if marked else Location(self.file)
        container = self.parent.value
        if isinstance(container, MarkedDict | MarkedList):
            line, column = getattr(container, marks, container.marks)[self.key]
            return Location(self.file, line, column, self.use)
        step = f".{self.key}" if isinstance(container, dict) else f"[{self.key}]"
        return Location(self.parent.location.file + step)

    def __enter__(self) -> Cursor:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, GpuflowError):
            error.location = error.location or self.location
            if self.use and not error.location.use:
                error.location = replace(error.location, use=self.use)

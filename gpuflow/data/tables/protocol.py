"""What the reader of one table provides."""

from __future__ import annotations

import gzip
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from typing import IO, Any, ClassVar, NamedTuple, TypeAlias

#: A list of Python's values, or an Arrow array.
Cells: TypeAlias = Any
#: Of a file that a cell or a shard's member holds.
MOST_FILE_BYTES = 256 << 20
#: So many rows tell a table's columns, and what they hold.
SAMPLE_ROWS = 100
#: Before the number of a column that has no name.
UNNAMED = "column "


class Block(NamedTuple):
    columns: Mapping[str, Cells]
    rows: int
    #: What messages call the row at a position, such as ``line 7``.
    place: Callable[[int], str]
    #: By position, why a row cannot be read. Its cells are only stand-ins.
    problems: Mapping[int, str] = {}
    #: For each empty row that was passed over, how many of these stand before it.
    gaps: Sequence[int] = ()


Blocks: TypeAlias = Generator[Block, None, None]


class Table(ABC):
    """It holds nothing open between its calls. Make them inside `reading`, which names the file."""

    #: Every cell is text, which may spell a number.
    is_spelt: ClassVar[bool] = False
    #: A row may have a column that none of the first rows has.
    is_open_ended: ClassVar[bool] = False
    #: By the name of each column, some of its values.
    examples: Mapping[str, Sequence[Any]]
    #: None where only reading to the end tells.
    count: int | None = None
    #: The columns whose numbers have decimal commas.
    with_commas: Collection[str] = ()

    @abstractmethod
    def __init__(self, path: str, hoped: Collection[str]) -> None:
        """``hoped`` are names that its header may have, as `folded` gives them."""

    @abstractmethod
    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        """Of these columns, or of all. Only a table with a count takes a ``first`` row."""

    def for_keeping(self, cells: Cells) -> Cells:
        """As they go to the results."""
        return cells


def values_of(cells: Cells) -> list[Any]:
    """A time that Python cannot hold, such as a date that stands for never, is Arrow's text for it."""
    try:
        return cells if isinstance(cells, list) else list(cells.to_pylist())
    except (OverflowError, ValueError):
        if "date" not in (kind := str(cells.type)) and "time" not in kind and "duration" not in kind:
            raise
    if len(cells) > 1:
        return [it for at in range(len(cells)) for it in values_of(cells[at : at + 1])]
    return [cells.to_string(skip_new_lines=True, container_window=1 << 30)[1:-1]]


def folded(name: str) -> str:
    return " ".join(name.split()).casefold()


def unpacked(path: str) -> IO[bytes]:
    opener: Callable[..., IO[bytes]] = gzip.open if path.lower().endswith("gz") else open  # type: ignore[assignment]
    return opener(path, "rb")


def by_column(rows: Sequence[Mapping[str, Any]], names: Iterable[str] | None) -> dict[str, list[Any]]:
    """None stands for what a row lacks."""
    every = dict.fromkeys(name for row in rows for name in row) if names is None else names
    return {name: [row.get(name) for row in rows] for name in every}


def lines_of(numbers: Sequence[int]) -> Callable[[int], str]:
    return lambda at: f"line {numbers[at]}"

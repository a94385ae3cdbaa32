"""``-i NAME=SRC``: the items of all inputs, side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

from gpuflow.data import formats, listing
from gpuflow.data.convert import check_numeric
from gpuflow.data.feeds import FilePerItem, OneItem, Rows, StandardInput
from gpuflow.data.formats.base import reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.ports import Port, Value, subject
from gpuflow.data.shapes import check_shape
from gpuflow.data.table import Table
from gpuflow.errors import InputError, UsageError, notice, suggest

Feed: TypeAlias = OneItem | Rows | FilePerItem | StandardInput


def open_inputs(bindings: Mapping[str, str], ports: Mapping[str, Port], limit: int | None) -> Inputs:
    """List the folders and check the headers of single files. No item is read yet."""
    if limit is not None and limit < 1:
        raise UsageError(f"--items is {limit}; expected 1 or more")
    for name, source in bindings.items():
        if name not in ports:
            raise UsageError(f"the pipeline has no input '{name}'{suggest(name, ports)}")
        if not source:
            raise UsageError(f"input '{name}' is bound to nothing; expected a file, a folder, a glob or '-'")
    if len(piped := [name for name, source in bindings.items() if source == "-"]) > 1:
        raise UsageError(f"stdin can feed one input, and {' and '.join(piped)} ask for it; use files")
    # In the pipeline's order, so that the order of the flags does not change the names of results.
    sources = {name: os.path.expanduser(bindings[name]) for name in ports if name in bindings}
    feeds = {name: _open_feed(source, ports[name]) for name, source in sources.items()}
    return Inputs(
        feeds, limit, [Path(source).absolute() for source in sources.values() if os.path.isdir(source)]
    )


class Inputs:
    """A sequence of items. It can be pickled unless it reads stdin. Leaving it ends its threads."""

    def __init__(self, feeds: dict[str, Feed], limit: int | None, folders: list[Path]) -> None:
        self._feeds, self._limit = feeds, limit
        self._sized = {name: feed for name, feed in feeds.items() if isinstance(feed, Rows | FilePerItem)}
        self._piped = {name: feed for name, feed in feeds.items() if isinstance(feed, StandardInput)}
        self._pipe = next(iter(self._piped.values()), None)
        self._length = self._agreed_length()
        self._iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        #: Folders of which every data file is an item.
        self.folders = folders
        #: Whether output files get a leading item axis.
        self.many = bool(self._sized or self._piped) or limit is not None
        #: None when it depends on stdin.
        self.count = None if self._piped else 1 if self._length is None else self._length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Inputs, (self._feeds, self._length, self.folders)

    def close(self) -> None:
        for iterator in list(self._iterators):
            with contextlib.suppress(ValueError):  # another thread is inside it, and will drop it
                iterator.close()

    @property
    def files(self) -> list[Path]:
        """Every input file, also those past ``--items``."""
        files: list[Path] = []
        for feed in self._feeds.values():
            if isinstance(feed, FilePerItem):
                files += map(Path, feed.paths)
            elif isinstance(feed, StandardInput):
                files += feed.redirected_files()
            else:
                files.append(feed.stored.path)
        return files

    @property
    def random_access(self) -> bool:
        """Whether another process can read any item without a pass over those before it."""
        rows = [feed for feed in self._feeds.values() if isinstance(feed, Rows)]
        return not self._piped and all(feed.stored.file_offset is not None for feed in rows)

    def has(self, count: int) -> bool:
        """Whether that many more items can be read without waiting for stdin."""
        return self._pipe is None or self._pipe.has(count)

    def name(self, index: int) -> str:
        """The stem of the item's output files. No two items share one."""
        return self.file_stems[index] if self.file_stems else listing.index_stem(index)

    def items(self, indexes: Iterable[int] | None = None) -> Iterator[dict[str, Value]]:
        """The items at ``indexes``, or all. Each has a dict of its own, and arrays that are never reused."""
        if self._piped:
            if indexes is not None:
                raise UsageError("stdin can only be read from start to end; give the input as a file")
            indexes = itertools.count() if self._length is None else range(self._length)
        elif indexes is None:
            indexes = range(self.count or 0)
        else:
            indexes = map(self._checked, indexes)
        iterator = self._items(indexes)
        self._iterators.add(iterator)
        return iterator

    def table(self, names: Collection[str]) -> Table | None:
        """All the items, if they consist of these inputs and need nothing done to them."""
        feeds = {name: feed for name, feed in self._feeds.items() if isinstance(feed, Rows)}
        rows = min((feed.chunk_rows for feed in feeds.values()), default=0)
        if not rows or feeds.keys() != set(names):
            return None
        columns = [feed.chunks(rows, self.count or 0) for feed in feeds.values()]
        self._iterators.update(columns)
        return Table(dict(zip(feeds, chunk, strict=True)) for chunk in zip(*columns, strict=True))

    def _items(self, indexes: Iterable[int]) -> Generator[dict[str, Value], None, None]:
        singles = {name: feed for name, feed in self._feeds.items() if isinstance(feed, OneItem)}
        repeated = {name: feed.item(self.count != 1) for name, feed in singles.items()}
        own, *copies = itertools.tee(indexes, 1 + len(self._sized))
        columns = {name: feed.items(copies.pop()) for name, feed in self._sized.items()}
        pipes = {name: feed.items() for name, feed in self._piped.items()}
        with contextlib.ExitStack() as stack:
            for column in (columns := pipes | columns).values():
                stack.callback(column.close)
            for index in own:
                item = repeated.copy()
                for name, column in columns.items():
                    value = next(column, None)
                    if value is None:
                        self._refuse_uneven_pipe(name, str(index))
                        return
                    item[name] = value
                yield item
            # Files have ended too, but may still hold an error that ``indexes`` raised as they read ahead.
            for name, column in columns.items():
                if (name not in pipes or self._length != self._limit) and next(column, None):
                    self._refuse_uneven_pipe(name, "more")

    def _refuse_uneven_pipe(self, name: str, count: str) -> None:
        for other, feed in self._sized.items():
            raise InputError(
                f"'{other}' has {feed.count} items, and '{name}' on stdin has {count}; they must agree"
            )

    def _checked(self, index: int) -> int:
        if not 0 <= index < (self.count or 0):
            raise IndexError(f"there is no item {index} among {self.count}")
        return index

    def _agreed_length(self) -> int | None:
        """How many items the files and ``--items`` allow, if they set any bound."""
        limit = self._limit
        lengths = {min(feed.count, limit or feed.count) for feed in self._sized.values()}
        if len(lengths) > 1:
            counts = ", ".join(f"'{name}' has {feed.count}" for name, feed in self._sized.items())
            raise InputError(
                f"the inputs differ in their number of items: {counts}; they must agree, unless one is "
                "a single item with no item axis, or --items stops short of the difference"
            )
        length = lengths.pop() if lengths else limit
        if limit and length != limit:
            notice(f"--items is {limit}, but the input has only {length}")
        return length

    @property
    def item_files(self) -> Sequence[str]:
        """The files of the first input that has one for each item. Results are named after them."""
        return next((feed.paths for feed in self._feeds.values() if isinstance(feed, FilePerItem)), ())

    @functools.cached_property
    def file_stems(self) -> list[str]:
        """The names of all items if they are named after files, else nothing."""
        if self.item_files:
            return listing.output_stems(self.item_files)
        return [] if self.many or not self._feeds else listing.output_stems([str(self.files[0])])


def _open_feed(source: str, port: Port) -> Feed:
    if source == "-":
        return StandardInput(port)
    path, key = formats.split_key(source)
    with reading(source):
        if os.path.isdir(path):
            return FilePerItem(listing.list_folder(path), key, port)
        if listing.is_glob(path):
            return FilePerItem(listing.list_glob(path), key, port)
        stored = formats.inspect(Path(path).absolute(), key, port)
        if isinstance(stored, StoredImage) or len(stored.shape) != len(port.shape) + 1:
            return OneItem(stored, port)
        check_numeric(stored.dtype, port.dtype, subject(port))
        what = f"{subject(port)} has {stored.shape[0]} items, and each"
        check_shape(stored.shape[1:], stored.dtype, port, what)
        return Rows(stored, port)

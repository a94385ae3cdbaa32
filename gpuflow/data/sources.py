"""``-i NAME=SRC``: the items of all inputs, side by side."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from gpuflow.data import formats, listing
from gpuflow.data.convert import check_numeric
from gpuflow.data.decoding import Decoder
from gpuflow.data.feeds import Feed, FilePerItem, OneItem, Rows, StandardInput
from gpuflow.data.formats.base import reading
from gpuflow.data.formats.image import StoredImage
from gpuflow.data.table import Table
from gpuflow.data.values import Loaded, Origin
from gpuflow.data.video.feed import Clips
from gpuflow.errors import InputError, UsageError, notice, suggest
from gpuflow.ports import Port, check_shape, subject


def open_inputs(
    bindings: Mapping[str, str], ports: Mapping[str, Port], limit: int | None, every: int = 1
) -> Inputs:
    """List the folders and check the headers of single files. No item is read yet."""
    if limit is not None and limit < 1:
        raise UsageError(f"--items is {limit}; expected 1 or more")
    if every < 1:
        raise UsageError(f"--every is {every}; expected 1 or more")
    for name, source in bindings.items():
        if name not in ports:
            raise UsageError(f"the pipeline has no input '{name}'{suggest(name, ports)}")
        if not source:
            raise UsageError(f"input '{name}' is bound to nothing; expected a file, a folder, a glob or '-'")
    if len(piped := [name for name, source in bindings.items() if source == "-"]) > 1:
        raise UsageError(f"stdin can feed one input, and {' and '.join(piped)} ask for it; use files")
    # In the pipeline's order, so that the order of the flags does not change the names of results.
    sources = {name: os.path.expanduser(bindings[name]) for name in ports if name in bindings}
    feeds = {name: _open_feed(source, ports[name], every) for name, source in sources.items()}
    if every > 1 and not any(isinstance(feed, Clips) for feed in feeds.values()):
        raise UsageError("--every keeps some frames of a video, and no input is one")
    folders = [Path(source).absolute() for source in sources.values() if os.path.isdir(source)]
    relative = not any(map(os.path.isabs, sources.values()))
    return Inputs(feeds, limit, folders, os.path.join(os.getcwd(), "") if relative else "")


class Inputs:
    """A sequence of items. It can be pickled if it has ``random_access``. Leaving it ends its threads."""

    def __init__(
        self, feeds: dict[str, Feed | OneItem], limit: int | None, folders: list[Path], start: str = ""
    ) -> None:
        self._feeds, self._limit = feeds, limit
        #: What the user did not write of the files' paths.
        self._start = start
        self._columns = {name: feed for name, feed in feeds.items() if not isinstance(feed, OneItem)}
        self._counts = {name: feed.count for name, feed in self._columns.items() if feed.count is not None}
        self._pipe = next((feed for feed in feeds.values() if isinstance(feed, StandardInput)), None)
        self._clips = next((feed for feed in feeds.values() if isinstance(feed, Clips)), None)
        self._length = self._agreed_length()
        self._iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        #: Folders of which every data file is an item.
        self.folders = folders
        #: Whether output files get a leading item axis.
        self.many = bool(self._columns) or limit is not None
        self.piped, self.has_video = bool(self._pipe), bool(self._clips)
        #: None when it depends on stdin or on video.
        self.count = None if self.piped or self.has_video else 1 if self._length is None else self._length

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Inputs, (self._feeds, self._length, self.folders, self._start)

    def close(self) -> None:
        for iterator in list(self._iterators):
            with contextlib.suppress(ValueError):  # another thread is inside it, and will drop it
                iterator.close()

    @property
    def files(self) -> list[str]:
        """Every input file, also those past ``--items``."""
        return [path for feed in self._feeds.values() for path in feed.paths]

    @property
    def random_access(self) -> bool:
        """Whether another process can read any item without a pass over those before it."""
        rows = [feed for feed in self._feeds.values() if isinstance(feed, Rows)]
        return self.count is not None and all(feed.stored.file_offset is not None for feed in rows)

    def has(self, count: int) -> bool:
        """Whether that many more items can be read without waiting for stdin."""
        return self._pipe is None or self._pipe.has(count)

    def name(self, index: int) -> str:
        """The stem of the item's output files. No two items share one."""
        return self.file_stems[index] if self.file_stems else listing.index_stem(index)

    def origin(self, index: int) -> Origin:
        """Of video, only once the item has been read."""
        if self._clips:
            found = self._clips.origin(index)
            return found._replace(source=found.source and found.source.removeprefix(self._start))
        files = self.item_files or (() if self.many else self.files[:1])
        return Origin(index, files[index].removeprefix(self._start) if files else None)

    def indexes_from(self, start: int) -> range:
        return range(start, (self._length or sys.maxsize) if self.count is None else self.count)

    def items(
        self, indexes: Iterable[int] | None = None, decoder: Decoder | None = None, raising: bool = True
    ) -> Iterator[dict[str, Loaded]]:
        """The items at ``indexes``, or all. Each has a dict of its own, and arrays that are never reused.

        The indexes of video are consecutive. Unless ``raising``, an item's error stands for its value.
        """
        if indexes is None:
            indexes = self.indexes_from(0)
        elif self.piped:
            raise UsageError("stdin can only be read from start to end; give the input as a file")
        elif self.count is not None:
            indexes = map(self._checked, indexes)
        iterator = self._items(indexes, decoder, raising)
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

    def _items(
        self, indexes: Iterable[int], decoder: Decoder | None, raising: bool
    ) -> Generator[dict[str, Loaded], None, None]:
        with contextlib.ExitStack() as stack:
            decoder = decoder or stack.enter_context(contextlib.closing(Decoder()))
            singles = {name: feed for name, feed in self._feeds.items() if isinstance(feed, OneItem)}
            repeated = {name: feed.item(self.count != 1, decoder) for name, feed in singles.items()}
            for error in (it for it in repeated.values() if isinstance(it, InputError)):
                raise error
            # A copy that is not read to its end would keep every index; a range needs none.
            copies = len(self._columns) + 1
            own, *others = (
                [indexes] * copies if isinstance(indexes, range) else itertools.tee(indexes, copies)
            )
            uncounted_first = sorted(self._columns.items(), key=lambda pair: pair[0] in self._counts)
            columns = {name: feed.items(others.pop(), decoder) for name, feed in uncounted_first}
            for column in columns.values():
                stack.callback(column.close)
            for index in own:
                item = repeated.copy()
                for name, column in columns.items():
                    value = next(column, None)
                    if value is None:
                        self._check_even(
                            name, index, [it for it in columns if it in item or next(columns[it], None)]
                        )
                        return
                    if raising and isinstance(value, InputError):
                        raise value
                    item[name] = value
                yield item
            # Files have ended too, but may still hold an error that ``indexes`` raised as they read ahead.
            for name, column in columns.items():
                if (name in self._counts or self._length != self._limit) and next(column, None):
                    self._check_even(name, "more", list(self._counts))

    def _check_even(self, name: str, count: int | str, longer: Iterable[str]) -> None:
        place = "on stdin" if self._columns[name] is self._pipe else "from video"
        for other in longer:
            found = f"{self._counts[other]} items" if other in self._counts else "more items"
            raise InputError(f"'{other}' has {found}, and '{name}' {place} has {count}; they must agree")

    def _checked(self, index: int) -> int:
        if not 0 <= index < (self.count or 0):
            raise IndexError(f"there is no item {index} among {self.count}")
        return index

    def _agreed_length(self) -> int | None:
        """How many items the files and ``--items`` allow, if they set any bound."""
        limit = self._limit
        lengths = {min(count, limit or count) for count in self._counts.values()}
        if len(lengths) > 1:
            counts = ", ".join(f"'{name}' has {count}" for name, count in self._counts.items())
            raise InputError(
                f"the inputs differ in their number of items: {counts}; they must agree, unless one is "
                "a single item with no item axis, or --items stops short of the difference"
            )
        length = lengths.pop() if lengths else limit
        if limit and length != limit:
            notice(f"--items is {limit}, but the input has only {length}")
        return length

    @functools.cached_property
    def item_files(self) -> Sequence[str]:
        """The files of the first input that has one for each item. Results are named after them."""
        return next((feed.paths for feed in self._feeds.values() if isinstance(feed, FilePerItem)), ())

    @functools.cached_property
    def file_stems(self) -> list[str]:
        """The names of all items if they are named after files, else nothing."""
        if self.item_files:
            return listing.output_stems(self.item_files)
        return [] if self.many or not self._feeds else listing.output_stems(self.files[:1])


def _open_feed(source: str, port: Port, every: int) -> Feed | OneItem:
    if source == "-":
        return StandardInput(port)
    path, key = formats.split_key(source)
    with reading(source):
        if os.path.isdir(path) or listing.is_glob(path):
            paths = (listing.list_folder if os.path.isdir(path) else listing.list_glob)(path)
            video = formats.suffix_of(paths[0]) in formats.VIDEO_SUFFIXES
            return Clips(paths, port, every) if video else FilePerItem(paths, key, port)
        if formats.suffix_of(path) in formats.VIDEO_SUFFIXES:
            formats.require_file(Path(path))
            return Clips([str(Path(path).absolute())], port, every)
        stored = formats.inspect(Path(path).absolute(), key, port)
        if isinstance(stored, StoredImage) or len(stored.shape) != len(port.shape) + 1:
            return OneItem(stored, port)
        check_numeric(stored.dtype, port.dtype, subject(port))
        what = f"{subject(port)} has {stored.shape[0]} items, and each"
        check_shape(stored.shape[1:], stored.dtype, port, what)
        return Rows(stored, port)

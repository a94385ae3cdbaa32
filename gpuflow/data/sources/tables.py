"""The rows of tables, one file after another, as the items of one or more inputs."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gpuflow.data import registry
from gpuflow.data.background import Prefetched
from gpuflow.data.decoding import Decoder
from gpuflow.data.formats.base import reading
from gpuflow.data.record import Kept, Origin, Record, Rows
from gpuflow.data.sources.protocol import Records, Selection, Source, Spans
from gpuflow.data.sources.stdin import piped_selection
from gpuflow.data.sources.undecoded import decoded
from gpuflow.data.tables import cells, columns
from gpuflow.data.tables.lines import STDIN
from gpuflow.data.tables.protocol import Block, Table, folded
from gpuflow.data.tables.shards import Shard
from gpuflow.errors import InputError, Location, notice
from gpuflow.ports import Port

ALL = "*"
_MOST_GAPS = 1 << 16


class _Opened(NamedTuple):
    table: Table
    path: str
    #: By input, the columns that it takes.
    taken: Mapping[str, Sequence[str]]
    #: The columns that are kept, by their names in the results. None stands for all.
    kept: Mapping[str, str] | None


class Tables(Source):
    """``keys`` has what follows the colon for each input. Only the first file is looked into beforehand."""

    noun = "from a table"
    is_table = True

    def __init__(
        self,
        selection: Selection,
        ports: Mapping[str, Port],
        keys: Mapping[str, str | None],
        keep: Sequence[str],
    ) -> None:
        self._ports, self._keys, self._keep = ports, keys, keep
        self.live = not selection.paths
        self._paths, self._suffix = selection.paths or [STDIN], selection.pattern
        key = ", ".join(f"{name}={it}" for name, it in keys.items() if it) if len(keys) > 1 else selection.key
        self.selection = (piped_selection(next(iter(ports))) if self.live else selection)._replace(key=key)
        self.file_holds = "stretch" if selection.listed else "all"
        self._first: _Opened | None = None
        if not self.live:
            self._counts = [self._open(self._paths[0]).table.count]
            if self._counts[0] is not None:
                self._counts += (self._open(path).table.count for path in self._paths[1:])
                self.count = sum(filter(None, self._counts))

    def has(self, count: int) -> bool:
        return not self.live

    def records(self, spans: Spans, decoder: Decoder, unit: int) -> Records:
        if self.live:
            for record in decoded(self._undecoded(spans), self._ports, decoder, ahead=False):
                yield from (Record(*it) for it in record.rows())
            return
        with contextlib.closing(Prefetched(self._undecoded(spans), 2)) as records:
            yield from decoded(records, self._ports, decoder)

    def _undecoded(self, spans: Spans) -> Records:
        blocks, start, size = None, 0, 0
        with contextlib.ExitStack() as stack:
            for span in spans:
                if blocks is None or span.start < start:
                    stack.close()
                    blocks, start, size = (
                        stack.enter_context(contextlib.closing(self._blocks(span.start))),
                        0,
                        0,
                    )
                while span:
                    if span.start >= start + size:
                        if not (found := next(blocks, None)):
                            break
                        opened, origin, block = found
                        start, size = origin.item, block.rows
                        continue
                    stop = min(span.stop, start + size)
                    yield from self._converted(opened, origin, block, span.start - start, stop - start)
                    span = range(stop, span.stop)

    def _blocks(self, first: int) -> Generator[tuple[_Opened, Origin, Block], None, None]:
        """From that item on, or from an earlier one."""
        item = self.empty_rows = 0
        self.gaps = gaps = list[int]()
        for number, path in enumerate(self._paths):
            row = 0
            if self.count is not None:
                item += (row := min(max(first - item, 0), count := self._counts[number] or 0))
                if row == count:
                    continue
            opened = self._open(path)
            names = opened.kept and {*opened.kept.values()}
            names = None if names is None else {*names, *(it for own in opened.taken.values() for it in own)}
            source = self.selection.shown(path) if self.selection.listed else None
            with reading(self._shown(path)), contextlib.closing(opened.table.blocks(names, row)) as blocks:
                for block in blocks:
                    self.empty_rows += len(block.gaps)
                    gaps += [item + it for it in block.gaps[: _MOST_GAPS - len(gaps)]]
                    listed = {it: it for it in block.columns} if opened.kept is None else opened.kept
                    kept = {
                        name: opened.table.for_keeping(block.columns[own]) for name, own in listed.items()
                    }
                    origin = Origin(
                        item, source, row=row if source else None, kept=Kept(kept, 0) if kept else None
                    )
                    yield opened, origin, block
                    item, row = item + block.rows, row + block.rows
                if self.count is not None and row != self._counts[number]:
                    raise InputError("it has changed during the run")
        if not item:
            notice(f"{self._shown(self._paths[0])} has no rows, so there are no items")

    def _converted(
        self, opened: _Opened, origin: Origin, block: Block, start: int, stop: int
    ) -> Iterator[Record]:
        """A stretch that cannot be converted is halved, until each bad row is alone."""
        shown = self._shown(opened.path)
        problem = (
            next(filter(None, map(block.problems.get, range(start, stop))), None) if block.problems else None
        )
        arrays = {}
        try:
            for name, own in opened.taken.items() if not problem else ():
                what = " or ".join(f"'{it}'" for it in own)
                part = [block.columns.get(it, [None] * block.rows)[start:stop] for it in own]
                name_of = functools.partial(_file_name, shown, block.place, start)
                has_commas = any(it in opened.table.with_commas for it in own)
                arrays[name] = cells.converted(part, self._ports[name], has_commas, what, name_of)
        except InputError as error:
            problem = error.message
        if not problem:
            yield Record(origin.after(start), Rows(arrays, stop - start))
        elif half := (stop - start) // 2:
            yield from self._converted(opened, origin, block, start, start + half)
            yield from self._converted(opened, origin, block, start + half, stop)
        else:
            if isinstance(opened.table, Shard) and "missing" in problem:
                problem += "; a row's members must follow each other (tar --sort=name)"
            failure = InputError(f"{block.place(start)}: {problem}", Location(shown))
            yield Record(origin.after(start), {next(iter(self._ports)): failure})

    def _open(self, path: str) -> _Opened:
        """Later files have the columns of the first, by name."""
        first = self._first
        if first and first.path == path:
            return first
        shown = self._shown(path)
        given = [*filter(None, self._keys.values()), *(() if self._keep == [ALL] else self._keep)]
        hoped = [*given, *(part for it in given for part in it.split(",")), *self._ports]
        hoped += (it for own in first.taken.values() for it in own) if first else ()
        with reading(shown):
            table = open_table(path, self._suffix if self.live else registry.suffix_of(path), hoped)
            if not table.examples:
                return _Opened(table, path, {}, {})
            if first:
                find = (
                    (lambda it, _: columns.find(it, table) or it) if table.is_open_ended else columns.require
                )
                taken = {name: [find(it, table) for it in own] for name, own in first.taken.items()}
                kept = first.kept and {name: find(it, table) for name, it in first.kept.items()}
                return _Opened(table, path, taken, kept)
            taken = {
                name: columns.chosen(port, self._keys[name], table, shown)
                for name, port in self._ports.items()
            }
            listed = (it for key in self._keep if key != ALL for it in columns.named(key, table))
            self._first = _Opened(
                table, path, taken, None if ALL in self._keep else {it: it for it in listed}
            )
        return self._first

    def _shown(self, path: str) -> str:
        return self.selection.shown(path)


def open_table(path: str, suffix: str, hoped: Sequence[str]) -> Table:
    if path != STDIN:
        registry.require_file(Path(path))
    table: Table = registry.load(registry.TYPES[suffix].table)(path, set(map(folded, hoped)))
    return table


def columns_among(path: str, names: Sequence[str]) -> list[str]:
    """All its columns, of which those that have one of these names are spelt so."""
    table = open_table(path, registry.suffix_of(path), names)
    if not table.examples:  # it has no rows, for any input
        return list(names)
    spelt = {columns.find(name, table): name for name in names}
    return [spelt.get(it, it) for it in table.examples]


def _file_name(shown: str, place: Callable[[int], str], start: int, at: int) -> str:
    return f"{shown}: {place(start + at)}"

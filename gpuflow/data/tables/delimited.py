"""CSV and TSV. Every cell is read as text, so that no type is guessed."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuflow.data.tables.lines import LONE_RETURN, NOT_UTF8, stretches, undecoded
from gpuflow.data.tables.protocol import SAMPLE_ROWS, UNNAMED, Block, Blocks, Table, folded, lines_of
from gpuflow.data.text import MOST_CHARACTERS
from gpuflow.errors import InputError, counted, notice

#: No decoded text holds it. A file of one column is not split at its commas.
_NO_DELIMITER = "\ud800"
_NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
#: As opposed to a mark between thousands, as in 1,234.
_DECIMAL_COMMA, _DECIMAL_POINT = (
    re.compile(
        rf"\s*[-+]?(\d+{mark}(\d{{1,2}}|\d{{4,}})|(0|\d{{4,}}){mark}\d+)(e[-+]?\d+)?\s*", re.IGNORECASE
    )
    for mark in (",", r"\.")
)
#: No program that quotes its cells leaves one alone within a cell.
_BARE_QUOTE = re.compile(r'[^\t"\r\n]"[^\t"\r\n]')
_ROWS_OR_CELL = (
    "a quote opens a cell that runs over {} lines, though each looks like a whole row; if they are rows, "
    "put that cell in quotes and double those within it, and if not, name the file .csv"
)
_STRAY_QUOTE = (
    "a quote opens a cell, and does not close it; put the cell in quotes, and double those within it"
)
#: A header is looked for among so many rows that are not empty.
_TOP_ROWS = 8


class _Dialect(NamedTuple):
    delimiter: str
    #: Each delimiter is followed by a space.
    spaced: bool = False
    #: Many programs write TSV without quoting anything. None where the first lines do not tell.
    quotes: bool | None = True


class _Rows(NamedTuple):
    cells: list[list[str]]
    #: The line that each starts on.
    numbers: Sequence[int]
    problems: dict[int, str]


class Delimited(Table):
    is_spelt = True

    def __init__(self, path: str, hoped: Collection[str]) -> None:
        # The module has one limit for the whole process, of 128 KiB.
        csv.field_size_limit(max(csv.field_size_limit(), 4 * MOST_CHARACTERS))
        self._path, self._names, self.examples = path, list[str](), {}
        self._dialect, self._header_line = _Dialect(","), 0
        with contextlib.closing(stretches(path)) as each:
            lines = list(itertools.islice(itertools.chain.from_iterable(_bounded(each)), 20 * SAMPLE_ROWS))
        if not any(map(str.strip, lines)):
            return
        is_tsv = ".tsv" in path[-7:].lower()
        self._dialect, rows, at = _layout(lines, "\t,;|" if is_tsv else ",;\t|", hoped)
        header, self._header_line = rows.cells[at], rows.numbers[at]
        if is_tsv and self._dialect == _Dialect("\t"):
            below = lines[self._header_line :]
            is_bare = _are_rows(below, len(header)) and any(map(_BARE_QUOTE.search, below))
            self._dialect = _Dialect("\t", quotes=False if is_bare else None)
        if problem := rows.problems.get(at):
            raise InputError(f"line {self._header_line}: {problem}")
        if any(map(_NUMBER.fullmatch, header)) and not _names_any(header, hoped):
            raise InputError(
                f"line {self._header_line} holds a number; expected a header with the columns' names. "
                "If it is one, name the column that is meant, as in FILE:COLUMN"
            )
        if any(_is_filled(it) for it in rows.cells[:at]):
            notice(
                f"{path}: the header is on line {self._header_line}, and what stands above it is passed over"
            )
        self._names = _distinct(header)
        body = [it for it in rows.cells[at + 1 :] if len(it) == len(header)][:SAMPLE_ROWS]
        self.examples = {name: [row[place] for row in body] for place, name in enumerate(self._names)}
        if any(_DECIMAL_COMMA.fullmatch(cell) for row in body for cell in row):
            self.with_commas = {
                name
                for name, cells in self.examples.items()
                if any(map(_DECIMAL_COMMA.fullmatch, cells)) or not any(map(_DECIMAL_POINT.fullmatch, cells))
            }

    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        width = len(self._names)
        with contextlib.closing(stretches(self._path)) as each:
            for cells, numbers, problems in _parsed(each, self._dialect) if width else ():
                is_body = np.asarray(numbers) > self._header_line
                taken = is_body.copy()
                if width > 1:
                    is_filled = np.fromiter(map(bool, map(str.strip, map("".join, cells))), bool, len(cells))
                    is_filled[list(problems)] = True
                    taken &= is_filled
                for at in np.flatnonzero(np.fromiter(map(len, cells), int, len(cells)) != width).tolist():
                    if cells[at]:
                        problems.setdefault(
                            at, f"it has {counted(len(cells[at]), 'cell')}, and the header has {width}"
                        )
                    cells[at] = [""] * width
                rows, places = list(itertools.compress(cells, taken.tolist())), np.flatnonzero(taken)
                columns = zip(self._names, zip(*rows, strict=True) if rows else [()] * width, strict=True)
                yield Block(
                    {name: list(it) for name, it in columns if names is None or name in names},
                    len(rows),
                    lines_of(np.asarray(numbers)[places].tolist()),
                    {int(places.searchsorted(at)): it for at, it in problems.items() if taken[at]},
                    places.searchsorted(np.flatnonzero(is_body & ~taken)).tolist(),
                )


def _bounded(each: Iterable[list[str]]) -> Iterator[list[str]]:
    room = MOST_CHARACTERS // 4
    for lines in each:
        yield lines
        if (room := room - sum(map(len, lines))) < 0:
            return


def _parsed(each: Iterable[list[str]], dialect: _Dialect) -> Iterator[_Rows]:
    """A row whose quotes are wrong is its first line alone, so that it swallows no other."""
    rest: list[str] = []
    number = 1
    for more in itertools.chain(each, [[]]):
        lines, cells, starts, problems = rest + more, list[list[str]](), list[int](), {}
        done = 0
        text = "".join(lines)
        if ('"' not in text or dialect.quotes is False) and not ("\n" in text and LONE_RETURN.search(text)):
            cells, starts, done = list(_reader(lines, dialect)), list(range(len(lines))), len(lines)
        while done < len(lines):
            first, reader = done, _reader(map(lines.__getitem__, range(done, len(lines))), dialect)
            try:
                for row in reader:
                    end = first + reader.line_num
                    if dialect.quotes is None and end - done > 1 and _are_rows(lines[done:end], len(row)):
                        problems[len(cells)] = _ROWS_OR_CELL.format(end - done)
                    cells.append(row)
                    starts.append(done)
                    done = end
            except csv.Error as error:
                if more and "end of data" in str(error):
                    break
                if dialect.delimiter != "\t" and '"' in lines[done]:
                    problems[len(cells)] = _STRAY_QUOTE
                cells.append(lines[done].rstrip("\r\n").split(dialect.delimiter))
                starts.append(done)
                done += 1
        for line in undecoded(lines[:done]):
            problems[int(np.searchsorted(starts, line, "right")) - 1] = f"it {NOT_UTF8}"
        yield _Rows(cells, np.array(starts, int) + number, problems)  # type: ignore[arg-type]
        rest, number = lines[done:], number + done
        if sum(map(len, rest)) > MOST_CHARACTERS:
            limit = f"{MOST_CHARACTERS >> 20} MiB"
            raise InputError(
                f"line {number}: a quote is never closed, or its row is over the limit of {limit}"
            )


def _reader(lines: Iterable[str], dialect: _Dialect) -> csv.Reader:  # type: ignore[name-defined]
    quoting: Any = csv.QUOTE_NONE if dialect.quotes is False else csv.QUOTE_MINIMAL
    return csv.reader(
        lines, delimiter=dialect.delimiter, skipinitialspace=dialect.spaced, quoting=quoting, strict=True
    )


def _are_rows(lines: Iterable[str], width: int) -> bool:
    return all(it.count("\t") == width - 1 for it in lines if it.strip())


def _layout(lines: list[str], delimiters: str, hoped: Collection[str]) -> tuple[_Dialect, _Rows, int]:
    """The dialect, the first rows in it, and which of them is the header."""
    readings = []
    for delimiter in delimiters + _NO_DELIMITER:
        rows = next(_parsed([lines], dialect := _Dialect(delimiter)))
        if (found := _header(rows, hoped, delimiter != _NO_DELIMITER)) is None:
            continue
        at, is_sure = found
        header = rows.cells[at]
        if len(header) > 1 and all(it.startswith(" ") for it in header[1:]):
            rows = next(_parsed([lines], dialect := _Dialect(delimiter, spaced=True)))
            at = int(np.searchsorted(rows.numbers, next(_parsed([lines], _Dialect(delimiter))).numbers[at]))
        body = [len(it) == len(header) for it in rows.cells[at + 1 :] if _is_filled(it)]
        fits, is_named = round(sum(body) / len(body), 1) if body else float(not at), _names_any(header, hoped)
        # A title may be the very name that is hoped for.
        is_sure = is_sure or (is_named and fits >= 0.9)
        readings.append(((is_named, is_sure, len(header) > 1, fits, len(header)), dialect, rows, at))
    if not readings:
        raise InputError(f"line 1: {_STRAY_QUOTE}")
    (is_named, _, has_several, *_), dialect, rows, at = max(readings, key=lambda it: it[0])
    for rank, _, other, below in readings if not (is_named or has_several) else ():
        if rank[2] and rank[3] == 1:
            raise InputError(
                f"line {rows.numbers[at]} may be a title above a header on line {other.numbers[below]}, "
                "or the name of the only column; name the column that is meant, as in FILE:COLUMN"
            )
    return dialect, rows, at


def _header(rows: _Rows, hoped: Collection[str], has_several: bool) -> tuple[int, bool] | None:
    """Its position, and whether all that stands above it is plainly a title."""
    cells = rows.cells
    filled = [at for at, row in enumerate(cells) if _is_filled(row)]
    if not (top := filled[:_TOP_ROWS]):
        return None
    if not has_several:
        # A later row may hold the same word, so only an empty line sets a title off.
        below_gap = (at for at in top[1:4] if at - 1 not in top and _names_any(cells[at], hoped))
        return top[0] if _names_any(cells[top[0]], hoped) else next(below_gap, top[0]), True
    used = int(np.median([len(_stripped(cells[at])) for at in filled]).round() + 0.5)
    width = np.bincount([len(cells[at]) for at in filled]).argmax()
    for place, at in enumerate(top):
        row = cells[at]
        is_title = len(_stripped(row)) == 1 < max(used, 2) and (len(row) == 1 or used > 1)
        is_narrow = len(row) < width and at + 1 not in filled and place + 1 < len(top)
        # Its other columns may have no names.
        is_last_named = at + 1 in filled and not any(_names_any(cells[it], hoped) for it in top[place + 1 :])
        is_named = len(row) == width and (width > used or is_last_named) and _names_any(row, hoped)
        if len(row) > 1 and (is_named or not (is_title or is_narrow)):
            is_padded = all(len(cells[it]) > 1 for it in top[:place])
            return at, not place or is_padded or at - 1 not in filled
    return None


def _is_filled(row: Sequence[str]) -> bool:
    return any(map(str.strip, row))


def _stripped(row: Sequence[str]) -> Sequence[str]:
    """Without the empty cells at its end."""
    return row[: max((at + 1 for at, it in enumerate(row) if it.strip()), default=0)]


def _names_any(row: Iterable[str], hoped: Collection[str]) -> bool:
    return any(folded(it) in hoped for it in row)


def _distinct(header: Sequence[str]) -> list[str]:
    """One with no name is called by its number. A repeated one gets spaces, so that it stays ambiguous."""
    names: list[str] = []
    for number, name in enumerate(header, 1):
        name = name.strip() or f"{UNNAMED}{number}"
        while name in names:
            name += " "
        names.append(name)
    return names

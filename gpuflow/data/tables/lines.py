"""Tables with a row on each line: plain text, and JSON lines."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import json
import re
import select
import sys
from collections.abc import Collection, Generator
from typing import Any

from gpuflow.data.tables.protocol import SAMPLE_ROWS, Block, Blocks, Table, by_column, lines_of, unpacked
from gpuflow.data.text import MOST_CHARACTERS
from gpuflow.errors import InputError

STDIN = "stdin"
NOT_UTF8 = "is not UTF-8; save the file as that"
LONE_RETURN = re.compile(r"\r(?![\r\n])")
_READ_BYTES = 1 << 20
#: What stands for the bytes that are not UTF-8.
_UNDECODED = re.compile("[\udc80-\udcff]")


def stretches(path: str) -> Generator[list[str], None, None]:
    """Whole lines with their ends: from stdin, those that have come.

    A return alone ends a line only where most of the first lines end so.
    """
    with contextlib.ExitStack() as stack:
        # A thread that waits in stdin's buffered reader would hold its lock, which Python needs as it exits.
        stream: Any = sys.stdin.buffer.raw if path == STDIN else stack.enter_context(unpacked(path))  # type: ignore[union-attr]
        rest, number, newline = b"", 1, ""
        while (data := stream.read(_READ_BYTES)) != b"" or rest:
            if data is None:  # a parent left the pipe non-blocking
                select.select([stream], [], [])
                continue
            rest += data
            ends = b"\n" if newline else b"[\r\n]"
            if len(rest) > MOST_CHARACTERS and not re.search(ends, rest[: MOST_CHARACTERS + 1]):
                raise InputError(f"line {number} is over the limit of {MOST_CHARACTERS >> 20} MiB")
            end = rest.rfind(b"\n") + 1 if data else len(rest)
            end = end or (0 if newline else rest.rfind(b"\r", 0, -1) + 1)
            text, rest = (
                rest[:end].decode("utf-8" if number > 1 else "utf-8-sig", "surrogateescape"),
                rest[end:],
            )
            if number == 1:
                newline = "\n" * (len(LONE_RETURN.findall(text)) <= text.count("\n") > 0)
            if lines := io.StringIO(text, newline=newline).readlines():
                if number == 1 and (
                    "\0" in lines[0] or lines[0].startswith(("\udcff\udcfe", "\udcfe\udcff"))
                ):
                    raise InputError(f"it {NOT_UTF8} (it may be UTF-16, or no text at all)")
                number += len(lines)
                yield lines


def undecoded(lines: list[str]) -> list[int]:
    """The positions of those that were not UTF-8."""
    if not _UNDECODED.search("".join(lines)):
        return []
    return [at for at, line in enumerate(lines) if _UNDECODED.search(line)]


class TextLines(Table):
    is_spelt = True

    def __init__(self, path: str, hoped: Collection[str]) -> None:
        self._path, self.examples = path, {"text": []}

    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        number = 1
        with contextlib.closing(stretches(self._path)) as each:
            for lines in each:
                problems = dict.fromkeys(undecoded(lines), f"it {NOT_UTF8}")
                cells = list(map(str.rstrip, lines, itertools.repeat("\r\n")))
                yield Block(
                    {"text": cells}, len(lines), lines_of(range(number, number + len(lines))), problems
                )
                number += len(lines)


class JsonLines(Table):
    is_open_ended = True

    def __init__(self, path: str, hoped: Collection[str]) -> None:
        self._path = path
        self._rest = self._blocks()
        #: Stdin cannot be read again.
        self._head: list[tuple[list[dict[str, Any]], Block]] = []
        while not any(row for rows, _ in self._head for row in rows) and (more := next(self._rest, None)):
            self._head.append(more)
            if sum(len(rows) for rows, _ in self._head) >= SAMPLE_ROWS:
                break
        self.examples = by_column([row for rows, _ in self._head for row in rows][:SAMPLE_ROWS], None)
        for _, block in self._head if not self.examples else ():
            for at, problem in block.problems.items():
                raise InputError(f"{block.place(at)}: {problem}")
        if path != STDIN:
            self._rest.close()
            self._head.clear()

    def blocks(self, names: Collection[str] | None, first: int = 0) -> Blocks:
        with contextlib.closing(self._rest if self._path == STDIN else self._blocks()) as rest:
            for rows, block in itertools.chain(self._head, rest):
                yield block._replace(columns=by_column(rows, names))

    def _blocks(self) -> Generator[tuple[list[dict[str, Any]], Block], None, None]:
        number = 1
        with contextlib.closing(stretches(self._path)) as each:
            for lines in each:
                filled = [at for at, line in enumerate(lines) if not line.isspace()]
                bad, rows, problems = set(undecoded(lines)), [], {}
                for position, at in enumerate(filled):
                    row = f"it {NOT_UTF8}" if at in bad else _object(lines[at])
                    if isinstance(row, str):
                        problems[position], row = row, {}
                    rows.append(row)
                place = lines_of([number + at for at in filled])
                gaps = [bisect.bisect(filled, at) for at, line in enumerate(lines) if line.isspace()]
                yield rows, Block({}, len(rows), place, problems, gaps)
                number += len(lines)


def _object(line: str) -> dict[str, Any] | str:
    """Or what is wrong with the line."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError) as error:
        return f"it is not JSON ({getattr(error, 'msg', error)}); expected one object on each line"
    return found if isinstance(found, dict) else 'it is no object; expected a line such as {"text": "..."}'

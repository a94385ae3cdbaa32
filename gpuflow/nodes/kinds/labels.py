"""The files of ``names``: one name a line, or JSON."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path
from typing import Any

from gpuflow.errors import SpecError

_EXPECTED = "expected one name a line, a JSON list of names, or a JSON object of names by number"
_OTHER_FORMS = {
    **dict.fromkeys(
        (".csv", ".tsv"),
        "a table by its suffix, so its first row may be a heading (if it is a name, call the file .txt)",
    ),
    **dict.fromkeys((".yaml", ".yml"), "YAML"),
    ".jsonl": "JSON lines",
    ".pbtxt": "a protocol buffer",
    ".xml": "XML",
}
#: The start of a list or an object, as JSON or Python writes it. ``[PAD]`` is a name.
_STRUCTURE = re.compile(r"""\s*(\[\s*["'\[{]\w|\[\s*\n\s*["'\[{]\s*\S|\{\s*(["'].+["']|\d+)\s*:)""")
_NUMBER_FIRST = re.compile(r"\W?(?P<number>\d{1,9})(?:\W*\s|[:,;|=)\]])\s*(?P<name>\S.*)")
_NUMBER_LAST = re.compile(r"(?P<name>.*\S)[\s:,;|=](?P<number>\d{1,9})")
#: A comma with a space after it parts synonyms.
_DELIMITERS = (re.compile("\t"), re.compile(",(?! )"), re.compile(";"), re.compile(r"\|"))
#: Python's csv module writes two returns on Windows.
_LINE_END = re.compile(r"\r*\n|\r")
#: First lines that are no names.
_PREAMBLES = {
    "starts with a comment": re.compile(r"(#|//) +\S"),
    "is a program's text": re.compile(r"[\w.: \[\]]+= *[\[({]"),
    "is YAML": re.compile(r"(---\n)?(\w+:\n)?(- .+\n)+- .+$"),
}
_MOST_NUMBER = 1 << 22


def read_names(path: Path) -> tuple[str | None, ...]:
    """By number. A number that has none has None."""
    try:
        text = _LINE_END.sub("\n", path.read_bytes().decode("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise SpecError(f"cannot read {path} as UTF-8 text: {error}") from None
    try:
        if "\0" in text:
            raise ValueError("is not UTF-8 text")
        if form := _OTHER_FORMS.get(suffix := path.suffix.lower()):
            raise ValueError(f"is {form}")
        names = _from_json(text) if suffix == ".json" or _STRUCTURE.match(text) else _from_lines(text)
        if not any(it.strip() for it in names if it):
            raise ValueError("is empty")
    except ValueError as problem:
        raise SpecError(f"{path} {problem}; {_EXPECTED}") from None
    return tuple(names)


def _from_json(text: str) -> list[Any]:
    try:
        found = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"is not valid JSON ({error})") from None
    if isinstance(found, dict):
        found = found.get("id2label", found)
    if isinstance(found, list):
        found = {str(number): name for number, name in enumerate(found)}
    if not isinstance(found, dict):
        raise ValueError("holds no list or object of names")
    for key, name in found.items():
        if not (re.fullmatch("[0-9]{1,9}", key) and int(key) < _MOST_NUMBER):
            raise ValueError(
                f"has no 'id2label', and its key '{key}' is no number from 0 to {_MOST_NUMBER - 1:,}"
            )
        if not isinstance(name, str):
            raise ValueError(f"has {json.dumps(name)[:60]} for {key}, which is not text")
    names = {int(key): name for key, name in found.items()}
    return [names.get(number) for number in range(max(names, default=-1) + 1)]


def _from_lines(text: str) -> list[Any]:
    """A line of just one space is a name, since an alphabet has it."""
    trimmed = "\n".join(line if len(line) == 1 else line.strip() for line in text.split("\n"))
    names = trimmed.rstrip("\n").split("\n")
    lines = [name for name in names if name.strip()]
    for problem, form in _PREAMBLES.items():
        if form.match("\n".join(lines)):
            raise ValueError(problem)
    # The first may be a heading.
    if any(_are_numbered(lines[first:], form) for first in (0, 1) for form in (_NUMBER_FIRST, _NUMBER_LAST)):
        raise ValueError(f"has numbered lines, such as '{lines[-1]}'")
    for delimiter in _DELIMITERS:
        if (
            len(counts := {len(delimiter.findall(it)) for it in lines[len(lines) > 2 :]}) == 1
            and 0 not in counts
        ):
            raise ValueError(f"is a table, with rows such as '{lines[-1][:60]}'")
    return names


def _are_numbered(lines: list[str], form: re.Pattern[str]) -> bool:
    """They count up from 0 or 1, with few gaps. In ``class 0`` and ``class 1``, the number is the name."""
    rows = list(itertools.takewhile(bool, map(form.fullmatch, lines)))
    if not 2 <= len(rows) == len(lines):
        return False
    numbers, names = [int(it["number"]) for it in rows if it], {it["name"] for it in rows if it}
    steps = [after - before for before, after in itertools.pairwise(numbers)]
    counts_up = numbers[0] <= 1 and min(steps) > 0 and 2 * steps.count(1) >= len(steps)
    return counts_up and 2 * len(names) > len(rows)

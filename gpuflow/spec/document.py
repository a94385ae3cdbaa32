"""YAML 1.2 to plain Python values that remember where they stood."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from gpuflow import garbage
from gpuflow.errors import Location, SpecError, format_bytes
from gpuflow.spec import limits
from gpuflow.spec.cursor import Cursor, Mark, MarkedDict, MarkedList

_WORDS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,400}")
_PREFIXED = re.compile(r"0o[0-7]{1,400}|0x[0-9a-fA-F]{1,400}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_SPECIAL_FLOAT = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_NEEDS_QUOTES = re.compile(r"""(?<![\w"'])[\w.]+(\[[^\]]*\]|\{[^}]*\})[^\s,\]}]*""")
_KIND_KEY = re.compile(r"[\s{,](?:allocate|copy|compute|kernel|infer|call|use): ")
_STATEMENTS = re.compile(r"[\s{,]do: +[^\s|]")
#: The keys whose text is read by ``compute``, which points into it.
_COMPUTED = ("do", "if", "while", "until")
AS_BLOCK = "write 'do: |', and the statements on indented lines below it"
_STANDARD_TAG = re.compile(r"!|tag:yaml\.org,2002:(str|int|float|bool|null|seq|map|merge)")


def scalar(text: str) -> Any:
    """What unquoted text means in YAML 1.2's core schema."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "0123456789+-.":
        return text
    if "." not in text and _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if _PREFIXED.fullmatch(text):
        return int(text, 0)
    return float(text.replace(".", "")) if _SPECIAL_FLOAT.fullmatch(text) else text


class Code(str):
    """A block of text, with the place of its first line, so that compilers can point into the YAML."""

    start: Mark


def read(path: Path, shown: str | None = None) -> Cursor:
    """``shown`` is what locations call the file."""
    name = shown or str(path)
    try:
        with path.open("rb") as file:
            data = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        hint = (
            f"; name the file, such as {path / 'pipeline.yaml'}"
            if isinstance(error, IsADirectoryError)
            else ""
        )
        if (
            isinstance(error, FileNotFoundError)
            and len(path.parts) == 2
            and not (path.suffix or path.parent.exists())
        ):
            hint = f"; for a model on the hub, write hf://{str(path).removeprefix('hf:')}"
        raise SpecError(f"cannot read the pipeline: {error.strerror}{hint}", Location(name)) from None
    if len(data) > limits.FILE_BYTES:
        message = (
            f"a pipeline is limited to {format_bytes(limits.FILE_BYTES)}; use 'for' and 'init: {{file}}'"
        )
        raise SpecError(message, Location(name, 1, 1))
    return parse(_decode(data, name), name)


def _decode(data: bytes, file: str) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # YAML tells encodings apart as JSON does
    except UnicodeDecodeError as error:
        before = data[: error.start]
        place = Location(file, before.count(b"\n") + 1, error.start - before.rfind(b"\n"))
        raise SpecError(
            f"byte {data[error.start]:#x} is not UTF-8 text; save the file as UTF-8", place
        ) from None


@garbage.collection_paused()
def parse(text: str, file: str) -> Cursor:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    try:
        _refuse_no_break_space(text, file)
        _refuse_excess(text, file)
        return Cursor(_Builder(text, file).document(), file)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except yaml.reader.ReaderError as error:
        found = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text)
        before = text[: found.start() if found else 0]
        place = Location(file, before.count("\n") + 1, len(before) - before.rfind("\n"))
        raise SpecError(f"not YAML text: {error.reason}", place) from None


def _refuse_excess(text: str, file: str) -> None:
    """Counts that need no parsing, which would take seconds on such a file."""
    if text.count(",") + text.count("\n") > limits.VALUES:
        message = f"a pipeline is limited to {limits.VALUES:,} lines and commas; use 'init: {{file}}'"
        raise SpecError(message, Location(file, 1, 1))
    for found in itertools.islice(_KIND_KEY.finditer(text), limits.NODES, None):
        raise SpecError(limits.TOO_MANY_NODES, Location(file, text.count("\n", 0, found.end()) + 1, 1))


def _refuse_no_break_space(text: str, file: str) -> None:
    """Text pasted from a web page has them where YAML needs a space, and looks right."""
    if "\xa0" in text and (found := re.search(r"^ *(?:-|(?:- )?\w+:)?\xa0", text, re.MULTILINE)):
        place = Location(file, text.count("\n", 0, found.start()) + 1, len(found[0]))
        raise SpecError("this is a no-break space (U+00A0); replace it with an ordinary one", place)


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> SpecError:
    mark = error.problem_mark or error.context_mark
    row, column = (mark.line, mark.column) if mark else (0, 0)
    line = "".join(text.split("\n")[row : row + 1])
    message = f"not valid YAML: {error.problem}"
    if "nesting depth" in message:
        message = f"nesting is limited to {limits.NESTING} levels"
    elif "\t" in line[: column + 1]:
        message = "YAML does not allow a tab here; indent with spaces"
    elif _STATEMENTS.search(line[: column + 1]):
        message = f"YAML has cut the statement here; {AS_BLOCK}"
    elif found := next((match for match in _NEEDS_QUOTES.finditer(line) if match.end() > column), None):
        message += f'; inside [] or {{}}, write it in quotes: "{found[0]}"'
    elif error.context and error.context_mark:
        message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    return SpecError(message, Location(file, row + 1, column + 1))


def _mark(event: Any) -> Mark:
    start = event.start_mark
    return start.line + 1, start.column + 1


class _Builder:
    """Builds values from the parser's events, so that limits apply before anything large exists."""

    def __init__(self, text: str, file: str) -> None:
        self.text = text
        self.file = file
        self.events: Iterator[Any] = iter(getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text).get_event, None)
        #: Each anchor's value, with how many values it holds and how deep they nest.
        self.anchors: dict[str, tuple[Any, int, int]] = {}
        self.lines: list[str] = []
        self.values = self.aliased = self.deepest = 0

    def error(self, message: str, event: Any) -> SpecError:
        return SpecError(message, Location(self.file, *_mark(event)))

    def document(self) -> Any:
        next(self.events)
        if isinstance(start := next(self.events), yaml.StreamEndEvent):
            raise self.error("the file is empty; a pipeline needs 'version: 1' and 'nodes'", start)
        root = self.value(first := next(self.events), 0)
        if not isinstance(root, dict):
            raise self.error("a pipeline is a mapping with 'version: 1' and 'nodes'", first)
        for event in self.events:
            if isinstance(event, yaml.NodeEvent) and getattr(event, "value", True):
                raise self.error("a file holds one pipeline; remove the second YAML document", event)
        return root

    def value(self, event: Any, depth: int, inside: str = "") -> Any:
        """``inside`` is the bracket around a value in flow style."""
        if type(event) is yaml.ScalarEvent and not (event.tag or event.anchor) and depth <= self.deepest:
            self.values += 1  # nearly all of a large file, with nothing more to record or check
            return self.scalar(event, inside)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(event, depth)
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise self.error(f"YAML tags such as {event.tag} are not supported", event)
        values_before, deepest_before = self.values, self.deepest
        self.values += 1
        self.deepest = depth
        self.check_depth(event)
        if isinstance(event, yaml.ScalarEvent):
            value = self.scalar(event, inside)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self.sequence(depth + 1, bool(event.flow_style))
        else:
            value = self.mapping(depth + 1, bool(event.flow_style))
        if event.anchor:
            self.anchors[event.anchor] = value, self.values - values_before, self.deepest - depth
        self.deepest = max(self.deepest, deepest_before)
        return value

    def check_depth(self, event: Any) -> None:
        if self.deepest > limits.NESTING:
            raise self.error(f"nesting is limited to {limits.NESTING} levels", event)

    def alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self.anchors:
            raise self.error(f"*{event.anchor} needs an anchor &{event.anchor} that ends above it", event)
        value, size, height = self.anchors[event.anchor]
        self.values += size
        self.aliased += size
        self.deepest = max(self.deepest, depth + height)
        self.check_depth(event)
        if self.aliased > limits.ALIASED_VALUES:
            raise self.error(f"aliases are limited to repeating {limits.ALIASED_VALUES:,} values", event)
        return value

    def scalar(self, event: Any, inside: str) -> Any:
        if event.style or (event.tag and event.tag.endswith(("str", "!"))):
            return self.code(event) if event.style == "|" else event.value
        text = first = event.value
        # Inside [] and {}, YAML cuts ceil_div(n, 4) at the comma: join the pieces again.
        while inside and "(" in text and text.count("(") > text.count(")"):
            piece = next(self.events)
            if not isinstance(piece, yaml.ScalarEvent) or len(text) > limits.EXPRESSION_CHARACTERS:
                raise self.error(
                    f"'(' is never closed in '{text}'; write the whole expression in quotes", event
                )
            if piece.value:
                text += f", {piece.value}"
        if text != first and inside == "{":
            next(self.events)  # the last piece was read as a key, with no value
        return scalar(text)

    def code(self, event: Any) -> Code:
        self.lines = self.lines or self.text.split("\n")
        code, row = Code(event.value), event.start_mark.line + 1
        pairs = zip(self.lines[row : row + code.count("\n") + 1], code.split("\n"), strict=False)
        indent = next((len(written) - len(kept) for written, kept in pairs if kept), 0)
        code.start = row + 1, indent + 1
        return code

    def sequence(self, depth: int, flow: bool) -> MarkedList:
        items = MarkedList()
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            items.marks[len(items)] = _mark(event)
            items.append(self.value(event, depth, "[" if flow else ""))
        return items

    def mapping(self, depth: int, flow: bool) -> MarkedDict:
        items = MarkedDict()
        merged: list[Any] = []
        while not isinstance(key_event := next(self.events), yaml.MappingEndEvent):
            key = self.value(key_event, depth)
            if isinstance(key, dict | list):
                raise self.error("a key must be text; quote text that starts with { or [", key_event)
            if key in items:
                raise self.error(
                    f"'{key}' is given twice, first on line {items.key_marks[key][0]}", key_event
                )
            value = self.value(event := next(self.events), depth, "{" if flow else "")
            if key in _COMPUTED and type(value) is str and isinstance(event, yaml.ScalarEvent):
                value, (row, column) = Code(value), _mark(event)
                value.start = row, column + bool(event.style)
            if key == "<<" and not getattr(key_event, "style", None):
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, MarkedDict) for other in merged):
                    raise self.error("<< merges a mapping or a list of mappings", event)
            else:
                items[key], items.marks[key], items.key_marks[key] = value, _mark(event), _mark(key_event)
        for other in merged:
            for key in other:
                if key not in items:
                    items[key] = other[key]
                    items.marks[key], items.key_marks[key] = other.marks[key], other.key_marks[key]
        return items

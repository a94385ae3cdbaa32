"""Preprocessed C++ as tokens that can be edited without moving any line."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass

#: The namespace of what edits call. The space parts it from a colon before it.
OURS = " ::gpuflow::host::"

_MARKER = re.compile(r'^# (\d+) "((?:[^"\\]|\\.)*)"([ \d]*)\n', re.MULTILINE)
_TOKEN = re.compile(
    r"""((?:\s|(?<![^\n])\#[^\n]*)*)
    ( (?:u8|[uUL])?R"([^(\s]*)\((?s:.*?)\)\3"
    | (?:u8|[uUL])?(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)+')
    | \.?\d(?:[eEpP][-+]|'\w|[\w.])*
    | [\w$]+
    | ::|->|<<=?|>>=|&&|\|\||[-+*/%&|^<>=!]=
    | \S | \Z )""",
    re.VERBOSE,
)
_DEVICE_PRAGMA = re.compile(r"#\s*pragma\s+(unroll|nounroll|nv_|hd_|omp).*")
_EXECUTION_SPACE = re.compile(r"\b__(host|device|forceinline)__\b")
_OPENERS = ("(", "[", "{")
_CLOSERS = (")", "]", "}")


@dataclass(slots=True)
class Token:
    #: As the source has it.
    text: str
    #: What will be compiled in its place.
    output: str
    #: White space, directives and whole library headers.
    before: str
    file: str
    line: int
    #: For an opening bracket, the index of the one that closes it; otherwise its own.
    last: int

    @property
    def is_word(self) -> bool:
        return self.text.isidentifier()


class Tokens(list[Token]):
    """The tokens of the user's own files. The last one is empty."""

    def __init__(self, preprocessed: str, own_headers: str) -> None:
        super().__init__()
        opened: list[Token] = []
        pending: list[str] = []
        for marker, text, file, line, library in _regions(preprocessed, own_headers):
            pending.append(marker)
            if library:
                pending.append(_EXECUTION_SPACE.sub("", text) if "__device__" in text else text)
                continue
            for space, word, _ in _TOKEN.findall(_DEVICE_PRAGMA.sub("", text)):
                pending.append(space)
                line += space.count("\n")
                if not word:
                    continue
                token = Token(word, word, "".join(pending), file, line, len(self))
                pending.clear()
                if word in _OPENERS:
                    opened.append(token)
                elif word in _CLOSERS and opened:
                    opened.pop().last = len(self)
                self.append(token)
                line += word.count("\n")
        self.append(Token("", "", "".join(pending), "", 0, len(self)))

    def render(self) -> str:
        return "".join(token.before + token.output for token in self)

    def erase(self, start: int, end: int) -> None:
        for token in self[start:end]:
            token.output = ""

    def words(self, start: int, end: int) -> set[str]:
        return {token.text for token in self[start:end] if token.is_word}

    def level(self, start: int, end: int) -> Iterator[int]:
        """The indexes from ``start``, passing over whatever is in brackets."""
        while start < end:
            yield start
            start = self[start].last + 1

    def find(self, start: int, *texts: str) -> int:
        """The next of ``texts`` outside brackets, or else the end of the enclosing ones."""
        stops = (*texts, *_CLOSERS, "")
        return next(index for index in self.level(start, len(self)) if self[index].text in stops)

    def skip(self, index: int) -> int:
        """The index after a token, with all that it opens: template arguments too."""
        if self[index].text != "<" or not self[index - 1].is_word:
            return self[index].last + 1
        return self._after_angles(index, False) or self._after_angles(index, True) or index + 1

    def _after_angles(self, start: int, spaced_means_less: bool) -> int | None:
        depth = 1
        for index in self.level(start + 1, len(self)):
            token = self[index]
            if token.text == "<" and self[index - 1].is_word:
                spaced = bool(token.before and self[index + 1].before)
                depth += not (spaced and spaced_means_less)
            elif token.text == ">":
                depth -= 1
                if not depth:
                    return index + 1
            elif token.text in (";", *_CLOSERS) or (token.text == "{" and self[index - 1].text == ")"):
                break
        return None


def _regions(text: str, own_headers: str) -> Iterator[tuple[str, str, str, int, bool]]:
    """Each line marker and the text after it, with its file, its first line and whether it is a library's."""
    libraries: set[str] = set()
    markers = list(_MARKER.finditer(text))
    for marker, end in zip(markers, [*(one.start() for one in markers[1:]), len(text)], strict=True):
        file = unescape(marker[2])
        if {"1", "3"} <= set(marker[3].split()) or file.startswith(own_headers):
            libraries.add(file)
        yield marker[0], text[marker.end() : end], file, int(marker[1]), file in libraries


def unescape(name: str) -> str:
    if "\\" not in name:
        return name
    raw = codecs.decode(name.encode(errors="surrogateescape"), "unicode_escape").encode("latin-1")
    return raw.decode(errors="surrogateescape")

"""Reads CUDA files, and finds the user's headers that they include without running a compiler."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpuflow.errors import SpecError, suggest
from gpuflow.kernels.model import Source
from gpuflow.kernels.unit import INLINE_FILE

_COMMENT_OR_TEXT = re.compile(r'"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|//[^\n]*|/\*.*?\*/', re.DOTALL)
_HEADER = r'"[^"\n]+"|<[^>\n]+>'
_INCLUDE = re.compile(rf"(?:#[ \t]*include(?:_next)?|__has_include[ \t]*\()[ \t]*({_HEADER}|\w+)")
_HEADER_MACRO = re.compile(rf"#[ \t]*define[ \t]+(\w+)[ \t]+({_HEADER}|\w.*)")


def read_source(path: Path) -> str:
    """The text of a file with plain line ends. Errors have no location."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        neighbours = sorted(file.name for file in path.parent.glob("*.cu*"))
        raise SpecError(f"source file {path} does not exist{suggest(path.name, neighbours)}") from None
    except OSError as error:
        raise SpecError(f"cannot read source file {path}: {error.strerror}") from None
    text = _decode(data)
    if "\0" in text:
        raise SpecError(f"{path} is a binary file; expected CUDA C++ text, such as a .cu file")
    return text


def _decode(data: bytes) -> str:
    """Bytes of a legacy code page, which stand in comments and messages, become U+FFFD."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_comments(text: str) -> str:
    return _COMMENT_OR_TEXT.sub(
        lambda match: " " if match[0].startswith("/") else match[0], text.replace("\\\n", "")
    )


def home_folder(source: Source) -> Path:
    """Where ``#include "..."`` looks first: beside the source, or beside the pipeline for inline code."""
    if source.path is not None:
        return source.path.absolute().parent
    if source.origin is not None and os.path.isfile(source.origin.file):
        return Path(source.origin.file).absolute().parent
    return Path.cwd()


def compiled_name(source: Source) -> str:
    """The source's name in compiler messages and line information, which cannot hold every character."""
    return re.sub(r'["\\\x00-\x1f]', "_", str(source.path.absolute())) if source.path else INLINE_FILE


@dataclass(frozen=True)
class Headers:
    """Every file that a source may include, under whatever ``#if``."""

    texts: dict[Path, str]
    #: False when a macro builds the name of a header, which may then be missing here.
    complete: bool


def find_headers(source: Source, macros: str) -> Headers:
    texts: dict[Path, str] = {}
    pending = [(macros + source.text, home_folder(source))]
    computed: set[tuple[str, Path]] = set()
    definitions: dict[str, set[str]] = {}

    def follow(header: str, folder: Path) -> None:
        for path in _candidates(header, folder, source):
            if (real := path.resolve()) not in texts:
                texts[real] = _read_header(real)
                pending.append((texts[real], path.parent))

    while pending:
        text, folder = pending.pop()
        code = without_comments(text) if "include" in text or "define" in text else ""
        for macro, value in _HEADER_MACRO.findall(code):
            definitions.setdefault(macro, set()).add(value)
        for header in _INCLUDE.findall(code):
            if header[0] in '"<':
                follow(header, folder)
            else:
                computed.add((header, folder))
        for macro, place in computed:
            for value in definitions.get(macro, ()):
                follow(value, place)
    values = [definitions.get(macro, {"unknown"}) for macro, _ in computed]
    return Headers(dict(sorted(texts.items())), all(value[0] in '"<' for some in values for value in some))


def _candidates(header: str, folder: Path, source: Source) -> Iterator[Path]:
    """All matches, not only the first: the compilers differ in search order."""
    near = [folder, home_folder(source)] if header.startswith('"') else []
    root = [Path("/")] if header[1:2] == "/" else []
    for base in (*near, *source.include, *root):
        if header[0] in '"<' and os.path.isfile(base / header[1:-1]):
            yield base / header[1:-1]


def _read_header(path: Path) -> str:
    try:
        return _decode(path.read_bytes())
    except OSError as error:
        raise SpecError(f"cannot read header {path}: {error.strerror}") from None

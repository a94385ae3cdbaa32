"""What the two compilers are given, and what they give back."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path

#: The file names under which inline code and generated code appear in compiler messages.
INLINE_FILE = "gpuflow_inline.cu"
GENERATED_FILE = "gpuflow_generated.cu"


@dataclass(frozen=True)
class Unit:
    """A whole translation unit. Its flags and function names have been checked."""

    text: str
    #: The name that the user's code has in messages and line information.
    file: str
    #: Where quoted includes look first.
    home: Path
    include: tuple[Path, ...]
    flags: tuple[str, ...]
    arch: str
    functions: tuple[str, ...] = ()


@dataclass(frozen=True)
class Output:
    ptx: str
    cubin: bytes = b""
    #: One for each of the unit's functions.
    symbols: tuple[str, ...] = ()
    #: Holds the assembler's account of each kernel's registers and shared memory.
    log: str = ""


def escaped(text: str) -> str:
    """``text`` in plain ASCII, to stand between quotes in C++ or PTX."""
    plain = set(range(32, 127)) - set(b'"\\')
    return "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(text))


class CompilerFailure(Exception):
    """A compiler refused a unit. ``diagnostics`` turns the log into an error for the user."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log

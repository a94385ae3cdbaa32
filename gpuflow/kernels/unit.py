"""What the two compilers are given, and what they give back."""

from __future__ import annotations

import os
import re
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

    def resources(self, symbol: str) -> tuple[int, int]:
        """A kernel's registers for each thread, and its bytes of static shared memory."""
        usage = re.search(
            rf"(?s)entry function '{re.escape(symbol)}'.*?Used (\d+) registers([^\n]*)", self.log
        )
        if not usage:
            raise CompilerFailure(f"error: the assembler did not report on kernel {symbol}")
        shared = re.search(r"(\d+) bytes smem", usage[2])
        return int(usage[1]), int(shared[1]) if shared else 0


def escaped(text: str) -> str:
    """``text`` in plain ASCII, to stand between quotes in C++ or PTX."""
    plain = set(range(32, 127)) - set(b'"\\')
    return "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(text))


class CompilerFailure(Exception):
    """A compiler refused a unit. ``diagnostics`` turns the log into an error for the user."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log

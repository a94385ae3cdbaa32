"""Finds the host's C++ compiler, and runs it."""

from __future__ import annotations

import functools
import os
import platform
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuflow import cache
from gpuflow.errors import UsageError

FOLDER = Path(__file__).parent
INCLUDE = FOLDER / "include"
_REMEDY = "install g++ or clang++ (on Debian and Ubuntu: apt install g++), or name one in CXX"
_X86_FEATURES = {"avx2": "-mavx2", "fma": "-mfma", "f16c": "-mf16c", "popcnt": "-mpopcnt", "bmi2": "-mbmi2"}


class CompilerFailure(Exception):
    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    is_clang: bool
    flags: tuple[str, ...]
    #: Changes whenever the same source could compile to something else.
    fingerprint: str

    def run(self, arguments: Sequence[str | Path], folder: Path) -> str:
        return _run([*self.command, *self.flags, *map(str, arguments)], folder)


def find_toolchain() -> Toolchain:
    return _find(os.environ.get("CXX", "").strip(), os.environ.get("PATH", os.defpath))


@functools.cache
def _find(chosen: str, search_path: str) -> Toolchain:
    try:
        words = [chosen] if os.path.isfile(chosen) else shlex.split(chosen)
    except ValueError as error:
        raise UsageError(f"CXX is {chosen!r}, which is not a command ({error}); {_REMEDY}") from None
    names = words[:1] or ["g++", "clang++", "c++"]
    program = next(filter(None, (shutil.which(name, path=search_path) for name in names)), None)
    if program is None:
        problem = f"CXX is {chosen!r}, which was not found" if chosen else "none was found"
        raise UsageError(f"the CPU back end needs a C++ compiler to run kernels, and {problem}; {_REMEDY}")
    command = (os.path.abspath(program), *words[1:])
    try:
        version = _run([*command, "--version"], None)
    except CompilerFailure as failure:
        raise UsageError(f"{program} does not work as a C++ compiler; {_REMEDY}\n{failure.log}") from None
    flags = ("-O2", "-fPIC", "-pipe", "-w", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", *_processor_flags())
    own = sorted(path for path in FOLDER.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    system = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    fingerprint = cache.digest(command, version, flags, system, *(path.read_bytes() for path in own))
    return Toolchain(command, "clang" in version, flags, fingerprint)


def _processor_flags() -> list[str]:
    """Named one by one, unlike -march=native, so that machines which share a cache get their own entries."""
    if platform.machine() != "x86_64":
        return []
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as file:
            features = next((line for line in file if line.startswith("flags")), "").split()
    except OSError:
        features = []
    # A shadow stack would take the fiber switch for an attack.
    return ["-fcf-protection=none", *(flag for name, flag in _X86_FEATURES.items() if name in features)]


def _run(command: Sequence[str], folder: Path | None) -> str:
    environment = {**os.environ, "LC_ALL": "C"}
    try:
        result = subprocess.run(
            command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
        )
    except OSError as error:
        raise UsageError(f"cannot run {command[0]} ({error.strerror}); {_REMEDY}") from None
    if result.returncode:
        raise CompilerFailure(result.stderr.decode(errors="replace"))
    return result.stdout.decode(errors="surrogateescape")

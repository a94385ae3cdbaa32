"""Finds the host's C++ compiler, runs it, and loads what it makes."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpuflow import cache
from gpuflow.errors import UsageError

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
    system = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    fingerprint = cache.digest(command, version, flags, system)
    return Toolchain(command, "clang" in version, flags, fingerprint)


@contextlib.contextmanager
def loadable(library: bytes) -> Iterator[str]:
    """A path from which the loader makes a new instance of ``library``.

    The file is in memory, since temporary folders may forbid execution. The link gives it a name that is
    never used again: the loader would answer a name that it knows with the instance that it has.
    """
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        path = Path(folder, "library.so")
        if not hasattr(os, "memfd_create"):
            path.write_bytes(library)
            yield str(path)
            return
        with open(os.memfd_create("gpuflow"), "wb") as file:
            file.write(library)
            file.flush()
            path.symlink_to(f"/proc/self/fd/{file.fileno()}")
            yield str(path)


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

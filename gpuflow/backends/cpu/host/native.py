"""Builds and loads the runtime in ``runtime/``, once for each process."""

from __future__ import annotations

import ctypes
import enum
import functools
import tempfile
import threading
from pathlib import Path

from gpuflow import cache
from gpuflow.backends.toolchain import CompilerFailure, Toolchain, loadable
from gpuflow.errors import UsageError

FOLDER = Path(__file__).parent
INCLUDE = FOLDER / "include"
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_SIGNATURES = {
    "gpuflow_message": (ctypes.c_char_p, ()),
    "gpuflow_open": (_POINTER, (ctypes.c_char_p,)),
    "gpuflow_close": (None, (_POINTER,)),
    "gpuflow_free": (None, (_POINTER,)),
    "gpuflow_variable": (_POINTER, (_POINTER, _SIZE)),
    "gpuflow_parameter_size": (_SIZE, (_POINTER, _SIZE, _SIZE)),
    "gpuflow_run": (ctypes.c_int, (_POINTER, ctypes.c_bool)),
}
_lock = threading.Lock()


class Launch(ctypes.Structure):
    """As in runtime/launch.h."""

    _fields_ = (
        ("library", _POINTER),
        ("arguments", _POINTER),
        ("kernel", ctypes.c_uint),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("lengthy", ctypes.c_bool),
    )


class Outcome(enum.IntEnum):
    """As in runtime/launch.h."""

    FINISHED = 0
    FAILED = 1
    INTERRUPTED = 2
    CLOSED = 3


@functools.cache
def fingerprint(toolchain: Toolchain) -> str:
    """Changes with the compiler, and with this package's code and headers."""
    own = sorted(path for path in FOLDER.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return cache.digest(toolchain.fingerprint, *(path.read_bytes() for path in own))


def runtime(toolchain: Toolchain) -> ctypes.CDLL:
    """The first toolchain to ask builds it: a process has one pool, and one set of signal handlers."""
    with _lock:
        loaded = _loaded()
        if not loaded:
            loaded.append(_load(toolchain))
        return loaded[0]


@functools.cache
def _loaded() -> list[ctypes.CDLL]:
    return []


def _load(toolchain: Toolchain) -> ctypes.CDLL:
    code = cache.cached("host", cache.digest("runtime", fingerprint(toolchain)), lambda: _build(toolchain))
    with loadable(code) as path:
        try:
            library = ctypes.CDLL(path)
        except OSError as error:
            raise UsageError(f"cannot load what {toolchain.command[0]} compiled: {error}") from None
    for name, (result, parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library


def _build(toolchain: Toolchain) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        flags = (
            "-std=gnu++17",
            "-shared",
            "-pthread",
            "-fno-exceptions",
            "-fno-rtti",
            "-fno-strict-aliasing",
        )
        files = ("-I", INCLUDE, FOLDER / "runtime/runtime.cpp", "-o", "runtime.so", "-ldl")
        try:
            toolchain.run([*flags, *files], Path(folder))
        except CompilerFailure as failure:
            raise UsageError(
                f"{toolchain.command[0]} cannot build the CPU back end, which needs C++17; "
                f"name a recent g++ or clang++ in CXX\n{failure.log[:2000]}"
            ) from None
        return Path(folder, "runtime.so").read_bytes()

"""Builds and loads the runtime in ``runtime/``, once for each process."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from gpuflow import cache
from gpuflow.backends.cpu.host.toolchain import FOLDER, INCLUDE, CompilerFailure, Toolchain
from gpuflow.errors import UsageError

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
    code = cache.cached("host", cache.digest("runtime", toolchain.fingerprint), lambda: _build(toolchain))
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

"""Builds and loads ``crew.cpp``."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from pathlib import Path

from gpuflow import cache
from gpuflow.backends.toolchain import CompilerFailure, Toolchain, find_toolchain, loadable
from gpuflow.errors import UsageError, notice

_SOURCE = Path(__file__).with_name("crew.cpp")


@functools.cache
def library() -> ctypes.CDLL | None:
    """None, with a notice, where there is no working C++ compiler."""
    try:
        toolchain = find_toolchain()
        key = cache.digest(_SOURCE.read_bytes(), toolchain.fingerprint)
        with loadable(cache.cached("host", key, functools.partial(_build, toolchain))) as path:
            crew = ctypes.CDLL(path)
    except (UsageError, CompilerFailure, OSError):
        notice("large arrays are staged more slowly without a C++ compiler; install g++ to speed that up")
        return None
    pointer = ctypes.c_void_p
    crew.crew_open.restype, crew.crew_open.argtypes = pointer, []
    crew.crew_grow.restype, crew.crew_grow.argtypes = None, [pointer, ctypes.c_int]
    crew.crew_move.restype = ctypes.c_bool
    crew.crew_move.argtypes = [pointer, pointer, pointer, ctypes.c_int, ctypes.c_int64, ctypes.c_size_t]
    crew.crew_close.restype, crew.crew_close.argtypes = None, [pointer]
    return crew


def _build(toolchain: Toolchain) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        toolchain.run(["-std=c++17", "-shared", "-pthread", _SOURCE, "-o", "crew.so"], Path(folder))
        return Path(folder, "crew.so").read_bytes()

"""Builds and loads ``thread_pool.cpp``."""

from __future__ import annotations

import ctypes
import functools
import tempfile
from pathlib import Path

from gpuflow import cache
from gpuflow.backends.toolchain import CompilerFailure, Toolchain, find_toolchain, loadable
from gpuflow.errors import UsageError, notice

_SOURCE = Path(__file__).with_name("thread_pool.cpp")


@functools.cache
def library() -> ctypes.CDLL | None:
    """None, with a notice, where there is no working C++ compiler."""
    try:
        toolchain = find_toolchain()
        key = cache.digest(_SOURCE.read_bytes(), toolchain.fingerprint)
        with loadable(cache.cached("host", key, functools.partial(_build, toolchain))) as path:
            loaded = ctypes.CDLL(path)
    except (UsageError, CompilerFailure, OSError):
        notice(
            "arrays and photos are staged more slowly without a C++ compiler; install g++ to speed that up"
        )
        return None
    pointer = ctypes.c_void_p
    loaded.pool_open.restype, loaded.pool_open.argtypes = pointer, []
    loaded.pool_grow.restype, loaded.pool_grow.argtypes = None, [pointer, ctypes.c_int]
    loaded.pool_move.restype = ctypes.c_bool
    loaded.pool_move.argtypes = [pointer, pointer, pointer, ctypes.c_int, ctypes.c_int64, ctypes.c_size_t]
    # The same function, called without letting go of the interpreter's lock.
    briefly = ctypes.PYFUNCTYPE(ctypes.c_bool, *loaded.pool_move.argtypes)(("pool_move", loaded))
    loaded.pool_move_briefly = briefly  # type: ignore[attr-defined]
    loaded.read_files.argtypes = [pointer, ctypes.c_int, pointer, ctypes.c_int64, pointer]
    loaded.stat_files.restype, loaded.stat_files.argtypes = None, [pointer, ctypes.c_int, pointer]
    loaded.pool_close.restype, loaded.pool_close.argtypes = None, [pointer]
    return loaded


def _build(toolchain: Toolchain) -> bytes:
    with tempfile.TemporaryDirectory(prefix="gpuflow-") as folder:
        toolchain.run(["-std=c++17", "-shared", "-pthread", _SOURCE, "-o", "thread_pool.so"], Path(folder))
        return Path(folder, "thread_pool.so").read_bytes()

"""Starts the driver while Python is still importing. Either takes some tenths of a second."""

from __future__ import annotations

import contextlib
import ctypes
import threading


def start_first_gpu() -> None:
    """Whatever fails here fails again in ``device.py``, which says why."""
    threading.Thread(target=_start, name="gpuflow-driver").start()


def _start() -> None:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1")
        if not driver.cuInit(0):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)

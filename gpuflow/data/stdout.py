"""Stdout, for data and for text."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import IO, Any

from gpuflow.data.atomic import close_quietly, write_error


class RawStdout(io.FileIO):
    """It waits for a pipe that a parent has left non-blocking, and says what a failure was in writing."""

    def write(self, data: Any) -> int:
        try:
            while (count := super().write(data)) is None:
                select.select([], [self], [])
        except OSError as error:
            # What is still buffered would fail again as Python exits, with a traceback.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self.fileno())
            if isinstance(error, BrokenPipeError):  # a reader that has left is no news
                raise
            raise write_error("stdout", error) from None
        return count


def open_stdout(cleanup: contextlib.ExitStack) -> IO[bytes]:
    """Stdout as it is now, so that descriptor 1 may then be moved to keep prints out of the data."""
    sys.stdout.flush()
    try:
        raw = RawStdout(os.dup(sys.stdout.fileno()), "w")
    except io.UnsupportedOperation:
        return sys.stdout.buffer
    # Closing the buffer itself would wait for a reader that has stalled.
    cleanup.callback(close_quietly, raw)
    return io.BufferedWriter(raw, 1 << 16)


@contextlib.contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Keeps what kernels and Python functions print out of data or JSON on stdout."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)

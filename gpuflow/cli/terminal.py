"""Results go to stdout; errors, notices and progress to stderr."""

from __future__ import annotations

import io
import json
import logging
import sys
import time
import warnings
from typing import Any, TextIO

from gpuflow.data.stdout import RawStdout
from gpuflow.errors import GpuflowError, log, printable
from gpuflow.runtime.tracebacks import users_traceback

_PROGRESS_AFTER_SECONDS = 1.0


def show_notices() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("gpuflow: %(message)s"))
    log.addHandler(handler)
    log.propagate = False
    # Pillow warns of odd metadata and large sizes, for which gpuflow has its own notices and limit.
    warnings.filterwarnings("ignore", module=r"PIL\.")


def report(error: GpuflowError) -> None:
    """An exception from the user's own Python is shown with their part of its traceback."""
    say(f"{users_traceback(error)}{'' if error.location else 'gpuflow: '}{error}", sys.stderr)


def say(text: str, stream: TextIO | None = None) -> None:
    """All that the commands print passes here."""
    print(printable(text), file=stream)


def print_json(value: Any) -> None:
    say(json.dumps(value, indent=1))


def take_stdout() -> None:
    """Whoever prints, a stdout that is full then gives an error that says so."""
    if isinstance(old := sys.stdout, io.TextIOWrapper):
        buffer = io.BufferedWriter(RawStdout(old.fileno(), "w", closefd=False))
        prompt = old.line_buffering or old.write_through
        sys.stdout = io.TextIOWrapper(buffer, old.encoding, "backslashreplace", line_buffering=prompt)


def flush_stdout() -> None:
    if sys.stdout:
        sys.stdout.flush()


class Progress:
    """A bar that appears on a terminal once a run has taken a while."""

    def __init__(self, total: int | None) -> None:
        self._total = total
        self._due = time.monotonic() + _PROGRESS_AFTER_SECONDS if sys.stderr.isatty() else None
        self._bar: Any = None

    def update(self, done: int) -> None:
        if self._due is None or (now := time.monotonic()) < self._due:
            return
        self._due = now + 0.1
        if self._bar is None:
            from rich import console, progress

            columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=self._total)
            self._bar.start()
        self._bar.update(self._task, completed=done)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

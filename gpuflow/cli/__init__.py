"""The command line. A command imports what it needs when it runs, so that ``--help`` is quick."""

from __future__ import annotations

import itertools
import os
import select
import signal
import sys
import threading
import time
from typing import NoReturn

from gpuflow import garbage
from gpuflow.cli.terminal import flush_stdout, report, show_notices, take_stdout
from gpuflow.errors import GpuflowError, OutOfMemoryError, UsageError, notice, redacted

INTERRUPTED = 130
_STOPPING_SECONDS = 3.0


def main() -> NoReturn:
    # Looking for them reads the metadata of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    with garbage.importing():
        from gpuflow.cli.app import app
    take_stdout()
    show_notices()
    _unwind_on_signals()
    try:
        try:
            _refuse_stray_passwords()
            app(prog_name="gpuflow")
        finally:
            flush_stdout()
    except GpuflowError as error:
        report(error)
        sys.exit(error.exit_status)
    except MemoryError as error:
        report(OutOfMemoryError(f"the host has run out of memory{f': {error}' if error.args else ''}"))
        sys.exit(OutOfMemoryError.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        sys.exit(1)
    sys.exit(0)


def _refuse_stray_passwords() -> None:
    """The parser's own message would repeat the argument."""
    for before, argument in itertools.pairwise(sys.argv):
        is_value = argument.startswith("-") or before in ("-i", "--input", "-p", "--param", "--ray")
        if not is_value and redacted(argument) != argument:
            raise UsageError(f"{argument} needs -i before it")


def _unwind_on_signals() -> None:
    """Unwinding lets finished items reach their folder, and discards half-written files."""
    # A job in the background is meant to ignore Ctrl-C.
    stops = [stop for stop in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(stop) != signal.SIG_IGN]

    def interrupt(number: int, frame: object) -> None:
        for stop in stops:  # `timeout` signals twice, and the second would cut the unwinding short
            signal.signal(stop, lambda number, frame: None)
        raise KeyboardInterrupt

    for stop in stops:
        signal.signal(stop, interrupt)
    received, sent = os.pipe()
    os.set_blocking(sent, False)
    signal.set_wakeup_fd(sent, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(received, set(stops)), name="gpuflow-signals", daemon=True).start()


def _watch(received: int, stops: set[int]) -> None:
    """A kernel that never ends holds the main thread where no handler runs. Files are safe either way."""

    def await_stop() -> None:
        while stops.isdisjoint(os.read(received, 4096)):
            pass

    await_stop()
    time.sleep(_STOPPING_SECONDS)
    while select.select([received], [], [], 0)[0]:
        os.read(received, 4096)
    notice("waiting for the work in flight; interrupt again to stop at once")
    await_stop()
    os._exit(INTERRUPTED)

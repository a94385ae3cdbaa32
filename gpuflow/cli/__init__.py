"""The command line. A command imports what it needs when it runs, so that ``--help`` is quick."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

from gpuflow.cli.app import app
from gpuflow.cli.terminal import report, show_notices
from gpuflow.errors import GpuflowError

INTERRUPTED = 130


def main() -> NoReturn:
    show_notices()
    # Unwinding lets finished items reach their folder, and discards half-written files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="gpuflow")
    except GpuflowError as error:
        report(error)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    sys.exit(0)

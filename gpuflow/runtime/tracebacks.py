"""The part of a traceback that lies in the user's own Python."""

from __future__ import annotations

import os
import traceback
from pathlib import Path

from gpuflow.errors import GpuflowError, RunError

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


def users_traceback(error: GpuflowError) -> str:
    """Empty when their code raised nothing. An error from another process brings it along as a note."""
    if error.__cause__ and (isinstance(error, RunError) or not isinstance(error.__cause__, OSError)):
        cause = traceback.TracebackException.from_exception(error.__cause__)
        own = [frame for frame in cause.stack if not frame.filename.startswith((_PACKAGE, "<frozen"))]
        if own and "site-packages" not in own[0].filename:
            cause.stack = traceback.StackSummary.from_list(own)
            return "".join(cause.format())
    return "".join(getattr(error, "__notes__", ()))

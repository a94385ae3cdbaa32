"""Starts the server's other processes."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterable

#: Where this process has found its modules, before any pipeline has added to that.
_PATH = os.pathsep.join(map(os.path.abspath, sys.path))


def start(module: str, link: int, descriptors: Iterable[int], **variables: str) -> subprocess.Popen[bytes]:
    """A session of its own keeps Ctrl-C from it. It ends when its link does."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", f"gpuflow.serve.{module}", str(link)],
        stdin=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": _PATH} | variables,
        pass_fds=(link, *descriptors),
        start_new_session=True,
    )

"""Files that a command writes beside its printed result."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from gpuflow.data.atomic import PendingFile, writing
from gpuflow.errors import UsageError
from gpuflow.tools.workload import Workload


def check_places(places: Mapping[str, Path], workload: Workload) -> None:
    """Refuses, before any work is done, a file that cannot be written or that the run needs."""
    pipeline = workload.pipeline
    needed = (*pipeline.program.files, pipeline.path, *workload.sources.values())
    taken = {os.path.realpath(path): "the pipeline needs" for path in needed if path}
    for flag, path in places.items():
        real = os.path.realpath(path)
        if real in taken:
            raise UsageError(f"{flag} would overwrite {path}, which {taken[real]}; choose another name")
        if os.path.exists(real) and not os.path.isfile(real):
            raise UsageError(f"{flag} takes the name of a file, and {path} is not one")
        if not os.path.isdir(folder := os.path.dirname(real)):
            raise UsageError(f"{flag} cannot write {path}: there is no folder {folder}")
        if not os.access(folder, os.W_OK):
            raise UsageError(f"{flag} cannot write {path}: the folder is read-only")
        taken[real] = f"{flag} writes"


def write(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    with writing(path), contextlib.closing(PendingFile(path.resolve())) as pending:
        pending.file.write(text.encode(errors="replace"))
        pending.sync()
        pending.publish()

"""``gpuflow check``."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from gpuflow.cli import flags
from gpuflow.cli.terminal import print_json, report, say
from gpuflow.errors import GpuflowError, notice
from gpuflow.tools.hints import misread_textures, missing_const


def check_all(paths: Sequence[str], params: Sequence[str] | None, arch: str | None, json: bool) -> int:
    """Goes on after a bad pipeline. Returns the exit status."""
    status = 0
    results: list[dict[str, Any]] = []
    for path in paths:
        try:
            program = flags.load(path, params, arch).plan().program
        except GpuflowError as error:
            report(error)
            status = max(status, error.exit_status)
            results.append({"pipeline": path, "ok": False, "error": str(error)})
            continue
        for line in program.unchecked:
            notice(line)
        hints = [*program.hints, *map(str, missing_const(program) + misread_textures(program))]
        for hint in hints:
            say(hint, sys.stderr)
        found = {"nodes": len(program.nodes), "unchecked": program.unchecked, "hints": hints}
        results.append({"pipeline": path, "ok": True, **found})
        if not json:
            say(f"{path}: ok ({len(program.nodes)} nodes, for {program.target.arch})")
    if json:
        print_json(results)
    return status

"""Settings that ``gpuflow tune`` found, applied to later runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from gpuflow import ops
from gpuflow.nodes.scope import Tuning
from gpuflow.plan.options import Options


def apply(
    path: Path | None,
    program: ops.Program,
    options: Options,
    ordinal: int | None,
    lower: Callable[[ops.Target, Mapping[str, Tuning]], ops.Program],
) -> tuple[ops.Program, Options]:
    """``path`` is the pipeline's file; ``ordinal`` is the GPU, or None for the CPU back end."""
    return program, options

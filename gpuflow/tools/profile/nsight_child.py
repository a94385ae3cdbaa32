"""The process that Nsight Systems watches: it warms up before the recording starts."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow import ops, tracing
from gpuflow.data.record import Item
from gpuflow.errors import GpuflowError
from gpuflow.pipeline import Pipeline
from gpuflow.plan.options import Options
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.inputs import Defaults
from gpuflow.tools import pace
from gpuflow.tools.workload import Workload

#: The ranges around the two parts of a report.
RUN = "run"
ALONE = "one at a time"
_ITEMS_ALONE = 10


class Recording(NamedTuple):
    path: Path
    params: Mapping[str, Any]
    ordinal: int | None
    options: Options
    sources: Mapping[str, str]
    items: int
    decode: str
    every: int
    recursive: bool


def run(job: Recording) -> None:
    workload = Workload(
        Pipeline(job.path, job.params),
        job.ordinal,
        job.options,
        job.sources,
        None,
        job.decode,
        job.every,
        job.recursive,
    )
    program, options = workload.as_run
    with workload.endless() as given, contextlib.ExitStack() as stack:
        items = _with_defaults(program, given)
        # Nsight draws no node's range over the replay of a graph, so a few items also run without one.
        # They have decoders of their own, so that the others do not run ahead before the recording starts.
        with tracing.muted(), replace(workload).endless() as first:
            plain = workload.machine(program, replace(options, graph=False, streams=1, in_flight=1))
            alone = stack.enter_context(Executor(plain))
            pace.warm_up(alone, _with_defaults(program, first))
        executor = stack.enter_context(Executor(workload.machine(program, options)))
        with tracing.span("first items"):
            pace.run_for(executor, items, 0.0, turns=1)
        with tracing.span(RUN):
            pace.run_for(executor, items, 0.0, job.items)
        with tracing.span(ALONE):
            pace.run_for(alone, items, 0.0, min(job.items, _ITEMS_ALONE * program.rows))


def _with_defaults(program: ops.Program, items: Iterator[Item]) -> Iterator[Item]:
    """Default data is then made once, and not again while the recording runs."""
    defaults = Defaults(program)
    for item, row in zip(items, itertools.cycle(range(program.rows))):
        yield {name: item.get(name) or defaults.sample(name, row) for name in program.taken}


if __name__ == "__main__":
    try:
        run(pickle.loads(Path(sys.argv[1]).read_bytes()))
    except GpuflowError as error:
        sys.exit(str(error))

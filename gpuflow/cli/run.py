"""``gpuflow run``: files in, files out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpuflow import garbage, tracing
from gpuflow.cli.piped import stream_piped
from gpuflow.cli.summary import Summary
from gpuflow.cli.terminal import Progress, print_json, say, stdout_to_stderr, writing_stdout
from gpuflow.data.outputs import Outputs, open_outputs
from gpuflow.data.sources import Inputs, open_inputs
from gpuflow.errors import InputError, OutOfMemoryError, RunError, UsageError, notice
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.expect import Expectations, item_values
from gpuflow.runtime.inputs import Defaults
from gpuflow.runtime.pipeline import Pipeline
from gpuflow.runtime.results import Outcome
from gpuflow.tensor import Array
from gpuflow.tools.wording import counted


@dataclass(frozen=True)
class Job:
    pipeline: Pipeline
    sources: Mapping[str, str]
    destinations: Mapping[str, str]
    items: int | None
    resume: bool
    #: Keywords for ``Pipeline.compile``.
    settings: Mapping[str, Any]
    skipping: bool = False
    every: int = 1
    fps: float | None = None


def run_job(job: Job, json: bool) -> None:
    program = job.pipeline.program
    if job.resume and program.written_state:
        raise UsageError(
            f"--resume would skip items that change the state '{program.written_state[0].name}'; run it whole"
        )
    ports = program.input_ports
    results = {name: program.endpoints[name].port for name in (*program.outputs, *program.final)}
    protected = [*program.files, *filter(None, [job.pipeline.path])]
    summary = Summary(program.name)
    # A bare run fills its batch, so that a kernel that is right for the first sample alone does not pass.
    bare = job.items is None and not (job.sources or job.destinations or program.written_state)
    with contextlib.ExitStack() as stack:
        limit = program.batch if bare else job.items
        inputs = stack.enter_context(open_inputs(job.sources, ports, limit, job.every))
        Defaults(program).require(name for name in program.inputs if name not in job.sources)
        outputs = stack.enter_context(
            open_outputs(
                job.destinations,
                results,
                program.final,
                inputs,
                job.resume,
                protected,
                job.skipping,
                job.fps,
                program.rows,
            )
        )
        if json or outputs.uses_stdout:
            stack.enter_context(stdout_to_stderr())
        executor = stack.enter_context(job.pipeline.compile(**job.settings, items=inputs.count))
        summary.backend, summary.description, summary.engines = (
            executor.backend,
            executor.description,
            executor.engines,
        )
        if inputs.many:
            stack.enter_context(garbage.sparing_the_old())
        _stream(executor, inputs, outputs, summary, job.skipping)
        summary.decoded = executor.decoded
        for name in program.final:
            summary.final[name] = executor.read(name)
            outputs.write_final(name, summary.final[name])
        if not (job.sources or job.resume or summary.skipped):
            _check_default_data(executor, summary)
    with writing_stdout(), contextlib.redirect_stdout(sys.stderr if outputs.uses_stdout else sys.stdout):
        print_json(summary.as_json()) if json else say(summary.as_text())


def _stream(executor: Executor, inputs: Inputs, outputs: Outputs, summary: Summary, skipping: bool) -> None:
    pending = outputs.pending()
    written_there = executor.lanes.remote and outputs.folders_only
    write_here = outputs.takes_items and not written_there
    writer = outputs.folder_writer() if written_there else None
    items = executor.lanes.items_from(inputs, pending, writer, lambda: write_here or summary.has_room())
    stream = functools.partial(executor.stream, errors="return" if skipping else "raise")
    batch = executor.plan.program.rows
    results = stream_piped(stream, items, batch, inputs.has) if inputs.piped else stream(items)  # type: ignore[call-overload]
    results = _telling_how_far(results, summary)
    progress = Progress(inputs.count and (inputs.count if pending is None else len(pending)))
    start = time.perf_counter()
    with contextlib.closing(progress), tracing.span("run"):
        for result, index in zip(results, itertools.count() if pending is None else pending, strict=False):
            if isinstance(result, Exception):
                if (
                    executor.lanes.fault
                    or not isinstance(result, InputError | RunError)
                    or isinstance(result, OutOfMemoryError)
                ):
                    raise result
                summary.skip(inputs.origin(index), result)
                continue
            if write_here:
                outputs.write(index, result)
            summary.add(result)
            progress.update(summary.items + len(summary.skipped))
    summary.seconds = time.perf_counter() - start
    if written_there:
        outputs.folder_writer().report_missing(
            inputs.count - len(summary.skipped) if inputs.count else summary.items
        )


def _telling_how_far(results: Iterator[Outcome], summary: Summary) -> Iterator[Outcome]:
    try:
        yield from results
    except RunError as error:
        if summary.items:
            error.message += f" (after {counted(summary.items, 'good item')})"
        raise


def _check_default_data(executor: Executor, summary: Summary) -> None:
    """References describe one item on the initial state. Each row of a batch has default data of its own."""
    program = executor.plan.program
    stateful = bool(program.written_state)

    def lookup(row: int, name: str) -> Array:
        if name not in program.fed:
            return executor.read(name)
        return item_values(program, {each: executor.defaults.sample(each, row) for each in program.inputs})[
            name
        ]

    if program.expect and stateful:
        executor.reset()
    expectations = Expectations(program)
    for name in program.expect:
        if name in program.final and summary.items > 1 and stateful:
            notice(f"'{name}' depends on all the items, so it is not checked; gpuflow verify does that")
            continue
        results = (
            [summary.final] if name in program.final else summary.kept[: 1 if stateful else program.rows]
        )
        for row, result in enumerate(results):
            expectations.check(name, result[name], functools.partial(lookup, row), row)
        summary.checked.append(name)

"""Checks a job, opens its files, and takes its items through an executor."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, cast

from gpuflow import tracing
from gpuflow.data.decoding import Decoder
from gpuflow.data.record import Origin, Record
from gpuflow.data.sinks import destinations
from gpuflow.data.sinks.folder import FolderSink
from gpuflow.data.sinks.stacked import RawStdoutSink
from gpuflow.data.sources.inputs import Inputs
from gpuflow.data.sources.opening import open_inputs
from gpuflow.data.stdout import stdout_to_stderr
from gpuflow.errors import (
    GpuflowError,
    InputError,
    OutOfMemoryError,
    RunError,
    UsageError,
    counted,
    notice,
    suggest,
)
from gpuflow.jobs import refusals
from gpuflow.jobs.defaults import check_default_data, require_defaults
from gpuflow.jobs.head_start import HeadStart
from gpuflow.jobs.outputs import Outputs
from gpuflow.jobs.pairing import Pairing
from gpuflow.jobs.piped import stream_piped
from gpuflow.jobs.resuming import Provenance
from gpuflow.jobs.stopping import interrupts_calling
from gpuflow.jobs.summary import Summary
from gpuflow.runtime.definition import Definition
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.results import Piece

if TYPE_CHECKING:
    from gpuflow.runtime.lanes.ray.cluster import RayLanes

#: Is entered while several items run, with their number if known. It may ask to hear how many are done.
Watcher: TypeAlias = Callable[[int | None], contextlib.AbstractContextManager[Callable[[int], None] | None]]


@dataclass(frozen=True)
class Job:
    pipeline: Definition
    #: By the names of inputs and outputs.
    sources: Mapping[str, str]
    destinations: Mapping[str, str]
    items: int | None = None
    resume: bool = False
    skipping: bool = False
    recursive: bool = False
    every: int = 1
    fps: float | str | None = None
    keep: Sequence[str] = ()
    live: bool = False


def run_job(
    job: Job,
    start: Callable[[int | None, Callable[[Decoder], None]], contextlib.AbstractContextManager[Executor]],
    watcher: Watcher | None = None,
    quiet: bool = False,
) -> Summary:
    """``start`` gives the executor, for a number of items. It may hand its decoder over before it is ready.

    With ``quiet``, nodes print to stderr.
    """
    program, summary = job.pipeline.program, Summary(job.pipeline.name)
    if job.resume and program.written_state:
        raise UsageError(
            f"--resume would skip items that change the state '{program.written_state[0].name}'; run it whole"
        )
    # A bare run fills its batch, so that a kernel that is right for the first sample alone does not pass.
    bare = job.items is None and not (job.sources or job.destinations or program.written_state)
    limit = program.batch if bare else job.items
    joins = any(_is_joined(name, job) for name in job.destinations)
    if job.resume and joins and program.mixes_samples:
        raise UsageError(
            "--resume would give pieces other neighbours, which 'across_samples' lets count; run it whole"
        )
    with contextlib.ExitStack() as stack:
        inputs = stack.enter_context(
            open_inputs(
                job.sources, program.input_ports, limit, job.every, job.recursive, job.keep, job.live, joins
            )
        )
        # It is left after the outputs, so that a second signal does not spoil them.
        interrupts = stack.enter_context(contextlib.ExitStack())
        require_defaults(program, job.sources)
        outputs = stack.enter_context(open_outputs(job, inputs))
        spans = outputs.resume() if job.resume else list(filter(None, [inputs.span]))
        summary.uses_stdout = outputs.uses_stdout
        if job.resume:
            summary.resumed = outputs.resumed
        if quiet or outputs.uses_stdout:
            stack.enter_context(stdout_to_stderr())
        total = None if inputs.count is None else sum(map(len, spans))
        with contextlib.closing(HeadStart(program, inputs, spans)) as early:
            executor = stack.enter_context(start(None if total is None else max(total, 1), early.begin))
        if inputs.cameras:
            interrupts.enter_context(interrupts_calling(inputs.stop_cameras))
        with watcher(total) if watcher and inputs.many else contextlib.nullcontext(None) as progress:
            _Run(executor, inputs, outputs, summary, job.skipping, early).stream(spans, progress)
        if summary.skipped and not (outputs.has_results(summary.items) or summary.resumed):
            outputs.leave_as_found()
            raise RunError(
                f"no item is left: {counted(len(summary.skipped), 'item')} skipped, and nothing written"
            )
        if inputs.cameras and not summary.items:
            raise KeyboardInterrupt
        summary.describe(executor)
        summary.dropped = sum(it.dropped for it in inputs.cameras)
        summary.empty_rows = sum(it.empty_rows for it in inputs.tables)
        outputs.write_final(summary.final)
        if not (job.sources or job.resume or summary.skipped):
            check_default_data(executor, summary)
    return summary


def open_outputs(job: Job, inputs: Inputs) -> Outputs:
    """Checks every destination, and then opens them."""
    program, fps = job.pipeline.program, None if job.fps is None else _rate(job.fps)
    results, places = (*program.outputs, *program.final), []
    for name, text in job.destinations.items():
        if name not in results:
            raise UsageError(f"the pipeline has no output '{name}'{suggest(name, results)}")
        place = destinations.parse(text, program.endpoints[name].port, name in program.final)
        is_joined = _is_joined(name, job) and place.sink is not RawStdoutSink
        can_resume = not (program.written_state or inputs.live)
        places.append(dataclasses.replace(place, fps=fps, can_resume=can_resume, is_joined=is_joined))
        if is_joined and inputs.wholes is inputs:
            place.refuse("it is joined from the pieces of files, and its input is a table")
    if fps and (inputs.timed or not any(place.sink.takes_fps for place in places)):
        notice("--fps has no effect here; it is for writing video from items that have no times of their own")
    protected = [*program.files, *filter(None, [job.pipeline.path])]
    refusals.check(places, inputs, protected, job.resume, job.skipping)
    provenance = functools.partial(Provenance, job.pipeline, job.every, job.resume)
    return Outputs(places, inputs, provenance, program.most_rows)


def _is_joined(name: str, job: Job) -> bool:
    """Without files to cut, the result of each item is that of a piece."""
    end = job.pipeline.program.endpoints.get(name)
    return bool(end and end.port.join and end.port.join.input in job.sources)


def _rate(fps: object) -> float:
    with contextlib.suppress(ValueError, ZeroDivisionError):
        above, slash, below = str(fps).partition("/")
        if 0.001 <= (rate := float(above) / float(below if slash else 1)) <= 1000:
            return rate
    raise UsageError(f"--fps is {fps}; expected a number or a ratio, such as 30000/1001, from 0.001 to 1000")


@dataclass
class _Run:
    executor: Executor
    inputs: Inputs
    outputs: Outputs
    summary: Summary
    skipping: bool
    early: HeadStart

    def stream(self, spans: Sequence[range], progress: Callable[[int], None] | None) -> None:
        outputs, summary, lanes = self.outputs, self.summary, self.executor.lanes
        pairing = Pairing(lanes.plan.program.draws and not lanes.remote)  # workers number their own
        folders = outputs.delegate() if lanes.remote and outputs.takes_items else []
        pieces = self._pieces(pairing, self._records(spans, folders) if spans else ())
        write = outputs.write if outputs.takes_items else None
        start = time.perf_counter()
        with tracing.span("run"):
            for origin, piece in pairing.results(pieces):
                if isinstance(piece, Exception):
                    self._require_skippable(piece, origin)
                    summary.skip(origin, piece)
                    outputs.skip(origin)
                    continue
                if write:
                    write(Record(origin, piece))
                summary.add(piece)
                if progress:
                    progress(summary.items + len(summary.skipped))
        summary.seconds = time.perf_counter() - start
        for folder in folders:
            folder.report_missing(summary.resumed + summary.items)

    def _records(self, spans: Sequence[range], folders: Sequence[FolderSink]) -> Iterable[Record]:
        """Makes default data and opens the first file now, so that they are not part of the rate."""
        lanes, inputs = self.executor.lanes, self.inputs
        if lanes.remote:
            from gpuflow.jobs.shards import assigned

            needed_here = self.outputs.takes_items and not folders
            return assigned(
                cast("RayLanes", lanes),
                inputs,
                spans,
                folders,
                lambda: needed_here or self.summary.has_room(),
            )
        for name in lanes.plan.program.inputs:
            if name not in inputs.opened:
                self.executor.defaults.sample(name)
        return self.early.records(lanes.decoder, lanes.unit)

    def _pieces(self, pairing: Pairing, records: Iterable[Record]) -> Iterator[Piece]:
        items = pairing.items(records)
        stream = functools.partial(self.executor.pieces, raising=not self.skipping)
        try:
            yield from (
                stream_piped(stream, items, self.executor.lanes.rows, self.inputs.has)
                if self.inputs.live
                else stream(items)
            )
        except RunError as error:
            self._name_item(error, pairing.awaited)
            raise
        except InputError as error:
            if self.inputs.tables:
                self._name_item(error, pairing.awaited)
            raise

    def _name_item(self, error: GpuflowError, origin: Origin | None) -> None:
        """A GPU reports a fault late, so that may be of any item in flight."""
        if origin and self.inputs.many:
            which = "in or after" if self.executor.lanes.fault else "in"
            error.message += f" ({which} item {origin.item}{f', {origin.source}' * bool(origin.source)})"

    def _require_skippable(self, error: Exception, origin: Origin) -> None:
        lanes = self.executor.lanes
        if lanes.fault or not isinstance(error, InputError | RunError) or isinstance(error, OutOfMemoryError):
            raise error
        if error.spoils_state:
            self._name_item(error, origin)
            state = lanes.plan.program.written_state[0].name
            error.message += f"; it cannot be skipped, as the state '{state}' would be wrong"
            raise error

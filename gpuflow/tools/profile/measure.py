"""The passes that make a profile.

Timers slow a pipeline down, and steps that overlap slow each other down. So the rate comes from a machine
with no timers, the steps' own times from one that runs a step at a time, and the timeline from a third.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter, sleep
from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.backends.protocol import Machine
from gpuflow.data.ports import Item, Resident
from gpuflow.plan.model import Plan
from gpuflow.plan.options import Options
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.inputs import shape_of
from gpuflow.tools import pace
from gpuflow.tools.observed import ObservedMachine, Phase
from gpuflow.tools.profile.model import Arrival, Cost, Decoding, HostTimes, Profile, Span
from gpuflow.tools.profile.timers import HostTimer, Timer
from gpuflow.tools.workload import Workload

#: A timeline shows this many items, or fewer if they have too many steps.
_SHOWN_ITEMS = 12
_SHOWN_SPANS = 4000
#: Items that are taken at once, and the least time for which the decoders are then left to themselves.
_HANDFUL, _REST_SECONDS = 16, 0.01


def measure(workload: Workload, seconds: float = 1.0) -> Profile:
    """``seconds`` is the length of the pass that gives the rate, unless the workload counts its items."""
    brief = seconds / 4
    with workload.endless() as items:
        with Executor(machine := workload.machine(*workload.as_run)) as executor:
            plan, batch = executor.plan, executor.plan.program.batch or 1
            pace.warm_up(executor, items, brief)
            plain = pace.run_for(executor, items, seconds, workload.items)
            lone = _lone_latency(executor, items, brief)
            host = _host_times(machine, items, brief)
            arrivals = _arrivals(executor, items)
        decoding = _decoding(workload, items, batch, brief)
        quiet = _between_decoding(items, batch, decoding) if decoding else items
        costs = _step_times(
            workload, plan, quiet, brief, [name for name, it in arrivals.items() if it.on_gpu]
        )
        spans = _timeline(workload, plan, items, brief)
    median, worst = np.percentile(plain.latencies, [50, 99]) * 1e6
    # The host's pass is a little slower for its timers, most of whose cost falls between the phases.
    period = 1e6 * batch / plain.rate
    host = host._replace(other=max(min(host.other, period - sum(host) + host.other), host.other / 2))
    scale = period / sum(host)
    return Profile(
        plan=plan,
        backend=executor.backend,
        description=executor.description,
        items=plain.items,
        items_per_second=plain.rate,
        latency=(float(median), float(worst)),
        lone_latency=lone,
        host=HostTimes(*(time * scale for time in host)),
        reads_files=bool(workload.sources) and not workload.reads_stdin,
        costs=costs,
        spans=spans,
        decoding=decoding,
        arrivals=arrivals,
        engines=executor.engines,
    )


def _decoding(workload: Workload, items: Iterator[Item], batch: int, seconds: float) -> Decoding | None:
    """The first pass uses up what has been read ahead. A single image is decoded once, and does not count."""
    counts = workload.decoder.counts
    if sum(counts.values()) <= len(workload.sources):
        return None
    for _ in range(2):
        start, taken = perf_counter(), 0
        while (spent := perf_counter() - start) < seconds:
            next(items)
            taken += 1
    return Decoding(1e6 * batch * spent / taken, counts["gpu"] / sum(counts.values()), workload.has_video)


def _between_decoding(items: Iterator[Item], batch: int, decoding: Decoding) -> Iterator[Item]:
    """The same items, each handful only once the decoders have replaced it and are at rest."""
    batches = -(-_HANDFUL // batch)
    while True:
        handful = list(itertools.islice(items, batches * batch))
        sleep(_REST_SECONDS + 2e-6 * batches * decoding.time)
        yield from handful


def _arrivals(executor: Executor, items: Iterator[Item]) -> dict[str, Arrival]:
    program, arrivals = executor.plan.program, {}
    batch = program.batch or 1
    taken = list(itertools.islice(items, max(batch, _HANDFUL))) if executor.backend == "cuda" else []
    for name in program.inputs if taken else ():
        values: list[Any] = [item.get(name) or executor.defaults.sample(name) for item in taken]
        port, on_gpu = program.endpoints[name].port, any(isinstance(it, Resident) for it in values)
        if on_gpu or port.fit == "pad":
            elements = statistics.fmean(math.prod(shape_of(it)) for it in values)
            arrivals[name] = Arrival(round(batch * elements * port.dtype.itemsize), on_gpu)
    return arrivals


def _lone_latency(executor: Executor, items: Iterator[Item], seconds: float) -> float:
    times: list[float] = []
    while sum(times) < seconds and len(times) < 200:
        item = next(items)
        start = perf_counter()
        executor.run(item)
        times.append(perf_counter() - start)
    return statistics.median(times) * 1e6


class _HostLog:
    """The phases of the thread that runs the pipeline, by ``perf_counter``."""

    def __init__(self, timer: Timer | None = None) -> None:
        self.spans: list[Span] = []
        self._timer = timer
        self._queued = 0
        self._item_in: dict[int, int] = {}

    def reading(self, items: Iterator[Item]) -> Iterator[Item]:
        while True:
            start = perf_counter()
            item = next(items)
            self._add("read", start, perf_counter(), self._queued)
            yield item

    def __call__(self, phase: Phase, slot: int, start: float, end: float) -> None:
        if phase == "queue":
            self._item_in[slot] = self._queued
            self._queued += 1
        self._add(phase, start, end, self._item_in[slot])
        if phase == "wait" and self._timer:
            self._timer.collect(slot, self._item_in[slot])

    def _add(self, name: str, start: float, end: float, item: int) -> None:
        if self.spans and (last := self.spans[-1]).name == "read":
            self.spans.append(Span("stage", last.end, start, last.item))
        self.spans.append(Span(name, start, end, item))


def _host_times(machine: Machine, items: Iterator[Item], seconds: float) -> HostTimes:
    log = _HostLog()
    with Executor(ObservedMachine(machine, log)) as executor:
        pace.warm_up(executor, log.reading(items), 0.0)
        log.spans.clear()
        start = perf_counter()
        batches = pace.run_for(executor, log.reading(items), seconds).items / (
            machine.plan.program.batch or 1
        )
        whole = perf_counter() - start
    totals = dict.fromkeys(HostTimes._fields, 0.0)
    for span in log.spans:
        totals[span.name] += span.end - span.start
    totals["other"] = max(whole - sum(totals.values()), 0.0)
    return HostTimes(*(totals[name] * 1e6 / batches for name in HostTimes._fields))


def _timed(
    workload: Workload, plan: Plan, options: Options, items: Iterator[Item], seconds: float, timer: Timer
) -> list[Span]:
    # An event between two kernels would break the programmatic edge that joins them.
    options, log = replace(options, disable=options.disable | {"programmatic-launch"}), _HostLog(timer)
    with (
        contextlib.closing(timer),
        contextlib.closing(workload.machine(plan.program, options, timer.instrument)) as machine,
        Executor(ObservedMachine(machine, log)) as executor,
    ):
        pace.warm_up(executor, log.reading(items), seconds / 4)
        log.spans.clear()
        with machine.context:
            timer.start()
        pace.run_for(executor, log.reading(items), seconds)
        with machine.context:
            timer.stop()
    return [*log.spans, *timer.spans]


def _inner(plan: Plan) -> set[str]:
    return {step.op.name for outer in plan.schedule.steps for step in outer.inner()}


def _step_times(
    workload: Workload, plan: Plan, items: Iterator[Item], seconds: float, resident: list[str]
) -> dict[str, Cost]:
    if workload.ordinal is None:
        options = replace(plan.options, in_flight=plan.in_flight)
        _timed(workload, plan, options, items, seconds, host := HostTimer(_inner(plan)))
        return host.costs()

    from gpuflow.tools.profile import gpu_timers

    alone, kit = replace(plan.options, streams=1, in_flight=1), (workload.ordinal, _inner(plan))
    uploads = (it for it in plan.schedule.steps if isinstance(it.op, ops.Upload) and it.op.port in resident)
    if any(step.method.capturable for step in uploads):  # the graph's own copy would be timed, which is off
        alone = replace(alone, disable=alone.disable | {"small-copies"})
    _timed(workload, plan, alone, items, seconds, steps := gpu_timers.StepTimer(*kit, resident))
    if not kit[1]:
        return steps.costs()
    _timed(workload, plan, alone, items, seconds, bodies := gpu_timers.LoopTimer(*kit))
    return steps.costs() | bodies.costs()


def _timeline(workload: Workload, plan: Plan, items: Iterator[Item], seconds: float) -> list[Span]:
    timer: Timer = HostTimer(_inner(plan))
    if workload.ordinal is not None:
        from gpuflow.tools.profile.gpu_timers import TimelineTimer

        timer = TimelineTimer(workload.ordinal, _inner(plan))
    spans = _timed(workload, plan, replace(plan.options, in_flight=plan.in_flight), items, seconds, timer)
    each = len(plan.schedule.steps) + 2 * (plan.program.batch or 1)
    return _middle(spans, max(min(_SHOWN_ITEMS, _SHOWN_SPANS // each), 2))


def _middle(spans: list[Span], count: int) -> list[Span]:
    """``count`` items from the middle of a pass, numbered from 0, in microseconds from their start."""
    numbers = sorted({span.item for span in spans})
    first = numbers[max(len(numbers) - count, 0) // 2]
    kept = [span for span in spans if first <= span.item < first + count]
    origin = min(span.start for span in kept)
    return sorted(
        (
            Span(name, (start - origin) * 1e6, (end - origin) * 1e6, item - first, slot)
            for name, start, end, item, slot in kept
        ),
        key=lambda span: span.start,
    )

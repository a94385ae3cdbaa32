"""The passes that make a profile.

Timers slow a pipeline down, and steps that overlap slow each other down. So the rate comes from a machine
with no timers, the steps' own times from one that runs a step at a time, and the timeline from a third.
"""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter

import numpy as np

from gpuflow.backends.protocol import Machine
from gpuflow.data.ports import Item
from gpuflow.plan.model import Plan
from gpuflow.runtime.executor import Executor
from gpuflow.tools import pace
from gpuflow.tools.observed import ObservedMachine, Phase
from gpuflow.tools.profile.model import Cost, Decoding, HostTimes, Profile, Span
from gpuflow.tools.profile.timers import HostTimer, Timer
from gpuflow.tools.workload import Workload

#: A timeline shows this many items, or fewer if they have too many steps.
_SHOWN_ITEMS = 12
_SHOWN_SPANS = 4000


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
        costs, spans = _step_times(workload, plan, items, brief)
        decoding = _decoding(workload, items, batch, brief)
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
    return Decoding(1e6 * batch * spent / taken, counts["gpu"] / sum(counts.values()))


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


def _step_times(
    workload: Workload, plan: Plan, items: Iterator[Item], seconds: float
) -> tuple[dict[str, Cost], list[Span]]:
    # An event between two kernels would break the programmatic edge that joins them.
    timed = replace(plan.options, disable=plan.options.disable | {"programmatic-launch"})
    alone = replace(timed, streams=1, in_flight=1)
    shown = max(
        min(_SHOWN_ITEMS, _SHOWN_SPANS // (len(plan.schedule.steps) + 2 * (plan.program.batch or 1))), 2
    )

    def run(timer: Timer, overlapped: bool) -> list[Span]:
        options = replace(timed, in_flight=plan.in_flight) if overlapped else alone
        log = _HostLog(timer)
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
        return _middle([*log.spans, *timer.spans], shown)

    inner = {step.op.name for outer in plan.schedule.steps for step in outer.inner()}
    if workload.ordinal is None:
        spans = run(host := HostTimer(inner), overlapped=True)
        return host.costs(), spans

    from gpuflow.tools.profile import gpu_timers

    kit = workload.ordinal, inner
    run(steps := gpu_timers.StepTimer(*kit), overlapped=False)
    costs = steps.costs()
    if inner:
        run(bodies := gpu_timers.LoopTimer(*kit), overlapped=False)
        costs |= bodies.costs()
    return costs, run(gpu_timers.TimelineTimer(*kit), overlapped=True)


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

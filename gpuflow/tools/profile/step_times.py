"""The passes of a profile that have a timer around each step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from time import perf_counter, sleep
from typing import NamedTuple

from gpuflow import ops
from gpuflow.data.record import Item
from gpuflow.plan.model import Plan
from gpuflow.plan.options import Options
from gpuflow.runtime.executor import Executor
from gpuflow.tools import pace
from gpuflow.tools.observed import ObservedMachine, Phase
from gpuflow.tools.profile.model import Cost, Decoding, Span
from gpuflow.tools.profile.timers import HostTimer, Timer
from gpuflow.tools.workload import Workload

#: A timeline shows this many items, or fewer if they have too many steps.
_SHOWN_ITEMS = 12
_SHOWN_SPANS = 4000
#: Items that are taken at once, and the least time for which the decoders are then left to themselves.
HANDFUL, _REST_SECONDS = 16, 0.01


class StepTimes(NamedTuple):
    costs: dict[str, Cost]
    spans: list[Span]
    #: How many items the steps in bodies are averaged over.
    items: int


class HostLog:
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


def step_times(
    workload: Workload,
    plan: Plan,
    items: Iterator[Item],
    seconds: float,
    decoding: Decoding | None,
    resident: Collection[str],
) -> StepTimes:
    """``resident`` are the inputs that a decoder leaves on the GPU."""
    inner = {step.op.name for outer in plan.schedule.steps for step in outer.inner()}
    batch = plan.program.rows
    shown = max(min(_SHOWN_ITEMS, _SHOWN_SPANS // (len(plan.schedule.steps) + 2 * batch)), 2)
    # An event between two kernels would break the programmatic edge that joins them.
    overlapped = replace(
        plan.options, in_flight=plan.in_flight, disable=plan.options.disable | {"programmatic-launch"}
    )

    def run(timer: Timer, options: Options, given: Iterator[Item]) -> tuple[list[Span], int]:
        log = HostLog(timer)
        with (
            contextlib.closing(timer),
            contextlib.closing(workload.machine(plan.program, options, timer.instrument)) as machine,
            Executor(ObservedMachine(machine, log)) as executor,
        ):
            pace.warm_up(executor, log.reading(given), seconds / 4)
            log.spans.clear()
            with machine.context:
                timer.start()
            # What a body does differs from item to item, so all that were asked for count.
            taken = pace.run_for(executor, log.reading(given), seconds, workload.items if inner else None)
            with machine.context:
                timer.stop()
        return _middle([*log.spans, *timer.spans], shown), taken.items

    if workload.ordinal is None:
        timeline = run(host := HostTimer(inner), overlapped, items)
        return StepTimes(host.costs(), *timeline)

    from gpuflow.tools.profile import gpu_timers

    kit, alone = (workload.ordinal, inner), replace(overlapped, streams=1, in_flight=1)
    uploads = (it for it in plan.schedule.steps if isinstance(it.op, ops.Upload) and it.op.port in resident)
    if any(step.method.capturable for step in uploads):  # the graph's own copy would be timed, which is off
        alone = replace(alone, disable=alone.disable | {"small-copies"})
    quiet = _between_decoding(items, batch, decoding) if decoding else items
    _, count = run(steps := gpu_timers.StepTimer(*kit, resident), alone, quiet)
    costs = steps.costs()
    if inner:
        _, count = run(bodies := gpu_timers.LoopTimer(*kit), alone, quiet)
        costs |= bodies.costs()
    return StepTimes(costs, run(gpu_timers.TimelineTimer(*kit), overlapped, items)[0], count)


def _between_decoding(items: Iterator[Item], batch: int, decoding: Decoding) -> Iterator[Item]:
    """The same items, each handful only once the decoders have replaced it and are at rest."""
    batches = -(-HANDFUL // batch)
    while True:
        handful = list(itertools.islice(items, batches * batch))
        sleep(_REST_SECONDS + 2e-6 * batches * decoding.time)
        yield from handful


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

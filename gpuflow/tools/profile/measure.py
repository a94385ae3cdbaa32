"""The passes that make a profile.

Timers slow a pipeline down, and steps that overlap slow each other down. So the rate comes from a machine
with no timers, the steps' own times from one that runs a step at a time, and the timeline from a third.
"""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from gpuflow.backends.protocol import Machine
from gpuflow.data.record import Item
from gpuflow.data.values import Resident
from gpuflow.errors import notice
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.inputs import shape_of
from gpuflow.tools import pace
from gpuflow.tools.observed import ObservedMachine
from gpuflow.tools.profile.model import Arrival, Decoding, HostTimes, Profile
from gpuflow.tools.profile.step_times import HANDFUL, HostLog, step_times
from gpuflow.tools.workload import Workload


def measure(workload: Workload, seconds: float = 1.0) -> Profile:
    """``seconds`` is the length of the pass that gives the rate, unless the workload counts its items."""
    brief = seconds / 4
    with workload.endless() as items:
        with Executor(machine := workload.machine(*workload.as_run)) as executor:
            plan, batch = executor.plan, executor.plan.program.rows
            pace.warm_up(executor, items, brief)
            plain = pace.run_for(executor, items, seconds, workload.items)
            lone = _lone_latency(executor, items, brief)
            host = _host_times(machine, items, brief)
            arrivals = _arrivals(executor, items)
        decoding = _decoding(workload, items, batch, brief)
        resident = [name for name, it in arrivals.items() if it.on_gpu]
        steps = step_times(workload, plan, items, brief, decoding, resident)
    median, worst = np.percentile(plain.latencies, [50, 99]) * 1e6
    period = 1e6 * batch / plain.rate
    if decoding and period < decoding.time / 2:
        notice("the rate is too high, as its items were decoded ahead; raise --items or --seconds")
    # The host's pass is a little slower for its timers, most of whose cost falls between the phases.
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
        costs=steps.costs,
        spans=steps.spans,
        timed_items=steps.items,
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


def _arrivals(executor: Executor, items: Iterator[Item]) -> dict[str, Arrival]:
    program, arrivals = executor.plan.program, {}
    batch = program.rows
    taken = list(itertools.islice(items, max(batch, HANDFUL))) if executor.backend == "cuda" else []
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


def _host_times(machine: Machine, items: Iterator[Item], seconds: float) -> HostTimes:
    log = HostLog()
    with Executor(ObservedMachine(machine, log)) as executor:
        pace.warm_up(executor, log.reading(items), 0.0)
        log.spans.clear()
        start = perf_counter()
        batches = pace.run_for(executor, log.reading(items), seconds).items / (machine.plan.program.rows)
        whole = perf_counter() - start
    totals = dict.fromkeys(HostTimes._fields, 0.0)
    for span in log.spans:
        totals[span.name] += span.end - span.start
    totals["other"] = max(whole - sum(totals.values()), 0.0)
    return HostTimes(*(totals[name] * 1e6 / batches for name in HostTimes._fields))

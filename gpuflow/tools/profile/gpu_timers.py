"""Timers that run on the GPU, so that they see when work is done and not when it is queued.

Two marks with a step between them also time the step's launch and the marks themselves. So an empty kernel,
or a tiny copy the same way over the link, is timed just before each step. The difference is the step's time.
"""

from __future__ import annotations

import statistics
import struct
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from gpuflow import ops
from gpuflow.backends.cuda.launching import ONE, KernelLaunch, driver_action, in_order, pointer
from gpuflow.backends.cuda.resources import Resources
from gpuflow.backends.protocol import Site
from gpuflow.driver import device
from gpuflow.driver.api import call, cu
from gpuflow.driver.memory import Space
from gpuflow.kernels.compile import compile_module
from gpuflow.kernels.model import Source
from gpuflow.plan.model import Step
from gpuflow.tools.profile.model import Cost, Span, resource_of
from gpuflow.tools.profile.timers import Action, Timer

_KERNELS = ["gpuflow_nothing", "gpuflow_hold", "gpuflow_mark"]
#: About what Nsight Systems gives for an empty kernel and for a tiny copy, in microseconds.
_EMPTY_KERNEL = 1.0
_TINY_COPY = 1.5
_TINY_BYTES = 256
#: A stream is held for twice the time that queueing a step takes, and this long besides, up to a limit.
_HOLD_MARGIN = 60.0
_LONGEST_HOLD = 20_000.0
_TALLY_WORDS = 4
_SIDES: tuple[Space, Space] = ("pinned", "device")


class _GpuTimer(Timer):
    def __init__(self, ordinal: int, inner: Collection[str]) -> None:
        super().__init__(inner)
        self._resources = Resources(device.context(ordinal), ())
        path = Path(__file__).with_name("marks.cu")
        source = Source(path.read_text(), path, compiler="nvrtc")
        self._module = compile_module(source, _KERNELS, self._resources.device.arch)

    def _launch(self, name: str, stream: Any, *arguments: bytes) -> Action:
        return KernelLaunch(self._resources.function(self._module, name), ONE, ONE, arguments, stream)

    def _event(self) -> Any:
        return self._resources.own(call(cu.cuEventCreate, 0), cu.cuEventDestroy)

    def close(self) -> None:
        self._resources.close()


def _record(event: Any, site: Site) -> Action:
    flags = int(cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL) * site.in_graph
    return driver_action(cu.cuEventRecordWithFlags, event, site.stream, flags)


def _between(first: Any, second: Any) -> float:
    """In microseconds."""
    return float(call(cu.cuEventElapsedTime, first, second)) * 1e3


@dataclass
class _Timed:
    site: Site
    events: list[Any]
    #: What the work that it is compared with takes.
    least: float
    times: list[float] = field(default_factory=list)
    queueing: list[float] = field(default_factory=list)
    hold: Action | None = None


class StepTimer(_GpuTimer):
    """Each step's own time, on a machine with one stream and one item in flight.

    ``resident`` are the inputs that a decoder leaves on the GPU, so that they do not cross the link.
    """

    def __init__(self, ordinal: int, inner: Collection[str], resident: Collection[str]) -> None:
        super().__init__(ordinal, inner)
        self._resident = resident
        self._steps: dict[str, _Timed] = {}

    def instrument(self, site: Site, action: Action) -> Action:
        if site.step.op.name in self.inner:
            return action
        events = [] if resource_of(site.step) == "host" else [self._event() for _ in range(4)]
        copy = self._tiny_copy(site)
        step = _Timed(site, events, _TINY_COPY if copy else _EMPTY_KERNEL)
        self._steps[site.step.op.name] = step
        marks = [_record(event, site) for event in events]
        nothing = self._launch("gpuflow_nothing", site.stream)
        # The first kernel after a copy or in a graph is slow to start, and so is a link that has been idle.
        waking = [copy, nothing] if copy else [nothing]
        before = [*waking, marks[0], copy or nothing, marks[1], nothing, marks[2]] if marks else []
        if site.in_graph:
            return in_order([*before, action, *marks[3:]])

        def timed() -> None:
            if step.hold:
                step.hold()
            in_order(before)()
            start = perf_counter()
            action()
            step.queueing.append((perf_counter() - start) * 1e6)
            in_order(marks[3:])()

        return timed

    def _tiny_copy(self, site: Site) -> Action | None:
        """For a step on a copy engine, whose hand-over from the SMs and back takes longer than a launch."""
        if isinstance(op := site.step.op, ops.Upload) and op.port in self._resident:
            return None
        way = resource_of(site.step)
        if way not in ("upload", "download") or site.step.method.name not in ("linear", "rectangle", "batch"):
            return None
        host, gpu = (self._resources.allocate(space, _TINY_BYTES) for space in _SIDES)
        ends = (gpu, host) if way == "upload" else (host, gpu)
        return driver_action(cu.cuMemcpyAsync, *ends, _TINY_BYTES, site.stream)

    def start(self) -> None:
        for step in self._steps.values():
            site = step.site
            # A step that makes the host wait would only wait for the hold as well.
            if step.queueing and not (site.step.method.blocking or site.step.bodies):
                hold = min(2 * min(step.queueing) + _HOLD_MARGIN, _LONGEST_HOLD)
                step.hold = self._launch("gpuflow_hold", site.stream, struct.pack("<Q", int(hold * 1e3)))
                step.queueing[:] = [min(statistics.median(step.queueing), hold)]
            else:
                step.queueing.clear()
            step.times.clear()

    def collect(self, slot: int, item: int) -> None:
        for step in self._steps.values():
            if step.events:
                step.times.append(_between(*step.events[2:]) - _between(*step.events[:2]) + step.least)

    def costs(self) -> dict[str, Cost]:
        costs = {}
        for name, step in self._steps.items():
            # A function that waits for the GPU waits for the hold too, so the warm-up's figure is kept.
            queueing = step.queueing[0] if step.hold else statistics.median(step.queueing or [0.0])
            # A median would leave out a branch that is seldom taken.
            middle = statistics.fmean if step.site.step.bodies else statistics.median
            time = max(middle(step.times), 0.0) if step.events else queueing
            costs[name] = Cost(time, queueing)
        return costs


class LoopTimer(_GpuTimer):
    """The steps in bodies. A conditional graph node may hold no event, so kernels read the clock."""

    def __init__(self, ordinal: int, inner: Collection[str]) -> None:
        super().__init__(ordinal, inner)
        self._tallies: dict[str, int] = {}
        self._nested: list[Step] = []
        self._items = 0
        self._costs: dict[str, Cost] = {}

    def instrument(self, site: Site, action: Action) -> Action:
        if (name := site.step.op.name) not in self.inner:
            return action
        if name not in self._tallies:  # the body of a loop with a swap is bound twice
            self._tallies[name] = self._resources.allocate("device", 8 * _TALLY_WORDS)
        first, second, third = (
            self._launch("gpuflow_mark", site.stream, pointer(self._tallies[name]), struct.pack("<i", mark))
            for mark in range(3)
        )
        if site.step.bodies:
            self._nested.append(site.step)
            return in_order([first, action])
        nothing = self._launch("gpuflow_nothing", site.stream)
        return in_order([nothing, first, nothing, second, action, third])

    def start(self) -> None:
        self._items = 0
        for tally in self._tallies.values():
            call(cu.cuMemsetD8, tally, 0, 8 * _TALLY_WORDS)
        call(cu.cuCtxSynchronize)

    def collect(self, slot: int, item: int) -> None:
        self._items += 1

    def stop(self) -> None:
        words = np.zeros(_TALLY_WORDS, np.uint64)
        for name, tally in self._tallies.items():
            call(cu.cuMemcpyDtoH, words.ctypes.data, tally, words.nbytes)
            passes, empty, full = (int(word) / self._items for word in words[1:])
            self._costs[name] = Cost(max((full - empty) / 1e3 + passes * _EMPTY_KERNEL, 0.0), passes=passes)
        for step in self._nested:  # its own time would include the marks within it
            time = sum(self._costs[it.op.name].time for it in step.inner() if not it.bodies)
            self._costs[step.op.name] = self._costs[step.op.name]._replace(time=time)

    def costs(self) -> dict[str, Cost]:
        return self._costs


class TimelineTimer(_GpuTimer):
    """When each step starts and ends while items overlap, on the host's clock."""

    def __init__(self, ordinal: int, inner: Collection[str]) -> None:
        super().__init__(ordinal, inner)
        self._events: dict[int, dict[str, tuple[Any, Any]]] = defaultdict(dict)
        self._origin: Any = None
        self._origin_on_host = 0.0

    def instrument(self, site: Site, action: Action) -> Action:
        if site.step.op.name in self.inner:
            return action
        start, end = self._events[site.slot][site.step.op.name] = self._event(), self._event()
        return in_order([_record(start, site), action, _record(end, site)])

    def start(self) -> None:
        self._origin, stream = self._event(), self._resources.stream("clock")
        for _ in range(2):  # a stream's first use is slow
            call(cu.cuEventRecord, self._origin, stream)
            call(cu.cuEventSynchronize, self._origin)
            self._origin_on_host = perf_counter()

    def collect(self, slot: int, item: int) -> None:
        for name, events in self._events[slot].items() if self._origin else ():
            start, end = (self._origin_on_host + _between(self._origin, event) / 1e6 for event in events)
            self.spans.append(Span(name, start, end, item, slot))

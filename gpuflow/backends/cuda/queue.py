"""A schedule on real streams and events: captured into graphs once, and queued for each item."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gpuflow import garbage, tracing
from gpuflow.backends import binding
from gpuflow.backends.cuda.launching import Action, driver_action, in_order
from gpuflow.backends.cuda.resources import Resources
from gpuflow.driver.api import CudaError, call, cu
from gpuflow.driver.memory import RELAXED, releases
from gpuflow.errors import GpuflowError
from gpuflow.plan.model import Schedule, Segment, Step

_WAIT_EXTERNAL = int(cu.CUevent_wait_flags.CU_EVENT_WAIT_EXTERNAL)
_RECORD_EXTERNAL = int(cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL)


@dataclass(frozen=True)
class Placement:
    """Where a step's work goes: on ``stream``, within a segment that is queued on ``segment_stream``."""

    stream: Any
    segment_stream: Any
    in_graph: bool


@dataclass(frozen=True)
class Carried:
    """By step: the events that this slot records for the next item, and those of the item before."""

    own: Mapping[int, Any] = field(default_factory=dict)
    previous: Mapping[int, Any] = field(default_factory=dict)


_UNTIED = Carried()
#: By step, the actions that take the place of the bound ones.
Replaced: TypeAlias = Mapping[int, Action]
_NONE: Replaced = {}


@contextlib.contextmanager
def capturing(stream: Any, graph: Any) -> Iterator[None]:
    """Adds what is queued on ``stream`` to ``graph``. A capture that fails is ended all the same."""
    # A collection could free another library's arrays, which waits for the device.
    with releases.held(), garbage.collection_paused():
        call(cu.cuStreamBeginCaptureToGraph, stream, graph, None, None, 0, RELAXED)
        try:
            yield
        except BaseException:
            cu.cuStreamEndCapture(stream)
            raise
        call(cu.cuStreamEndCapture, stream)


class Queue:
    """When all its work is queued, ``main`` is behind all of it.

    The body of a loop or branch is given its ``main``, and its work starts behind what that stream holds.
    """

    def __init__(
        self,
        schedule: Schedule,
        resources: Resources,
        name: str,
        bind: Callable[[Step, Placement], Action],
        main: Any = None,
        carried: Carried = _UNTIED,
        serial: bool = False,
    ) -> None:
        self.schedule = schedule
        self._resources = resources
        self._name = name
        self._nested = main is not None
        self._carried = carried
        self._serial = serial
        # Captures have streams of their own, because libraries tie workspaces to the stream they were given.
        self._streams: dict[tuple[bool, int], Any] = {(False, 0): main} if self._nested else {}
        self.main = self.stream(0)
        #: The graph that holds each step, once ``prepare`` has run.
        self.graphs: dict[int, Any] = {}
        #: All that the host does for an item; and the same for one with no other in flight.
        self.actions: list[Action] = []
        self.lone_actions: list[Action] = []
        self._bound: list[tuple[Action, Placement]] = []
        for segment in schedule.segments:
            queued_on = self.stream(segment.stream)
            for index in segment.steps:
                step = schedule.steps[index]
                stream = self.stream(step.stream, capture=True) if segment.graph else queued_on
                place = Placement(stream, queued_on, segment.graph)
                with binding.blaming(step.op):
                    self._bound.append((bind(step, place), place))

    def stream(self, number: int, capture: bool = False) -> Any:
        if (capture, number) not in self._streams:
            name = f"{self._name} {'capture' if capture else 'stream'} {number}"
            self._streams[capture, number] = self._resources.stream(name)
        return self._streams[capture, number]

    def _wrapped(self, index: int, carried: Carried) -> Action:
        """A step with its waits for the previous item, and the host's waits for it."""
        action, place = self._bound[index]
        step, stream = self.schedule.steps[index], place.stream
        finish = driver_action(cu.cuStreamSynchronize, stream)
        actions = [
            driver_action(
                cu.cuStreamWaitEvent, stream, carried.previous[earlier], _WAIT_EXTERNAL * place.in_graph
            )
            for earlier in (step.carried if carried.previous else ())
        ]
        actions += [finish, action] if step.method.blocking else [action]
        if step.method.blocking or self._serial:
            actions.append(finish)
        if index in carried.own:
            flags = _RECORD_EXTERNAL * place.in_graph
            actions.append(driver_action(cu.cuEventRecordWithFlags, carried.own[index], stream, flags))
        named = functools.partial(self._blamed, in_order(actions), step)
        return tracing.traced(named, step.op.name, step.op.kind)

    def _blamed(self, action: Action, step: Step) -> None:
        try:
            action()
        except GpuflowError as error:
            # A fault surfaces at whichever call comes next, unless each step is waited for.
            if self._serial or not (isinstance(error, CudaError) and error.fatal):
                binding.blame(error, step.op)
            raise

    def record(
        self, segment: Segment, origin: Any, carried: Carried = _UNTIED, own: Replaced = _NONE
    ) -> None:
        """Queues a segment's steps behind ``origin``, which is capturing, and joins them back into it."""
        steps, event = self.schedule.steps, self._resources.event
        awaited = {wait for index in segment.steps for wait in steps[index].waits if wait in segment.steps}
        events = {index: event() for index in awaited}
        call(cu.cuEventRecord, start := event(), origin)
        joined = {int(origin): origin}
        for index in segment.steps:
            stream = self.stream(steps[index].stream, capture=True)
            waits = [events[wait] for wait in steps[index].waits if wait in segment.steps]
            for earlier in waits or ([] if int(stream) in joined else [start]):
                call(cu.cuStreamWaitEvent, stream, earlier, 0)
            joined[int(stream)] = stream
            (own.get(index) or self._wrapped(index, carried))()
            if index in events:
                call(cu.cuEventRecord, events[index], stream)
        for stream in list(joined.values())[1:]:
            call(cu.cuEventRecord, start, stream)
            call(cu.cuStreamWaitEvent, origin, start, 0)

    def origin(self, first: int = 0) -> Any:
        """The stream that captures the segment which starts with this step."""
        steps = self.schedule.steps
        return self.stream(steps[first].stream if steps else 0, capture=True)

    def instantiate(
        self, segment: Segment, carried: Carried = _UNTIED, passes: Sequence[Replaced] = (_NONE,)
    ) -> Action:
        """One graph that runs the segment once for each of ``passes``."""
        resources, origin, stream = (
            self._resources,
            self.origin(segment.steps.start),
            self.stream(segment.stream),
        )
        graph = call(cu.cuGraphCreate, 0)
        with capturing(origin, graph):
            for replaced in passes:
                self.record(segment, origin, carried, replaced)
        resources.own(graph, cu.cuGraphDestroy)  # the driver destroys the graph of a capture that failed
        runnable = resources.own(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy)
        call(cu.cuGraphUpload, runnable, stream)
        self.graphs.update(dict.fromkeys(segment.steps, runnable))
        return tracing.traced(driver_action(cu.cuGraphLaunch, runnable, stream), "graph", "graph")

    def prepare(self, lone: Collection[int] = ()) -> None:
        """Captures the graphs and lists the actions. The segments in ``lone`` get a second, untied graph."""
        segments, event = self.schedule.segments, self._resources.event
        # These come first, because ``graphs`` and the uploads' nodes are those of the last capture.
        untied = {number: self.instantiate(segments[number]) for number in lone}
        stand_ins: dict[int, Action] = {}
        awaited = {wait for segment in segments for wait in segment.waits} | set(self.schedule.joins)
        events = {number: event() for number in awaited}
        if self._nested and (others := {segment.stream for segment in segments} - {0}):
            self.actions.append(driver_action(cu.cuEventRecord, start := event(), self.main))
            self.actions += (
                driver_action(cu.cuStreamWaitEvent, self.stream(other), start, 0) for other in others
            )
        for number, segment in enumerate(segments):
            stream = self.stream(segment.stream)
            self.actions += (
                driver_action(cu.cuStreamWaitEvent, stream, events[wait], 0) for wait in segment.waits
            )
            if number in untied:
                stand_ins[len(self.actions)] = untied[number]
            self.actions.append(
                self.instantiate(segment, self._carried)
                if segment.graph
                else self._wrapped(segment.steps.start, self._carried)
            )
            if number in events:
                self.actions.append(driver_action(cu.cuEventRecord, events[number], stream))
        self.actions += (
            driver_action(cu.cuStreamWaitEvent, self.main, events[n], 0) for n in self.schedule.joins
        )
        self.lone_actions = [stand_ins.get(place, action) for place, action in enumerate(self.actions)]

    def run(self) -> None:
        for action in self.actions:
            action()

"""What a profile holds. Times are in microseconds, for one item (under ``batch``, one batch)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias, assert_never

from gpuflow import ops
from gpuflow.plan.model import Plan, Schedule, Step

#: What a step keeps busy: one direction of the link, the processors, or the thread that runs the pipeline.
Resource: TypeAlias = Literal["upload", "download", "compute", "host"]


def resource_of(step: Step) -> Resource:
    op = step.op
    if step.method.name in ("host", "numpy"):
        return "host"
    if isinstance(op, ops.Transfer):
        return "upload" if isinstance(op, ops.Upload) else "download"
    if isinstance(op, ops.Copy):
        ways = {(pair.source.buffer.on_host, pair.destination.buffer.on_host) for pair in op.pairs}
        if ways == {(True, False)}:
            return "upload"
        if ways == {(False, True)}:
            return "download"
    return "compute"


def bytes_moved(op: ops.Op) -> int | None:
    match op:
        case ops.Upload() | ops.Download():
            return op.region.nbytes
        case ops.Copy():
            return sum(pair.source.nbytes for pair in op.pairs)
        case ops.Fill():
            return op.destination.nbytes
        case ops.Launch() | ops.Library() | ops.Infer() | ops.Call() | ops.Repeat() | ops.Branch():
            return None
    assert_never(op)


class Cost(NamedTuple):
    """Of one step that has the device to itself. In a body, the mean of all its runs in an item."""

    time: float
    #: What the host spends on queueing it.
    queueing: float = 0.0
    passes: float = 1.0


class Span(NamedTuple):
    """A step of one item, from when its stream reached it until it was over; or a phase of the host."""

    name: str
    start: float
    end: float
    item: int
    #: None for a phase of the host.
    slot: int | None = None


class HostTimes(NamedTuple):
    """How the thread that runs the pipeline spends its time."""

    read: float
    stage: float
    queue: float
    wait: float
    collect: float
    other: float


class Decoding(NamedTuple):
    #: With nothing else running.
    time: float
    #: The share of the images or frames that the GPU decoded.
    on_gpu: float
    of_video: bool = False


class Arrival(NamedTuple):
    """Of an input that is not simply uploaded whole: a decoder has left it on the GPU, or it is padded."""

    nbytes: int
    on_gpu: bool


class Row(NamedTuple):
    step: Step
    cost: Cost
    #: The outermost loop or branch that it is in, and how many are around it.
    loop: str | None = None
    depth: int = 0
    #: How often each of its bodies runs each time that it does, by the name of the body.
    runs: tuple[tuple[str | None, float], ...] = ()
    arrival: Arrival | None = None

    @property
    def name(self) -> str:
        return self.step.op.name

    @property
    def resource(self) -> Resource:
        return "compute" if self.arrival and self.arrival.on_gpu else resource_of(self.step)

    @property
    def nbytes(self) -> int | None:
        return self.arrival.nbytes if self.arrival else bytes_moved(self.step.op)

    @property
    def bytes_per_second(self) -> float | None:
        nbytes = self.nbytes
        return nbytes * self.cost.passes / self.cost.time * 1e6 if nbytes and self.cost.time else None


class NsightTimes(NamedTuple):
    report: str
    #: ``GPU``, or ``host`` where the report has only ranges.
    clock: str
    #: By step: as the pipeline runs, and with one item at a time.
    as_run: Mapping[str, float]
    alone: Mapping[str, float]


@dataclass(frozen=True)
class Profile:
    plan: Plan
    backend: str
    description: str
    items: int
    items_per_second: float
    #: From having an item to having its result: p50 and p99 under load, and the median of lone items.
    latency: tuple[float, float]
    lone_latency: float
    host: HostTimes
    #: Whether the items came from files.
    reads_files: bool
    costs: Mapping[str, Cost]
    spans: list[Span]
    decoding: Decoding | None = None
    #: How many items the steps in bodies are averaged over.
    timed_items: int = 0
    nsight: NsightTimes | None = None
    #: By input.
    arrivals: Mapping[str, Arrival] = field(default_factory=dict)
    #: By node.
    engines: Mapping[str, str] = field(default_factory=dict)

    @property
    def period(self) -> float:
        """From one item to the next."""
        return 1e6 * self.plan.program.rows / self.items_per_second

    @property
    def work(self) -> float:
        """All steps, one after the other."""
        return sum(row.cost.time for row in self.rows() if row.loop is None)

    @property
    def overlap(self) -> float:
        """The share of the steps' time that is hidden behind other steps."""
        return max(1 - self.period / self.work, 0.0) if self.work and self.backend == "cuda" else 0.0

    def rows(self) -> Iterator[Row]:
        """In the order queued; a loop or branch is followed by the steps inside it."""
        return self._rows(self.plan.schedule, None, 0)

    def _rows(self, schedule: Schedule, loop: str | None, depth: int) -> Iterator[Row]:
        for step in schedule.steps:
            cost = self.costs[step.op.name]
            firsts = ((case, self.costs[body.steps[0].op.name]) for case, body in step.cases() if body.steps)
            runs = tuple((case, first.passes / cost.passes) for case, first in firsts if cost.passes)
            arrival = self.arrivals.get(step.op.port) if isinstance(step.op, ops.Upload) else None
            yield Row(step, cost, loop, depth, runs, arrival)
            for body in step.bodies:
                yield from self._rows(body, loop or step.op.name, depth + 1)

    def critical_path(self) -> tuple[list[str], float]:
        """The longest chain of steps that depend on each other, and its time."""
        steps = self.plan.schedule.steps
        lengths: list[float] = []
        before: list[int | None] = []
        for step in steps:
            before.append(earlier := max(step.needs, key=lengths.__getitem__, default=None))
            lengths.append(self.costs[step.op.name].time + (0.0 if earlier is None else lengths[earlier]))
        index = max(range(len(steps)), key=lengths.__getitem__, default=None)
        path = []
        while index is not None:
            path.append(steps[index].op.name)
            index = before[index]
        return path[::-1], max(lengths, default=0.0)

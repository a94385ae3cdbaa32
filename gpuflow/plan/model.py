"""The plan: every decision about order, streams and memory. A back end only carries it out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from gpuflow.ops import Branch, Op, Program, Transfer
from gpuflow.plan.options import Options, Rewrite
from gpuflow.tensor import Buffer

Hazard: TypeAlias = Literal["read after write", "write after read", "write after write", "after", "stream"]


class Reason(NamedTuple):
    hazard: Hazard
    #: The region, or the stream's label.
    subject: str = ""

    def __str__(self) -> str:
        if self.hazard == "after":
            return "'after'"
        return f"stream '{self.subject}'" if self.hazard == "stream" else f"{self.hazard} on {self.subject}"


#: For one op, the earlier ops that it must follow, and why.
Needs: TypeAlias = dict[int, list[Reason]]


#: The way for one copy. ``host`` is by NumPy; ``bounce`` packs pageable data through pinned memory.
Route: TypeAlias = Literal["linear", "rectangle", "kernel", "host", "bounce"]
MethodName: TypeAlias = (
    Route
    | Literal["batch", "gather", "engine", "library", "numpy", "cupy", "torch"]
    | Literal["graph loop", "host loop", "graph branch", "host branch"]
)


class Method(NamedTuple):
    """How a step is carried out on a GPU."""

    name: MethodName
    #: It may be recorded in a CUDA graph.
    capturable: bool = True
    #: The host waits for the step's stream before it, and for the step itself.
    blocking: bool = False
    #: The rewrite that chose this method.
    rewrite: Rewrite | None = None
    #: What makes the host take a decision, or read a number, that the GPU could otherwise.
    why: str = ""
    #: A loop's body is bound twice, the second time with the addresses of its swaps exchanged.
    alternates: bool = False


@dataclass(frozen=True)
class Step:
    op: Op
    #: The op's place from top to bottom.
    rank: int
    method: Method
    stream: int
    #: Earlier steps on other streams, whose events this one waits for.
    waits: tuple[int, ...] = ()
    #: Steps of the previous item that it waits for.
    carried: tuple[int, ...] = ()
    #: Why it follows each step that it depends on, in this item and in the previous one.
    needs: Needs = field(default_factory=dict)
    carried_needs: Needs = field(default_factory=dict)
    #: It starts while the kernel before it on its stream still runs, and waits on the GPU.
    programmatic: bool = False
    #: A schedule for each of the op's bodies.
    bodies: tuple[Schedule, ...] = ()

    def cases(self) -> Iterator[tuple[str | None, Schedule]]:
        """Each body, with its name if it is a branch's."""
        names = self.op.cases if isinstance(self.op, Branch) else [None]
        return zip(names, self.bodies, strict=False)

    def inner(self) -> Iterator[Step]:
        """Every step within its bodies."""
        for body in self.bodies:
            yield from body.walk()


@dataclass(frozen=True)
class Segment:
    """What the host queues in one go: a graph of consecutive steps, or one step by itself.

    Inside a graph the steps' own streams and waits give the order; between segments, these do.
    """

    steps: range
    graph: bool
    stream: int
    waits: tuple[int, ...] = ()


@dataclass(frozen=True)
class Schedule:
    """One item, or one pass of a loop. Steps are in the order in which they are queued."""

    steps: tuple[Step, ...]
    segments: tuple[Segment, ...]
    #: Segments that stream 0 waits for at the end, after which all the work is done.
    joins: tuple[int, ...]

    @property
    def stream_count(self) -> int:
        return 1 + max([0, *(step.stream for step in self.steps), *(part.stream for part in self.segments)])

    def walk(self) -> Iterator[Step]:
        """Every step, inside bodies too."""
        for step in self.steps:
            yield step
            yield from step.inner()


class Arena(NamedTuple):
    """One allocation. State exists once; each item in flight has the rest to itself."""

    space: Literal["device", "pinned", "host", "managed"]
    state: bool
    #: Managed buffers have an arena each, because attachment to a stream covers a whole allocation.
    buffer: str = ""


@dataclass(frozen=True)
class Layout:
    places: Mapping[Buffer, tuple[Arena, int]]
    sizes: Mapping[Arena, int]

    def on(self, other: Layout) -> Layout:
        """With its state where ``other`` has it."""
        places = {it: other.places[it] if place[0].state else place for it, place in self.places.items()}
        sizes = {arena: (other if arena.state else self).sizes[arena] for arena in self.sizes}
        return Layout(places, sizes)

    def bytes_in(self, *spaces: str, state: bool) -> int:
        return sum(
            size for arena, size in self.sizes.items() if arena.space in spaces and arena.state == state
        )


@dataclass(frozen=True)
class Plan:
    program: Program
    options: Options
    schedule: Schedule
    layout: Layout
    in_flight: int
    #: It runs once, on this plan's state, with scratch of its own.
    setup: Plan | None = None

    @property
    def is_replayed(self) -> bool:
        """Whether all that the host does for an item is to queue graphs and transfers, with no wait."""
        steps = self.schedule.steps
        direct = (steps[segment.steps.start] for segment in self.schedule.segments if not segment.graph)
        return not self.options.serial and all(
            isinstance(step.op, Transfer) and not step.method.blocking for step in direct
        )

    def device_bytes(self, items: int = 1) -> int:
        shared, own = (self.layout.bytes_in("device", "managed", state=state) for state in (True, False))
        return shared + items * own

"""``gpuflow plan --why``: what orders two nodes, if anything does."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import networkx as nx

from gpuflow import ops
from gpuflow.errors import UsageError, abridged, suggest
from gpuflow.plan.model import Plan, Schedule, Step

#: An explanation takes as few edges as it can that come from the schedule alone.
_INCIDENTAL = 10**6
_ORDERS = ("fused", "data", "schedule", "exclusive", "none")


class Link(NamedTuple):
    earlier: str
    later: str
    reasons: list[str]


@dataclass(frozen=True)
class Answer:
    first: str
    second: str
    #: One of `_ORDERS`.
    order: str
    #: From the earlier node to the later one.
    links: list[Link]
    remark: str
    #: Either node's waits for the other in the item before.
    across_items: list[Link]

    def as_text(self) -> str:
        together = {"none": "may overlap", "fused": "are fused", "exclusive": "never both run"}
        opening = (
            f"'{self.first}' and '{self.second}' {together[self.order]}"
            if self.order in together
            else f"'{self.second}' follows '{self.first}'"
        )
        lines = [f"{opening}: {self.remark}"]
        lines += (f"  {link.earlier} -> {link.later}: {'; '.join(link.reasons)}" for link in self.links)
        lines += (
            f"  {link.earlier} of the item before -> {link.later}: {'; '.join(link.reasons)}"
            for link in self.across_items
        )
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        lists = {key: [link._asdict() for link in getattr(self, key)] for key in ("links", "across_items")}
        return {**vars(self), **lists}


def why(plan: Plan, first: str, second: str) -> Answer:
    once = [name for step in (plan.setup.schedule.steps if plan.setup else ()) for name in _names(step)]
    each = [name for step in plan.schedule.steps for name in _names(step)]
    known = [*once, *each]
    for name in (first, second):
        if name in plan.program.nodes and plan.program.nodes[name].kind == "use":
            own = [it for it in known if it.startswith(f"{name}.") and it in plan.program.nodes]
            raise UsageError(f"'{name}' is inlined; name one of its nodes: {abridged(dict.fromkeys(own), 8)}")
        if name in plan.program.nodes and name not in known:
            kind = plan.program.nodes[name].kind
            reasons = {"allocate": "names a buffer", "compute": "gives nothing that is read"}
            reason = reasons.get(kind, "is empty")
            raise UsageError(f"'{name}' {reason}, so it has no step; --why takes two nodes that do work")
        if name not in known:
            raise UsageError(f"there is no node '{name}'{suggest(name, known)}")
    if first == second:
        raise UsageError(f"--why takes two different nodes, not '{first}' twice")
    if first in each and second in each:
        return _within(plan.schedule, first, second)
    if plan.setup and first in once and second in once:
        return _within(plan.setup.schedule, first, second)
    first, second = sorted((first, second), key=each.__contains__)
    return Answer(first, second, "data", [], "'setup' runs before any item", [])


def _names(step: Step) -> list[str]:
    computed = (op for op in ops.flatten([step.op]) if isinstance(op, ops.Computed))
    return [step.op.name, *step.op.names, *(node for op in computed for node in op.nodes)]


def _places(schedule: Schedule, name: str) -> list[int]:
    """Without the statements that only prepare for a kernel or a model."""
    found = [at for at, step in enumerate(schedule.steps) if name in _names(step)]
    return [at for at in found if schedule.steps[at].op.kind != "compute"] or found


def _within(schedule: Schedule, first: str, second: str) -> Answer:
    """A ``compute`` node may have several steps. The closest tie between any two is the answer."""
    places = (_places(schedule, name) for name in (first, second))
    graph = _orderings(schedule)
    answers = (
        _between(schedule, graph, {first: one, second: other}) for one, other in itertools.product(*places)
    )
    return min(answers, key=lambda answer: (_ORDERS.index(answer.order), len(answer.links)))


def _between(schedule: Schedule, graph: nx.DiGraph[Any], places: dict[str, int]) -> Answer:
    steps = schedule.steps
    (first, start), (second, end) = sorted(places.items(), key=lambda pair: pair[1])
    if start == end:
        for body in steps[start].bodies:
            if {first, second} <= {name for step in body.steps for name in _names(step)}:
                return _within(body, first, second)
        if steps[start].op.kind == "compute":
            return Answer(first, second, "fused", [], f"they are parts of '{steps[start].op.name}'", [])
        if isinstance(op := steps[start].op, ops.Branch) and op.name not in places:
            return Answer(
                first, second, "exclusive", [], f"they are in different branches of '{op.name}'", []
            )
        whole = "loop" if isinstance(op, ops.Repeat) else "branch" if op.bodies else "batch of copies"
        return Answer(first, second, "none", [], f"they are parts of one {whole}", [])

    across = [
        Link(
            steps[earlier].op.name, steps[later].op.name, list(map(str, steps[later].carried_needs[earlier]))
        )
        for earlier, later in ((start, end), (end, start))
        if earlier in steps[later].carried_needs
    ]
    if not nx.has_path(graph, start, end):
        remark = f"nothing orders them, and they are on streams {steps[start].stream} and {steps[end].stream}"
        return Answer(first, second, "none", [], remark, across)
    path = nx.shortest_path(graph, start, end, weight="weight")
    links: list[Link] = []
    for earlier, later in itertools.pairwise(path):
        if isinstance(earlier, int):
            links.append(Link(steps[earlier].op.name, "", graph.edges[earlier, later]["reasons"]))
        if isinstance(later, int):
            links[-1] = links[-1]._replace(later=steps[later].op.name)
    if nx.path_weight(graph, path, "weight") < _INCIDENTAL:
        return Answer(first, second, "data", links, "the pipeline requires it", across)
    return Answer(
        first, second, "schedule", links, "they are independent, but the schedule orders them", across
    )


def _orderings(schedule: Schedule) -> nx.DiGraph[Any]:
    """Steps are numbers. Other nodes stand for the start and end of a segment, and the host's progress."""
    graph: nx.DiGraph[Any] = nx.DiGraph()
    steps = schedule.steps

    def incidental(earlier: Any, later: Any, reason: str = "") -> None:
        if not graph.has_edge(earlier, later):
            graph.add_edge(earlier, later, weight=_INCIDENTAL, reasons=[reason])

    tails: dict[int, int] = {}
    for index, step in enumerate(steps):
        for earlier, reasons in step.needs.items():
            graph.add_edge(earlier, index, weight=1, reasons=list(map(str, reasons)))
        if step.stream in tails:
            incidental(tails[step.stream], index, f"both are on stream {step.stream}")
        tails[step.stream] = index

    last_on: dict[int, int] = {}
    for number, segment in enumerate(schedule.segments):
        for earlier in (*segment.waits, *([last_on[segment.stream]] if segment.stream in last_on else [])):
            incidental(("end", earlier), ("start", number))
        last_on[segment.stream] = number
        graph.add_edge(("host", number), ("host", number + 1), weight=0)
        incidental(("host", number), ("start", number))
        for index in segment.steps:
            incidental(("start", number), index)
            incidental(index, ("end", number), "the later one is queued behind it, or behind its whole graph")
            if steps[index].method.blocking:
                incidental(index, ("host", number + 1), "the host waits for it before it queues more")
    return graph

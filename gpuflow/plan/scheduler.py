"""From ops to steps on streams, and from steps to the segments that the host queues."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from gpuflow import ops
from gpuflow.plan import hazards, methods, rewrites, streams
from gpuflow.plan.model import Method, Needs, Schedule, Segment, Step
from gpuflow.plan.options import MOST_STREAMS, Options


def schedule(
    program: Sequence[ops.Op], options: Options, target: ops.Target, nested: bool = False
) -> tuple[Schedule, streams.Timeline]:
    """A body has no carried edges: passes do not overlap, and other items see its op as one step."""
    if options.allows("merge-copies"):
        program = rewrites.merge_copies(program)
    bodies = [tuple(schedule(body, options, target, True)[0] for body in op.bodies) for op in program]
    ways = [methods.choose(op, options, own, nested) for op, own in zip(program, bodies, strict=True)]
    costs = [methods.microseconds(op) for op in program]
    needs = hazards.within_item(program)
    order = list(range(len(program))) if options.serial else _order(program, needs, ways, costs, options)

    position = {rank: index for index, rank in enumerate(order)}

    def reordered(by_rank: Sequence[Needs]) -> list[Needs]:
        return [{position[earlier]: why for earlier, why in by_rank[rank].items()} for rank in order]

    needs = reordered(needs)
    carried_needs = reordered([{} for _ in program] if nested else hazards.between_items(program))
    limit = options.streams or max(MOST_STREAMS, len({op.stream for op in program}))
    labels = [program[rank].stream for rank in order]
    timeline = streams.assign(needs, labels, [costs[rank] for rank in order], limit)
    carried = _carried_waits(timeline, carried_needs)
    steps = tuple(
        Step(
            program[rank],
            rank,
            ways[rank],
            timeline.streams[index],
            timeline.waits[index],
            carried[index],
            needs[index],
            carried_needs[index],
            bodies=bodies[rank],
        )
        for index, rank in enumerate(order)
    )
    result = _in_segments(steps, limit) if options.graph else _one_by_one(steps, timeline)
    if options.allows("programmatic-launch"):
        result = rewrites.launch_programmatically(result, target)
    return result, timeline


def _order(
    program: Sequence[ops.Op], needs: list[Needs], ways: list[Method], costs: list[float], options: Options
) -> list[int]:
    """Capturable steps come in as few runs as possible; within that, the critical path goes first."""
    before = [set(earlier) for earlier in needs]
    calls = [rank for rank, op in enumerate(program) if op.called_in_order]
    for first, second in itertools.pairwise(calls):
        before[second].add(first)  # Python functions are called from top to bottom
    phases: list[int] = []
    for earlier, way in zip(before, ways, strict=True):
        phase = max((phases[rank] for rank in earlier), default=0)
        phases.append(phase + (options.graph and phase % 2 != way.capturable))
    longest = streams.remaining_costs(before, costs)
    priorities = [
        (phase, way.blocking, -length) for phase, way, length in zip(phases, ways, longest, strict=True)
    ]
    return streams.queue_order(before, priorities)


def _carried_waits(timeline: streams.Timeline, needs: list[Needs]) -> list[tuple[int, ...]]:
    """Lays a second item, on streams of its own, behind the first, and keeps the waits that reach back."""
    count = len(needs)
    if not any(needs):
        return [()] * count
    both = streams.Timeline()
    for stream, waits in zip(timeline.streams, timeline.waits, strict=True):
        both.add(stream, waits)
    for stream, waits, earlier in zip(timeline.streams, timeline.waits, needs, strict=True):
        both.add(len(timeline.tails) + stream, [*earlier, *(count + work for work in waits)])
    return [tuple(work for work in waits if work < count) for waits in both.waits[count:]]


def _one_by_one(steps: tuple[Step, ...], timeline: streams.Timeline) -> Schedule:
    segments = (
        Segment(range(index, index + 1), False, step.stream, step.waits) for index, step in enumerate(steps)
    )
    return Schedule(steps, tuple(segments), timeline.joins())


def _in_segments(steps: tuple[Step, ...], limit: int) -> Schedule:
    """Every edge between steps of two segments, a stream's own order included, orders those segments."""
    firsts: list[int] = []
    needs: list[set[int]] = []
    segment_of: list[int] = []
    tails: dict[int, int] = {}
    last_transfer: dict[str, int] = {}
    for index, step in enumerate(steps):
        if not (index and step.method.capturable and steps[index - 1].method.capturable):
            firsts.append(index)
            needs.append(set())
        segment_of.append(current := len(firsts) - 1)
        needs[current].update(segment_of[earlier] for earlier in (*step.waits, tails.get(step.stream, index)))
        tails[step.stream] = index
        if isinstance(step.op, ops.Transfer) and not step.method.capturable:
            # They share one direction of the link, so separate streams would only cost events.
            needs[current].add(last_transfer.get(step.op.kind, current))
            last_transfer[step.op.kind] = current
        needs[current].discard(current)

    timeline = streams.assign(needs, [None] * len(needs), [1.0] * len(needs), limit)
    spans = map(range, firsts, [*firsts[1:], len(steps)])
    segments = (
        Segment(span, steps[span.start].method.capturable, stream, waits)
        for span, stream, waits in zip(spans, timeline.streams, timeline.waits, strict=True)
    )
    return Schedule(steps, tuple(segments), timeline.joins())

"""Puts work on streams, and finds the fewest events that keep its order."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Sequence
from typing import Any


class Timeline:
    """Work in the order queued. A clock has, for each stream, the last work known to be over (or -1)."""

    def __init__(self) -> None:
        self.streams: list[int] = []
        self.waits: list[tuple[int, ...]] = []
        #: What is over when each piece of work starts.
        self.clocks: list[list[int]] = []
        #: The last work on each stream.
        self.tails: list[int] = []

    def learn(self, clock: list[int], work: int) -> None:
        """Adds ``work``, and all that came before it, to ``clock``."""
        other = self.clocks[work]
        clock[: len(other)] = map(max, clock, other)
        clock[self.streams[work]] = max(clock[self.streams[work]], work)

    def cover(self, clock: list[int], needs: Collection[int]) -> tuple[int, ...]:
        """The fewest of ``needs`` to wait for, so that all are over. Advances ``clock`` by them."""
        waits = []
        for work in sorted(needs, reverse=True):
            if clock[self.streams[work]] < work:
                waits.append(work)
                self.learn(clock, work)
        return tuple(reversed(waits))

    def clock_after(self, stream: int | None) -> list[int]:
        clock = [-1] * len(self.tails)
        if stream is not None and self.tails[stream] >= 0:
            self.learn(clock, self.tails[stream])
        return clock

    def add(self, stream: int, needs: Collection[int]) -> tuple[int, ...]:
        self.tails += [-1] * (stream + 1 - len(self.tails))
        clock = self.clock_after(stream)
        self.waits.append(self.cover(clock, needs))
        self.tails[stream] = len(self.streams)
        self.streams.append(stream)
        self.clocks.append(clock)
        return self.waits[-1]

    def joins(self) -> tuple[int, ...]:
        """What stream 0 must wait for to know that everything is over."""
        return (
            self.cover(self.clock_after(0), [tail for tail in self.tails if tail >= 0]) if self.tails else ()
        )


def remaining_costs(needs: Sequence[Collection[int]], costs: Sequence[float]) -> list[float]:
    """For each op, the length of the longest path that starts with it."""
    longest = list(costs)
    for index in reversed(range(len(needs))):
        for earlier in needs[index]:
            longest[earlier] = max(longest[earlier], costs[earlier] + longest[index])
    return longest


def queue_order(needs: Sequence[Collection[int]], priorities: Sequence[Any]) -> list[int]:
    """A topological order that takes, of what is ready, the lowest priority first."""
    missing = [len(earlier) for earlier in needs]
    followers: list[list[int]] = [[] for _ in needs]
    for index, earlier in enumerate(needs):
        for other in earlier:
            followers[other].append(index)
    ready = sorted((priorities[index], index) for index, count in enumerate(missing) if not count)
    order = []
    while ready:
        order.append(index := heapq.heappop(ready)[1])
        for follower in followers[index]:
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(ready, (priorities[follower], follower))
    return order


def assign(
    needs: Sequence[Collection[int]], labels: Sequence[str | None], costs: Sequence[float], limit: int
) -> Timeline:
    """Chains stay on a stream and independent work gets its own, until ``limit`` streams are in use."""
    timeline = Timeline()
    labelled: dict[str, int] = {}
    ends: list[float] = []
    for earlier, label, cost in zip(needs, labels, costs, strict=True):
        if label in labelled:
            stream = labelled[label]
        else:
            stream = _best_stream(timeline, earlier, set(labelled.values()), ends, limit)
            if label is not None:
                labelled[label] = stream
        before = [*earlier, *timeline.tails[stream : stream + 1]]
        ends.append(cost + max((ends[work] for work in before), default=0.0))
        timeline.add(stream, earlier)
    return timeline


def _best_stream(
    timeline: Timeline, needs: Collection[int], reserved: set[int], ends: list[float], limit: int
) -> int:
    tails = timeline.tails
    free = [stream for stream in range(len(tails)) if stream not in reserved]
    if continued := [stream for stream in free if tails[stream] in needs]:
        return continued[0]
    clock = timeline.clock_after(None)
    timeline.cover(clock, needs)
    if finished := [stream for stream in free if clock[stream] == tails[stream]]:
        return finished[0]
    if len(tails) < limit:
        return len(tails)
    return min(free or range(len(tails)), key=lambda stream: ends[tails[stream]])

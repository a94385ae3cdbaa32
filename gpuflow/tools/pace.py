"""Runs items for a while, and measures their rate and latency."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

from gpuflow.data.record import Item
from gpuflow.runtime.executor import Executor

#: Every slot is used this often, so that filling and draining the pipeline count for little.
_TURNS = 4


@dataclass(frozen=True)
class Timings:
    #: By ``perf_counter``: when each item was in hand, and when its result was.
    taken: list[float]
    finished: list[float]

    @property
    def items(self) -> int:
        return len(self.finished)

    @property
    def seconds(self) -> float:
        return self.finished[-1] - self.taken[0]

    @property
    def rate(self) -> float:
        return self.items / self.seconds

    @property
    def latencies(self) -> list[float]:
        return [end - start for start, end in zip(self.taken, self.finished, strict=True)]


def run_for(
    executor: Executor, items: Iterator[Item], seconds: float, count: int | None = None, turns: int = _TURNS
) -> Timings:
    """Takes ``count`` of the endless ``items``, or else whole batches until ``seconds`` are over."""
    batch = executor.plan.program.rows
    in_flight = executor.plan.in_flight
    least = (turns * in_flight if in_flight > 1 else min(turns, 2)) * batch
    taken: list[float] = []

    def timed() -> Iterator[Item]:
        for number, item in enumerate(items, 1):
            taken.append(now := perf_counter())
            yield item
            if count is not None:
                if number >= count:
                    return
            elif now - taken[0] >= seconds and number >= least and number % batch == 0:
                return

    return Timings(taken, [perf_counter() for _ in executor.stream(timed())])


def warm_up(executor: Executor, items: Iterator[Item], seconds: float = 0.1) -> None:
    """Makes the default data, touches every slot's memory and lets the GPU's clocks rise."""
    run_for(executor, items, 0.0, turns=1)
    run_for(executor, items, seconds, turns=1)

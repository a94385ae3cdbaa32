"""Times gpuflow and a baseline in alternating rounds, so that drift hits both alike."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

ROUNDS = 9
#: Gives the time of one item.
Timed = Callable[[], float]


@dataclass(frozen=True)
class Comparison:
    workload: str
    baseline: str
    #: The least ratio of the baseline's time to gpuflow's that counts as met.
    target: float | None
    ours: list[float]
    theirs: list[float]

    def row(self) -> str:
        ratios = [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        ratio = statistics.median(ratios)
        ours, theirs = (_spelled(statistics.median(times)) for times in (self.ours, self.theirs))
        verdict = (
            ""
            if self.target is None
            else f"{self.target:.3g}x, {'met' if ratio >= self.target else 'MISSED'}"
        )
        spread = f"**{ratio:.2f}x** ({min(ratios):.2f} to {max(ratios):.2f})"
        return f"| {self.workload} | {ours} | {self.baseline} | {theirs} | {spread} | {verdict} |"


def _spelled(time: float) -> str:
    return f"{time:.2f} s" if time > 0.5 else f"{1e6 * time:,.1f} µs"


HEADER = "| workload | gpuflow | baseline | its time | speed-up (range) | target |\n|---|---|---|---|---|---|"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best(*candidates: Timed) -> Timed:
    for candidate in candidates:
        candidate()
    return min(candidates, key=lambda candidate: candidate())


def compare(
    workload: str,
    baseline: str,
    target: float | None,
    ours: Callable[[], object],
    theirs: Callable[[], object],
    units: int,
) -> Comparison:
    """Each callable does ``units`` items and waits for them."""
    return compare_times(
        workload, baseline, target, lambda: seconds(ours) / units, lambda: seconds(theirs) / units
    )


def compare_times(
    workload: str, baseline: str, target: float | None, ours: Timed, theirs: Timed
) -> Comparison:
    return Comparison(workload, baseline, target, *in_turns(ours, theirs))


def in_turns(*contenders: Timed) -> list[list[float]]:
    """The times of each. The first round warms up and is dropped."""
    rounds = [[timed() for timed in contenders] for _ in range(ROUNDS + 1)][1:]
    return [list(times) for times in zip(*rounds, strict=True)]


def repeated(work: Callable[..., object], count: int, *arguments: object) -> Callable[[], None]:
    def run() -> None:
        for _ in range(count):
            work(*arguments)

    return run

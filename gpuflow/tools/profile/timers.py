"""Timers around each step. This one reads the host's clock, which is all that the CPU back end needs."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from time import perf_counter
from typing import TypeAlias

from gpuflow.backends.protocol import Site
from gpuflow.tools.profile.model import Cost, Span

Action: TypeAlias = Callable[[], None]


class Timer:
    """Instruments one machine, and is closed after it. ``inner`` names the steps in bodies."""

    def __init__(self, inner: Collection[str]) -> None:
        self.inner = inner
        #: In seconds, by ``perf_counter``.
        self.spans: list[Span] = []

    def instrument(self, site: Site, action: Action) -> Action:
        raise NotImplementedError

    def start(self) -> None:
        """Forgets the warm-up. No item is in flight."""
        self.spans.clear()

    def collect(self, slot: int, item: int) -> None:
        """The slot's item is over, and the slot has not been used again."""

    def stop(self) -> None:
        """The last item is over."""

    def close(self) -> None:
        pass


class HostTimer(Timer):
    def __init__(self, inner: Collection[str]) -> None:
        super().__init__(inner)
        self._pending: dict[int, list[tuple[str, float, float]]] = defaultdict(list)
        self._times: dict[str, list[float]] = defaultdict(list)
        self._passes: Counter[str] = Counter()
        self._items = 0
        #: Steps whose work differs from item to item, so that a median would leave some of it out.
        self._uneven = set(inner)

    def instrument(self, site: Site, action: Action) -> Action:
        name, pending = site.step.op.name, self._pending[site.slot]
        if site.step.bodies:
            self._uneven.add(name)

        def timed() -> None:
            start = perf_counter()
            action()
            pending.append((name, start, perf_counter()))

        return timed

    def start(self) -> None:
        super().start()
        self._times.clear()
        self._passes.clear()
        self._items = 0

    def collect(self, slot: int, item: int) -> None:
        totals: dict[str, float] = defaultdict(float)
        for name, start, end in self._pending[slot]:
            totals[name] += end - start
            self._passes[name] += 1
            if name not in self.inner:
                self.spans.append(Span(name, start, end, item, slot))
        self._pending[slot].clear()
        self._items += 1
        for name, total in totals.items():
            self._times[name].append(total * 1e6)

    def costs(self) -> dict[str, Cost]:
        costs = {name: Cost(statistics.median(times)) for name, times in self._times.items()}
        for name in self._uneven:
            costs[name] = Cost(
                sum(self._times.get(name, ())) / self._items, passes=self._passes[name] / self._items
            )
        return costs

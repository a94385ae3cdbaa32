"""An ordinary stream: its source stays on the caller's thread, and its batches are its own."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from gpuflow.data.record import Cutter, Rows, count_of
from gpuflow.errors import InputError, UsageError
from gpuflow.runtime.clients.batcher import Batcher
from gpuflow.runtime.core.core import Core
from gpuflow.runtime.core.flight import Flight
from gpuflow.runtime.results import Piece

#: A source is slow if it takes this long, and several times as long as the pipeline.
_SLOW_SECONDS = 200e-6
_SLOW_RATIO = 4
_MOST_SKIPPED = 64
#: Items are grouped once this many have passed at this pace, and until the source stalls.
_WINDOW_ITEMS = 64
_FAST_SECONDS = 60e-6
_STALL_SECONDS = 2e-3


class _Taken(Flight):
    """With the items that never got a row, by their places among all that were taken for it."""

    refused: tuple[tuple[int, Exception], ...] = ()


def _with_refused(outcomes: list[Piece], flight: _Taken) -> list[Piece]:
    pieces, rest, done = [], Cutter(outcomes), 0
    for place, error in flight.refused:
        pieces += [*rest.take(place - done), error]
        done = place + 1
    return pieces + rest.take(sum(map(count_of, outcomes)))


class _Patience:
    """Waits for a result in place of taking the next item, where that costs a slow source little."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._proven = False
        #: Each wait in vain doubles the number of items until the next.
        self._skipped = self._to_skip = 0

    def wait(self, number: int, source_seconds: float) -> None:
        if self._to_skip:
            self._to_skip -= 1
            self._core.poll(number)
            return
        start, budget = perf_counter(), source_seconds / _SLOW_RATIO
        if self._proven:
            self._core.wait(number)
        while not self._core.poll(number) and (waited := perf_counter() - start) < budget:
            time.sleep(waited / 32)
        self._proven = perf_counter() - start < budget
        self._to_skip = 0 if self._proven else self._skipped
        self._skipped = 0 if self._proven else min(2 * self._skipped + 1, _MOST_SKIPPED)


class Stream:
    """``owner`` is kept from being collected meanwhile."""

    def __init__(
        self, owner: object, core: Core, items: Iterator[Any], raising: bool, batcher: Batcher
    ) -> None:
        self._owner, self._core, self._items, self._raising = owner, core, items, raising
        self._lanes = lanes = core.lanes
        self._prepare, self._batch = lanes.prepare, lanes.plan.program.batch and lanes.rows
        self._batcher, self._rows = batcher, lanes.rows
        #: What is left of a block of items.
        self._block: Rows | None = None
        if self._batch:
            self._items = lanes.preparer.decoding(items, self._batch)
        self._patience = _Patience(core)
        self._more = True
        #: What ended the source. It is raised after the results before it.
        self._problem: Exception | None = None
        self._grouping = False
        self._window_start, self._window_items = perf_counter(), 0

    def results(self, blocks: bool) -> Iterator[Piece]:
        """Without ``blocks``, each result comes by itself."""
        core, lanes, raising = self._core, self._lanes, self._raising
        preparer, stateful = lanes.preparer, bool(lanes.plan.program.written_state)
        pending: deque[_Taken] = deque()
        try:
            while self._more:
                pending.append(flight := _Taken())
                self._send(flight)
                while pending and (
                    len(pending) >= lanes.depth or pending[0].outcomes is not None or not self._more
                ):
                    outcomes = core.outcomes(flight := pending[0])
                    pending.popleft()
                    for outcome in _with_refused(outcomes, flight) if flight.refused else outcomes:
                        if type(outcome) is not dict:
                            if not isinstance(outcome, Exception):
                                yield from [outcome] if blocks else outcome  # type: ignore[misc]
                                continue
                            if raising or isinstance(outcome, UsageError):
                                raise outcome
                        yield outcome
            if self._problem:
                raise self._problem
        finally:
            # This may be a finaliser, so it waits only where the caller could otherwise spoil the state.
            if pending and stateful and preparer.has_borrowed:
                core.settle()

    def _send(self, flight: _Taken) -> None:
        core = self._core
        try:
            source_seconds = self._take(flight)
        except Exception as error:
            self._more, self._problem = False, error
        try:
            if self._batcher.submitted:
                self._batcher.await_submitted()
            if flight.rows or flight.parked:
                core.send(flight)
            else:
                flight.outcomes = []
                return
        except InputError as error:
            flight.outcomes = [error] * sum(map(count_of, flight.parked or ()))
            self._more = self._more and not self._raising
            return
        except Exception as error:
            flight.outcomes, flight.refused = [], ()
            self._more, self._problem = False, self._problem or error
            return
        if self._raising and core.has_failed(flight):
            self._more = False
        elif self._more and source_seconds > _SLOW_SECONDS * (flight.rows if flight.via else 1):
            self._patience.wait(flight.number, source_seconds)
        elif not self._lanes.launch_is_quick:
            core.poll(flight.number)
        if self._lanes.group_size:
            self._choose_grouping(flight.rows)

    def _take(self, flight: _Taken) -> float:
        """Gives the time that the source took."""
        lanes, count = self._lanes, self._rows
        if self._grouping:
            flight.via, count = lanes.groups, lanes.group_size
        items, prepare, add, seconds, place = self._items, self._prepare, self._core.add, 0.0, 0
        while place < count:
            item: Any = self._block
            if item is None:
                start = perf_counter()
                try:
                    item = next(items)
                except StopIteration:
                    self._more = False
                    break
                if type(item) is dict or not isinstance(item, Rows):
                    seconds += perf_counter() - start
            if type(item) is not dict and isinstance(item, Rows):
                if not place and 0 < lanes.group_size <= item.count:
                    flight.via, count = lanes.groups, lanes.group_size
                elif not (place or lanes.group_size):
                    count = lanes.unit
                taken = min(count - place, item.count)
                self._block = item.part(taken, item.count) if taken < item.count else None
                if count > 1 or lanes.remote:
                    self._add_block(flight, item.part(0, taken), place, taken == count)
                    place += taken
                    continue
                item = next(iter(item))
            place += 1
            try:
                inputs = prepare(item)
            except Exception as error:
                self._refuse(flight, place - 1, error)
                continue
            if count == 1:
                flight.parked = [inputs]
                break
            try:
                add(flight, inputs)
            except InputError as error:
                self._refuse(flight, place - 1, error)
            if seconds > _STALL_SECONDS and flight.via:
                self._grouping = False
                break
        return seconds

    def _add_block(self, flight: _Taken, block: Rows, place: int, is_all: bool) -> None:
        if is_all:
            flight.parked = [block]
            return
        try:
            self._core.add(flight, block)
        except InputError as error:
            for row in range(block.count):
                self._refuse(flight, place + row, error)

    def _refuse(self, flight: _Taken, place: int, error: Exception) -> None:
        if self._raising:
            raise error
        flight.refused += ((place, error),)

    def _choose_grouping(self, items: int) -> None:
        self._window_items += items
        if self._window_items >= _WINDOW_ITEMS:
            now = perf_counter()
            fast = now - self._window_start < self._window_items * _FAST_SECONDS
            self._grouping = fast and not self._lanes.preparer.has_borrowed
            self._window_start, self._window_items = now, 0

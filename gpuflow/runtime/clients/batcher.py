"""``submit`` and ``arun``: items that come one by one, share batches, and whose results arrive by themselves.

```
caller -> queue -> preparing threads, several items at a time -> core, in order -> resolving thread -> caller
```

An item of plain arrays that finds the queue empty is copied straight into its lane.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from gpuflow.data.record import Item
from gpuflow.errors import BusyError, InputError, log
from gpuflow.runtime.clients.future import Relay, ResultFuture
from gpuflow.runtime.core.core import Core
from gpuflow.runtime.core.flight import Flight
from gpuflow.runtime.inputs import Prepared, detached
from gpuflow.runtime.results import Outcome, Result, Speller
from gpuflow.threads import JobThread, Sleepers

if TYPE_CHECKING:
    import asyncio

#: The queue holds so many items, or as many as have so many bytes; but no fewer than the lanes do.
_QUEUE_ITEMS, _QUEUE_BYTES = 256, 256 << 20
_THREADS = 4


class _Request:
    __slots__ = ("awaited", "future", "item")

    def __init__(
        self, item: Any, future: ResultFuture | None, awaited: asyncio.Future[Outcome] | None
    ) -> None:
        #: As it was given; or, with ``future``, prepared but for its files.
        self.item = item
        self.future, self.awaited = future, awaited

    @property
    def is_dropped(self) -> bool:
        return self.awaited is not None and self.awaited.cancelled()


class Batcher:
    def __init__(self, core: Core, spell: Speller | None) -> None:
        self._spell = spell
        self._core, self._lanes, self._preparer = core, core.lanes, core.lanes.preparer
        self._resolver, self.intake = JobThread("results"), JobThread("intake")
        self._threads = [self.intake]
        self.relay = Relay()
        self.relay.resolver, self.relay.ended, core.waking = self._resolver.ident, core.review, self.relay
        self.relay.main = threading.main_thread().ident
        core.finishing.add(self.intake.ident)
        nbytes = sum(port.nbytes for port in core.lanes.plan.program.input_ports.values())
        self._room = min(_QUEUE_ITEMS, _QUEUE_BYTES // max(nbytes, 1))
        #: Not taken by a preparing thread yet. Each has a caller who awaits it, or is also ``submitted``.
        self._waiting: OrderedDict[_Request, None] = OrderedDict()
        #: The calls of ``submit`` that have returned, and whose items are in no lane yet.
        self.submitted: dict[_Request, None] = {}
        self._taking = threading.Lock()
        #: A thread has been asked to look at the queue.
        self._called = False
        #: How many shares of the queue have been taken, and how many of them have gone into lanes.
        self._taken = self._admitted = 0
        self._promised = self._resolved = 0
        self.used = False
        self._sleepers, self._turns = Sleepers(), Sleepers()

    def submit(self, item: Item, block: bool) -> Future[Result]:
        core, future, self.used = self._core, ResultFuture(self.relay), True
        if core.refusal or self._is_behind():
            self._wait(self._is_behind, block, "too many earlier futures are unresolved")
        try:
            inputs = self._lanes.prepare(item, False)
            if queued := self.submitted or (type(inputs) is not dict and self._preparer.decodes(inputs)):
                inputs = detached(inputs)
        except Exception as error:
            future.resolve(error)
            return future
        if queued:
            core.require_outside()
            self._wait(lambda: len(self.submitted) >= self._limit, block, "the queue is full")
            self._enqueue(_Request(inputs, future, None))
            return future
        try:
            core.share(inputs, functools.partial(self._promise, future), block, self._lanes.launch_is_quick)
        except InputError as error:
            future.resolve(error)
        return future

    async def arun(self, item: Item, block: bool) -> Result:
        """Until its turn comes, the item is not read. A cancelled call leaves nothing in the queue."""
        import asyncio

        self._core.check()
        if not block and len(self._waiting) >= self._limit:
            raise BusyError("the queue is full; try again when a result has come, or leave out block=False")
        awaited, self.used = asyncio.get_running_loop().create_future(), True
        request = _Request(self._preparer.borrow(item), None, awaited)
        try:
            self._enqueue(request)
            outcome: Outcome = await awaited
        finally:
            self._waiting.pop(request, None)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def await_submitted(self) -> None:
        """Until every item of ``submit`` so far is in a lane, so that what comes next runs after it."""
        last = list(self.submitted)[-1:]
        if last and not (self._core.is_inside() or threading.get_ident() in self._core.finishing):
            self._sleepers.sleep_until(lambda: last[0] not in self.submitted or self._core.refusal)

    @property
    def is_busy(self) -> bool:
        with self._taking:
            return bool(self._waiting) or self._admitted < self._taken

    def in_callback(self) -> bool:
        return threading.get_ident() == self._resolver.ident

    def is_preparing(self) -> bool:
        return any(thread.ident == threading.get_ident() for thread in self._threads)

    def close(self) -> None:
        self.relay.ended = lambda: None  # futures outlive the core, and must not keep it
        for _ in self._threads:
            self.intake.put(None)

    def join(self) -> None:
        """The resolver ends last: an item may have joined the queue while closing, and needs its refusal."""
        for thread in self._threads:
            thread.join()
        self._resolver.close()

    @property
    def _limit(self) -> int:
        return max(self._room, self._core.capacity)

    def _is_behind(self) -> bool:
        """Callers free lanes themselves, so without this bound a slow callback would let results pile up."""
        return self._promised - self._resolved >= 2 * self._core.capacity

    def _wait(self, is_full: Callable[[], bool], block: bool, problem: str) -> None:
        """A callback does not wait, since the room that it needs may be made only after it."""
        core = self._core
        if is_full() and not (core.refusal or self.in_callback() or self.is_preparing() or core.is_inside()):
            if not block:
                raise BusyError(f"{problem}; try again when a result has come")
            self._sleepers.sleep_until(lambda: not is_full() or core.refusal)
        core.check()

    def _enqueue(self, request: _Request) -> None:
        """No call comes between the assignments and the ``put``, so no interrupt does."""
        work = self._work
        if request.future:
            self.submitted[request] = None
        self._waiting[request] = None
        if not self._called:
            self._called = True
            self.intake.put(work)
        # Closing may have found the queue empty just before.
        if self._core.refusal and self._waiting.pop(request, True) is None:
            self.submitted.pop(request, None)
            self._core.check()

    def _work(self) -> None:
        self._called = False
        with self._taking:
            share, turn = self._take(), self._taken
            self._taken += bool(share)
            is_short = turn - self._admitted + 1 >= len(self._threads) < _THREADS
            if share and is_short and not self._core.refusal:
                self._threads.append(thread := JobThread("intake", self.intake.jobs))
                self._core.finishing.add(thread.ident)
        if self._waiting and not self._called:
            self._called = True
            self.intake.put(self._work)
        if not share:
            return
        prepared = self._prepare(share)
        self._turns.sleep_until(lambda: self._admitted == turn)
        try:
            self._admit(share, prepared)
        finally:
            self._admitted += 1
            self._turns.wake()
            self._sleepers.wake()

    def _take(self) -> list[_Request]:
        share: list[_Request] = []
        most = 1
        with contextlib.suppress(KeyError):
            while len(share) < most:
                share.append(request := self._waiting.popitem(last=False)[0])
                if len(share) == 1:
                    most = self._preparer.share_size(request.item, _THREADS, self._limit)
        return share

    def _prepare(self, share: list[_Request]) -> list[Prepared | Exception]:
        prepared: list[Prepared | Exception] = []
        for request in share:
            try:
                prepared.append(request.item if request.future else self._lanes.prepare(request.item, False))
            except Exception as error:
                prepared.append(error)
            request.item = None
        try:
            return self._preparer.decode(prepared)
        except Exception as error:
            return [error] * len(share)

    def _admit(self, share: list[_Request], prepared: list[Prepared | Exception]) -> None:
        core, quick, last = self._core, self._lanes.launch_is_quick, share[-1]
        for request, inputs in zip(share, prepared, strict=True):
            future = request.future or request.awaited
            try:
                if isinstance(inputs, Exception):
                    raise inputs
                if not request.is_dropped:
                    core.share(
                        inputs, functools.partial(self._promise, future), True, quick, request is not last
                    )
            except Exception as error:
                self._resolver.put(functools.partial(_deliver, [(future, error)]))
            self.submitted.pop(request, None)
        core.review()

    def _promise(self, future: Any, flight: Flight, row: int) -> None:
        job = functools.partial(self._resolve, flight)
        is_first = not flight.promises
        self._promised += 1
        flight.promises += [(future, row)]
        if is_first:
            self._resolver.put(job)

    def _resolve(self, flight: Flight) -> None:
        try:
            outcomes = self._core.each(flight)
            outcomes = list(map(self._spell, outcomes)) if self._spell else outcomes
        except Exception as error:
            outcomes = [error] * flight.rows
        promises, flight.promises = flight.promises, []
        self._resolved += len(promises)
        if self._sleepers:
            self._sleepers.wake()
        _deliver([(future, outcomes[row]) for future, row in promises])


def _deliver(results: list[tuple[Any, Outcome]]) -> None:
    """Each event loop is woken once for all of its own."""
    by_loop: dict[asyncio.AbstractEventLoop, list[tuple[Any, Outcome]]] = {}
    for future, outcome in results:
        if type(future) is ResultFuture:
            try:
                future.resolve(outcome)
            except BaseException:  # a callback's SystemExit must not cost the others their results
                log.exception("a future's callback failed")
        else:
            by_loop.setdefault(future.get_loop(), []).append((future, outcome))
    for loop, own in by_loop.items():
        with contextlib.suppress(RuntimeError):  # it has been closed
            loop.call_soon_threadsafe(_hand_out, own)


def _hand_out(results: list[tuple[asyncio.Future[Outcome], Outcome]]) -> None:
    for future, outcome in results:
        if not future.cancelled():
            future.set_result(outcome)

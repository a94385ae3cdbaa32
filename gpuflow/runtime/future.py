"""A ``concurrent.futures.Future`` that stands up to interrupts, forks, and many threads waiting at once."""

from __future__ import annotations

import _thread
import math
import time
from concurrent.futures import Future, _base
from queue import SimpleQueue

from gpuflow.errors import GpuflowError
from gpuflow.runtime.results import Result
from gpuflow.threads import sleep_on


class Relay(list[SimpleQueue[None]]):
    """The threads whose results have come. The first is being woken, and each wakes the next.

    Woken together, all but one would fall asleep again on the interpreter's lock, and then wake one by one
    with nothing running meanwhile.
    """

    #: Set in a forked child, where no result will come.
    refusal: GpuflowError | None = None


class _Condition(_thread.RLock):  # type: ignore[misc]
    """All that a future asks of its condition. ``with`` runs no Python, so Ctrl-C cannot leave it locked."""

    __slots__ = ("bells", "notified", "relay")
    bells: list[SimpleQueue[None]]
    notified: bool
    relay: Relay

    def wait(self, timeout: float | None) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        relay, left = self.relay, math.inf if timeout is None else timeout
        if relay.refusal:
            raise type(relay.refusal)(relay.refusal.message)
        due = time.monotonic() + left
        self.bells.append(bell)
        try:
            self.release()
            while left > 0 and not sleep_on(bell, left):
                left = due - time.monotonic()
                if self.notified:  # an interrupt may have broken the chain, so the first is passed over
                    del relay[:1]
                    break
        finally:
            self.acquire()
            self.bells.remove(bell)
            if bell in relay:
                relay.remove(bell)
                for following in relay[:1]:
                    following.put(None)

    def notify_all(self) -> None:
        self.notified = True
        for bell in self.bells:
            self.relay.append(bell)
            if len(self.relay) == 1:
                bell.put(None)


class ResultFuture(Future[Result]):
    """One that is ``running`` cannot be cancelled."""

    def __init__(self, relay: Relay, running: bool) -> None:
        # As in the base class, which would build a far costlier condition first.
        self._condition = condition = _Condition()  # type: ignore[assignment]
        condition.relay, condition.bells, condition.notified = relay, [], False
        self._state = _base.RUNNING if running else _base.PENDING
        self._result = self._exception = None
        self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]

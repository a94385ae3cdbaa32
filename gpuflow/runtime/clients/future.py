"""A ``concurrent.futures.Future`` that stands up to interrupts, forks, and many threads waiting at once."""

from __future__ import annotations

import _thread
import threading
from collections.abc import Callable
from concurrent.futures import Future, _base
from queue import Empty, SimpleQueue

from gpuflow.errors import GpuflowError, UsageError
from gpuflow.runtime.results import Result


class Relay(list[SimpleQueue[None]]):
    """The threads whose results have come. The first is being woken, and each wakes the next.

    Woken together, all but one would fall asleep again on the interpreter's lock, and then wake one by one
    with nothing running meanwhile.
    """

    #: Set in a forked child, where no result will come.
    refusal: GpuflowError | None = None
    #: The thread that gives the results, and so cannot wait for one.
    resolver: int | None = None
    main: int | None = None
    #: Is called when the last has woken.
    ended: Callable[[], None]


class _Condition(_thread.RLock):  # type: ignore[misc]
    """All that a future asks of its condition. ``with`` runs no Python, so Ctrl-C cannot leave it locked."""

    __slots__ = ("bells", "relay")
    #: Of those who wait, with whether each is the main thread. An interrupt there would break the relay.
    bells: dict[SimpleQueue[None], bool]
    relay: Relay

    def wait(self, timeout: float | None) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        if (relay := self.relay).refusal:
            raise type(relay.refusal)(relay.refusal.message)
        if (me := threading.get_ident()) == relay.resolver:
            raise UsageError("a callback cannot wait for a later future, which resolves after it; use run")
        self.bells[bell] = me == relay.main
        try:
            self.release()
            bell.get(timeout=None if timeout is None else max(timeout, 0))
        except Empty:
            pass
        finally:
            self.acquire()
            del self.bells[bell]
            if bell in relay:
                relay.remove(bell)
                for following in relay[:1]:
                    following.put(None)
                if not relay:
                    relay.ended()

    def notify_all(self) -> None:
        for bell, is_main in self.bells.items():
            if not is_main:
                self.relay.append(bell)
            if is_main or len(self.relay) == 1:
                bell.put(None)


class ResultFuture(Future[Result]):
    """One that is ``running`` cannot be cancelled."""

    def __init__(self, relay: Relay, running: bool) -> None:
        # As in the base class, which would build a far costlier condition first.
        self._condition = condition = _Condition()  # type: ignore[assignment]
        condition.relay, condition.bells = relay, {}
        self._state = _base.RUNNING if running else _base.PENDING
        self._result = self._exception = None
        self._waiters, self._done_callbacks = [], []  # type: ignore[var-annotated]

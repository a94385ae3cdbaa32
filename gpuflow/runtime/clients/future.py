"""A ``concurrent.futures.Future`` whose waiters stand up to interrupts and forks, and wake one at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

from gpuflow.errors import GpuflowError, UsageError
from gpuflow.runtime.results import Outcome, Result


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

    def __init__(self) -> None:
        self.lock = threading.RLock()


class ResultFuture(Future[Result]):
    """It cannot be cancelled. ``result``, ``exception`` and ``done`` do without the base class.

    Setting that up costs more than a small sample does, and Ctrl-C can leave its lock held. So it is done
    only when something else needs it, such as a callback or ``concurrent.futures.wait``.
    """

    _outcome: Outcome | None = None
    _is_set_up = False

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        #: Of those who wait, with whether each is the main thread. An interrupt there would break the relay.
        self._bells: dict[SimpleQueue[None], bool] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__"):
            self._set_up()
        return object.__getattribute__(self, name)

    def resolve(self, outcome: Outcome) -> None:
        with self._relay.lock:
            self._outcome = outcome
            if not self._is_set_up:
                if self._bells:
                    self._wake()
                return
        _settle(self, outcome)

    def result(self, timeout: float | None = None) -> Result:
        if (outcome := self._outcome) is None:
            outcome = self._wait(timeout)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def exception(self, timeout: float | None = None) -> BaseException | None:
        outcome = self._wait(timeout) if self._outcome is None else self._outcome
        return outcome if isinstance(outcome, Exception) else None

    def done(self) -> bool:
        return self._outcome is not None

    def _set_up(self) -> None:
        """In one step, so that no other thread sees it half done."""
        with self._relay.lock:
            if not self._is_set_up:
                plain = Future[Result]()
                plain.set_running_or_notify_cancel()
                if self._outcome is None:
                    plain.add_done_callback(ResultFuture._wake)  # type: ignore[arg-type]
                else:
                    _settle(plain, self._outcome)
                vars(self).update(vars(plain), _is_set_up=True)

    def _wait(self, timeout: float | None) -> Outcome:
        bell: SimpleQueue[None] = SimpleQueue()
        relay, me = self._relay, threading.get_ident()
        if relay.refusal:
            raise type(relay.refusal)(relay.refusal.message)
        if me == relay.resolver:
            raise UsageError("a callback cannot wait for a later future, which resolves after it; use run")
        try:
            self._bells[bell] = me == relay.main
            if self._outcome is None:
                bell.get(timeout=None if timeout is None else max(timeout, 0))
        except Empty:
            pass
        finally:
            with relay.lock:
                del self._bells[bell]
                if bell in relay:
                    relay.remove(bell)
                    if relay:
                        relay[0].put(None)
                    else:
                        relay.ended()
        if self._outcome is None:
            raise TimeoutError
        return self._outcome

    def _wake(self) -> None:
        with (relay := self._relay).lock:
            for bell, is_main in self._bells.copy().items():
                if not is_main:
                    relay.append(bell)
                if is_main or len(relay) == 1:
                    bell.put(None)


def _settle(future: Future[Result], outcome: Outcome) -> None:
    future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)

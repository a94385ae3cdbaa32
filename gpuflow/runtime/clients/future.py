"""A ``concurrent.futures.Future`` whose waiters stand up to interrupts and forks, and wake one at a time."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue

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
    """It cannot be cancelled. ``result`` and ``exception`` wait outside the lock of the base class.

    Ctrl-C can leave that lock held, and the thread that resolves every later future would then never get it.
    """

    def __init__(self, relay: Relay) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self._relay, self._has_outcome = relay, False
        #: Of those who wait, with whether each is the main thread. An interrupt there would break the relay.
        self._bells: dict[SimpleQueue[None], bool] = {}
        self.add_done_callback(ResultFuture._wake)  # type: ignore[arg-type]

    def resolve(self, outcome: Outcome) -> None:
        self.set_exception(outcome) if isinstance(outcome, Exception) else self.set_result(outcome)

    def result(self, timeout: float | None = None) -> Result:
        self._wait(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    def _wait(self, timeout: float | None) -> None:
        if self._has_outcome:
            return
        bell, relay, me = SimpleQueue[None](), self._relay, threading.get_ident()
        if relay.refusal:
            raise type(relay.refusal)(relay.refusal.message)
        if me == relay.resolver:
            raise UsageError("a callback cannot wait for a later future, which resolves after it; use run")
        try:
            self._bells[bell] = me == relay.main
            if not self._has_outcome:
                bell.get(timeout=None if timeout is None else max(timeout, 0))
        except Empty:
            if not self._has_outcome:
                raise TimeoutError from None
        finally:
            with relay.lock:
                del self._bells[bell]
                if bell in relay:
                    relay.remove(bell)
                    for following in relay[:1]:
                        following.put(None)
                    if not relay:
                        relay.ended()

    def _wake(self) -> None:
        relay, self._has_outcome = self._relay, True
        with relay.lock:
            for bell, is_main in self._bells.copy().items():
                if not is_main:
                    relay.append(bell)
                if is_main or len(relay) == 1:
                    bell.put(None)

"""``submit`` and ``arun``: items whose results arrive by themselves."""

from __future__ import annotations

import functools
import operator
import os
import threading
from concurrent.futures import Future
from typing import Any

from gpuflow.data.ports import Item
from gpuflow.errors import BusyError, InputError, UsageError
from gpuflow.runtime.core import Core, Flight
from gpuflow.runtime.results import Result
from gpuflow.threads import JobThread, Sleepers

#: How long ``close`` waits for one callback, which may be waiting for the thread that closes.
_CALLBACK_SECONDS = 2.0


class _Condition(threading.Condition):
    """Enters and leaves its lock with no Python in between, where Ctrl-C could leave it locked for good."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class _Future(Future[Result]):
    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()
        self._process = os.getpid()

    def result(self, timeout: float | None = None) -> Result:
        self._refuse_child()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._refuse_child()
        return super().exception(timeout)

    def _refuse_child(self) -> None:
        if self._process != os.getpid() and not self.done():
            raise UsageError("this future belongs to the parent process, not to a forked child")


class Futures:
    """One thread resolves the futures, in order. Another does the waiting that an event loop must not."""

    def __init__(self, core: Core) -> None:
        self._core, self._lanes = core, core.lanes
        self._resolver, self.intake = JobThread("results"), JobThread("intake")
        self._promised = self._resolved = 0
        self._sleepers = Sleepers()

    @property
    def outstanding(self) -> int:
        return self._promised - self._resolved

    def submit(self, item: Item, block: bool) -> Future[Result]:
        self._start(future := _Future(), item, block)
        return future

    def submit_later(self, item: Item) -> Future[Result]:
        """Returns at once. Until its turn comes, the item is not read, and can be cancelled."""
        self._core.check()
        self.intake.put(
            functools.partial(self._start_late, future := _Future(), self._lanes.checker.borrow(item))
        )
        self._core.check()  # closing may have ended the thread first
        return future

    def close(self) -> None:
        self._resolver.put(None)
        self.intake.put(None)

    def join(self) -> None:
        for thread in (self._resolver, self.intake):
            before = None
            while thread.is_alive() and thread.ident != threading.get_ident() and before != self._resolved:
                before = self._resolved
                thread.join(_CALLBACK_SECONDS)

    def _start_late(self, future: _Future, item: Item) -> None:
        try:
            self._start(future, item, True)
        except Exception as error:
            future.set_exception(error)

    def _start(self, future: _Future, item: Item, block: bool) -> None:
        if not future.set_running_or_notify_cancel():
            return
        self._core.check()
        if self._is_behind():
            if not block:
                raise BusyError("earlier results are still waiting for their futures' callbacks")
            self._sleepers.sleep_until(lambda: not self._is_behind() or self._core.refusal)
        try:
            inputs = self._lanes.prepare(item)
        except Exception as error:
            future.set_exception(error)
            return
        try:
            receipt = functools.partial(self._promise, future)
            self._core.share(
                inputs, receipt, awaited=True, block=block, may_launch=self._lanes.launch_is_quick
            )
        except InputError as error:
            future.set_exception(error)

    def _is_behind(self) -> bool:
        """Callers free lanes themselves, so without this bound a slow callback would let results pile up."""
        most = 2 * self._core.capacity
        return self.outstanding >= most and threading.get_ident() != self._resolver.ident

    def _promise(self, future: _Future, flight: Flight, row: int) -> None:
        job = functools.partial(self._resolve, future, flight, row)
        self._promised += 1
        self._resolver.put(job)

    def _resolve(self, future: _Future, flight: Flight, row: int) -> None:
        try:
            outcome = self._core.outcomes(flight)[row]
        except Exception as error:
            outcome = error
        self._resolved += 1
        if self._sleepers:
            self._sleepers.wake()
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

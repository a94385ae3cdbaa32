"""``submit`` and ``arun``: items whose results arrive by themselves."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import Future

from gpuflow.data.values import Item
from gpuflow.errors import BusyError, InputError
from gpuflow.runtime.clients.future import Relay, ResultFuture
from gpuflow.runtime.core.core import Core
from gpuflow.runtime.core.flight import Flight
from gpuflow.runtime.results import Result
from gpuflow.threads import JobThread, Sleepers


class Futures:
    """One thread resolves the futures, in order. Another does the waiting that an event loop must not."""

    def __init__(self, core: Core) -> None:
        self._core, self._lanes = core, core.lanes
        self._resolver, self.intake = JobThread("results"), JobThread("intake")
        self.relay = Relay()
        self.relay.resolver, self.relay.ended, core.waking = self._resolver.ident, core.review, self.relay
        self.relay.main = threading.main_thread().ident
        self._late: dict[ResultFuture, None] = {}
        self._promised = self._resolved = 0
        self._sleepers = Sleepers()

    def submit(self, item: Item, block: bool, future: ResultFuture | None = None) -> Future[Result]:
        core, lanes, future = self._core, self._lanes, future or ResultFuture(self.relay, running=True)
        if core.refusal or self._promised - self._resolved >= 2 * core.capacity:
            self._catch_up(block)
        try:
            inputs = lanes.prepare(item)
        except Exception as error:
            future.set_exception(error)
            return future
        try:
            core.share(inputs, functools.partial(self._promise, future), block, lanes.launch_is_quick)
        except InputError as error:
            future.set_exception(error)
        return future

    def submit_later(self, item: Item) -> Future[Result]:
        """Returns at once. Until its turn comes, the item is not read, and can be cancelled."""
        self._core.check()
        future = ResultFuture(self.relay, running=False)
        job = functools.partial(self._submit_late, future, self._lanes.preparer.borrow(item))
        self._late[future] = None
        self.intake.put(job)
        self._core.check()  # closing may have ended the thread first
        return future

    def close(self) -> None:
        self.relay.ended = lambda: None  # futures outlive the core, and must not keep it
        self._resolver.put(None)
        self.intake.put(None)

    @property
    def used(self) -> bool:
        return bool(self._promised or self._late)

    def in_callback(self) -> bool:
        return threading.get_ident() in (self._resolver.ident, self.intake.ident)

    def await_late(self) -> None:
        """Until the items that ``submit_later`` has taken so far are submitted."""
        last = list(self._late)[-1:]
        self._sleepers.sleep_until(lambda: not last or last[0] not in self._late or self._core.refusal)

    def join(self) -> None:
        self._resolver.join()
        self.intake.join()

    def _submit_late(self, future: ResultFuture, item: Item) -> None:
        try:
            if future.set_running_or_notify_cancel():
                self.submit(item, True, future)
        except Exception as error:
            future.set_exception(error)
        finally:
            del self._late[future]
            self._sleepers.wake()

    def _catch_up(self, block: bool) -> None:
        """Callers free lanes themselves, so without this bound a slow callback would let results pile up."""
        core = self._core
        if not core.refusal and threading.get_ident() != self._resolver.ident and not core.is_inside():
            if not block:
                raise BusyError("too many earlier futures are unresolved; try again when a result has come")
            self._sleepers.sleep_until(
                lambda: self._promised - self._resolved < 2 * core.capacity or core.refusal
            )
        core.check()

    def _promise(self, future: ResultFuture, flight: Flight, row: int) -> None:
        job = functools.partial(self._resolve, future, flight, row)
        self._promised += 1
        self._resolver.put(job)

    def _resolve(self, future: ResultFuture, flight: Flight, row: int) -> None:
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

"""The core's thread, and how an executor ends: closed, dropped, at exit, or in a forked child."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import time
import weakref
from queue import Empty

from gpuflow.errors import UsageError
from gpuflow.runtime.clients.batcher import Batcher
from gpuflow.runtime.core.core import CLOSED, Core
from gpuflow.threads import Sleepers, in_signal_handler

_FORKED = UsageError(
    "this executor belongs to the parent process, and a forked child cannot use it; "
    "start processes with 'spawn', and compile in each"
)
#: How long ``compile`` waits for a dropped executor's memory.
_DROPPED_SECONDS = 5.0
_FINISHING_SECONDS = 0.002
#: Those that are not freed yet. A forked child keeps its parent's for good, so that it frees nothing of them.
_living: set[Lifetime] = set()


class Lifetime:
    """Everything is freed on the core's thread, which no signal reaches. Others only leave it a note."""

    def __init__(self, owner: object, core: Core, batcher: Batcher) -> None:
        self._core, self._batcher = core, batcher
        self._owner = weakref.ref(owner, core.notes.put)
        self._ended = False
        self._error: Exception | None = None
        self._sleepers = Sleepers()
        self._thread = threading.Thread(target=self._serve, name="gpuflow-launch", daemon=True)
        _living.add(self)
        atexit.register(self._at_exit)
        self._thread.start()

    def close(self) -> None:
        core = self._core
        if core.refusal is _FORKED:
            return
        may_wait = not (core.is_inside() or in_signal_handler() or self._batcher.is_preparing())
        may_join = may_wait and not self._batcher.in_callback()
        core.refusal = CLOSED
        core.notes.put(CLOSED)
        if may_wait:
            self._sleepers.sleep_until(lambda: self._ended)
        if not may_join:
            return
        self._thread.join()
        error, self._error = self._error, None
        if error:
            raise error

    def wait_if_dropped(self) -> None:
        if self._owner() is None and self._core.refusal is not _FORKED:
            due = time.monotonic() + _DROPPED_SECONDS
            self._sleepers.sleep_until(lambda: self._ended or time.monotonic() > due)

    def _serve(self) -> None:
        try:
            with contextlib.closing(self._core.lanes), contextlib.closing(self._batcher):
                self._core.thread, patience = threading.get_ident(), None
                while not self._told_to_stop(patience):
                    patience = self._core.tend()
                self._core.refusal = CLOSED
                while self._batcher.is_busy:  # what it has taken on is still to be run
                    self._core.tend()
                    self._told_to_stop(_FINISHING_SECONDS)
                self._core.shut_down()
        except Exception as error:
            self._error = error
        finally:
            self._ended = True
            self._sleepers.wake()
            self._batcher.join()
            _living.discard(self)
            atexit.unregister(self._at_exit)

    def _told_to_stop(self, patience: float | None) -> bool:
        notes = self._core.notes
        with contextlib.suppress(Empty):
            note = notes.get(timeout=patience)
            while note is None and not notes.empty():
                note = notes.get()
            return note is not None
        return False

    def _at_exit(self) -> None:
        """Otherwise the process takes all with it, and need not wait for a kernel that never ends."""
        if self._batcher.used or self._core.lanes.remote or self._owner() is None or self._core.refusal:
            self.close()


def wait_for_dropped() -> None:
    """Lets executors that were dropped without ``close`` give their memory back."""
    for each in _living.copy():
        each.wait_if_dropped()


def _disown_all() -> None:
    for each in _living:
        each._core.disown(_FORKED)
        each._batcher.relay.refusal, each._batcher.relay.lock = _FORKED, threading.RLock()


os.register_at_fork(after_in_child=_disown_all)

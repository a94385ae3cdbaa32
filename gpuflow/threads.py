"""Threads and waits that an interrupt cannot leave stuck.

``threading``'s conditions, events and queues are written in Python, so Ctrl-C can strike while they hold
their lock. These are built on ``SimpleQueue``, which signal handlers and finalisers may use too.
"""

from __future__ import annotations

import inspect
import os
import signal
import threading
import traceback
from collections.abc import Callable, Collection
from queue import Empty, SimpleQueue
from typing import TypeAlias

from gpuflow.errors import log

#: A sleeper looks again after this long, since an interrupt can stop the thread that was about to wake it.
RECHECK_SECONDS = 0.05
Job: TypeAlias = Callable[[], object]


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0))


def sleep_on(bell: SimpleQueue[None]) -> bool:
    """False if it was not rung before it is time to look again."""
    try:
        bell.get(timeout=RECHECK_SECONDS)
    except Empty:
        return False
    return True


class Sleepers(list[SimpleQueue[None]]):
    """Threads that wait for a change. Whoever makes one calls ``wake`` afterwards."""

    def sleep_until(self, condition: Callable[[], object], unwoken: Job | None = None) -> None:
        bell: SimpleQueue[None] = SimpleQueue()
        try:
            self.append(bell)
            while not condition():
                if not sleep_on(bell) and unwoken:
                    unwoken()
        finally:
            self.remove(bell)

    def wake(self) -> None:
        for bell in self.copy():
            bell.put(None)


def in_signal_handler() -> bool:
    """A handler must wait for no other thread, which may need a lock that the interrupted code holds."""
    if threading.get_ident() != threading.main_thread().ident:
        return False
    handlers = map(signal.getsignal, signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    return any(frame.f_code in codes for frame, _ in traceback.walk_stack(inspect.currentframe()))


def serve(jobs: SimpleQueue[Job | None]) -> None:
    while (job := jobs.get()) is not None:
        try:
            job()
        except BaseException:
            log.exception("a job on one of gpuflow's threads failed")
        del job  # it may hold a result, or the caller's arrays


class JobThread(threading.Thread):
    """Does the jobs that are ``put``, in order, until it is given None. Several may share their ``jobs``."""

    def __init__(self, name: str, jobs: SimpleQueue[Job | None] | None = None) -> None:
        self.jobs: SimpleQueue[Job | None] = jobs or SimpleQueue()
        self.put = self.jobs.put
        super().__init__(target=serve, args=(self.jobs,), name=f"gpuflow-{name}", daemon=True)
        self.start()

    def close(self) -> None:
        self.put(None)
        self.join()


def flush(threads: Collection[JobThread]) -> None:
    """Waits for the jobs that they have been given so far."""
    reached: SimpleQueue[None] = SimpleQueue()
    for thread in threads:
        thread.put(lambda: reached.put(None))
    for _ in threads:
        reached.get()

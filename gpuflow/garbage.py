"""What gpuflow asks of the garbage collector."""

from __future__ import annotations

import _thread
import contextlib
import functools
import gc
import os
import threading
import weakref
from collections.abc import Iterator
from queue import SimpleQueue
from typing import Any, Self

from gpuflow.threads import Job, serve

_armed: dict[int, tuple[Finalizer, Job]] = {}


@functools.cache
def _dropped() -> SimpleQueue[Job | None]:
    """Its thread lasts as long as the process, so it is kept out of the program's list of threads."""
    jobs: SimpleQueue[Job | None] = SimpleQueue()
    _thread.start_new_thread(serve, (jobs,))
    return jobs


# A forked child frees nothing of its parent's.
os.register_at_fork(after_in_child=_armed.clear)
os.register_at_fork(after_in_child=_dropped.cache_clear)


class Finalizer(weakref.ref[Any]):
    """Does ``action`` once: when it is called, or on another thread when ``owner`` has been dropped.

    No Python runs on the thread that drops it. A Ctrl-C that arrived there would be printed and ignored.
    """

    def __new__(cls, owner: object, action: Job) -> Self:
        return super().__new__(cls, owner, _dropped().put)

    def __init__(self, owner: object, action: Job) -> None:
        _armed[id(self)] = self, action

    def __call__(self) -> None:
        if entry := _armed.pop(id(self), None):
            entry[1]()

    @property
    def alive(self) -> bool:
        return id(self) in _armed


_pausing = threading.RLock()
_pauses: set[object] = set()
_was_enabled = False
os.register_at_fork(
    before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release
)


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """For when no finaliser may run, or when nearly all that is made is kept. The last thread ends it."""
    global _was_enabled
    pause = object()
    try:
        with _pausing:
            _pauses.add(pause)
            _was_enabled |= gc.isenabled()
            gc.disable()
        yield
    finally:
        with _pausing:
            _pauses.discard(pause)
            if _was_enabled and not _pauses:
                _was_enabled = False
                gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """For a command's own imports. No collection walks them, not even that at the exit."""
    with collection_paused():
        yield
        gc.freeze()


@contextlib.contextmanager
def sparing_the_old() -> Iterator[None]:
    """Collections leave out all that exists now, since walking the loaded modules stops every thread."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()

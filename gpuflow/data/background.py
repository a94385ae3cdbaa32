"""Reading ahead and writing behind, each in bounded memory."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")

_QUEUE_BYTES = 64 << 20
#: What an item counts for at least, so that the queue holds a few thousand tiny ones and no more.
_ITEM_BYTES = 16 << 10
_WAKE_BYTES = _QUEUE_BYTES // 8
_LINGER_SECONDS = 0.005


def read_ahead(
    work: Callable[[Job], Result], jobs: Iterable[Job], threads: int, depth: int
) -> Generator[Result, None, None]:
    """``map(work, jobs)``, up to ``depth`` jobs early. An error comes after all the results before it."""
    pool = ThreadPoolExecutor(threads, thread_name_prefix="gpuflow-read")
    window: deque[Future[Result]] = deque()
    remaining, failure = iter(jobs), None
    try:
        while True:
            try:
                job = next(remaining)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            window.append(pool.submit(work, job))
            if len(window) > depth:
                yield window.popleft().result()
        while window:
            yield window.popleft().result()
        if failure:
            raise failure
    finally:
        pool.shutdown(cancel_futures=True)


class Prefetched(Iterator[Result]):
    """Runs a generator on a thread of its own, from now on, up to ``depth`` results early."""

    def __init__(self, source: Generator[Result, None, None], depth: int) -> None:
        self._source = source
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="gpuflow-read")
        self._window = deque(self._pool.submit(next, source) for _ in range(depth))

    def __next__(self) -> Result:
        self._window.append(self._pool.submit(next, self._source))
        return self._window.popleft().result()

    def close(self) -> None:
        while self._window:
            self._window.pop().cancel()
        self._pool.submit(self._source.close)
        self._pool.shutdown()


class WriteBehind(Generic[Result]):
    """Hands items to ``write`` on a thread, in order, all that have gathered at a time.

    Waking a thread costs more than writing a tiny item, so those wait a few milliseconds for company, unless
    it is to be ``prompt``.
    """

    def __init__(self, write: Callable[[list[Result]], None], prompt: bool = False) -> None:
        self._linger = 0.0 if prompt else _LINGER_SECONDS
        self._write = write
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._queue: list[Result] = []
        self._queued_bytes = self._taken_bytes = 0
        self._closing = False
        self._failure: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="gpuflow-write", daemon=True)
        self._thread.start()

    def put(self, items: Iterable[Result], nbytes: int, wait: bool = True) -> None:
        """Waits while the queue is full. Raises the error of an earlier write."""
        with self._lock:
            while (
                wait
                and self._queue
                and self._queued_bytes + self._taken_bytes > _QUEUE_BYTES
                and not self._failure
            ):
                self._changed.wait()
            self.check()
            before = self._queued_bytes
            self._queue += items
            self._queued_bytes += nbytes + _ITEM_BYTES
            if not before or before < _WAKE_BYTES <= self._queued_bytes:
                self._changed.notify_all()

    def close(self, timeout: float | None = None) -> None:
        """Write what is queued, and end the thread."""
        with self._lock:
            self._closing = True
            self._changed.notify_all()
        self._thread.join(timeout)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def _run(self) -> None:
        try:
            while burst := self._take():
                self._write(burst)
                del burst
        except BaseException as error:
            with self._lock:
                self._failure = error
                self._changed.notify_all()

    def _take(self) -> list[Result]:
        with self._lock:
            self._taken_bytes = 0
            self._changed.wait_for(lambda: self._queue or self._closing)
            self._changed.wait_for(lambda: self._queued_bytes >= _WAKE_BYTES or self._closing, self._linger)
            burst, self._queue = self._queue, []
            self._taken_bytes, self._queued_bytes = self._queued_bytes, 0
            self._changed.notify_all()
            return burst

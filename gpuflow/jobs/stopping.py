"""A camera has no last frame, so Ctrl-C is how its run ends."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from time import monotonic

#: `timeout` signals twice. An interrupt that comes later than this is an ordinary one.
_PATIENCE_SECONDS = 3.0
_STOPS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@contextlib.contextmanager
def interrupts_calling(stop: Callable[[], None]) -> Iterator[None]:
    """Only the main thread gets any."""
    first: list[float] = []

    def handle(number: int, frame: object) -> None:
        if not first:
            first.append(monotonic())
            stop()
        elif monotonic() > first[0] + _PATIENCE_SECONDS:
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for number in _STOPS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, handle))
        yield

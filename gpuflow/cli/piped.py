"""Items from stdin: live, but for the stretches where many are already waiting."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gpuflow.data.ports import Item
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.results import Result

#: From this many batches on, a live stream's second thread costs more than it saves.
_BACKLOG = 32


def stream_piped(executor: Executor, items: Iterator[Item], has: Callable[[int], bool]) -> Iterator[Result]:
    """``has`` says whether that many items can be read without waiting. Stretches are whole batches."""
    batch, ended = executor.plan.program.batch or 1, False

    def stretch(live: bool) -> Iterator[Item]:
        nonlocal ended
        for number, item in enumerate(items, 1):
            yield item
            if not number % batch and (has(_BACKLOG * batch) if live else not has(batch)):
                return
        ended = True

    while not ended:
        live = not has(_BACKLOG * batch)
        yield from executor.stream(stretch(live), live=live)

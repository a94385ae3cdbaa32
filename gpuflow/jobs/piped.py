"""Items from stdin: live, but for the stretches where many are already waiting."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from gpuflow.data.record import Item
from gpuflow.runtime.results import Piece

#: From this many batches on, a live stream's second thread costs more than it saves.
_BACKLOG = 32


def stream_piped(
    stream: Callable[..., Iterator[Piece]], items: Iterator[Item], batch: int, has: Callable[[int], bool]
) -> Iterator[Piece]:
    """``has`` says whether that many items can be read without waiting. Stretches are whole batches."""
    ended = False

    def stretch(live: bool) -> Iterator[Item]:
        nonlocal ended
        for number, item in enumerate(items, 1):
            yield item
            if not number % batch and (has(_BACKLOG * batch) if live else not has(batch)):
                return
        ended = True

    while not ended:
        live = not has(_BACKLOG * batch)
        yield from stream(stretch(live), live=live)

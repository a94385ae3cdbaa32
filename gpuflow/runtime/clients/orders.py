"""Orders: a server's requests, each of any number of samples. They share batches, and move as blocks of rows.

A few threads each take all that waits, up to a share, and see it through: decode, run, deliver. So shares
grow with the load, and no sample passes from thread to thread, which costs more than decoding it.
Orders take turns, so a long one holds no short one up.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

from gpuflow.data.record import Cutter, Item, Rows, count_of, singly
from gpuflow.data.sources.numbers import with_numbers
from gpuflow.data.values import Encoded
from gpuflow.engines.truncation import parts_of
from gpuflow.ports import is_for_sound
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.lanes.buckets.lanes import each_bucket
from gpuflow.runtime.lanes.protocol import as_failure
from gpuflow.runtime.results import Piece

#: For each GPU, among all the processes that use it. More make smaller batches. Tokenising takes some more.
_THREADS, _TEXT_THREADS = 3, 2
#: After an order that took no longer, the next is looked for during so long, with no sleep to wake from.
_QUICK_SECONDS, _ALERT_SECONDS = 2e-3, 1.5e-3
#: Tokenising takes 100 bytes a character.
_SHARE_CHARACTERS = 1 << 20


@dataclass(slots=True, eq=False)
class Order:
    #: An input is an array with a leading axis, or a list of texts or of files' bytes.
    rows: Rows
    nbytes: int
    tag: Any
    #: Whoever sets it spares the samples that still wait. The order is delivered all the same.
    is_dropped: bool = False
    #: That of its first sample, among all that have arrived. It is needed only for random numbers.
    number: int = 0
    #: How many samples have left the queue, and how many have come to an end.
    taken: int = 0
    ended: int = 0
    #: The outcomes, by the number of their first sample.
    pieces: dict[int, Piece] = field(default_factory=dict)
    #: By ``monotonic``: when it first left the queue, and when that share had been decoded.
    started: float = 0.0
    decoded: float = 0.0


class _Part(NamedTuple):
    order: Order
    first: int
    size: int


class Orders:
    """``gather`` gives those that have arrived, or None at the end, and is told whether to wait for some.

    One thread at a time calls it. ``deliver`` is given those that have ended, on any of the threads.
    """

    def __init__(
        self,
        executor: Executor,
        gather: Callable[[bool], list[Order] | None],
        deliver: Callable[[list[Order]], None],
        processes: int,
    ) -> None:
        self._executor, self._lanes, self._gather, self._deliver = executor, executor.lanes, gather, deliver
        program = executor.plan.program
        self._ports, self._is_batched = program.input_ports, bool(program.batch)
        self._texts = [name for name, port in self._ports.items() if port.tokenizer]
        self._has_lengths = len(program.buckets) > 1
        self._waiting: deque[Order] = deque()
        #: The threads that have a share; and whether the last share was one order, and soon done.
        self._running: set[int] = set()
        self._is_quick = False
        self._taking, self._settling = threading.Lock(), threading.Lock()
        devices = len({it for it, _ in each_bucket(self._lanes)[0].seats})
        count = (
            1
            if program.written_state
            else -(-_THREADS * devices // processes) + _TEXT_THREADS * bool(self._texts)
        )
        self._threads = [
            threading.Thread(target=self._serve, name="gpuflow-orders", daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def join(self) -> None:
        for thread in self._threads:
            thread.join()

    def _serve(self) -> None:
        while True:
            with self._taking:
                if (share := self._next_share()) is None:
                    return
            self._run(share)

    def _next_share(self) -> deque[_Part] | None:
        """Quick orders that come one at a time are run here, since calling up the next thread slows them."""
        due = 0.0
        while (arrived := self._gather(not self._waiting and monotonic() > due)) is not None:
            self._waiting += arrived
            if not self._waiting:
                continue
            share, dropped = self._take()
            self._settle(dropped, None)
            if len(share) > 1 or self._waiting or self._running or not self._is_quick:
                return share
            self._run(share)
            due = monotonic() + _ALERT_SECONDS
            del arrived
        return None

    def _take(self) -> tuple[deque[_Part], deque[_Part]]:
        """A share, and what is left of the dropped orders before its end."""
        share, dropped, waiting = deque[_Part](), deque[_Part](), self._waiting
        room, characters, now = 0, _SHARE_CHARACTERS, monotonic()
        while waiting and characters > 0 and (room or not share):
            order = waiting.popleft()
            first, size = order.taken, order.rows.count - order.taken
            if order.is_dropped:
                dropped.append(_Part(order, first, size))
                continue
            if not share:
                item = {name: it[first] for name, it in order.rows.arrays.items()}
                room = self._lanes.preparer.share_size(item, 1, self._lanes.depth * self._lanes.rows)
            size = min(size, room)
            if self._texts and order.nbytes > characters:
                size = self._texts_within(order, size, characters)
            order.taken, order.started = first + size, order.started or now
            room, characters = room - size, characters - order.nbytes * bool(self._texts)
            share.append(_Part(order, first, size))
        waiting += [it.order for it in share if it.order.taken < it.order.rows.count]
        return share, dropped

    def _texts_within(self, order: Order, most: int, characters: int) -> int:
        """How many of its next samples it takes to have so many."""
        columns = [it for name in self._texts if type(it := order.rows.arrays.get(name)) is list]
        for size, row in enumerate(range(order.taken, order.taken + most), 1):
            if (characters := characters - sum(len(it) for own in columns for it in parts_of(own[row]))) <= 0:
                return size
        return most

    def _run(self, share: deque[_Part]) -> None:
        start, is_lone = monotonic(), len(share) == 1
        self._running.add(me := threading.get_ident())
        try:
            blocks = itertools.groupby(map(_rows_of, share), self._way)
            items, now = [it for way, alike in blocks for it in way(list(alike))], monotonic()
            if self._executor.plan.program.draws:
                items = list(_numbered(items, share))
            for part in share:
                part.order.decoded = part.order.decoded or now
            for piece in self._executor.pieces(iter(items), raising=False) if items else ():
                self._settle(share, piece)
        except BaseException as error:  # a function's SystemExit must not leave its client waiting
            while share:
                self._settle(share, error if isinstance(error, Exception) else as_failure(error))
        self._running.remove(me)
        self._is_quick = is_lone and monotonic() - start < _QUICK_SECONDS

    def _way(self, block: Rows) -> Callable[[list[Rows]], Iterable[Item | Rows]]:
        """What makes such blocks into what a stream takes."""
        if not (self._is_batched and len(block.arrays) == len(self._ports) > 0):
            return singly
        for name, column in block.arrays.items():
            port = self._ports[name]
            if type(column) is list:
                is_plain = port.tokenizer or not (is_for_sound(port) or self._has_lengths)
                return self._decoded if is_plain and len(self._ports) == 1 else singly
            if column.dtype != port.dtype or column.shape[1:] != port.shape or port.zooms:
                return singly
        return list

    def _decoded(self, blocks: list[Rows]) -> list[Item | Rows]:
        """The texts or images of the only input, as blocks between those that fail."""
        ((name, port),) = self._ports.items()
        given = [it for block in blocks for it in block.arrays[name]]
        values: Any
        errors: dict[int, Any]
        if port.tokenizer:
            values, errors = self._lanes.decoder.tokenise(given, port)
        else:
            what = f"input '{name}'"
            values = self._lanes.decoder.load([Encoded(it, what) for it in given], port)
            errors = {at: it for at, it in enumerate(values) if isinstance(it, Exception)}
        return [part or {name: errors[at]} for at, part in Rows({name: values}, len(given)).around(errors)]

    def _settle(self, owners: deque[_Part], piece: Piece | None) -> None:
        """Gives the piece to the first samples of ``owners``, and takes those away. None stands for all."""
        ended, done = [], 0
        count = sum(it.size for it in owners) if piece is None else count_of(piece)
        with self._settling:
            while done < count:
                order, first, size = owners.popleft()
                if size > count - done:
                    owners.appendleft(_Part(order, first + count - done, size - count + done))
                    size = count - done
                if piece is not None:
                    order.pieces[first] = piece.part(done, done + size) if type(piece) is Rows else piece
                    order.is_dropped |= isinstance(piece, Exception)
                order.ended, done = order.ended + size, done + size
                if order.ended == order.rows.count:
                    ended.append(order)
        if ended:
            self._deliver(ended)


def _rows_of(part: _Part) -> Rows:
    rows = part.order.rows
    return rows if part.size == rows.count else rows.part(part.first, part.first + part.size)


def _numbered(items: Iterable[Item | Rows], share: Iterable[_Part]) -> Iterator[Item | Rows]:
    """A block is cut where an order ends, since another executor may have had the numbers between."""
    rest = Cutter(items)
    for order, first, size in share:
        number = order.number + first
        for values in rest.take(size):
            yield with_numbers(values, number)
            number += count_of(values)

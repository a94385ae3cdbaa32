"""Orders: a server's requests, each of any number of samples. They share batches, and move as blocks of rows.

```
put -> queue -> preparing threads, a share of several orders each -> core -> resolving thread -> deliver
```

Orders take turns in the queue, so a long one holds no short one up. They must be their core's only client.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import Any, NamedTuple

from gpuflow.data.record import Cutter, Rows, count_of, singly
from gpuflow.data.values import Encoded
from gpuflow.engines.truncation import parts_of
from gpuflow.ports import is_for_sound
from gpuflow.runtime.core.core import Core
from gpuflow.runtime.core.flight import Flight
from gpuflow.runtime.inputs import Prepared
from gpuflow.runtime.results import Piece
from gpuflow.threads import JobThread

_THREADS = 4
#: Tokenising takes 100 bytes a character.
_SHARE_CHARACTERS = 1 << 20


class Order:
    """An input among its rows is an array with a leading axis, or a list of texts or of files' bytes."""

    def __init__(self, rows: Rows, nbytes: int, tag: Any) -> None:
        self.rows, self.nbytes, self.tag = rows, nbytes, tag
        #: Whoever sets it spares the samples that are in no lane yet. The order is still delivered.
        self.is_dropped = False
        #: How many samples have left the queue, and how many have no outcome yet.
        self.taken, self.left = 0, rows.count
        #: The results in order, unless it is dropped; and its first failure, with that sample's number.
        self.pieces: list[Any] = []
        self.error: tuple[int, Exception] | None = None
        #: By ``monotonic``: when it first left the queue, when it first was ready for a lane, and its end.
        self.started = self.prepared = self.ended = 0.0


class _Part(NamedTuple):
    order: Order
    first: int
    size: int


class Orders:
    """``deliver`` is given those that have ended, on a thread of its own."""

    def __init__(self, core: Core, deliver: Callable[[list[Order]], None]) -> None:
        self._core, self._lanes, self._deliver = core, core.lanes, deliver
        program = core.lanes.plan.program
        self._ports, self._is_batched = program.input_ports, bool(program.batch)
        self._texts = [name for name, port in self._ports.items() if port.tokenizer]
        self._has_lengths = len(program.buckets) > 1
        self._waiting: deque[Order] = deque()
        self._taking, self._admitting = threading.Lock(), threading.Lock()
        self._called = False
        self._resolver, intake = JobThread("results"), JobThread("intake")
        self._threads = [intake, *(JobThread("intake", intake.jobs) for _ in range(_THREADS - 1))]

    def put(self, orders: Iterable[Order]) -> None:
        self._waiting.extend(orders)
        if self._waiting and not self._called:
            self._called = True
            self._threads[0].put(self._work)

    def close(self) -> None:
        """Every order has been delivered, or dropped."""
        for thread in self._threads:
            thread.put(None)
        for thread in self._threads:
            thread.join()
        self._resolver.close()

    def _work(self) -> None:
        self._called = False
        with self._taking:
            share = self._take()
        self.put(())
        blocks = [_rows_of(it) for it in share]
        try:
            pieces = list(self._prepared(blocks))
        except Exception as error:
            pieces = [error] * sum(it.count for it in blocks)
        now = monotonic()
        for part in share:
            part.order.prepared = part.order.prepared or now
        with self._admitting:
            self._admit(deque(share), pieces)
        self.put([it.order for it in share if it.order.taken < it.order.rows.count])

    def _take(self) -> list[_Part]:
        share: list[_Part] = []
        room, characters, now = 0, _SHARE_CHARACTERS, monotonic()
        while self._waiting and characters > 0 and (room or not share):
            order = self._waiting.popleft()
            first, size = order.taken, order.rows.count - order.taken
            if order.is_dropped:
                self._pass_over([_Part(order, first, size)], None)
                continue
            if not share:
                item = {name: it[first] for name, it in order.rows.arrays.items()}
                room = self._lanes.preparer.share_size(item, _THREADS, 4 * self._core.capacity)
            size = min(size, room)
            if self._texts and order.nbytes > characters:
                size = self._texts_within(order, size, characters)
            order.taken, order.started = first + size, order.started or now
            room, characters = room - size, characters - order.nbytes * bool(self._texts)
            share.append(_Part(order, first, size))
        return share

    def _texts_within(self, order: Order, most: int, characters: int) -> int:
        """How many of its next samples it takes to have so many."""
        columns = [it for name in self._texts if type(it := order.rows.arrays.get(name)) is list]
        for size, row in enumerate(range(order.taken, order.taken + most), 1):
            if (characters := characters - sum(len(it) for own in columns for it in parts_of(own[row]))) <= 0:
                return size
        return most

    def _prepared(self, blocks: Sequence[Rows]) -> Iterator[Prepared | Rows | Exception]:
        for way, alike in itertools.groupby(blocks, self._way):
            yield from way(list(alike))

    def _way(self, block: Rows) -> Callable[[list[Rows]], Iterable[Prepared | Rows | Exception]]:
        if not self._is_batched or len(block.arrays) < len(self._ports) or not self._ports:
            return self._one_by_one
        for name, column in block.arrays.items():
            port = self._ports[name]
            if type(column) is list:
                is_plain = port.tokenizer or not (is_for_sound(port) or self._has_lengths)
                return self._decoded if is_plain and len(self._ports) == 1 else self._one_by_one
            if column.dtype != port.dtype or column.shape[1:] != port.shape or port.zooms:
                return self._one_by_one
        return list

    def _one_by_one(self, blocks: list[Rows]) -> list[Prepared | Exception]:
        prepared: list[Prepared | Exception] = []
        for item in singly(blocks):
            try:
                prepared.append(self._lanes.prepare(item, False))
            except Exception as error:
                prepared.append(error)
        return self._lanes.preparer.decode(prepared)

    def _decoded(self, blocks: list[Rows]) -> Iterator[Rows | Exception]:
        """The texts or images of the only input, as blocks between those that fail."""
        ((name, port),) = self._ports.items()
        given = [it for block in blocks for it in block.arrays[name]]
        values: Any
        errors: dict[int, Any]
        if port.tokenizer:
            values, errors = self._lanes.decoder.tokenise(given, port)
        else:
            values = self._lanes.decoder.load([Encoded(it, f"input '{name}'") for it in given], port)
            errors = {at: it for at, it in enumerate(values) if isinstance(it, Exception)}
        start = 0
        for at in [*sorted(errors), len(given)]:
            if at > start:
                yield Rows({name: values[start:at]}, at - start)
            if at in errors:
                yield errors[at]
            start = at + 1

    def _admit(self, owners: deque[_Part], pieces: list[Prepared | Rows | Exception]) -> None:
        """``owners`` are those of the samples. Who has left is looked at only once a lane is free."""
        core, rest = self._core, deque(pieces)
        while rest:
            piece = rest.popleft()
            count = count_of(piece)
            try:
                if isinstance(piece, Exception):
                    raise piece
                core.await_room()
                size, are_dropped = _alike(owners, count)
                if are_dropped:
                    self._pass_over(_cut(owners, size), None)
                else:
                    head = piece.part(0, size) if isinstance(piece, Rows) and size < count else piece
                    promise, quick = functools.partial(self._promise, owners), self._lanes.launch_is_quick
                    flight, row = core.share(head, promise, True, quick, bool(rest) or size < count)
                    size = flight.rows - row
                if isinstance(piece, Rows) and size < count:
                    rest.appendleft(piece.part(size, count))
            except Exception as error:
                self._pass_over(_cut(owners, count), error)
        core.review()

    def _promise(self, owners: deque[_Part], flight: Flight, row: int) -> None:
        flight.promises += _cut(owners, flight.rows - row)
        if not row:
            self._resolver.put(functools.partial(self._resolve, flight))

    def _pass_over(self, parts: list[_Part], error: Exception | None) -> None:
        for part in parts:
            part.order.is_dropped = True
        self._resolver.put(lambda: self._settle((it, [error] if error else []) for it in parts))

    def _resolve(self, flight: Flight) -> None:
        try:
            outcomes = Cutter(self._core.outcomes(flight))
        except Exception as error:
            outcomes = Cutter([error] * flight.rows)
        parts, flight.promises = flight.promises, []
        self._settle((it, outcomes.take(it.size)) for it in parts)

    def _settle(self, outcomes: Iterable[tuple[_Part, Sequence[Piece]]]) -> None:
        ended, now = [], monotonic()
        for (order, sample, size), pieces in outcomes:
            for piece in pieces:
                if isinstance(piece, Exception) and not (order.error and order.error[0] < sample):
                    order.error, order.is_dropped = (sample, piece), True
                sample += count_of(piece)
            order.pieces += pieces
            order.left -= size
            if not order.left:
                order.ended = now
                ended.append(order)
        if ended:
            self._deliver(ended)


def _rows_of(part: _Part) -> Rows:
    rows = part.order.rows
    return rows if part.size == rows.count else rows.part(part.first, part.first + part.size)


def _alike(owners: deque[_Part], most: int) -> tuple[int, bool]:
    """How many of the first samples are all dropped or all wanted, and which of the two."""
    count, is_dropped = 0, owners[0].order.is_dropped
    for order, _, size in owners:
        if count >= most or order.is_dropped != is_dropped:
            break
        count += size
    return min(max(count, 1), most), is_dropped


def _cut(owners: deque[_Part], count: int) -> list[_Part]:
    """Takes the parts that the first samples belong to."""
    taken = []
    while count:
        order, first, size = part = owners.popleft()
        if size > count:
            owners.appendleft(_Part(order, first + count, size - count))
            part = _Part(order, first, count)
        taken.append(part)
        count -= part.size
    return taken

"""Gathers each bucket's samples into batches, and runs those. It all happens on one thread of its own.

A batch leaves when it is full, when a caller waits for one of its samples, or when nothing else comes.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.data.record import Cutter, Rows
from gpuflow.errors import GpuflowError, InputError
from gpuflow.plan.options import Options
from gpuflow.runtime.inputs import Prepared
from gpuflow.runtime.lanes.buckets.choice import NONE, Chooser
from gpuflow.runtime.lanes.buckets.tickets import Ticket
from gpuflow.runtime.lanes.local import LocalLanes
from gpuflow.runtime.lanes.protocol import Lane, as_failure
from gpuflow.runtime.results import Piece
from gpuflow.tensor import Array
from gpuflow.threads import Sleepers

#: After so long with nothing to do, batches leave as they are.
_IDLE_SECONDS = 0.05
_STOP = object()


class _Samples(NamedTuple):
    ticket: Ticket
    #: Among the ticket's.
    places: Array
    inputs: Prepared | Rows


class _Bucket:
    def __init__(self, sizes: Sequence[LocalLanes]) -> None:
        #: By the size of their batch.
        self.sizes, self.rows = sizes, sizes[-1].rows
        self.waiting: deque[_Samples] = deque()
        self.count = 0


class _Batch(NamedTuple):
    lane: Lane
    #: The device and the slot. Those of all buckets share streams and working memory.
    seat: tuple[int, int]
    samples: list[_Samples]
    failure: GpuflowError | None


class Router:
    def __init__(
        self, program: ops.Program, groups: Sequence[Sequence[LocalLanes]], options: Options
    ) -> None:
        self._buckets, self._chooser = list(map(_Bucket, groups)), Chooser([it[-1] for it in program.buckets])
        is_uniform = not any(program.endpoints[name].port.varies for name in program.outputs)
        self._can_stack = is_uniform and options.outputs_on == "host"
        self._running: deque[_Batch] = deque()
        self._numbers = itertools.count()
        #: Tickets; and None, which only wakes the thread.
        self._notes: SimpleQueue[object] = SimpleQueue()
        self.put = self._notes.put
        self._sleepers = Sleepers()
        self._crash: GpuflowError | None = None
        self._thread = threading.Thread(target=self._serve, name="gpuflow-buckets", daemon=True)
        self._thread.start()
        self.ident = self._thread.ident

    def wait(self, ticket: Ticket) -> list[Piece]:
        if ticket.pieces is None:
            ticket.is_awaited = True
            self.put(None)
            self._sleepers.sleep_until(lambda: ticket.pieces is not None or self._crash)
        return [self._crash] * ticket.count if ticket.pieces is None else ticket.pieces  # type: ignore[list-item]

    def close(self) -> None:
        self.put(_STOP)
        self._thread.join()

    def _serve(self) -> None:
        try:
            is_idle = False
            while True:
                while not self._notes.empty():
                    if not self._take(self._notes.get()):
                        return
                    is_idle = False
                if bucket := self._next(is_idle):
                    self._launch(bucket)
                elif self._running:
                    self._collect()
                else:
                    try:
                        is_idle, has_samples = False, any(it.count for it in self._buckets)
                        if not self._take(self._notes.get(timeout=_IDLE_SECONDS if has_samples else None)):
                            return
                    except Empty:
                        is_idle = True
        except BaseException as error:
            self._crash = as_failure(error)
            self._sleepers.wake()

    def _take(self, note: object) -> bool:
        if not isinstance(note, Ticket):
            return note is not _STOP
        note.number, pieces, note.inputs, first = next(self._numbers), note.inputs, [], 0
        for piece in pieces:
            if isinstance(piece, Rows):
                chosen = [
                    (number, first + places, it) for number, places, it in self._chooser.of_block(piece)
                ]
            else:
                number, inputs = self._chooser.of_item(piece)
                chosen = [(number, np.array([first]), inputs)]  # type: ignore[list-item]
            for number, places, own in chosen:
                first += len(places)
                if number == NONE:
                    error = InputError("no one bucket holds all the inputs of this item")
                    self._settle(_Samples(note, places, own), [error] * len(places))
                    continue
                self._buckets[number].waiting.append(_Samples(note, places, own))
                self._buckets[number].count += len(places)
        return True

    def _next(self, is_idle: bool) -> _Bucket | None:
        """Of those that are due, the one that has waited longest."""
        due = (
            it
            for it in self._buckets
            if it.count and (is_idle or it.count >= it.rows or it.waiting[0].ticket.is_awaited)
        )
        return min(due, key=lambda it: it.waiting[0].ticket.number, default=None)

    def _launch(self, bucket: _Bucket) -> None:
        count = min(bucket.count, bucket.rows)
        lanes = next(it for it in bucket.sizes if it.rows >= count)
        taken = {it.seat for it in self._running}
        if not (free := [it for it in zip(lanes.lanes, lanes.seats, strict=True) if it[1] not in taken]):
            self._collect()
            return
        (lane, seat), batch, row = free[0], list[_Samples](), 0
        while count:
            ticket, places, inputs = samples = bucket.waiting.popleft()
            if isinstance(inputs, Rows) and len(places) > count:
                bucket.waiting.appendleft(_Samples(ticket, places[count:], inputs.part(count, len(places))))
                samples = _Samples(ticket, places[:count], inputs := inputs.part(0, count))
            count, bucket.count = count - (size := len(samples.places)), bucket.count - size
            try:
                is_lone = isinstance(inputs, Rows) and not lanes.plan.program.batch
                lane.fill(lanes.prepare(next(iter(inputs))) if is_lone else inputs, row)  # type: ignore[arg-type]
            except InputError as error:
                self._settle(samples, [error] * size)
                continue
            batch.append(samples)
            row += size
        if not row:
            return
        failure = None
        try:
            lane.launch(row, False)
        except BaseException as error:
            failure = as_failure(error)
        self._running.append(_Batch(lane, seat, batch, failure))
        while self._running and self._running[0].lane.done():
            self._collect()

    def _collect(self) -> None:
        lane, _, batch, failure = self._running.popleft()
        outcomes = Cutter(lane.collect(sum(len(it.places) for it in batch), failure))
        for samples in batch:
            self._settle(samples, outcomes.take(len(samples.places)))

    def _settle(self, samples: _Samples, pieces: list[Piece]) -> None:
        samples.ticket.settle(samples.places, pieces, self._can_stack)
        if samples.ticket.pieces is not None:
            self._sleepers.wake()

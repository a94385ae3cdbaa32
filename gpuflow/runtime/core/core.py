"""Owns the lanes, and takes each flight through them in order: reserve, fill, launch, collect.

Callers do this work themselves where they can, since waking a thread takes longer than a small item. Locks
cover only bookkeeping and the copy into a lane. Launching and collecting are roles, which one thread at a
time claims; whoever needs one that is taken sleeps, or leaves the work to the core's own thread.

CPython runs signal handlers only where a function starts, a call returns or a loop turns. So each change of
state here is a run of assignments with no call among them, and roles are given up by assignment in a
``finally``. An interrupt can then lose the caller's own item, and nothing else.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sized
from queue import SimpleQueue
from threading import get_ident
from typing import NoReturn, TypeVar

from gpuflow.data.record import Rows, count_of, singly
from gpuflow.errors import BusyError, GpuflowError, UsageError
from gpuflow.runtime.core.flight import Flight, Promise, Seat
from gpuflow.runtime.inputs import Prepared, detached
from gpuflow.runtime.lanes.protocol import Interrupted, Lanes, as_failure
from gpuflow.runtime.results import Outcome, Piece
from gpuflow.threads import Sleepers, sleep_on

T = TypeVar("T")
CLOSED = UsageError("the executor is closed")
_INTERRUPTED = Interrupted("the item was interrupted")


class Core:
    def __init__(self, lanes: Lanes, max_wait: float) -> None:
        self.lanes, self._max_wait = lanes, max_wait
        self._batch = lanes.rows
        self._size = len(lanes.lanes)
        self._ring: list[Flight | None] = [None] * self._size
        #: How many flights have been sealed, launched and collected; and the last to start on lane 0.
        self._sealed = self._launched = self._collected = self._first = 0
        #: The flight that is being filled. It is the next to be sealed.
        self._open: Flight | None = None
        self._first_lane = lanes.lanes[0]
        #: Made ahead, for ``send_at_once``.
        self._spare: Flight | None = None
        self._filling, self._claiming = threading.RLock(), threading.Lock()
        #: The thread that has each role, or 0.
        self._filler = self._launcher = self._collector = 0
        #: The core's own.
        self.thread = 0
        #: Callers that wait for a lane, first come first served.
        self._line: list[tuple[int, SimpleQueue[None]]] = []
        self._sleepers = Sleepers()
        #: Callers that are being woken with their results. Until they have them, those count as running.
        self.waking: Sized = ()
        #: The threads that may still share the samples which they had taken on when it was closed.
        self.finishing: set[int | None] = set()
        #: Why no more work is taken.
        self.refusal: GpuflowError | None = None
        #: For the core's thread: None asks it to look for work, and anything else to stop. Safe anywhere.
        self.notes: SimpleQueue[object] = SimpleQueue()

    def add(self, flight: Flight, inputs: Prepared | Rows) -> None:
        """Copies a row, or a block, into the caller's own batch or group. It never waits for a lane."""
        me, count = self._enter(), 1 if type(inputs) is dict else count_of(inputs)
        with self._filling:
            try:
                self._filler = me
                if self.refusal:
                    self._refuse()
                if self._open is flight or (not flight.parked and self._reserve(flight, me)):
                    flight.lane.fill(inputs, flight.rows)
                    flight.rows += count
                else:
                    flight.parked = [
                        *(flight.parked or ()),
                        inputs if isinstance(inputs, Rows) else detached(inputs),
                    ]
            finally:
                self._filler = 0

    def send(self, flight: Flight, alone: bool = False) -> None:
        """Seals the caller's own flight, and launches it on this thread if it is next."""
        me = self._enter()
        if not self._try_to_seal(flight, me):
            self._in_line(me, self._try_to_seal, flight, me)
        self._launch(flight, me, alone and self._sealed - self._collected == 1)

    def send_at_once(self, inputs: Prepared) -> Flight | None:
        """A short way to ``send`` one row where a launch only queues work. None unless the core is idle.

        The bookkeeping comes after the launch, where the GPU's time hides it.
        """
        me, lane, begun = get_ident(), self._first_lane, False
        failure: GpuflowError | None = _INTERRUPTED
        with self._filling:
            number, flight = self._sealed, self._spare
            if number > self._collected or self._open or self._line or self._filler or self.refusal:
                return None
            try:
                self._filler = me
                flight = flight or Flight(awaited=True)
                lane.fill(inputs, 0)
                begun = True
                lane.launch(1, True)
                failure = None
            except GpuflowError as error:
                if not begun:
                    raise
                failure = error
            finally:
                if flight and begun:
                    flight.lane, flight.number, flight.rows, flight.failure = lane, number, 1, failure
                    self._ring[number % self._size], self._first, self._spare = flight, number, None
                    self._launched = self._sealed = number + 1
                self._filler = 0
        self._spare = Flight(awaited=True)
        return flight

    def share(
        self, inputs: Prepared, promise: Promise | None, block: bool, may_launch: bool, more: bool = False
    ) -> Seat:
        """Copies a sample into the batch that all callers share, which leaves when it is full or due.

        With ``more``, the caller has another sample at hand, or calls `review`.
        """
        me = get_ident() if self.refusal and self._may_finish() else self._enter()
        arguments = inputs, promise, me, more
        seat = self._try_to_share(*arguments)
        if not seat and self.poll(self._collected):
            seat = self._try_to_share(*arguments)
        if not seat and not block:
            raise BusyError("every slot is full; try again when a result has come, or leave out block=False")
        flight, row = seat or self._in_line(me, self._try_to_share, *arguments)
        sealed = flight.number < self._sealed
        # An interrupt of this call must not fail the samples of others. While callers queue for the
        # interpreter, the core's thread launches sooner than one of them.
        if sealed and may_launch and not self.waking and (flight.rows == 1 or self.lanes.launch_can_repeat):
            self._launch(flight, me, False)
        elif sealed or (not row and self._max_wait):
            self.notes.put(None)
        return flight, row

    def flush(self) -> None:
        """Lets the shared batch leave as it is."""
        with self._filling:
            if shared := self._open and self._open.due is not None:
                self._open, self._sealed = None, self._sealed + 1
        if shared:
            self.notes.put(None)

    def review(self) -> None:
        """Has the core's thread look at the shared batch, if nothing is running."""
        if (gathering := self._open) and gathering.due is not None and self._collected == self._sealed:
            self.notes.put(None)

    @property
    def capacity(self) -> int:
        """How many items or samples the lanes hold."""
        return self.lanes.depth * self._batch

    def has_failed(self, flight: Flight) -> bool:
        return flight.number < self._launched and flight.failure is not None

    def each(self, flight: Flight) -> list[Outcome]:
        """The outcome of each row."""
        if len(pieces := self.outcomes(flight)) != flight.rows:
            flight.outcomes = pieces = list(singly(pieces))
        return pieces  # type: ignore[return-value]

    def outcomes(self, flight: Flight) -> list[Piece]:
        """A block among them has several rows."""
        while flight.outcomes is None:
            if not self._collect(flight.number, get_ident(), True):
                self._sleep_on_flight(flight.number)
        return flight.outcomes

    def wait(self, number: int) -> None:
        """Until every flight up to this number has been collected."""
        me = get_ident()
        while self._collected <= number:
            if not self._collect(number, me, True):
                self._sleep_on_flight(number)

    def poll(self, number: int) -> bool:
        """As ``wait``, but only as far as that needs no waiting."""
        while self._collected <= number and self._collect(number, get_ident(), False):
            pass
        return self._collected > number

    def settle(self) -> None:
        """Waits for every flight so far, unless this thread is one that they depend on."""
        if not self.is_inside():
            self.flush()
            self.wait(self._sealed - 1)

    def when_idle(self, action: Callable[[], T]) -> T:
        """Does ``action`` after every flight so far, and before any later one."""
        if self.refusal or self.is_inside():
            self._refuse()

        def attempt() -> tuple[T]:
            self.flush()
            self.wait(self._sealed - 1)
            self.check()
            return (action(),)

        return self._in_line(get_ident(), attempt)[0]

    def is_inside(self) -> bool:
        """Whether this call comes from a node, a signal handler or a finaliser in the middle of another."""
        roles = self._filler, self._launcher, self._collector, self.thread
        return get_ident() in (*roles, *self.lanes.threads, *(thread for thread, _ in self._line.copy()))

    def check(self) -> None:
        if self.refusal:
            self._refuse()

    def require_outside(self) -> None:
        self._enter()

    def _may_finish(self) -> bool:
        return self.refusal is CLOSED and get_ident() in self.finishing

    def _enter(self) -> int:
        me = get_ident()
        if self.refusal or me in (self._filler, self._launcher, self._collector) or me in self.lanes.threads:
            self._refuse()
        return me

    def _refuse(self) -> NoReturn:
        if self.refusal:
            raise type(self.refusal)(self.refusal.message)
        raise UsageError("a node or a signal handler may only close the executor that it runs in")

    def _must_queue(self, me: int) -> bool:
        return any(thread != me for thread, _ in self._line[:1])

    def _reserve(self, flight: Flight, me: int) -> bool:
        """Makes ``flight`` the open one, if a lane is free and it is this caller's turn."""
        if self._line and self._must_queue(me):
            return False
        if other := self._open:
            if other.due is not None:
                self.flush()
            else:  # its owner is away, asking its source for the next sample
                other.parked, other.rows, self._open = other.lane.unload(other.rows), 0, None
        number, lanes = self._sealed, self.lanes
        if number == self._collected:
            self._first = number
        elif number - self._collected >= lanes.depth:
            return False
        flight.lane = (flight.via or lanes.lanes)[(number - self._first) % self._size]
        flight.number, flight.rows = number, 0
        self._open = self._ring[number % self._size] = flight
        return True

    def _try_to_seal(self, flight: Flight, me: int) -> bool:
        with self._filling:
            try:
                self._filler = me
                if self.refusal:
                    self._refuse()
                if self._open is not flight or (self._line and self._must_queue(me)):
                    if not self._reserve(flight, me):
                        return False
                    for inputs in flight.parked or ():
                        count = 1 if type(inputs) is dict else count_of(inputs)
                        flight.lane.fill(inputs, flight.rows)
                        flight.rows += count
                flight.parked, self._open, self._sealed = None, None, self._sealed + 1
                return True
            finally:
                self._filler = 0

    def _try_to_share(self, inputs: Prepared, promise: Promise | None, me: int, more: bool) -> Seat | None:
        with self._filling:
            try:
                self._filler = me
                if self.refusal and not self._may_finish():
                    self._refuse()
                flight = self._open
                if not flight or flight.due is None:
                    flight = Flight()
                    if not self._reserve(flight, me):
                        return None
                due = flight.due or time.perf_counter() + self._max_wait
                flight.lane.fill(inputs, row := flight.rows)
                flight.rows, flight.due = row + 1, due
                idle = self._sealed == self._collected and len(self._line) < 2 and not self.waking
                if flight.rows == self._batch or (idle and not (self._max_wait or more)):
                    self._open, self._sealed = None, self._sealed + 1
                if promise:
                    flight.awaited = True
                    promise(flight, row)
                return flight, row
            finally:
                self._filler = 0

    def _in_line(self, me: int, attempt: Callable[..., T | None], *arguments: object) -> T:
        """At the head of the line, collects the oldest flight until ``attempt`` succeeds."""
        if self.is_inside():
            self._refuse()
        place = me, SimpleQueue[None]()
        try:
            self._line.append(place)
            while self._line[0] is not place:
                sleep_on(place[1])
            while True:
                oldest = self._collected
                if success := attempt(*arguments):
                    return success
                self.wait(oldest)
        finally:
            self._line.remove(place)
            for _, bell in self._line[:1]:
                bell.put(None)
            if not self._line and (self._open or self.refusal):
                self.notes.put(None)
                self._sleepers.wake()

    def _launch(self, flight: Flight, me: int, alone: bool) -> None:
        try:
            with self._claiming:
                if not self._launcher and self._launched == flight.number < self._sealed:
                    self._launcher, flight.failure = me, _INTERRUPTED
            if self._launcher == me:
                flight.lane.launch(flight.rows, alone)
                flight.failure = None
        except BaseException as error:
            if self._launcher == me and flight.due and self.lanes.launch_can_repeat and me != self.thread:
                self._launcher = 0
                self.notes.put(None)
            elif self._launcher == me:
                flight.failure = as_failure(error)
            if not isinstance(error, GpuflowError):
                raise
        finally:
            if self._launcher == me:
                self._launched, self._launcher = self._launched + 1, 0
        if self._launched < self._sealed and not self._launcher:
            self.notes.put(None)
        if self._sleepers:
            self._sleepers.wake()

    def _collect(self, number: int, me: int, block: bool) -> bool:
        """The oldest flight, unless it comes after ``number``, is not launched, or another thread has it."""
        if self._collector:  # perhaps this very thread, under a signal handler, whose role must stay
            return False
        try:
            with self._claiming:
                if self._collector or self._collected > number or self._collected == self._launched:
                    return False
                self._collector = me
            flight = self._ring[place := self._collected % self._size]
            assert flight
            if collecting := block or flight.lane.done():
                flight.outcomes = flight.lane.collect(flight.rows, flight.failure)
                self._ring[place], self._collected = None, self._collected + 1
                if (fault := self.lanes.fault) and not self.refusal:
                    self.refusal = fault
        finally:
            if self._collector == me:
                self._collector = 0
        if self._open:
            self.review()
        if self._sleepers:
            self._sleepers.wake()
        return collecting

    def _sleep_on_flight(self, number: int) -> None:
        if get_ident() in (self._filler, self._launcher, self._collector):
            self._refuse()
        self._sleepers.sleep_until(
            lambda: self._collected > number or (self._collected < self._launched and not self._collector),
            lambda: self.notes.put(None),
        )

    def tend(self) -> float | None:
        """For the core's thread: launches what callers have left. Gives the time after which to ask again."""
        self._launch_next()
        return self._send_off_if_due() if self._open and self._sealed == self._collected else None

    def shut_down(self) -> None:
        """For the core's thread. When it returns, no one will touch a lane again."""
        self.refusal, self.finishing = CLOSED, set()
        self.flush()
        last = max(
            (it.number for it in self._ring if it and it.awaited and it.number < self._sealed), default=-1
        )
        while self._collected <= last:
            self._launch_next()
            self._sleepers.sleep_until(lambda: not self._launcher)
            self.wait(min(last, self._launched - 1))
        self._sleepers.sleep_until(self._fail_the_rest)
        self._sleepers.wake()
        self._sleepers.sleep_until(lambda: not self._line)

    def disown(self, reason: GpuflowError) -> None:
        """In a forked child, where no other thread exists and no lane may be touched."""
        self.refusal, self._filling, self._claiming = reason, threading.RLock(), threading.Lock()
        self._launcher = self._collector = 0
        self._fail_the_rest()

    def _send_off_if_due(self) -> float | None:
        """Seals the shared batch if nothing runs and no sample is about to join; or says how soon."""
        with self._filling:
            busy = self._sealed > self._collected or self._line or self.waking
            if busy or not self._open or self._open.due is None:
                return None
            if (left := self._open.due - time.perf_counter()) > 0:
                return min(left, threading.TIMEOUT_MAX)
            self.flush()
            return None

    def _launch_next(self) -> None:
        if flight := self._ring[self._launched % self._size]:
            with contextlib.suppress(BaseException):  # it has become the flight's failure
                self._launch(flight, get_ident(), False)
        self._sleepers.wake()

    def _fail_the_rest(self) -> bool:
        with self._claiming:
            if self._launcher or self._collector:
                return False
            assert self.refusal
            for flight in filter(None, self._ring):
                flight.outcomes = [type(self.refusal)(self.refusal.message)] * flight.rows
            self._open, self._ring = None, [None] * self._size
            self._sealed = self._launched = self._collected = self._sealed + 1
            return True

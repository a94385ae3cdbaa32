"""Runs items through a machine, several in flight, and gives their results in order."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn, Self

from gpuflow import tracing
from gpuflow.backends.copier import Copier
from gpuflow.backends.protocol import Machine
from gpuflow.data.ports import Item
from gpuflow.errors import GpuflowError, RunError, UsageError, suggest
from gpuflow.runtime.results import Collector, Result, trimmed
from gpuflow.runtime.staging import Defaults, Stager
from gpuflow.tensor import Array

_NO_INPUTS: Item = {}


@dataclass(eq=False, slots=True)
class _Ticket:
    """An item in flight. Whoever needs its slot first collects it."""

    slot: int
    number: int
    samples: int
    outcome: list[Result] | Exception | None = None


class Executor:
    """A compiled pipeline. It owns its memory, streams and models until ``close``. Any thread may use it."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.plan = machine.plan
        #: ``cuda`` or ``cpu``; the same with the hardware; and the engine of each ``infer`` node.
        self.backend, self.description, self.engines = machine.backend, machine.description, machine.engines
        self._program = program = machine.plan.program
        self._slots = machine.slots
        self._context = machine.context
        copier = Copier(for_gpu=self.backend == "cuda")
        self.defaults = Defaults(program)
        self._stagers = [Stager(program, slot, self.defaults, copier) for slot in self._slots]
        self._collector = Collector(program)
        self._lock = threading.RLock()
        self._flying: deque[_Ticket] = deque()
        self._submitted = 0
        self._filling = False
        self._quick = not (program.batch or tracing.active())
        self._unusable: GpuflowError | None = None
        self._release = weakref.finalize(self, _release, machine, copier)
        self._release.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Waits for the items in flight and frees everything. Results stay valid."""
        with self._lock:
            self._stop(UsageError("the executor is closed"))
            self._flying.clear()
            self._release()

    def run(self, inputs: Item = _NO_INPUTS) -> Result:
        """One item's outputs. An input that is left out takes its ``init``."""
        with self._lock:
            if not self._quick or self._flying:
                (result,) = self.stream([_NO_INPUTS if inputs is None else inputs])
                return result
            slot = self._slots[0]
            with self._context:
                self._stagers[0].put(_NO_INPUTS if inputs is None else inputs)
                try:
                    slot.submit(alone=True)
                    slot.wait()
                except BaseException as error:
                    self._fail(error)
                return self._collector.whole(slot)

    def stream(self, items: Iterable[Item]) -> Iterator[Result]:
        """Each item's outputs, in order. Items are taken as slots come free, and overlap.

        When an item fails, or taking it does, the results before it are given first.
        """
        if isinstance(items, Mapping):
            raise UsageError("stream takes an iterable of items; for one item, use run")
        self._check_usable()
        return self._stream(iter(items))

    def read(self, name: str) -> Array:
        """A copy of a state buffer, after every item submitted so far."""
        endpoints = self._program.endpoints
        state = [other for other, endpoint in endpoints.items() if endpoint.region.buffer.role == "state"]
        if name not in state:
            problem = f"'{name}' is not state (a buffer with 'init' that is no input)"
            raise UsageError(
                problem + ("; list it in 'outputs'" if str(name) in endpoints else suggest(name, state))
            )
        endpoint = endpoints[name]
        with self._idle():
            count = self.machine.read(endpoints[endpoint.count].storage) if endpoint.count in state else None
            result: Array = trimmed(endpoint, self.machine.read(endpoint.storage), count)
        return result

    def reset(self) -> None:
        """Gives all state its ``init`` again, after every item submitted so far."""
        with self._idle():
            self.machine.reset()

    @contextlib.contextmanager
    def _idle(self) -> Iterator[None]:
        with self._lock, self._context:
            while self._flying:
                self._collect_oldest()
            self._check_usable()
            yield

    def _stream(self, items: Iterator[Item]) -> Iterator[Result]:
        tickets: deque[_Ticket] = deque()
        problem: Exception | None = None
        try:
            try:
                while self._submit(items, tickets):
                    while tickets and (len(tickets) >= len(self._slots) or self._is_done(tickets[0])):
                        self._await(tickets[0])
                        if isinstance(outcome := tickets.popleft().outcome, Exception):
                            self._discard(tickets)
                            raise outcome
                        yield from outcome or ()
            except Exception as error:
                problem = error
            while tickets:
                self._await(tickets[0])
                if isinstance(outcome := tickets.popleft().outcome, Exception):
                    raise outcome
                yield from outcome or ()
            if problem:
                raise problem
        finally:
            self._discard(tickets)

    def _discard(self, tickets: deque[_Ticket]) -> None:
        """Their inputs may be borrowed, so they are waited for."""
        if tickets:
            self._await(tickets[-1])
            tickets.clear()

    def _submit(self, items: Iterator[Item], tickets: deque[_Ticket]) -> bool:
        """Submits the next item or batch. False when there is no more."""
        try:
            first = next(items)
        except StopIteration:
            return False
        with self._lock:
            self._check_usable()
            if self._filling:
                raise UsageError("the items of a batch cannot come from the executor that runs it")
            ticket = self._next_ticket()
            self._filling = True
            try:
                for item in itertools.chain([first], itertools.islice(items, (self._program.batch or 1) - 1)):
                    with self._context, tracing.span("stage", "upload", ticket.number):
                        self._check_usable()
                        self._stagers[ticket.slot].put(item, ticket.samples)
                    ticket.samples += 1
            finally:
                self._filling = False
                if ticket.samples and not self._unusable:
                    self._launch(ticket)
                    tickets.append(ticket)
        return ticket.samples == (self._program.batch or 1)

    def _next_ticket(self) -> _Ticket:
        if len(self._flying) == len(self._slots):
            self._await(self._flying[0])
        slot = (self._flying[-1].slot + 1) % len(self._slots) if self._flying else 0
        return _Ticket(slot, self._submitted, 0)

    def _launch(self, ticket: _Ticket) -> None:
        if self._program.batch:
            self._stagers[ticket.slot].finish_batch(ticket.samples)
        with self._context, tracing.span("item", "item", ticket.number):
            try:
                self._slots[ticket.slot].submit()
            except BaseException as error:
                self._fail(error)
        self._submitted += 1
        self._flying.append(ticket)

    def _is_done(self, ticket: _Ticket) -> bool:
        with self._lock, self._context:
            return ticket.outcome is not None or self._unusable is not None or self._slots[ticket.slot].done()

    def _await(self, ticket: _Ticket) -> None:
        with self._lock, self._context:
            while ticket.outcome is None and ticket in self._flying:
                self._collect_oldest()
            if ticket.outcome is None:
                ticket.outcome = self._unusable

    def _collect_oldest(self) -> None:
        ticket = self._flying[0]
        slot = self._slots[ticket.slot]
        try:
            with tracing.span("wait", "download", ticket.number):
                try:
                    slot.wait()
                except GpuflowError as error:
                    self._fail(error)
                collector = self._collector
                batched = self._program.batch
                ticket.outcome = (
                    collector.samples(slot, ticket.samples) if batched else [collector.whole(slot)]
                )
        except Exception as error:
            ticket.outcome = error
        self._flying.popleft()

    def _fail(self, error: BaseException) -> NoReturn:
        fatal = self.machine.recover(error)
        if fatal is None:
            raise error
        self._stop(RunError(f"a fault has made the GPU unusable for this process: {fatal}"))
        raise fatal from None

    def _stop(self, reason: GpuflowError) -> None:
        self._unusable = reason
        self._quick = False

    def _check_usable(self) -> None:
        if self._unusable:
            raise type(self._unusable)(self._unusable.message)


def _release(machine: Machine, copier: Copier) -> None:
    copier.close()
    machine.close()

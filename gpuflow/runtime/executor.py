"""A compiled pipeline, as its users see it. Each way of giving it items is a client of one core."""

from __future__ import annotations

from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal, Self, overload

from gpuflow.backends.protocol import Machine
from gpuflow.data.record import Item, Rows
from gpuflow.data.sources.numbers import Numbering
from gpuflow.data.sources.positions import numbered
from gpuflow.data.sources.sounds import with_one_rate
from gpuflow.errors import UsageError, suggest
from gpuflow.runtime.clients.batcher import Batcher
from gpuflow.runtime.clients.live import LiveStream
from gpuflow.runtime.clients.streams import Stream
from gpuflow.runtime.core.core import Core
from gpuflow.runtime.core.flight import Flight
from gpuflow.runtime.lanes.local import LocalLanes
from gpuflow.runtime.lanes.protocol import Lanes
from gpuflow.runtime.lifetime import Lifetime
from gpuflow.runtime.results import Outcome, Piece, Result, speller
from gpuflow.tensor import Array

_NO_INPUTS: Item = {}


class Executor:
    """It owns its memory, streams and models until ``close``. Any thread may use it."""

    def __init__(self, on: Machine | Lanes, max_wait: float = 0.0, spells: bool = False) -> None:
        """With ``spells``, an output that has a tokenizer is text, but in `pieces`."""
        self.lanes = lanes = on if isinstance(on, Lanes) else LocalLanes(on)
        self._spell = speller(lanes.plan) if spells else None
        self.plan, self.defaults = lanes.plan, lanes.preparer.defaults
        #: ``cuda`` or ``cpu``; the same with the hardware; and the engine of each ``infer`` node.
        self.backend, self.description, self.engines = lanes.backend, lanes.description, lanes.engines
        self._prepare, self._quick = lanes.prepare, lanes.launch_is_quick
        self._numbering = Numbering() if lanes.plan.program.draws else None
        self._core = Core(lanes, max_wait)
        self._batcher = Batcher(self._core, self._spell)
        self._submitted = self._batcher.submitted
        self._lifetime = Lifetime(self, self._core, self._batcher)

    @property
    def decoded(self) -> dict[str, int]:
        """How many images and frames the ``gpu`` and the ``cpu`` have decoded so far."""
        return dict(self.lanes.decoder.counts)

    @property
    def truncated(self) -> int:
        """How many texts have been cut so far."""
        return self.lanes.decoder.truncated

    @property
    def exhausted(self) -> int:
        """For how many items so far a ``repeat`` has ended at its bound, with its condition unmet."""
        return self.lanes.exhausted

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Finishes what was submitted, and frees everything. Results stay valid.

        In a signal handler or in one of its own nodes, it only asks for that, and returns.
        """
        self._lifetime.close()

    def run(self, inputs: Item | None = None) -> Result:
        """One item's outputs. An input that is left out takes its ``init``."""
        core = self._core
        if core.refusal:
            core.check()
        prepared, flight = self._prepare(self._item(inputs)), None
        if self._submitted:
            self._batcher.await_submitted()
        try:
            if not (self._quick and type(prepared) is dict and (flight := core.send_at_once(prepared))):
                core.send(flight := Flight([prepared], awaited=True), alone=True)
            (outcome,) = core.outcomes(flight)
        except BaseException:
            if flight:
                flight.awaited = False
            if self.lanes.preparer.has_borrowed:
                core.settle()
            raise
        if isinstance(outcome, Exception):
            raise outcome
        return self._spell(outcome) if self._spell else outcome  # type: ignore[return-value]

    def submit(self, inputs: Item | None = None, block: bool = True) -> Future[Result]:
        """Queues one item. It waits while there is no room, or without ``block`` raises ``BusyError``."""
        return self._batcher.submit(self._item(inputs), block)

    async def arun(self, inputs: Item | None = None, block: bool = True) -> Result:
        """One item's outputs, with no waiting on the event loop. Leave its arrays alone until it returns.

        Without ``block``, it raises ``BusyError`` if the queue is full.
        """
        return await self._batcher.arun(self._item(inputs), block)

    def map(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of any number of samples, stacked in order. Those that vary in length are lists.

        Each input is an array with one more leading axis, or a list of arrays, texts, files' bytes or paths.
        """
        from gpuflow.runtime.clients.mapping import map_all

        self._core.check()
        return map_all(self.lanes, inputs, lambda items: self.pieces(self._numbered(items)), self._spell)

    @overload
    def stream(
        self, items: Iterable[Item], *, live: bool = False, errors: Literal["raise"] = "raise"
    ) -> Iterator[Result]: ...

    @overload
    def stream(
        self, items: Iterable[Item], *, live: bool = False, errors: Literal["return"]
    ) -> Iterator[Outcome]: ...

    def stream(self, items: Iterable[Item], *, live: bool = False, errors: str = "raise") -> Iterator[Any]:
        """Each item's outputs, in order. Items are taken as slots come free, and overlap.

        With ``live``, they are taken on another thread, so that no result waits for the source. When an item
        fails, the results before it are given first; then its error is raised, or with ``errors="return"``
        given in its place.
        """
        if isinstance(items, Mapping):
            raise UsageError("stream takes an iterable of items; for one item, use run")
        if isinstance(items, AsyncIterable) and not isinstance(items, Iterable):
            raise UsageError("stream takes an ordinary iterable; with an asynchronous one, await arun")
        if errors not in ("raise", "return"):
            raise UsageError(f"errors is 'raise' or 'return', not {errors!r}")
        ports = self.plan.program.input_ports
        items = self._numbered(numbered(with_one_rate(iter(items), ports), ports))
        results = self._stream(items, live, errors == "raise", blocks=False)
        return (self._spell(it) for it in results) if self._spell else results

    def pieces(
        self, items: Iterator[Item | Rows], raising: bool = True, live: bool = False
    ) -> Iterator[Piece]:
        """As `stream`, for jobs: items may come in blocks that fit their ports, and so may results."""
        return self._stream(items, live, raising, blocks=True)

    def _item(self, inputs: Item | None) -> Item:
        item = _NO_INPUTS if inputs is None else inputs
        return self._numbering.one(item) if self._numbering else item

    def _numbered(self, items: Iterator[Any]) -> Iterator[Any]:
        return self._numbering.each(items) if self._numbering else items

    def _stream(self, items: Iterator[Any], live: bool, raising: bool, blocks: bool) -> Iterator[Piece]:
        self._core.check()
        if live:
            return LiveStream(self, self._core, items, raising, self._batcher).results()
        return Stream(self, self._core, items, raising, self._batcher).results(blocks)

    def read(self, name: str) -> Array:
        """A copy of a state buffer, after every item submitted so far."""
        endpoints = self.plan.program.endpoints
        state = [other for other, endpoint in endpoints.items() if endpoint.region.buffer.role == "state"]
        if name not in state:
            problem = f"'{name}' is not state (a buffer with 'init' that is no input)"
            raise UsageError(
                problem + ("; list it in 'outputs'" if str(name) in endpoints else suggest(name, state))
            )
        self._batcher.await_submitted()
        return self._core.when_idle(lambda: self.lanes.read(name))

    def reset(self) -> None:
        """After every item submitted so far, state gets its ``init`` and random numbers start anew."""
        self._batcher.await_submitted()
        self._core.when_idle(self.lanes.reset)
        if self._numbering:
            self._numbering.restart()

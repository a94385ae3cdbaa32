"""What a worker does for HTTP and gRPC alike: access, the bound on the queue, and a request's way there."""

from __future__ import annotations

import asyncio
import hmac
import itertools
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple

from gpuflow.data.record import Rows
from gpuflow.errors import InputError, log, suggest
from gpuflow.serve import board, link
from gpuflow.serve.board import Board, Row
from gpuflow.serve.metrics import Metrics
from gpuflow.serve.model import VERSION, Model
from gpuflow.serve.settings import FAILED, STOPPING, TOKEN_VARIABLE, Refusal, Settings, shown
from gpuflow.serve.tensors import Results
from gpuflow.version import __version__

ABOUT = {
    "name": "gpuflow",
    "version": __version__,
    "extensions": ["binary_tensor_data", "model_configuration", "statistics"],
}
#: The queue holds so many times the bytes that one request may take.
_QUEUE_ROOMS = 2
#: After a request that took no longer, the worker stays awake during so long for the next.
_ALERT_SECONDS = 2.5e-3


class _Pending(NamedTuple):
    future: asyncio.Future[Results | Refusal]
    row: Row
    nbytes: int
    since: float


class Service:
    def __init__(self, settings: Settings, names: Sequence[str], counters: Board, number: int) -> None:
        self.settings, self._board = settings, counters
        self.links = {name: link.Link(self._ended) for name in names}
        self.metrics = Metrics(counters, names)
        self._rows = {name: counters.row(number, at) for at, name in enumerate(names)}
        self._no_model = counters.row(number, len(names))
        self._bearer = settings.token.encode(errors="surrogateescape")
        #: Empty until they are ready.
        self.models: Mapping[str, Model] = {}
        self.is_stopping = False
        self._pending: dict[int, _Pending] = {}
        self._numbers = itertools.count()
        self._is_quick, self._alert_until = False, 0.0

    @property
    def is_ready(self) -> bool:
        return bool(self._board.is_ready and self.models and not self.is_stopping)

    @property
    def is_idle(self) -> bool:
        return not self._pending

    def authorise(self, header: str) -> None:
        if not self._bearer:
            return
        scheme, _, token = header.encode(errors="surrogateescape").partition(b" ")
        if not (hmac.compare_digest(token.strip(), self._bearer) and scheme.lower() == b"bearer"):
            raise Refusal(401, f"send the server's {TOKEN_VARIABLE} as 'Authorization: Bearer TOKEN'")

    def require_known(self, name: str, version: str = "") -> None:
        if name not in self._rows:
            raise Refusal(404, f"there is no model {shown(name)}{suggest(name[:100], self._rows)}")
        if version not in ("", VERSION):
            raise Refusal(404, f"'{name}' has only the version {VERSION}")

    def has_ready(self, name: str, version: str) -> bool:
        """It needs no token, so it suggests no other name."""
        return self.is_ready and name in self._rows and version in ("", VERSION)

    def model(self, name: str, version: str = "") -> Model:
        self.require_known(name, version)
        if not self.models:
            raise Refusal(503, "the server is still loading its models")
        return self.models[name]

    def index(self) -> list[dict[str, Any]]:
        state = "READY" if self.is_ready else "UNAVAILABLE"
        return [{"name": it, "version": VERSION, "state": state} for it in self._rows]

    def require_room(self, model: Model, nbytes: int, is_counted: bool = False) -> None:
        if self.is_stopping:
            raise Refusal(503, STOPPING)
        queued, queued_bytes = self._rows[model.name].queued()
        others, is_heavy = queued - is_counted, queued_bytes + nbytes > _QUEUE_ROOMS * model.room
        if others and (is_heavy or others >= self.settings.max_queue):
            raise Refusal(503, f"the queue of '{model.name}' is full; try again shortly")

    async def run(self, model: Model, rows: Rows, nbytes: int, wanted: Sequence[str]) -> Results:
        """``nbytes`` is the body's size. Cancelled work is dropped, and counts until it has gone."""
        if not rows.count:
            return {name: [] for name in wanted}
        held = (
            nbytes
            + rows.count * model.sample_bytes
            + sum(getattr(it, "nbytes", 0) for it in rows.arrays.values())
        )
        row, number = self._rows[model.name], next(self._numbers)
        row.queue(1, held)  # before looking, so that two workers cannot both take the last place
        try:
            self.require_room(model, 0, is_counted=True)
        except Refusal:
            row.queue(-1, -held)
            raise
        future = asyncio.get_running_loop().create_future()
        self._pending[number] = _Pending(future, row, held, monotonic())
        self.links[model.name].send(link.RUN, number, rows.arrays, rows.count, nbytes, wanted)
        self._stay_alert()
        try:
            outcome: Results | Refusal = await future
        except asyncio.CancelledError:
            self.links[model.name].send(link.DROP, number)
            raise
        if isinstance(outcome, Refusal):
            raise Refusal(outcome.status, outcome.message)
        row.cells[board.SAMPLES] += rows.count
        return outcome

    def _stay_alert(self) -> None:
        """For a while, the loop looks for events with no sleep. Waking takes longer than a quick model."""
        if len(self._pending) <= 1 and self._is_quick:
            was_alert, self._alert_until = self._alert_until, monotonic() + _ALERT_SECONDS
            if not was_alert:
                self._look_again()

    def _look_again(self) -> None:
        if len(self._pending) <= 1 and monotonic() < self._alert_until:
            asyncio.get_running_loop().call_soon(self._look_again)
        else:
            self._alert_until = 0.0

    def _ended(self, message: link.Message) -> None:
        number, outcome, *times = message
        if not (pending := self._pending.pop(number, None)):
            return
        future, row, nbytes, since = pending
        row.queue(-1, -nbytes)
        self._is_quick = monotonic() - since < _ALERT_SECONDS
        if future.cancelled():
            return
        future.set_result(outcome)
        if not isinstance(outcome, Refusal):
            for histogram, start, end in zip(
                (board.QUEUE, board.DECODE, board.RUN), (since, *times), times, strict=False
            ):
                row.observe(histogram, int(1e9 * (end - start)))

    def abort(self) -> None:
        for number in list(self._pending):
            self._ended((number, Refusal(503, FAILED)))

    def count(self, name: str, status: int, since: float) -> None:
        self._rows.get(name, self._no_model).count(status, int(1e9 * (monotonic() - since)))


def as_refusal(error: Exception) -> Refusal:
    """For whatever a request has raised in its worker."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(400, error.message)
    log.error("a request failed in its worker", exc_info=error)
    return Refusal(500, "the server failed; its log has the cause")

"""What runs in each Ray actor: one executor, and the messages that it takes and gives."""

from __future__ import annotations

import contextlib
import logging
import pickle
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from gpuflow import ops
from gpuflow.data.record import Record, count_of
from gpuflow.data.sources.undecoded import decoded
from gpuflow.errors import GpuflowError, Location, RunError, UsageError, log
from gpuflow.plan.options import Options
from gpuflow.runtime import machines
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.lanes.ray.shipping import Shipment
from gpuflow.runtime.lanes.spread import Interface, interface_of, require_same
from gpuflow.runtime.results import Piece
from gpuflow.runtime.tracebacks import users_traceback
from gpuflow.version import __version__


class Order(NamedTuple):
    """What a worker is to build."""

    version: str
    shipment: Shipment
    #: None for the worker's own GPU.
    target: ops.Target | None
    backend: str
    options: Options
    decode: str
    interface: Interface


class Facts(NamedTuple):
    description: str
    engines: dict[str, str]


class Delegate(Protocol):
    """Work that a job hands to the workers along with its items, such as reading and writing their files."""

    def start(self) -> None: ...

    def run(self, executor: Executor, records: Iterable[Record], send_back: bool) -> Iterator[Piece]: ...


class Chunk(NamedTuple):
    """Whole batches, but for the last."""

    records: list[Record]
    #: A reference to a `Delegate`, which may be large. Within a list, Ray does not fetch it each time.
    delegate: list[Any] | None
    send_back: bool

    @property
    def items(self) -> int:
        return sum(count_of(it.values) for it in self.records)

    @property
    def span(self) -> str:
        first, (origin, values) = self.records[0].origin.item, self.records[-1]
        last = origin.item + count_of(values) - 1
        return f"item {first}" if first == last else f"items {first} to {last}"


class SentError(NamedTuple):
    kind: type[GpuflowError]
    message: str
    location: Location | None
    traceback: str

    def error(self) -> GpuflowError:
        # Subclasses have constructors of their own.
        error = self.kind.__new__(self.kind)
        GpuflowError.__init__(error, self.message, self.location)
        if self.traceback:
            error.add_note(self.traceback)
        return error


@dataclass
class Reply:
    """It travels pickled: Ray's own arrays would be read-only views of its store."""

    values: list[Any] = field(default_factory=list)
    #: What stopped the work, after ``values``. An item that failed by itself has its own among those.
    failure: SentError | None = None
    notices: list[str] = field(default_factory=list)
    seconds: float = 0.0
    #: The images that were decoded for it, by processor.
    decoded: Counter[str] = field(default_factory=Counter)
    exhausted: int = 0
    truncated: int = 0


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


class Worker:
    def __init__(self) -> None:
        self._root = Path("/")
        self._notices = _Notices()
        log.addHandler(self._notices)
        log.propagate = False
        self._reference: list[Any] | None = None

    def start(self, order: Order) -> bytes:
        with self._replying() as reply:
            if order.version != __version__:
                raise UsageError(
                    f"a worker has gpuflow {__version__}, and this is {order.version}; "
                    "install the same version on every node"
                )
            self._root = order.shipment.unpack()
            pipeline = order.shipment.load(self._root, order.target or machines.target_of(0))
            require_same(order.interface, interface_of(pipeline.program))
            machines.check_decode(order.decode, order.backend)
            decoder = machines.decoder(order.decode, [0] if order.backend == "cuda" else [])
            executor = self._executor = Executor(pipeline.lanes(order.backend, order.options, decoder))
            reply.values.append(Facts(executor.description, executor.engines))
        return pickle.dumps(reply)

    def read(self, name: str) -> bytes:
        with self._replying() as reply:
            reply.values.append(self._executor.read(name))
        return pickle.dumps(reply)

    def process(self, chunk: Chunk) -> bytes:
        import ray

        with self._replying() as reply, contextlib.ExitStack() as cleanup:
            if chunk.delegate and chunk.delegate != self._reference:
                self._delegate: Delegate = ray.get(chunk.delegate[0])
                self._delegate.start()
                self._reference = chunk.delegate
            executor = self._executor
            before, exhausted, truncated = Counter(executor.decoded), executor.exhausted, executor.truncated

            @cleanup.callback
            def count() -> None:
                reply.decoded = Counter(executor.decoded) - before
                reply.truncated = executor.truncated - truncated
                reply.exhausted = executor.exhausted - exhausted

            records = decoded(chunk.records, executor.plan.program.input_ports, executor.lanes.decoder)
            for piece in (
                self._delegate.run(executor, records, chunk.send_back)
                if chunk.delegate
                else executor.pieces((it.values for it in records), raising=False)
            ):
                if isinstance(piece, Exception) and not isinstance(piece, GpuflowError):
                    raise piece
                reply.values.append(self._failure(piece) if isinstance(piece, GpuflowError) else piece)
        return pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)

    @contextlib.contextmanager
    def _replying(self) -> Iterator[Reply]:
        reply, start = Reply(), time.perf_counter()
        try:
            yield reply
        except GpuflowError as error:
            reply.failure = self._failure(error)
        except OSError as error:
            reply.failure = self._failure(RunError(f"a worker failed: {error}"))
        reply.seconds = time.perf_counter() - start
        reply.notices, self._notices.messages = list(map(self._as_at_home, self._notices.messages)), []

    def _failure(self, error: GpuflowError) -> SentError:
        location = error.location and replace(error.location, file=self._as_at_home(error.location.file))
        message, traceback = map(self._as_at_home, (error.message, users_traceback(error)))
        return SentError(type(error), message, location, traceback)

    def _as_at_home(self, text: str) -> str:
        return text.replace(f"{self._root}/", "/")

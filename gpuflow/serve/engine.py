"""One pipeline's executor, as workers see it: orders go in, and results or refusals come out."""

from __future__ import annotations

import functools
import os
import select
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import Any

from gpuflow import ops
from gpuflow.data.record import Rows, singly
from gpuflow.driver.api import CudaError
from gpuflow.errors import CheckError, GpuflowError, InputError, OutOfMemoryError, RunError, log, notice
from gpuflow.runtime.clients.orders import Order, Orders
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.lanes.buckets.lanes import each_bucket
from gpuflow.runtime.tracebacks import users_traceback
from gpuflow.serve import board, link
from gpuflow.serve.board import Row
from gpuflow.serve.link import ThreadLink
from gpuflow.serve.model import Model
from gpuflow.serve.settings import FAILED, Refusal, Settings
from gpuflow.serve.tensors import Results


def model_of(program: ops.Program, room: int) -> Model:
    buffers = {name: program.endpoints[name].region.buffer for name in program.inputs}
    return Model(
        program.name,
        program.input_ports,
        {name: program.endpoints[name].port for name in program.outputs},
        frozenset(name for name, it in buffers.items() if it.init and not it.is_random),
        tuple(sorted({it.batch for it in program.each_bucket if it.batch})),
        room,
    )


class Engine:
    """``fail`` is told, on any thread, when no further request can get a right result."""

    def __init__(
        self, executor: Executor, settings: Settings, row: Row, fail: Callable[[GpuflowError], None]
    ) -> None:
        self._executor, self._row, self._fail = executor, row, fail
        self.model = model_of(executor.plan.program, settings.room)
        self._varying = {name for name, port in self.model.outputs.items() if port.varies}
        self._fault: GpuflowError | None = None
        for lanes in each_bucket(executor.lanes):
            lanes.watch(functools.partial(row.observe, board.BATCH))
        #: By descriptor: each worker's link, and its orders by the numbers that it gave them.
        self._links: dict[int, tuple[ThreadLink, dict[int, Order]]] = {}
        self._poll, self._closing = select.epoll(), os.eventfd(0)
        self._poll.register(self._closing, select.EPOLLIN)
        self._orders = Orders(
            executor, self._vital(self._gather), self._vital(self._deliver), settings.executors
        )

    def connect(self, end: socket.socket) -> None:
        self._links[end.fileno()] = ThreadLink(end), {}
        self._poll.register(end, select.EPOLLIN)

    def close(self) -> None:
        os.eventfd_write(self._closing, 1)
        self._orders.join()
        self._poll.close()
        os.close(self._closing)

    def _vital(self, work: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """If it fails, requests are lost, and only the server's end tells their clients."""

        def guarded(argument: Any) -> Any:
            try:
                return work(argument)
            except Exception as error:
                self._fail(RunError(f"'{self.model.name}' cannot pass requests on: {error!r}"))
                return None

        return guarded

    def _gather(self, waits: bool) -> list[Order] | None:
        arrived = []
        for descriptor, _ in self._poll.poll(None if waits else 0):
            if descriptor == self._closing:
                return None
            own, orders = self._links[descriptor]
            if (messages := own.receive()) is None:
                messages = [(link.DROP, it) for it in orders.copy()]
                del self._links[descriptor]
                self._poll.unregister(descriptor)
                own.close()
            for message in messages:
                if message[0] == link.RUN:
                    _, number, columns, count, nbytes, wanted = message
                    tag = own, orders, number, wanted
                    orders[number] = order = Order(Rows(columns, count), nbytes, tag, self._fault is not None)
                    if self._executor.plan.program.draws:
                        order.number = self._row.take_numbers(count)
                    arrived.append(order)
                elif left := orders.get(message[1]):
                    left.is_dropped = True
        return arrived

    def _deliver(self, ended: list[Order]) -> None:
        replies, now = defaultdict[ThreadLink, list[link.Message]](list), monotonic()
        for order in ended:
            own, orders, number, wanted = order.tag
            del orders[number]
            replies[own].append((number, self._outcome(order, wanted), order.started, order.decoded, now))
        for own, messages in replies.items():
            own.send(messages)
        if self._fault:
            self._fail(self._fault)

    def _outcome(self, order: Order, wanted: Sequence[str]) -> Results | Refusal:
        pieces: Any = order.pieces.values()
        if len(pieces) > 1:
            pieces = [order.pieces[it] for it in sorted(order.pieces)]
        if pieces and not self.model.batch_sizes:
            self._row.observe(board.BATCH, 1)
        if order.is_dropped and (
            failed := {at: it for at, it in order.pieces.items() if isinstance(it, Exception)}
        ):
            self._fault = self._fault or self._fault_in(failed.values())
            return self._refusal(order, min(failed), failed[min(failed)])
        if order.is_dropped or self._fault:  # a client that has left hears nothing
            return Refusal(503, FAILED)
        results: dict[str, Any] = {}
        for name in wanted:
            if name in self._varying:
                results[name] = [it[name] for it in singly(pieces)]
            else:
                results[name] = b"".join(
                    [(it.arrays if type(it) is Rows else it)[name].tobytes() for it in pieces]
                )
        return results

    def _refusal(self, order: Order, sample: int, error: Exception) -> Refusal:
        """Only what is wrong with its own data is told to a client. Any other message may name a file."""
        name = self.model.name
        if isinstance(error, InputError | CheckError):
            return Refusal(400, error.message + f" (in sample {sample})" * (order.rows.count > 1))
        if not isinstance(error, GpuflowError):
            log.error("a request to '%s' failed", name, exc_info=error)
        elif not self._fault:
            notice(f"a request to '{name}' failed:\n{users_traceback(error)}{error}")
        if isinstance(error, OutOfMemoryError | MemoryError):
            return Refusal(503, "the server is short of memory; try again shortly")
        return Refusal(500, f"'{name}' failed; the server's log has the cause")

    def _fault_in(self, errors: Iterable[Exception]) -> GpuflowError | None:
        if fault := self._executor.lanes.fault:
            return fault
        for error in errors:
            if isinstance(error, CudaError) and error.fatal:
                return error
            if isinstance(error, GpuflowError) and error.spoils_state:
                state = self._executor.plan.program.written_state[0].name
                return RunError(f"{error.message}; the state '{state}' is wrong now", error.location)
        return None

"""One pipeline's executor, as workers see it: orders go in, and results or refusals come out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gpuflow import ops
from gpuflow.data.record import Rows, singly
from gpuflow.driver.api import CudaError
from gpuflow.errors import CheckError, GpuflowError, InputError, OutOfMemoryError, RunError, log, notice
from gpuflow.runtime.clients.orders import Order
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.tracebacks import users_traceback
from gpuflow.serve import board
from gpuflow.serve.board import Row
from gpuflow.serve.model import Model
from gpuflow.serve.settings import Refusal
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
    """``deliver`` is called on one of its threads."""

    def __init__(
        self, executor: Executor, room: int, row: Row, deliver: Callable[[Engine, list[Order]], None]
    ) -> None:
        self._executor, self._row = executor, row
        self.model = model_of(executor.plan.program, room)
        self._varying = {name for name, port in self.model.outputs.items() if port.varies}
        #: Set when no further request can get a right result.
        self.fault: GpuflowError | None = None
        for lanes in executor.lanes.local:
            lanes.watch(functools.partial(row.observe, board.BATCH))
        orders = executor.orders(functools.partial(deliver, self))
        self.put, self.close = orders.put, orders.close

    def outcome(self, order: Order, wanted: Sequence[str]) -> Results | Refusal:
        if order.pieces and not self.model.batch_sizes:
            self._row.observe(board.BATCH, 1)
        if order.error:
            return self._refusal(order, *order.error)
        if self.fault:
            return Refusal(503, "the server has failed, and is stopping")
        if order.is_dropped:
            return Refusal(499, "the client has left")
        results: dict[str, Any] = {}
        for name in wanted:
            if name in self._varying:
                results[name] = [it[name] for it in singly(order.pieces)]
            else:
                parts = [(it.arrays if type(it) is Rows else it)[name].tobytes() for it in order.pieces]
                results[name] = b"".join(parts)
        return results

    def _refusal(self, order: Order, sample: int, error: Exception) -> Refusal:
        """Only what is wrong with its own data is told to a client. Any other message may name a file."""
        name = self.model.name
        self.fault = self.fault or self._fault_in([error, *order.pieces])
        if isinstance(error, InputError | CheckError):
            return Refusal(400, error.message + f" (in sample {sample})" * (order.rows.count > 1))
        if not isinstance(error, GpuflowError):
            log.error("a request to '%s' failed", name, exc_info=error)
        elif not self.fault:
            notice(f"a request to '{name}' failed:\n{users_traceback(error)}{error}")
        if isinstance(error, OutOfMemoryError | MemoryError):
            return Refusal(503, "the server is short of memory; try again shortly")
        return Refusal(500, f"'{name}' failed; the server's log has the cause")

    def _fault_in(self, outcomes: list[Any]) -> GpuflowError | None:
        errors = [it for it in outcomes if isinstance(it, GpuflowError)]
        if fault := self._executor.lanes.fault:
            return fault
        for error in errors:
            if isinstance(error, CudaError) and error.fatal:
                return error
            if error.spoils_state:
                state = self._executor.plan.program.written_state[0].name
                return RunError(f"{error.message}; the state '{state}' is wrong now", error.location)
        return None

"""Keeps the workers alive, and connects them to the engines. It all happens on one event loop."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from time import monotonic

from gpuflow.errors import GpuflowError, RunError, notice
from gpuflow.serve import board, link
from gpuflow.serve.board import Board
from gpuflow.serve.engine import Engine
from gpuflow.serve.settings import Settings
from gpuflow.serve.sockets import Sockets

#: A worker that has had nothing to wait for during so long is stuck.
_STOPPING_SECONDS = 15.0
#: Where this process has found its modules, before any pipeline has added to that.
_PATH = os.pathsep.join(map(os.path.abspath, sys.path))


class _Worker:
    def __init__(self, supervisor: Supervisor) -> None:
        self.link = link.Link(functools.partial(supervisor.receive, self))
        #: Its link to each model, until the engine has that.
        self.ends: list[socket.socket] = []
        self.is_listening = self.is_serving = False
        self.process: subprocess.Popen[bytes]


class Supervisor:
    def __init__(
        self, settings: Settings, names: Sequence[str], sockets: Sockets, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._loop = loop
        self._settings, self._names, self._sockets = settings, names, sockets
        self._descriptor = os.memfd_create("gpuflow-board")
        self.board = Board(self._descriptor, settings.workers, len(names))
        self._workers: dict[int, _Worker] = {}
        self._engines: Sequence[Engine] = ()
        self._stopping = asyncio.Event()
        self._has_been_ready = False
        self.failure: GpuflowError | None = None

    async def run(self) -> None:
        """Until it has been stopped, and every worker has ended."""
        keeping = asyncio.gather(*map(self._keep, range(self._settings.workers)))
        await self._stopping.wait()
        self._sockets.close()
        due = monotonic() + _STOPPING_SECONDS
        while not (await asyncio.wait([keeping], timeout=0.1))[0]:
            if not self.failure and self.board.totals()[:, board.QUEUED].any():
                due = monotonic() + _STOPPING_SECONDS
            for worker in self._workers.values() if monotonic() > due else ():
                worker.process.kill()
        os.close(self._descriptor)
        await keeping

    def serve(self, engines: Sequence[Engine]) -> None:
        self._engines = engines
        for worker in self._workers.values():
            self._offer(worker)

    def stop(self, failure: GpuflowError | None = None) -> None:
        """Without a failure, what has been accepted is finished."""
        self.failure = self.failure or failure
        self._stopping.set()
        self._review()
        for worker in self._workers.values():
            worker.link.send(link.ABORT if failure else link.DRAIN)

    def fail(self, failure: GpuflowError) -> None:
        """For any thread."""
        self.board.cells[board.READY] = False
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self._loop.call_soon_threadsafe(self.stop, failure)

    def receive(self, worker: _Worker, message: link.Message) -> None:
        if message[0] == link.LISTENING:
            worker.is_listening = True
            self._offer(worker)
        else:
            worker.is_serving = True
            self._review()

    def _offer(self, worker: _Worker) -> None:
        if self._engines and worker.is_listening:
            for engine in self._engines:
                engine.connect(worker.ends.pop(0))
            worker.link.send(link.MODELS, {it.model.name: it.model for it in self._engines})

    def _review(self) -> None:
        is_whole = sum(it.is_serving for it in self._workers.values()) == self._settings.workers
        self.board.cells[board.READY] = is_ready = is_whole and not self._stopping.is_set()
        if is_ready and not self._has_been_ready:
            self._has_been_ready = True
            notice("ready: " + ", ".join(f"{self._sockets.url}/{it}" for it in self._names))

    async def _keep(self, number: int) -> None:
        while not self._stopping.is_set():
            try:
                worker = await self._start(number)
            except OSError as error:
                self.stop(RunError(f"a worker cannot be started: {error}"))
                return
            await worker.link.closed
            worker.is_serving = False
            self._review()
            worker.is_listening, has_listened = False, worker.is_listening
            for end in worker.ends:
                end.close()
            status = await asyncio.to_thread(worker.process.wait)
            del self._workers[number]
            for row in (self.board.row(number, it) for it in range(len(self._names))):
                row.cells[board.QUEUED] = row.cells[board.QUEUED_BYTES] = 0
            if self._stopping.is_set():
                return
            if not has_listened and status >= 0:
                self.stop(RunError(f"a worker has ended with status {status} before it could listen"))
                return
            self.board.cells[board.RESTARTS] += 1
            notice(f"a worker has ended with status {status}; another is started")

    async def _start(self, number: int) -> _Worker:
        worker, listener = _Worker(self), self._sockets.listeners[number].fileno()
        ours, theirs = zip(*(link.pair() for _ in range(1 + len(self._names))), strict=True)
        with contextlib.ExitStack() as stack:
            ends = [stack.enter_context(it).fileno() for it in theirs]
            # A session of its own keeps Ctrl-C from it. It ends when its link does.
            worker.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "gpuflow.serve.worker", str(ends[0])],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": _PATH, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
                pass_fds=(*ends, listener, self._descriptor),
                start_new_session=True,
            )
        worker.ends += ours[1:]
        await worker.link.open(ours[0])
        self._workers[number] = worker
        address = self._sockets.grpc_address
        worker.link.send(
            link.START, self._settings, self._names, number, self._descriptor, listener, ends[1:], address
        )
        if self._stopping.is_set():
            worker.link.send(link.DRAIN)
        return worker

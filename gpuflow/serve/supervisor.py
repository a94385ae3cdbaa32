"""Keeps an executor's workers alive, and connected to its engines. The first keeps the others too."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import socket
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic

from gpuflow.errors import GpuflowError, RunError, notice
from gpuflow.serve import board, children, link
from gpuflow.serve.engine import Engine
from gpuflow.serve.site import Site

#: A process that has had nothing to wait for during so long is stuck.
_STOPPING_SECONDS = 15.0


class _Child:
    def __init__(self, receive: Callable[[_Child, link.Message], None]) -> None:
        self.link = link.Link(functools.partial(receive, self))
        #: A worker's link to each model, until the engine has that.
        self.ends: list[socket.socket] = []
        self.is_listening = self.is_serving = False
        self.process: subprocess.Popen[bytes]


class Supervisor:
    """It all happens on ``loop``. ``executor`` is the number of this process among those that run models."""

    def __init__(self, site: Site, executor: int, loop: asyncio.AbstractEventLoop) -> None:
        self._site, self._executor, self.loop = site, executor, loop
        self.board = site.board()
        self._children: set[_Child] = set()
        self.engines: Sequence[Engine] = ()
        self._stopping = asyncio.Event()
        self.failure: GpuflowError | None = None

    async def run(self) -> None:
        """Until it has been stopped, and every child has ended."""
        site, is_first = self._site, not self._executor
        keeping = asyncio.gather(
            *(self._keep("a worker", self._run_worker, it) for it in site.workers_of(self._executor)),
            *(
                self._keep("an executor", self._run_executor, it)
                for it in range(1, site.settings.executors)
                if is_first
            ),
        )
        while is_first and not (self._stopping.is_set() or self.board.is_ready):
            await asyncio.sleep(0.01)
        if is_first and not self._stopping.is_set():
            notice("ready: " + ", ".join(f"{site.url}/{it}" for it in site.names))
        await self._stopping.wait()
        for listener in site.listeners_of(self._executor):
            os.close(listener)
        due = monotonic() + _STOPPING_SECONDS
        while not (await asyncio.wait([keeping], timeout=0.1))[0]:
            if not self.failure and self.board.totals()[:, board.QUEUED].any():
                due = monotonic() + _STOPPING_SECONDS
            for child in self._children if monotonic() > due else ():
                child.process.kill()
        await keeping

    def serve(self, engines: Sequence[Engine]) -> None:
        self.engines = engines
        for child in self._children:
            self._offer(child)

    def stop(self, failure: GpuflowError | None = None) -> None:
        """Without a failure, what has been accepted is finished."""
        self.failure = self.failure or failure
        self._stopping.set()
        self._review()
        for child in self._children:
            child.link.send(link.ABORT if failure else link.DRAIN)

    def fail(self, failure: GpuflowError) -> None:
        """For any thread."""
        self.board.ready[self._executor] = False
        with contextlib.suppress(RuntimeError):  # the loop has ended
            self.loop.call_soon_threadsafe(self.stop, failure)

    def _receive(self, child: _Child, message: link.Message) -> None:
        if message[0] == link.LISTENING:
            child.is_listening = True
            self._offer(child)
        elif message[0] == link.SERVING:
            child.is_serving = True
            self._review()
        else:
            self.stop(RunError(*message[1:]))

    def _offer(self, worker: _Child) -> None:
        if self.engines and worker.is_listening and worker.ends:
            for engine in self.engines:
                engine.connect(worker.ends.pop(0))
            worker.link.send(link.MODELS, {it.model.name: it.model for it in self.engines})

    def _review(self) -> None:
        is_whole = sum(it.is_serving for it in self._children) == len(self._site.workers_of(self._executor))
        self.board.ready[self._executor] = is_whole and not self._stopping.is_set()

    async def _keep(self, title: str, run: Callable[[_Child, int], Awaitable[None]], number: int) -> None:
        while not self._stopping.is_set():
            try:
                await run(child := _Child(self._receive), number)
            except OSError as error:
                self.stop(RunError(f"{title} cannot be started: {error}"))
                return
            status = await asyncio.to_thread(child.process.wait)
            self._children.remove(child)
            if self._stopping.is_set():
                return
            if status >= 0 and not child.is_listening:
                self.stop(RunError(f"{title} has ended with status {status}"))
                return
            self.board.row(self._site.settings.workers + self._executor, -1).cells[board.RESTARTS] += 1
            notice(f"{title} has ended with status {status}; another is started")

    async def _run_worker(self, child: _Child, number: int) -> None:
        site = self._site
        self.board.empty_queue(number)
        ours, theirs = zip(*(link.pair() for _ in range(1 + len(site.names))), strict=True)
        with contextlib.ExitStack() as stack:
            own, *ends = [stack.enter_context(it).fileno() for it in theirs]
            descriptors = *ends, site.listeners[number], site.counters
            child.process = children.start("worker", own, descriptors, OPENBLAS_NUM_THREADS="1")
        child.ends += ours[1:]
        await self._attend(child, ours[0], site, number, ends)
        child.is_serving = False
        self._review()
        self.board.empty_queue(number)
        while child.ends:
            child.ends.pop().close()

    async def _run_executor(self, child: _Child, number: int) -> None:
        site, (ours, theirs) = self._site, link.pair()
        with theirs:
            child.process = children.start(
                "executor", theirs.fileno(), (*site.listeners_of(number), site.counters)
            )
        await self._attend(child, ours, site, number)
        self.board.ready[number] = False

    async def _attend(self, child: _Child, end: socket.socket, *start: object) -> None:
        await child.link.open(end)
        self._children.add(child)
        child.link.send(link.START, *start)
        if self._stopping.is_set():
            child.link.send(link.DRAIN)
        await child.link.closed

"""A worker's process. Its argument is the descriptor of its link."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import uvloop

from gpuflow.serve import link
from gpuflow.serve.board import Board
from gpuflow.serve.http import HttpServer
from gpuflow.serve.service import Service
from gpuflow.serve.settings import Settings

#: When it stops, clients have so long to read their replies.
READING_SECONDS = 5.0


class Start(NamedTuple):
    settings: Settings
    names: Sequence[str]
    number: int
    #: Descriptors.
    board: int
    listener: int
    links: Sequence[int]
    grpc_address: str | None


class _Worker:
    _service: Service

    def __init__(self) -> None:
        self._link = link.Link(self._receive)
        self._started: asyncio.Future[Start] = asyncio.get_running_loop().create_future()
        self._stopping = asyncio.Event()

    async def serve(self, end: socket.socket) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stopping.set)
        await self._link.open(end)
        self._link.closed.add_done_callback(lambda _: self._abort())
        start = await self._started
        for own, descriptor in zip(self._service.links.values(), start.links, strict=True):
            await own.open(socket.socket(fileno=descriptor))
            own.closed.add_done_callback(lambda _: self._abort())
        http = HttpServer(self._service)
        await http.start(socket.socket(fileno=start.listener))
        servers: list[Any] = [http]
        if start.grpc_address:
            from gpuflow.serve.rpc import RpcServer

            servers.append(RpcServer(self._service))
            await servers[-1].start(start.grpc_address)
        gc.freeze()
        self._link.send(link.LISTENING)

        await self._stopping.wait()
        self._service.is_stopping = True
        http.stop_uploads()
        while not self._service.is_idle:
            await asyncio.sleep(0.01)
        await asyncio.gather(*(it.stop(READING_SECONDS) for it in servers))

    def _receive(self, message: link.Message) -> None:
        kind, *rest = message
        if kind == link.START:
            start = Start(*rest)
            counters = Board(start.board, start.settings.workers, len(start.names))
            self._service = Service(start.settings, start.names, counters, start.number)
            self._started.set_result(start)
        elif kind == link.MODELS:
            self._service.models = rest[0]
            self._link.send(link.SERVING)
        elif kind == link.DRAIN:
            self._stopping.set()
        else:
            self._abort()

    def _abort(self) -> None:
        if not self._started.done():
            os._exit(1)
        self._service.is_stopping = True
        self._stopping.set()
        # The request that has caused it may have a better answer on its way.
        asyncio.get_running_loop().call_later(0.05, self._service.abort)


async def _main(descriptor: int) -> None:
    await _Worker().serve(socket.socket(fileno=descriptor))


if __name__ == "__main__":
    logging.basicConfig(format="gpuflow: %(message)s")
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    uvloop.run(_main(int(sys.argv[1])))

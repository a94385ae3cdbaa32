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
from typing import Any

import uvloop

from gpuflow.serve import link
from gpuflow.serve.http import HttpServer
from gpuflow.serve.service import Service
from gpuflow.serve.site import Site

#: When it stops, clients have so long to read their replies.
_READING_SECONDS = 5.0


class _Worker:
    _service: Service

    def __init__(self) -> None:
        self._link = link.Link(self._receive)
        self._started: asyncio.Future[tuple[Site, int, list[int]]] = (
            asyncio.get_running_loop().create_future()
        )
        self._stopping = asyncio.Event()

    async def serve(self, end: socket.socket) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stopping.set)
        await self._link.open(end)
        self._link.closed.add_done_callback(lambda _: self._abort())
        site, number, links = await self._started
        for own, descriptor in zip(self._service.links.values(), links, strict=True):
            await own.open(socket.socket(fileno=descriptor))
            own.closed.add_done_callback(lambda _: self._abort())
        http = HttpServer(self._service)
        await http.start(socket.socket(fileno=site.listeners[number]))
        servers: list[Any] = [http]
        if site.grpc_address:
            from gpuflow.serve.rpc import RpcServer

            servers.append(RpcServer(self._service))
            await servers[-1].start(site.grpc_address)
        gc.freeze()
        self._link.send(link.LISTENING)

        await self._stopping.wait()
        self._service.is_stopping = True
        http.stop_uploads()
        while not self._service.is_idle:
            await asyncio.sleep(0.01)
        await asyncio.gather(*(it.stop(_READING_SECONDS) for it in servers))

    def _receive(self, message: link.Message) -> None:
        kind, *rest = message
        if kind == link.START:
            site, number, links = rest
            self._service = Service(site.settings, site.names, site.board(), number)
            self._started.set_result((site, number, links))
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

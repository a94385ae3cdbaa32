"""The socket between a worker and the process that has the executors. Both ends are this server's own."""

from __future__ import annotations

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

Message: TypeAlias = tuple[Any, ...]

#: To a worker: its `Start`, the models once they are ready, a request's end, and two ways to stop.
START, MODELS, ENDED, DRAIN, ABORT = range(5)
#: From it: that it listens, that it has the models, a request, and that a request's client has left.
LISTENING, SERVING, RUN, DROP = range(5, 9)

_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 4 << 20


class Link(asyncio.BufferedProtocol):
    """What is sent in one turn of the event loop travels together."""

    _transport: asyncio.WriteTransport

    def __init__(self, receive: Callable[[list[Message]], None]) -> None:
        self._receive, self._loop = receive, asyncio.get_running_loop()
        self._buffer = self._usual = memoryview(bytearray(_BUFFER_BYTES))
        self._filled = 0
        self._outbox: list[Message] = []
        self.closed: asyncio.Future[None] = self._loop.create_future()

    async def open(self, end: socket.socket) -> None:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._transport, _ = await self._loop.create_connection(lambda: self, sock=end)

    def send(self, *message: Any) -> None:
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(message)

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._transport.is_closing():
            data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines((_LENGTH.pack(len(data)), data))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        buffer, filled, start, needed, messages = self._buffer, self._filled + nbytes, 0, 0, []
        while filled - start >= _LENGTH.size:
            if (needed := _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]) > filled - start:
                break
            messages += pickle.loads(buffer[start + _LENGTH.size : start + needed])
            start, needed = start + needed, 0
        if start or needed > len(buffer):
            self._buffer = memoryview(bytearray(needed)) if needed > _BUFFER_BYTES else self._usual
            self._buffer[: filled - start] = buffer[start:filled]
        self._filled = filled - start
        self._receive(messages)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)

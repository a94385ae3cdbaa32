"""The sockets between a server's processes. Each child has one for its life, and a worker one a model."""

from __future__ import annotations

import asyncio
import contextlib
import mmap
import pickle
import socket
import struct
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

Message: TypeAlias = tuple[Any, ...]

#: To a worker: what it starts from, the models once they are ready, and two ways to stop.
START, MODELS, DRAIN, ABORT = range(4)
#: From it: that it listens, that it has the models, a request, and that a request's client has left.
LISTENING, SERVING, RUN, DROP = range(4, 8)
#: From an executor beside the first, with the message and the location of its error.
FAILED = 8

_LENGTH = struct.Struct("<Q")
_BUFFER_BYTES = 4 << 20
#: A worker that reads nothing for so long has its link cut.
_SENDING_SECONDS = 10


def pair() -> tuple[socket.socket, socket.socket]:
    ends = socket.socketpair()
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
    return ends


def _packed(messages: list[Message]) -> tuple[bytes, bytes]:
    data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)), data


class _Unpacker:
    def __init__(self) -> None:
        self._buffer = self._usual = memoryview(mmap.mmap(-1, _BUFFER_BYTES, mmap.MAP_PRIVATE))
        self._filled = 0

    def room(self) -> memoryview:
        return self._buffer[self._filled :]

    def messages(self, nbytes: int) -> list[Message]:
        """Those that are whole, once so many more bytes have been read into its room."""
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
        return messages


class Link(asyncio.BufferedProtocol):
    """An end on an event loop. What is sent in one turn of that travels together."""

    _transport: asyncio.WriteTransport

    def __init__(self, receive: Callable[[Message], None]) -> None:
        self._receive, self._loop, self._unpacker = receive, asyncio.get_running_loop(), _Unpacker()
        self._outbox: list[Message] = []
        self.closed: asyncio.Future[None] = self._loop.create_future()

    async def open(self, end: socket.socket) -> None:
        self._transport, _ = await self._loop.create_connection(lambda: self, sock=end)

    def send(self, *message: Any) -> None:
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox.append(message)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unpacker.room()

    def buffer_updated(self, nbytes: int) -> None:
        for message in self._unpacker.messages(nbytes):
            self._receive(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set_result(None)

    def _flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if not self._transport.is_closing():
            self._transport.writelines(_packed(messages))


class ThreadLink:
    """An end for threads. One at a time receives, and any may send."""

    def __init__(self, end: socket.socket) -> None:
        self.end, self._unpacker, self._sending = end, _Unpacker(), threading.Lock()
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SENDING_SECONDS, 0))

    def receive(self) -> list[Message] | None:
        """For when there is something to read. None once the other end has gone."""
        with contextlib.suppress(OSError):
            if nbytes := self.end.recv_into(self._unpacker.room()):
                return self._unpacker.messages(nbytes)
        return None

    def send(self, messages: list[Message]) -> None:
        data = b"".join(_packed(messages))
        with self._sending:
            try:
                self.end.sendall(data, socket.MSG_NOSIGNAL)
            except OSError:
                with contextlib.suppress(OSError):
                    self.end.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        with self._sending:
            self.end.close()

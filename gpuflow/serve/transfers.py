"""HTTP bodies on their way in or out. Their bytes are bounded, and those that stall give way."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from time import monotonic

from aiohttp import web

from gpuflow.serve.settings import Refusal, Settings

#: One with no progress for so long is ended; or for the shorter time, if its bytes are needed.
STALL_SECONDS, _PAUSE_SECONDS = 30.0, 1.0
#: Up to this size, a body does not count.
_SMALL_BYTES = 1 << 20


@dataclass(eq=False)
class _Transfer:
    request: web.BaseRequest
    is_upload: bool
    nbytes: int = 0
    moved: float = field(default_factory=monotonic)


class Transfers:
    def __init__(self, settings: Settings) -> None:
        self._most, self._room = settings.max_body, settings.room
        self._moving: set[_Transfer] = set()
        self._held = 0

    def require_small(self, nbytes: int) -> None:
        if nbytes > self._most:
            raise Refusal(413, f"the body is over the limit of {self._most:,} bytes")

    async def read(self, request: web.BaseRequest) -> bytes:
        content = request.content
        if content.is_eof() and not content.exception():
            self.require_small(len(body := content.read_nowait()))
            if content.at_eof():
                return body
            chunks = [body]
        else:
            chunks = []
        nbytes = sum(map(len, chunks))
        with self._watched(_Transfer(request, True)) as transfer:
            try:
                while chunk := await content.readany():
                    chunks.append(chunk)
                    self.require_small(nbytes := nbytes + len(chunk))
                    if not self._note(transfer, nbytes):
                        raise Refusal(503, "too many large bodies are arriving; try again shortly")
            except web.RequestPayloadError:
                raise Refusal(400, "the body is not framed as its headers say") from None
        return b"".join(chunks)

    async def write(
        self, request: web.BaseRequest, body: bytes, headers: dict[str, str]
    ) -> web.StreamResponse:
        if len(body) <= _SMALL_BYTES:
            return web.Response(body=body, headers=headers)
        response = web.StreamResponse(headers=headers)
        response.content_length = len(body)
        with self._watched(_Transfer(request, False)) as transfer, contextlib.suppress(ConnectionError):
            await response.prepare(request)
            for start in range(0, len(body), _SMALL_BYTES // 4):
                self._note(transfer, len(body))
                await response.write(body[start : start + _SMALL_BYTES // 4])
        return response

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(STALL_SECONDS / 10)
            self._end_stalled(STALL_SECONDS, 0)

    def end_uploads(self, refusal: Refusal) -> None:
        for transfer in self._moving:
            if transfer.is_upload:
                transfer.request.content.set_exception(refusal)

    @contextlib.contextmanager
    def _watched(self, transfer: _Transfer) -> Iterator[_Transfer]:
        self._moving.add(transfer)
        try:
            yield transfer
        finally:
            self._forget(transfer)

    def _note(self, transfer: _Transfer, nbytes: int) -> bool:
        """Whether there is room for it."""
        transfer.moved = monotonic()
        if nbytes <= _SMALL_BYTES or transfer not in self._moving:
            return True
        self._held, transfer.nbytes = self._held + nbytes - transfer.nbytes, nbytes
        if self._held > self._room:
            self._end_stalled(_PAUSE_SECONDS, _SMALL_BYTES)
        return self._held <= self._room

    def _end_stalled(self, seconds: float, least_bytes: int) -> None:
        since = monotonic() - seconds
        for transfer in [it for it in self._moving if it.moved < since and it.nbytes >= least_bytes]:
            self._forget(transfer)
            if transfer.is_upload:
                transfer.request.content.set_exception(Refusal(408, "the body has stopped arriving"))
            elif transport := transfer.request.transport:
                transport.abort()

    def _forget(self, transfer: _Transfer) -> None:
        self._moving.discard(transfer)
        self._held, transfer.nbytes = self._held - transfer.nbytes, 0

"""A worker's HTTP routes."""

from __future__ import annotations

import asyncio
import json
import logging
import re
import socket
from time import monotonic
from typing import Any
from urllib.parse import unquote

from aiohttp import web

from gpuflow.serve import bodies, metrics, tensors
from gpuflow.serve.model import Model
from gpuflow.serve.service import ABOUT, Service, as_refusal
from gpuflow.serve.settings import STOPPING, TOKEN_VARIABLE, Refusal, bad, shown
from gpuflow.serve.sockets import BACKLOG
from gpuflow.serve.transfers import Transfers

_MODEL_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(?:/(infer|ready|config|stats))?/?")
_LOCAL_ORIGIN = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?")
_HEADER_LENGTH = "Inference-Header-Content-Length"
_JSON = {"Content-Type": "application/json"}
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
#: It is longer than load balancers keep theirs, so that they close first.
_KEEP_ALIVE_SECONDS = 630


class HttpServer:
    def __init__(self, service: Service) -> None:
        self._service, self._transfers = service, Transfers(service.settings)
        self._refuses_pages = not (service.settings.token or service.settings.is_open)
        # Else each malformed request would leave a traceback in the log.
        quiet = logging.Logger("gpuflow.http", logging.CRITICAL)
        self._server = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            keepalive_timeout=_KEEP_ALIVE_SECONDS,
            access_log=None,
            logger=quiet,
        )

    async def start(self, listener: socket.socket) -> None:
        self._listening = await asyncio.get_running_loop().create_server(
            self._server, sock=listener, backlog=BACKLOG
        )
        self._watching = asyncio.create_task(self._transfers.watch())

    def stop_uploads(self) -> None:
        self._transfers.end_uploads(Refusal(503, STOPPING))

    async def stop(self, seconds: float) -> None:
        """Replies get that long to be read."""
        self._listening.close()
        transports = [it.transport for it in self._server.connections if it.transport]
        self._server.pre_shutdown()
        due = monotonic() + seconds
        await self._server.shutdown(seconds)
        while monotonic() < due and any(it.get_write_buffer_size() for it in transports):
            await asyncio.sleep(0.01)
        self._watching.cancel()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        service, path, since = self._service, request.rel_url.raw_path, monotonic()
        is_plain = not (found := _MODEL_PATH.fullmatch(path))
        name, version, action = found.groups("") if found else (path[1:].removesuffix("/"), "", "infer")
        name, runs, status = unquote(name), request.method == "POST" and action == "infer", 499
        try:
            if action == "ready" or path in ("/v2/health/ready", "/v2/health/live"):
                runs = False
                return self._health(path, name, version, is_plain)
            self._admit(request)
            if not runs or path == "/v2/repository/index":
                runs = False
                return self._describe(request, path, name, version, "" if is_plain else action or "metadata")
            model = service.model(name, version)
            body, headers = await (self._item if is_plain else self._infer)(request, model)
            status = 200
        except Exception as error:
            status, response = (refusal := as_refusal(error)).status, _error(refusal)
            if service.is_stopping or status == 408:
                response.force_close()
            return response
        finally:
            if runs:
                service.count(name, status, since)
        return await self._transfers.write(request, body, headers)

    def _health(self, path: str, name: str, version: str, is_of_server: bool) -> web.Response:
        if path == "/v2/health/live":
            return _json({"live": True})
        is_ready = self._service.is_ready if is_of_server else self._service.has_ready(name, version)
        status = 200 if is_ready else 404 if self._service.is_ready else 503
        return _json({"ready": is_ready} | ({} if is_of_server else {"name": name}), status)

    def _admit(self, request: web.BaseRequest) -> None:
        self._service.authorise(request.headers.get("Authorization", ""))
        # Any page in a browser on this machine can reach its loopback.
        if (
            self._refuses_pages
            and (origin := request.headers.get("Origin"))
            and not _LOCAL_ORIGIN.fullmatch(origin)
        ):
            raise Refusal(403, f"a page from another site may call it only with {TOKEN_VARIABLE} or --open")

    def _describe(
        self, request: web.BaseRequest, path: str, name: str, version: str, action: str
    ) -> web.Response:
        service = self._service
        if path == "/v2/repository/index":
            return _json(service.index())
        if action == "infer" or (not action and name in service.models and path not in ("/v2", "/metrics")):
            return _error(Refusal(405, "this takes POST"), Allow="POST")
        if request.method not in ("GET", "HEAD"):
            return _error(Refusal(405, "this takes GET"), Allow="GET, HEAD")
        if path == "/metrics":
            return web.Response(body=service.metrics.text(), headers={"Content-Type": metrics.CONTENT_TYPE})
        if path in ("/v2", "/v2/"):
            return _json(ABOUT)
        if path == "/v2/models/stats" and name not in service.models:
            return _json(service.metrics.statistics(None))
        if not action:
            models = ", ".join(f"/{it['name']}" for it in service.index())
            raise Refusal(404, f"there is nothing here; POST to {models}, or GET /v2/models/NAME or /metrics")
        model = service.model(name, version)
        if action == "stats":
            return _json(service.metrics.statistics(name))
        return _json(model.config() if action == "config" else model.metadata())

    async def _body(self, request: web.BaseRequest, model: Model) -> bytes:
        """What is refused by its headers is not read."""
        headers, nbytes = request.headers, request.content_length or 0
        self._transfers.require_small(nbytes)
        self._service.require_room(model, nbytes)
        if headers.get("Expect", "").lower() == "100-continue" and request.version >= (1, 1):
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = await self._transfers.read(request)
        return bodies.unpacked(body, headers.get("Content-Encoding", ""), self._service.settings.max_body)

    async def _infer(self, request: web.BaseRequest, model: Model) -> tuple[bytes, dict[str, str]]:
        body = await self._body(request, model)
        asked, nbytes = bodies.inference(model, body, request.headers.get(_HEADER_LENGTH)), len(body)
        del body
        results = await self._service.run(
            model, asked.rows, nbytes, tensors.sources_of(model, list(asked.wanted))
        )
        head, raws = bodies.inference_reply(model, asked, results)
        if not raws:
            return head, _JSON
        return b"".join([head, *raws]), {
            "Content-Type": "application/octet-stream",
            _HEADER_LENGTH: str(len(head)),
        }

    async def _item(self, request: web.BaseRequest, model: Model) -> tuple[bytes, dict[str, str]]:
        wanted = list(model.outputs)
        if request.query_string:
            for key in request.query.keys() - {"outputs"}:
                raise bad(f"the URL has {shown(key)}, and takes only 'outputs'; inputs go in the body")
            wanted = list(dict.fromkeys(",".join(request.query.getall("outputs", wanted)).split(",")))
            model.require_outputs(wanted, model.outputs)
        body = await self._body(request, model)
        rows = bodies.item(model, body, request.content_type, request.charset)
        return bodies.line(model, wanted, await self._service.run(model, rows, len(body), wanted)), _JSON


def _json(value: Any, status: int = 200, **headers: str) -> web.Response:
    return web.Response(body=json.dumps(value).encode() + b"\n", status=status, headers=_JSON | headers)


def _error(refusal: Refusal, **headers: str) -> web.Response:
    return _json(
        {"error": refusal.message}, refusal.status, **_ERROR_HEADERS.get(refusal.status, {}), **headers
    )

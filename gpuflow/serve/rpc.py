"""A worker's gRPC service."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from time import monotonic
from typing import Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from gpuflow.data.record import Rows
from gpuflow.serve import tensors
from gpuflow.serve.messages import CLASSES
from gpuflow.serve.model import BYTES, VERSION, Model
from gpuflow.serve.service import ABOUT, Service, as_refusal
from gpuflow.serve.settings import Refusal, bad, shown
from gpuflow.serve.tensors import Given

_SERVICE = "/inference.GRPCInferenceService/"
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    500: grpc.StatusCode.INTERNAL,
    503: grpc.StatusCode.UNAVAILABLE,
}
_SERVING, _NOT_SERVING = 1, 2
#: The number of a request's field for raw tensors. Parsed, any other may take so many times its bytes.
_RAW, _GROWTH = 7, 24
_MOST_FIELDS, _MOST_NAME_BYTES = 4096, 4096
#: So many requests of one stream run at a time.
_STREAM_DEPTH = 64


class RpcServer(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, service: Service) -> None:
        self._service = service

        def statistics(it: Any) -> Any:
            return service.metrics.statistics(service.model(it.name, it.version).name if it.name else None)

        self._open = {
            _SERVICE + "ServerLive": _answering("Flag", lambda _: {"is_set": True}),
            _SERVICE + "ServerReady": _answering("Flag", lambda _: {"is_set": service.is_ready}),
            _SERVICE + "ModelReady": _answering(
                "Flag", lambda it: {"is_set": service.has_ready(it.name, it.version)}
            ),
            "/grpc.health.v1.Health/Check": _answering(
                "Health", lambda _: {"status": _SERVING if service.is_ready else _NOT_SERVING}
            ),
        }
        self._guarded = {
            "ServerMetadata": _answering("About", lambda _: ABOUT),
            "ModelMetadata": _answering("Metadata", lambda it: service.model(it.name, it.version).metadata()),
            "ModelConfig": _answering(
                "Configured", lambda it: {"config": service.model(it.name, it.version).config()}
            ),
            "ModelStatistics": _answering("Statistics", statistics),
            "RepositoryIndex": _answering("Index", lambda _: {"models": service.index()}, "Empty"),
            "ModelInfer": _unary(lambda data: self._infer(data, CLASSES["Reply"]())),
            "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(self._stream),
        }

    async def start(self, address: str) -> None:
        options = {
            "grpc.max_receive_message_length": min(self._service.settings.max_body, (1 << 31) - 1),
            "grpc.max_send_message_length": -1,
            "grpc.so_reuseport": 1,
            "grpc.keepalive_time_ms": 60_000,
        }
        self._server = grpc.aio.server(handlers=[self], options=list(options.items()))
        self._server.add_insecure_port(address)
        await self._server.start()

    async def stop(self, seconds: float) -> None:
        await self._server.stop(seconds)

    def service(self, details: Any) -> Any:
        """A call without the token is refused before its message is read."""
        if handler := self._open.get(details.method):
            return handler
        try:
            self._service.authorise(dict(details.invocation_metadata).get("authorization", ""))
        except Refusal as error:
            self._service.count("", error.status, monotonic())
            refusal = error

            async def refuse(requests: Any, context: Any) -> None:
                await context.abort(_CODES[refusal.status], refusal.message)

            return grpc.stream_unary_rpc_method_handler(refuse)
        return self._guarded.get(details.method.removeprefix(_SERVICE))

    async def _infer(self, data: bytes, reply: Any) -> Any:
        """Fills ``reply`` in. It has the request's id even when that is refused."""
        service, since, name, status = self._service, monotonic(), "", 499
        try:
            request = parsed_request(data, service.settings.room)
            reply.id = request.id
            model = service.model(name := request.model_name, request.model_version)
            service.require_room(model, len(data))
            rows, wanted = inference(model, request)
            results = await service.run(model, rows, len(data), tensors.sources_of(model, wanted))
            reply.model_name, reply.model_version = name, VERSION
            for made in (tensors.made(model, it, results, rows.count) for it in wanted):
                reply.outputs.add(name=made.name, datatype=made.datatype, shape=made.shape)
                reply.raw.append(made.raw())
            status = 200
            return reply
        except Exception as error:
            status = (refusal := as_refusal(error)).status
            raise refusal from None
        finally:
            service.count(name, status, since)

    async def _stream(self, requests: AsyncIterator[bytes], context: Any) -> None:
        """Replies come in the order of their requests."""
        running: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(_STREAM_DEPTH)

        async def write() -> None:
            while task := await running.get():
                await context.write(await task)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(write())
            async for data in requests:
                await running.put(tasks.create_task(self._streamed(data)))
            await running.put(None)

    async def _streamed(self, data: bytes) -> bytes:
        streamed = CLASSES["Streamed"]()
        try:
            await self._infer(data, streamed.reply)
        except Refusal as refusal:
            asked = streamed.reply.id  # Triton's Python client shows only the error's text
            named = f"request {shown(asked)}: " if asked else ""
            streamed = CLASSES["Streamed"](error=named + _text_of(refusal), reply={"id": asked})
        return bytes(streamed.SerializeToString())


def _text_of(refusal: Refusal) -> str:
    return refusal.message[:1000].encode(errors="backslashreplace").decode()


def _unary(answer: Callable[[bytes], Awaitable[Any]]) -> Any:
    async def handle(data: bytes, context: Any) -> Any:
        try:
            return (await answer(data)).SerializeToString()
        except Refusal as refusal:
            await context.abort(_CODES[refusal.status], _text_of(refusal))

    return grpc.unary_unary_rpc_method_handler(handle)


def _answering(kind: str, fields: Callable[[Any], Any], asked: str = "Named") -> Any:
    async def answer(data: bytes) -> Any:
        if len(data) > _MOST_NAME_BYTES:
            raise Refusal(413, f"this call takes a message of up to {_MOST_NAME_BYTES} bytes")
        return CLASSES[kind](**fields(_parsed(asked, data)))

    return _unary(answer)


def _parsed(kind: str, data: bytes) -> Any:
    try:
        return CLASSES[kind].FromString(data)
    except DecodeError:
        raise bad("the message is not what this call takes") from None


def parsed_request(data: bytes, room: int) -> Any:
    if len(data) * _GROWTH > room < _bytes_to_parse(data) * _GROWTH:
        raise Refusal(413, "the request has too many values; send its tensors as raw_input_contents")
    return _parsed("Request", data)


def _bytes_to_parse(data: bytes) -> int:
    """All but those of the raw tensors. Every field of a request is a number, a length, and its bytes."""
    left, place = len(data), 0
    for _ in range(_MOST_FIELDS):
        if place >= len(data) or (tag := data[place]) & 0x87 != 2:
            break
        length = 0
        for shift, byte in enumerate(data[place + 1 : place + 6]):
            length, place = length | (byte & 0x7F) << 7 * shift, place + 1
            if byte < 0x80:
                break
        place += 1 + length
        left -= length * (tag >> 3 == _RAW and place <= len(data))
    return left


def inference(model: Model, request: Any) -> tuple[Rows, list[str]]:
    """With the outputs that are wanted."""
    if len(request.inputs) > len(model.inputs) + 1 or len(request.outputs) > _MOST_FIELDS:
        raise bad(f"the request has more tensors than '{model.name}'")
    for owner in (request, *request.inputs, *request.outputs):
        tensors.refuse_unknown({it.key: it.value.ListFields() for it in owner.parameters})
    if request.raw and len(request.raw) != len(request.inputs):
        raise bad("raw_input_contents must have one entry for each input, or none")
    given = (
        Given(it.name, it.datatype, it.shape[:64], request.raw[at] if request.raw else _contents(it))
        for at, it in enumerate(request.inputs)
    )
    wanted = list(dict.fromkeys(it.name for it in request.outputs))
    return tensors.rows_from(model, given), wanted or list(model.output_forms)


def _contents(tensor: Any) -> Any:
    if len(fields := tensor.contents.ListFields()) > 1:
        raise bad("a tensor's contents must be of one type")
    for field, values in fields:
        if (field.name == "bytes") != (tensor.datatype == BYTES):
            raise bad("a tensor's contents must be of its datatype")
        return list(values) if field.name == "bytes" else np.fromiter(values, field.name, len(values))
    return []

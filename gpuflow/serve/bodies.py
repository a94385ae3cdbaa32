"""What HTTP requests and replies hold: the protocol's JSON with its binary tensors, and a plain item."""

from __future__ import annotations

import codecs
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.lib.format import MAGIC_PREFIX

from gpuflow.data.record import Rows
from gpuflow.data.sinks.numbers import as_text, as_texts
from gpuflow.data.tables.cells import json_array, npy_array, takes_files
from gpuflow.engines.tokenizers import Text
from gpuflow.ports import Port, Tokenizing, describe_port
from gpuflow.serve import tensors
from gpuflow.serve.model import VERSION, Model, is_for_files
from gpuflow.serve.settings import Refusal, bad, shown
from gpuflow.serve.tensors import Given, Made, Results

#: The bytes that Python takes for what each of these characters begins.
_COSTS = {b",": 32, b"[": 96, b"{": 256, b":": 128}
_CHARSETS = ("utf-8", "ascii", "iso-8859-1", "latin-1", "windows-1252", "utf-16", "utf-16le", "utf-16be")
_FORM = "application/x-www-form-urlencoded"
_MOST_ID = 1024
_TEXTS = re.compile(rb'\s*\[[\s\[]*".*"[\s\]]{0,16}\]\s{0,16}', re.DOTALL)
_TYPED = re.compile(rb"[\s -~]*")


def unpacked(body: bytes, encoding: str, most: int) -> bytes:
    if (encoding := encoding.strip().lower()) in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise Refusal(415, f"the Content-Encoding is {shown(encoding)}; expected gzip or deflate")
    try:
        body = (unpacker := zlib.decompressobj(zlib.MAX_WBITS | 32)).decompress(body, most + 1)
    except zlib.error as error:
        raise bad(f"the body is not {encoding}: {error}") from None
    if len(body) > most:
        raise Refusal(413, f"unpacked, the body is over the limit of {most:,} bytes")
    if not unpacker.eof or unpacker.unused_data:
        raise bad(f"the body is not one whole {encoding} stream")
    return body


def _object(text: bytes, room: int) -> dict[str, Any]:
    """Python's own parser, since clients write NaN and Infinity."""
    if len(text) * max(_COSTS.values()) > room < sum(text.count(it) * cost for it, cost in _COSTS.items()):
        raise Refusal(413, "the JSON has too many values; send binary tensors, or fewer samples")
    try:
        found = json.loads(text)
    except ValueError as error:
        raise bad(f"the body is not JSON: {error}") from None
    except RecursionError:
        raise bad("the JSON is nested too deeply") from None
    if type(found) is not dict:
        raise bad(f"the JSON is {shown(found)}; expected an object")
    return found


def _objects(owner: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = owner.get(key)
    if found is not None and (type(found) is not list or not all(type(it) is dict for it in found)):
        raise bad(f"'{key}' must be a list of objects")
    return found or []


def _parameters(owner: dict[str, Any]) -> dict[str, Any]:
    if type(found := owner.get("parameters") or {}) is not dict:
        raise bad("'parameters' must be an object")
    tensors.refuse_unknown(found)
    return found


class Inference(NamedTuple):
    rows: Rows
    #: For each output, whether it is to be binary.
    wanted: dict[str, bool]
    id: str | None


def inference(model: Model, body: bytes, header_length: str | None) -> Inference:
    """``header_length`` is that of the JSON, where binary tensors follow it."""
    end = len(body)
    if header_length is not None:
        if not (header_length[:20].isdecimal() and (end := int(header_length[:20])) <= len(body)):
            raise bad("Inference-Header-Content-Length must be a number of bytes within the body")
        if not end:
            raise bad(f"the request has no JSON; to send a file by itself, POST it to /{model.name}")
    request, given, view = _object(body[:end], model.room), [], memoryview(body)
    for tensor in _objects(request, "inputs"):
        data, size = tensor.get("data"), _parameters(tensor).get("binary_data_size")
        if size is not None:
            if type(size) is not int or not 0 <= size <= len(body) - end or data is not None:
                raise bad("a tensor has either 'data', or a 'binary_data_size' within the rest of the body")
            data, end = view[end : end + size], end + size
        given.append(Given(tensor.get("name"), tensor.get("datatype"), tensor.get("shape"), data))
    if end < len(body):
        raise bad(f"the body has {len(body) - end:,} bytes after its last tensor")
    if (number := request.get("id")) is not None and not (type(number) is str and len(number) <= _MOST_ID):
        raise bad(f"'id' must be a string of up to {_MOST_ID} characters")
    is_binary, outputs = _parameters(request).get("binary_data_output"), _objects(request, "outputs")
    model.require_outputs((it.get("name") for it in outputs), model.output_forms)
    wanted = {it["name"]: bool(_parameters(it).get("binary_data", is_binary)) for it in outputs}
    return Inference(
        tensors.rows_from(model, given), wanted or dict.fromkeys(model.output_forms, bool(is_binary)), number
    )


def inference_reply(model: Model, request: Inference, results: Results) -> tuple[bytes, list[bytes]]:
    """The JSON, and the binary tensors that follow it."""
    outputs, raws = [], []
    for name, is_binary in request.wanted.items():
        made = tensors.made(model, name, results, request.rows.count)
        outputs.append(output := {"name": name, "datatype": made.datatype, "shape": made.shape})
        if is_binary:
            raws.append(made.raw())
            output["parameters"] = {"binary_data_size": len(raws[-1])}  # type: ignore[assignment]
        else:
            output["data"] = orjson.Fragment(_listed(made))  # type: ignore[assignment]
    number = {} if request.id is None else {"id": orjson.Fragment(json.dumps(request.id))}
    return orjson.dumps(
        {"model_name": model.name, "model_version": VERSION, **number, "outputs": outputs}
    ), raws


def _listed(made: Made) -> bytes | str:
    """NaN and Infinity are written as Triton does. As null, a client would take both for NaN."""
    if isinstance(made.data, list):
        return orjson.dumps(made.data)
    values = made.data.ravel()
    if made.datatype in ("FP16", "BF16"):
        values = values.astype(np.float32)
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return json.dumps(values.tolist())
    return orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)


def item(model: Model, body: bytes, content_type: str, charset: str | None) -> Rows:
    """A file's bytes, a text, or a JSON object of inputs."""
    if content_type.startswith("multipart/"):
        raise Refusal(415, "a form is not taken; send the file itself, as with curl --data-binary @FILE")
    if content_type == "application/json":
        return _from_object(model, _object(body, model.room))
    needed = [it for it in model.inputs if it not in model.optional] or list(model.inputs)[:1]
    port = model.inputs[needed[0]] if len(needed) == 1 else None
    if port and port.tokenizer and content_type.startswith("text/"):
        return _alone(port, _text(port, body, charset))
    # curl names a form's type for whatever it sends.
    if body[:64].removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        if not (port and port.tokenizer) or any(orjson.dumps(it) in body for it in model.inputs):
            return _from_object(model, _object(body, model.room))
    elif port and port.tokenizer and _TEXTS.fullmatch(body):
        raise bad(
            "this is a list; for many texts, POST a tensor to /v2/models/NAME/infer, or else send text/plain"
        )
    elif (
        content_type == _FORM
        and port
        and is_for_files(port)
        and body
        and not (b"\0" in body or b"\n" in body)
    ):
        raise bad("the body is no whole file; curl's -d leaves bytes out, and --data-binary @FILE does not")
    elif content_type == _FORM and body.startswith(tuple(f"{it}=".encode() for it in model.inputs)):
        raise Refusal(415, "a form is not taken; send JSON, or the text alone as text/plain")
    if not model.inputs and not body:
        return Rows({}, 1)
    if port and body.startswith(MAGIC_PREFIX):
        return Rows({port.name: npy_array(body, f"input '{port.name}'")[None]}, 1)
    if port and port.tokenizer:
        return _alone(port, _text(port, body, charset))
    if port and takes_files(port) and body and (is_for_files(port) or not _TYPED.fullmatch(body[:256])):
        return _alone(port, body)
    each = "; ".join(f"'{name}' is {describe_port(it)}" for name, it in model.inputs.items())
    raise bad(
        f"{'the body is empty; ' * (not body)}send a JSON object of the inputs: {each or 'there are none'}"
    )


def _alone(port: Port, value: Any) -> Rows:
    return Rows({port.name: [value]}, 1)


def _text(port: Port, body: bytes, charset: str | None) -> str:
    if (charset := (charset or "utf-8").lower()) not in _CHARSETS:
        raise Refusal(415, f"the charset is {shown(charset)}; send UTF-8")
    try:
        text = body.decode(charset).removeprefix("\ufeff")
    except UnicodeError as error:
        raise bad(f"the text for '{port.name}' is not {charset.upper()}: {error}") from None
    tensors.require_short([text], f"input '{port.name}'")
    return text


def _from_object(model: Model, given: dict[str, Any]) -> Rows:
    if type(given.get("inputs")) is list and "inputs" not in model.inputs:
        raise bad(f"this takes an object of inputs by name; POST tensors to /v2/models/{model.name}/infer")
    columns = {name: _column(model.input(name), value) for name, value in given.items()}
    model.require_inputs(columns)
    return Rows(columns, 1)


def _column(port: Port, value: Any) -> Any:
    what = f"input '{port.name}'"
    if port.tokenizer and (text := _text_in(value, port.tokenizer, what)) is not None:
        tensors.require_short([text], what)
        return [text]
    if type(value) is str and takes_files(port) and value:
        return [tensors.file_of(value, what)]
    if port.dtype.kind == "c":
        parts = json_array(value, replace(port, dtype=np.dtype(np.float64)), what)
        is_paired = parts.ndim == len(port.shape) + 1 and parts.shape[-1] == 2
        return tensors.as_complex(parts[None], port, what) if is_paired else parts[None]
    array = json_array(value, port, what)
    if array.shape == (0,) and port.takes_shorter:
        return array.reshape(1, 0, *port.shape[1:])
    return array.reshape(1, 1) if port.shape == (1,) and not array.ndim else array[None]


def _text_in(value: Any, tokenizer: Tokenizing, what: str) -> Text | None:
    """None for ids. Two texts for a model that is not made for pairs are more likely two items."""
    match value:
        case str():
            return value
        case [str(first), str(second)] if tokenizer.pair or tokenizer.has_types:
            return first, second
        case [[str(first), str(second)]]:
            return first, second
        case [] | [int(), *_]:
            return None
    raise bad(
        f"{what} takes one text, or a pair as [[A, B]]; for many, POST a tensor to /v2/models/NAME/infer"
    )


def line(model: Model, wanted: Sequence[str], results: Results) -> bytes:
    """As in JSON lines."""
    ports = (model.outputs[it] for it in wanted)
    pairs = (f"{as_text(it.name)}: {as_texts(tensors.samples_of(results, it, 1), it)[0]}" for it in ports)
    return f"{{{', '.join(pairs)}}}\n".encode(errors="backslashreplace")

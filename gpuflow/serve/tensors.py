"""The protocol's tensors, into a model's rows and back. Nothing in a request is trusted."""

from __future__ import annotations

import base64
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuflow.data.convert import convert, rounded_for_port
from gpuflow.data.record import Rows
from gpuflow.data.tables.cells import json_array, takes_files
from gpuflow.data.text import as_text, spelt
from gpuflow.engines.tokenizers import Text
from gpuflow.engines.truncation import parts_of
from gpuflow.ports import Port, as_picture, check_shape, describe_port
from gpuflow.serve.model import BYTES, DATATYPES, SHAPE_SUFFIX, Model
from gpuflow.serve.settings import Refusal, bad, shown
from gpuflow.tensor import Array, Shape

#: By output: the bytes of all the samples, or where their shapes vary, an array for each.
Results: TypeAlias = Mapping[str, bytes | list[Array]]

_LENGTH = struct.Struct("<I")
_MOST_AXES, _MOST_ELEMENTS = 32, 1 << 40
#: Tokenising takes 100 bytes a character.
_MOST_CHARACTERS = 1 << 20
#: Triton's parameters that change what a request means, with what to say.
_UNKNOWN = {
    "shared_memory_region": "shared memory is not supported; send the data in the request",
    "classification": "'classification' is not supported; POST /NAME gives names",
    "sequence_id": "sequences are not supported",
}


class Given(NamedTuple):
    """A tensor of a request, as the client wrote it."""

    name: Any
    datatype: Any
    shape: Any
    #: Its bytes; an array of gRPC's typed contents; or a list, of JSON's or of bytes.
    data: Any


class Made(NamedTuple):
    name: str
    datatype: str
    shape: Shape
    data: Array | list[str]

    def raw(self) -> bytes:
        if isinstance(self.data, list):
            return b"".join(_LENGTH.pack(len(it)) + it for it in map(str.encode, self.data))
        return self.data.tobytes()


def refuse_unknown(parameters: Mapping[str, Any]) -> None:
    for name in _UNKNOWN if parameters else ():
        if parameters.get(name):
            raise bad(_UNKNOWN[name])


def rows_from(model: Model, tensors: Iterable[Given]) -> Rows:
    columns: dict[str, Any] = {}
    for tensor in tensors:
        port, what = model.input(tensor.name), f"input '{tensor.name}'"
        if port.name in columns:
            raise bad(f"{what} is given twice")
        count, *shape = _shape(model, tensor.shape, what)
        if tensor.datatype == BYTES:
            columns[port.name] = _coded(port, count, shape, tensor.data, what)
        else:
            columns[port.name] = _numbers(model, port, (count, *shape), tensor, what)
    model.require_inputs(columns)
    if len(counts := set(map(len, columns.values()))) > 1:
        each = ", ".join(f"'{name}' has {len(it)}" for name, it in columns.items())
        raise bad(f"the inputs differ in their number of samples: {each}")
    return Rows(columns, counts.pop() if counts else 1)


def _shape(model: Model, shape: Any, what: str) -> list[int]:
    """With the number of samples in front, also without ``batch``."""
    if (
        type(shape) is not list
        or len(shape) > _MOST_AXES
        or not all(type(it) is int and it >= 0 for it in shape)
    ):
        raise bad(f"the shape of {what} must be a list of up to {_MOST_AXES} sizes")
    if max(shape, default=0) > _MOST_ELEMENTS or math.prod(filter(None, shape)) > _MOST_ELEMENTS:
        raise bad(f"the shape of {what} is far too large")
    if not model.batch_sizes:
        return [1, *shape]
    if not shape:
        raise bad(f"{what} needs a leading axis, which counts its samples")
    if shape[0] > model.most_samples:
        raise Refusal(413, f"{what} has {shape[0]:,} samples, and a request may have {model.most_samples:,}")
    return shape


def _numbers(model: Model, port: Port, shape: Shape, tensor: Given, what: str) -> Array:
    if not (isinstance(tensor.datatype, str) and (dtype := DATATYPES.get(tensor.datatype)) is not None):
        raise bad(
            f"the datatype of {what} is {shown(tensor.datatype)}; expected {BYTES}, {', '.join(DATATYPES)}"
        )
    is_paired = port.dtype.kind == "c" and shape[1:][-1:] == (2,) and len(shape) == len(port.shape) + 2
    own = shape[1 : len(shape) - is_paired] if port.shape or shape[1:] != (1,) else ()
    check_shape(as_picture(own, port), dtype, port, f"each sample of {what}" if model.batch_sizes else what)
    data, size = tensor.data, math.prod(shape)
    if isinstance(data, memoryview | bytes):
        if len(data) != size * dtype.itemsize:
            raise bad(f"{what} has {len(data):,} bytes, and its shape needs {size * dtype.itemsize:,}")
        array = np.frombuffer(data, np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(data, dtype)
    elif isinstance(data, np.ndarray):
        array = convert(data, dtype, what)
    elif type(data) is list:
        array = json_array(data, replace(port, dtype=dtype), what)
    else:
        raise bad(f"the data of {what} is {shown(data)}; expected a list")
    if array.size != size or (array.ndim > 1 and array.shape != tuple(tensor.shape)):
        raise bad(f"the data of {what} has the shape {list(array.shape)}, and not its stated {tensor.shape}")
    if is_paired:
        array = as_complex(array.reshape(shape), port, what)
    return array.reshape(shape[0], *own)


def as_complex(pairs: Array, port: Port, what: str) -> Array:
    parts = rounded_for_port(pairs, replace(port, dtype=np.finfo(port.dtype).dtype), what)
    return np.ascontiguousarray(parts).view(port.dtype)[..., 0]


def _coded(port: Port, count: int, shape: list[int], data: Any, what: str) -> list[Any]:
    if not (port.tokenizer or takes_files(port)):
        raise bad(f"{what} takes no {BYTES}; expected {describe_port(port)}")
    if shape not in ([], [1]) and not (port.tokenizer and shape == [2]):
        raise bad(f"a sample of {what} as {BYTES} has the shape [1], or [2] for two texts; not {shape}")
    size = count * math.prod(shape)
    values: list[Any]
    if isinstance(data, memoryview | bytes):
        values = _split(data, size, what)
    else:
        values = data if type(data) is list else []
        if values and all(type(it) is list and len(it) == math.prod(shape) for it in values):
            values = [it for row in values for it in row]
        if len(values) != size or not set(map(type, values)) <= {str, bytes}:
            raise bad(f"the data of {what} must be a list of {size:,} strings, as its shape says")
    if not port.tokenizer:
        return [file_of(it, what) for it in values]
    texts: list[Any] = [as_text(it, port) for it in values]
    require_short(texts, what)
    return list(zip(texts[::2], texts[1::2], strict=True)) if shape == [2] else texts


def _split(data: memoryview | bytes, count: int, what: str) -> list[bytes]:
    values, end = list[bytes](), 0
    while len(values) < count and (start := end + _LENGTH.size) <= len(data):
        end = start + _LENGTH.unpack_from(data, end)[0]
        values.append(bytes(data[start:end]))
    if len(values) < count or end != len(data):
        raise bad(f"{what} must be {count:,} elements, each a length of 4 bytes and then so many bytes")
    return values


def file_of(value: str | bytes, what: str) -> bytes:
    if isinstance(value, bytes):
        return value
    digits = value.partition(";base64,")[2] if value.startswith("data:") else value
    try:
        return base64.b64decode(digits.replace("\n", ""), validate=True)
    except ValueError:
        raise bad(
            f"in JSON, {what} takes a file's content in base64; a path or a URL is never opened"
        ) from None


def require_short(texts: Sequence[Text], what: str) -> None:
    if max((len(part) for text in texts for part in parts_of(text)), default=0) > _MOST_CHARACTERS:
        raise Refusal(413, f"a text for {what} is over the limit of {_MOST_CHARACTERS:,} characters")


def sources_of(model: Model, wanted: Sequence[Any]) -> list[str]:
    """The pipeline's outputs that these of the model are made from."""
    model.require_outputs(wanted, model.output_forms)
    return list(dict.fromkeys(it if it in model.outputs else it.removesuffix(SHAPE_SUFFIX) for it in wanted))


def samples_of(results: Results, port: Port, count: int) -> Array | list[Array]:
    found = results[port.name]
    return found if isinstance(found, list) else np.frombuffer(found, port.dtype).reshape(count, *port.shape)


def made(model: Model, name: str, results: Results, count: int) -> Made:
    """Samples that vary are padded with zeros, to the largest of their request."""
    _, datatype, dims = model.output_forms[name]
    port = model.outputs.get(name) or model.outputs[name.removesuffix(SHAPE_SUFFIX)]
    samples, lead = samples_of(results, port, count), (count,) * bool(model.batch_sizes)
    if port.tokenizer:
        return Made(name, BYTES, (*lead, 1), [spelt(it, port) for it in samples])
    pair = (2,) * (port.dtype.kind == "c")
    if port.name != name:
        shapes = np.array([it.shape + pair for it in samples], np.int64).reshape(count, *dims)
        return Made(name, datatype, shapes.shape, shapes)
    array = _padded(samples, port) if isinstance(samples, list) else samples
    data = array.view(DATATYPES[datatype]) if pair else array.astype(DATATYPES[datatype], copy=False)
    return Made(name, datatype, (*lead, *array.shape[1:], *pair), data)


def _padded(samples: list[Array], port: Port) -> Array:
    shape = np.max([it.shape for it in samples], 0).astype(int) if samples else port.shape
    array = np.zeros((len(samples), *shape), port.dtype)
    for row, sample in enumerate(samples):
        array[row][tuple(map(slice, sample.shape))] = sample
    return array

"""Arrays as JSON: lists, names and numbers."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence

import numpy as np
import orjson

from gpuflow.data.notices import notice_for_port
from gpuflow.data.text import spelt
from gpuflow.ports import Port
from gpuflow.tensor import Array

as_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
#: Longer arrays are not for reading, and spaces after their commas would double the time.
_MOST_SPACED = 64


def as_texts(arrays: Sequence[Array] | Array, port: Port) -> list[str]:
    """The JSON of each, with the fewest digits that give a float back.

    Arrays of one shape are converted together, which is many times quicker.
    """
    if port.tokenizer:
        return [as_text(spelt(it, port)) for it in arrays]
    if not isinstance(arrays, np.ndarray) and len({array.shape for array in arrays}) > 1:
        return [as_texts([array], port)[0] for array in arrays]
    values = np.asarray(arrays)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if port.names:
        return _named(values, port)
    if not values.size:
        return list(map(repr, values.tolist()))
    if values.dtype == np.float16:
        values = _halves()[values.view(np.uint16)]
    elif values.dtype.kind not in "iub" and values.itemsize < 4:
        values = values.astype(np.float32)
    # Python's own takes longer over a vector than a small model does.
    dump = functools.partial(orjson.dumps, option=orjson.OPT_SERIALIZE_NUMPY)
    if (values := np.ascontiguousarray(values))[0].size > _MOST_SPACED:
        return [dump(row).decode() for row in values]
    text = dump(values).decode()[1:-1]
    end, start = "]" * (values.ndim - 1), "[" * (values.ndim - 1)
    return text.replace(f"{end},{start}", f"{end}\n{start}").replace(",", ", ").split("\n")


def _named(values: Array, port: Port) -> list[str]:
    """Each name is quoted once, however often it occurs."""
    names, places = names_of(values, port)
    quoted = np.array(list(map(as_text, names)), object)
    form = repr(np.zeros(values.shape[1:], int).tolist()).replace("0", "%s")
    return [form % tuple(row) for row in quoted[places].reshape(len(values), values[:1].size).tolist()]


def names_of(values: Array, port: Port) -> tuple[list[str | int], Array]:
    """Those that occur, and which of them each value has."""
    numbers, places = np.unique(values.ravel(), return_inverse=True)
    return [_name_of(number, port) for number in numbers.tolist()], places


def _name_of(number: int, port: Port) -> str | int:
    if 0 <= number < len(port.names) and (name := port.names[number]) is not None:
        return name
    notice_for_port(
        port, "names", f"'{port.name}' has the value {number}, which has no name, and stays a number"
    )
    return number


@functools.cache
def _halves() -> Array:
    """By its bits, the shortest number that stands for each."""
    return np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(str).astype(np.float64)

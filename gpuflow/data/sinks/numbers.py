"""Arrays as JSON: lists, names and numbers."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
from pydantic_core import to_json

from gpuflow.data.notices import notice_for_port
from gpuflow.ports import Port
from gpuflow.tensor import Array

as_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False, check_circular=False).encode
_POWERS_OF_TEN = np.array([float(10**it) for it in range(23)])


def as_texts(arrays: Sequence[Array] | Array, port: Port) -> list[str]:
    """The JSON of each. Arrays of one shape are converted together, which is many times quicker."""
    if not isinstance(arrays, np.ndarray) and len({array.shape for array in arrays}) > 1:
        return [as_texts([array], port)[0] for array in arrays]
    values = np.asarray(arrays)
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], axis=-1)
    if port.names:
        return _named(values, port)
    if values.dtype.kind not in "iub":
        values = _shortest(values if values.dtype.kind == "f" else values.astype(np.float32))
    # It writes a float ten times as quickly as Python does.
    return [to_json(it, inf_nan_mode="null").decode().replace(",", ", ") for it in values.tolist()]


def _named(values: Array, port: Port) -> list[str]:
    """Each name is quoted once, however often it occurs."""
    numbers, places = np.unique(values.ravel(), return_inverse=True)
    quoted = np.array([as_text(_name_of(number, port)) for number in numbers.tolist()], object)
    form = repr(np.zeros(values.shape[1:], int).tolist()).replace("0", "%s")
    return [form % tuple(row) for row in quoted[places].reshape(len(values), values[:1].size).tolist()]


def _name_of(number: int, port: Port) -> str | int:
    if 0 <= number < len(port.names) and (name := port.names[number]) is not None:
        return name
    notice_for_port(
        port, "names", f"'{port.name}' has the value {number}, which has no name, and stays a number"
    )
    return number


def _shortest(values: Array) -> Array:
    """As float64, each with the fewest digits that give it back in its own precision."""
    wide = values.astype(np.float64)
    if values.dtype == wide.dtype:
        return wide
    with np.errstate(all="ignore"):
        places = (form := np.finfo(values.dtype)).precision - 1 - np.floor(np.log10(np.abs(wide)))
        # Powers of ten are exact only so far, and tiny values have fewer digits. Text is slow, but right.
        rest = np.isfinite(places) & ((places < 0) | (places > 19) | (np.abs(wide) < form.tiny))
        result, least = wide, _POWERS_OF_TEN.take(places.astype(np.intp), mode="clip")
        for more in (3, 2, 1, 0):
            rounded = np.rint(wide * (scale := least * 10**more)) / scale
            result = np.where(rounded.astype(values.dtype) == values, rounded, result)
    result[rest] = values[rest].astype(str).astype(np.float64)
    return result

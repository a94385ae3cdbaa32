"""Bare elements in C order. The port supplies the dtype, and the file's length the number of items."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO

from gpuflow.data.formats.base import Contents, Format, Stored
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import DTYPES, describe

_PAIRS = DTYPES["complex64"]


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    size = path.stat().st_size
    item_bytes = math.prod(port.shape) * port.dtype.itemsize
    row_bytes = math.prod(port.shape[1:]) * port.dtype.itemsize
    if port.window:
        require_one_cut(port)
        if not row_bytes or size % row_bytes:
            raise InputError(
                f"it has {size} bytes; expected a whole number of {describe(port.shape[1:], port.dtype)} of "
                f"{row_bytes} bytes each; it is truncated, or of another shape or dtype"
            )
        return Stored(path, (size // row_bytes, *port.shape[1:]), port.dtype)
    if size == item_bytes:
        return Stored(path, port.shape, port.dtype)
    if port.counted and size < item_bytes and size % row_bytes == 0:
        return Stored(path, (size // row_bytes, *port.shape[1:]), port.dtype)
    if size and item_bytes and size % item_bytes == 0:
        return Stored(path, (size // item_bytes, *port.shape), port.dtype)
    raise InputError(
        f"it has {size} bytes; expected a whole number of {describe(port.shape, port.dtype)} items of "
        f"{item_bytes} bytes each; it is truncated, or of another shape or dtype"
    )


def require_one_cut(port: Port) -> None:
    if port.window and len(port.window.steps) > 1:
        raise InputError(
            f"the window of '{port.name}' cuts {len(port.window.steps)} axes, and raw values record "
            "no shape; save them as .npy"
        )


def _write(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    (contents,) = arrays.values()
    file.writelines(contents.chunks)


def _inspect_pairs(path: Path, key: str | None, port: Port) -> Stored:
    if port.dtype.kind != "c":
        raise InputError(
            f"it holds complex64 values, and '{port.name}' is {port.dtype.name}; make that complex"
        )
    return _inspect(path, key, replace(port, dtype=_PAIRS))


FORMAT = Format(_inspect, _write, header=lambda shape, dtype: b"")
#: What software radios record.
COMPLEX = replace(
    FORMAT,
    inspect=_inspect_pairs,
    objection=lambda port, suffix: (
        None
        if port.dtype == _PAIRS
        else f"it is {port.dtype.name}, and {suffix} takes complex64; use .npy or .raw"
    ),
)

"""Bare elements in C order. The port supplies the dtype, and the file's length the number of items."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from gpuflow.data.formats.base import Contents, Format, Stored
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import describe


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    size = path.stat().st_size
    item_bytes = math.prod(port.shape) * port.dtype.itemsize
    row_bytes = math.prod(port.shape[1:]) * port.dtype.itemsize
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


def _write(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    (contents,) = arrays.values()
    file.writelines(contents.chunks)


FORMAT = Format(_inspect, _write, header=lambda shape, dtype: b"")

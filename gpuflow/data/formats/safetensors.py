"""Safetensors: a JSON index, then the elements. Its library neither streams nor gives NumPy float8."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from gpuflow.data.formats.base import Contents, Format, Stored, choose_key, is_shape
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import DTYPES, align

_CODES = {
    "bool": "BOOL", "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64", "uint8": "U8",
    "uint16": "U16", "uint32": "U32", "uint64": "U64", "float16": "F16", "float32": "F32", "float64": "F64",
    "complex64": "C64", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
}  # fmt: skip
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}
_METADATA = "__metadata__"
_MAX_INDEX_BYTES = 100_000_000
_DAMAGED = "it is not a .safetensors file, or its header is damaged or truncated; copy or save it again"


def _index(path: Path) -> tuple[dict[str, Any], int]:
    """Each array's entry, and where the elements begin."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > _MAX_INDEX_BYTES:
            raise InputError(_DAMAGED)
        text = file.read(size)
    try:
        return {name: entry for name, entry in json.loads(text).items() if name != _METADATA}, 8 + size
    except (AttributeError, RecursionError, ValueError):
        raise InputError(_DAMAGED) from None


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    index, start = _index(path)
    entry = index[choose_key(index, key, port, path)]
    try:
        code, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        if code not in _DTYPES:
            raise InputError(f"it holds {code} values; expected one of {', '.join(_DTYPES)}")
    except (LookupError, TypeError, ValueError):
        raise InputError(_DAMAGED) from None
    if not (is_shape(shape) and is_shape([begin]) and is_shape([end])):
        raise InputError(_DAMAGED)
    stored = Stored(path, tuple(shape), _DTYPES[code], start + begin)
    if stored.nbytes != end - begin:
        raise InputError(_DAMAGED)
    stored.check_length(path.stat().st_size - stored.start)
    return stored


def _write(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    # The format allows no gaps, so the widest type goes first to keep each array aligned.
    ordered = sorted(arrays.items(), key=lambda pair: -pair[1].dtype.itemsize)
    index: dict[str, Any] = {}
    offset = 0
    for key, contents in ordered:
        span = [offset, offset + contents.nbytes]
        index[key] = {"dtype": _CODES[contents.dtype.name], "shape": contents.shape, "data_offsets": span}
        offset += contents.nbytes
    text = json.dumps(index).encode()
    size = align(len(text), 8)
    file.write(size.to_bytes(8, "little") + text.ljust(size))
    for _, contents in ordered:
        file.writelines(contents.chunks)


def _objection(port: Port, suffix: str) -> str | None:
    if port.name == _METADATA:
        return f"the format reserves the key {_METADATA}; give another with F.safetensors:KEY"
    return None if port.dtype.name in _CODES else f"the format has no {port.dtype.name}; use .npy or .npz"


FORMAT = Format(_inspect, _write, objection=_objection, keys=lambda path: _index(path)[0])

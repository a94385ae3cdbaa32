"""NumPy's .npy, versions 1 to 3. NumPy's reader is of no use here: it cannot stream, or name float8."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from gpuflow.casting import is_extension
from gpuflow.data.formats.base import Contents, Format, Stored, is_shape
from gpuflow.data.notices import notice_once
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import DTYPES, DType, Shape, align

_MAX_HEADER_BYTES = 10_000
_MAX_DIGITS = 20
#: A header is a Python literal, which is JSON but for these. Python's parser is slower, and not thread-safe.
_TO_JSON = {"'": '"', "(": "[", ")": "]", "True": "true", "False": "false"}
#: Those, and what is left out: a last comma, and Python 2's 3L and u'text'.
_NOT_JSON = re.compile(r"['()]|True|False|,(?=\s*[)\]}])|(?<=\d)L\b|\bu(?=')")


def read_header(stream: IO[bytes], path: Path, length: int) -> Stored:
    """The array in a stream of ``length`` bytes."""
    lead = stream.read(8)
    if len(lead) < 8 and MAGIC_PREFIX.startswith(lead[:6]):
        raise EOFError("it ends inside its header" if lead else "it is empty")
    if lead[:6] != MAGIC_PREFIX:
        raise InputError("it is not a .npy file, despite its name; save it with numpy.save")
    if lead[6] not in (1, 2, 3):
        raise InputError(f"it is a .npy file of version {lead[6]}; expected 1 to 3")
    size = int.from_bytes(stream.read(2 if lead[6] == 1 else 4), "little")
    if size > _MAX_HEADER_BYTES:
        raise InputError(f"its header of {size} bytes is too long for an array of numbers")
    text = stream.read(size)
    if len(text) < size or not size:
        raise EOFError("it ends inside its header")
    shape, dtype, fortran_order = _parse(text.decode("utf-8" if lead[6] == 3 else "latin-1", "replace"))
    if dtype.hasobject:
        raise InputError("it holds pickled Python objects, which are never loaded; save an array of numbers")
    stored = Stored(path, shape, dtype, stream.tell(), fortran_order and len(shape) > 1)
    stored.check_length(length - stored.start)
    if spare := length - stored.start - stored.nbytes:
        notice_once(
            f"{path} goes on for {spare:,} bytes after its first array, and they are not read; "
            "to give several items, save numpy.stack of them"
        )
    return stored


def _parse(text: str) -> tuple[Shape, DType, bool]:
    if re.search(r"descr['\"]\s*:\s*\[", text):
        raise InputError("it holds records with named fields; expected numbers, so save one field of it")
    try:
        fields = json.loads(_NOT_JSON.sub(lambda found: _TO_JSON.get(found[0], ""), text))
        descr = fields["descr"]
        # This is how numpy.save spells float8_e5m2, though numpy.load refuses it.
        dtype = DTYPES["float8_e5m2"] if descr in ("<f1", "|f1") else np.lib.format.descr_to_dtype(descr)
        if is_shape(fields["shape"]):
            return tuple(fields["shape"]), dtype, bool(fields["fortran_order"])
    except (LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        pass
    raise InputError("its .npy header is damaged; copy or save it again")


def header(shape: Shape, dtype: DType) -> bytes:
    descr = f"|V{dtype.itemsize}" if is_extension(dtype) else dtype.str
    text = repr({"descr": descr, "fortran_order": False, "shape": tuple(map(int, shape))})
    room = _MAX_DIGITS - len(str(shape[0])) if shape else 0
    lead = len(MAGIC_PREFIX) + 4
    size = align(lead + len(text) + room + 1, 64) - lead
    return MAGIC_PREFIX + b"\x01\x00" + size.to_bytes(2, "little") + text.ljust(size - 1).encode() + b"\n"


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    with path.open("rb") as stream:
        return read_header(stream, path, path.stat().st_size)


def write(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    (contents,) = arrays.values()
    file.write(header(contents.shape, contents.dtype))
    file.writelines(contents.chunks)


FORMAT = Format(_inspect, write, header)

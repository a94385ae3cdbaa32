"""A table's cells as the values of an input. A whole block is converted at once, or not at all."""

from __future__ import annotations

import io
import itertools
import json
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from gpuflow.data.convert import conform, convert_for_port, rounded_for_port
from gpuflow.data.formats import npy
from gpuflow.data.ragged import Ragged
from gpuflow.data.tables.protocol import MOST_FILE_BYTES, Cells, values_of
from gpuflow.data.values import Encoded
from gpuflow.errors import InputError
from gpuflow.ports import Port, can_hold_sound, check_shape, describe_port, is_fitted, is_image_shape
from gpuflow.tensor import Array

_BINARY = re.compile(r"(dictionary<values=)?\w*binary.*")
_WORDS = {"true": "1", "false": "0"}


def takes_files(port: Port) -> bool:
    return (is_image_shape(port.shape) or can_hold_sound(port)) and not port.tokenizer


def converted(
    columns: Sequence[Cells], port: Port, has_commas: bool, what: str, name_of: Callable[[int], str]
) -> Array | Ragged | list[Any]:
    """A list holds texts or files. An error's message is right if the block has one row.

    ``has_commas`` tells of decimal ones. ``what`` is what messages call the cell,
    and ``name_of`` names the file in the row at a position.
    """
    try:
        if port.tokenizer:
            return _texts([values_of(it) for it in columns], port, has_commas, what)
        if any(map(_holds_bytes, columns)):
            return _files(columns, port, what, name_of)
        if len(columns) == 1:
            return _numbers(columns[0], port, has_commas, what)
        stacked = np.stack([_array(it, port, has_commas, what, is_list=False) for it in columns], 1)
        return _checked(stacked, port, what, is_spelt=isinstance(columns[0], list))
    except UnicodeError:
        raise InputError(f"{what} is not UTF-8") from None
    except (ValueError, TypeError, OverflowError, RecursionError):
        shown = repr(
            values_of(columns[0][:1])[0] if len(columns) == 1 else [values_of(it[:1])[0] for it in columns]
        )
        raise InputError(
            f"{what} is {shown[:80]}{'...' * (len(shown) > 80)}; expected {describe_port(port)}"
        ) from None


def _holds_bytes(cells: Cells) -> bool:
    return isinstance(cells[0], Encoded | dict) if isinstance(cells, list) else "binary" in str(cells.type)


def _holds_lists(cells: Cells) -> bool:
    return (
        any(type(it) is list for it in cells[:1])
        if isinstance(cells, list)
        else hasattr(cells, "value_lengths")
    )


def _texts(columns: list[list[Any]], port: Port, has_commas: bool, what: str) -> Array | Ragged | list[Any]:
    if len(columns) == 2:
        return list(zip(*(_only_texts(it, what) for it in columns), strict=True))
    (cells,) = columns
    if not isinstance(cells[0], list):
        return _only_texts(cells, what)
    if not (cells[0] and isinstance(cells[0][0], str)):
        return _numbers(cells, port, has_commas, what)
    if any(type(it) is not list or len(it) != 2 for it in cells):
        raise InputError(f"{what} is a list of texts, but no pair")
    return _texts(list(map(list, zip(*cells, strict=True))), port, has_commas, what)


def _only_texts(cells: list[Any], what: str) -> list[str]:
    if (kinds := set(map(type, cells))) in ({bytes}, {Encoded}):
        return [str(getattr(it, "data", it), "utf-8-sig") for it in cells]
    if kinds != {str}:
        raise InputError(f"{what} is {_kind(cells[0])}; expected text")
    return cells


def _kind(cell: Any) -> str:
    return "null or missing" if cell is None else f"{cell!r:.80}"


def _files(columns: Sequence[Cells], port: Port, what: str, name_of: Callable[[int], str]) -> list[Any]:
    """Of several columns, each row has one."""
    cells = _views(columns[0])
    for other in map(_views, columns[1:]):
        if any(one is not None and two is not None for one, two in zip(cells, other, strict=True)):
            raise InputError(f"{what} holds several files; name one column, as in FILE:COLUMN")
        cells = [two if one is None else one for one, two in zip(cells, other, strict=True)]
    values: list[Any] = []
    is_taken = takes_files(port)
    for at, cell in enumerate(cells):
        if type(cell) is not Encoded or not cell.data:
            problem = "empty" if type(cell) is Encoded else _kind(cell)
            raise InputError(f"{what} is {problem}; expected a file's bytes, or {describe_port(port)}")
        if len(data := cell.data) > MOST_FILE_BYTES:
            raise InputError(f"{what} has {len(data):,} bytes, over the limit of {MOST_FILE_BYTES >> 20} MiB")
        if data[: len(MAGIC_PREFIX)] == MAGIC_PREFIX:
            values.append(conform(npy_array(data, what), port, what))
        elif is_taken:
            values.append(Encoded(data, name_of(at), cell.start))
        else:
            raise InputError(f"{what} holds a file's bytes; expected {describe_port(port)}")
    return values


def _views(cells: Cells) -> list[Any]:
    """An `Encoded` for each of Arrow's cells, with no copy, if all of them hold bytes."""
    if isinstance(cells, list):
        return cells
    own = cells.flatten()[cells.type.get_field_index("bytes")] if "bytes: " in str(cells.type) else cells
    if own.null_count or not _BINARY.fullmatch(str(own.type)):
        return values_of(cells)
    own = own.cast("large_binary")
    _, offsets, data = own.buffers()
    ends = np.frombuffer(offsets, np.int64)[own.offset :][: len(own) + 1].tolist()
    view = np.frombuffer(data or b"", np.uint8).data
    return [Encoded(view[start:stop], "", start) for start, stop in itertools.pairwise(ends)]


def npy_array(data: bytes | memoryview, what: str) -> Array:
    """A view of the file's content, so a header cannot make it take memory."""
    try:
        stored = npy.read_header(io.BytesIO(data), Path(what), len(data))
        values = np.frombuffer(data, stored.dtype, math.prod(stored.shape), stored.start)
        return values.reshape(stored.shape, order="F" if stored.fortran_order else "C")
    except (InputError, EOFError, ValueError, OverflowError) as error:
        raise InputError(
            f"{what} is a .npy file that cannot be read: {getattr(error, 'message', error)}"
        ) from None


def json_array(value: Any, port: Port, what: str) -> Array:
    """A number or nested lists of them, in the port's dtype and in any shape."""
    try:
        return rounded_for_port(_array([value], port, False, what, is_list=True)[0, ...], port, what)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise InputError(
            f"{what} must be numbers that fit {port.dtype.name}, in lists of equal lengths"
        ) from None


def _numbers(cells: Cells, port: Port, has_commas: bool, what: str) -> Array | Ragged | list[Any]:
    is_spelt = isinstance(cells, list) or "string" in str(cells.type)
    if is_spelt:
        cells = values_of(cells)
        if port.shape and isinstance(cells[0], str) and cells[0].lstrip().startswith("["):
            cells = list(map(json.loads, cells))
    if not _holds_lists(cells):
        array = _array(cells, port, has_commas, what, is_list=False)
        if port.shape not in ((), (1,)):
            raise InputError(
                f"{what} is one number; expected {describe_port(port)}. Each row is an item: add them up in "
                "state under 'batch', or save the column as one array, in a .npy file"
            )
        return _checked(array[:, None] if port.shape == (1,) else array, port, what, is_spelt)
    if is_fitted(port):
        return [conform(it, port, what) for it in _array(cells, port, has_commas, what, is_list=True)]
    if not port.takes_shorter:
        return _checked(_array(cells, port, has_commas, what, is_list=True), port, what, is_spelt)
    values, lengths = _flattened(cells, what)
    array = (
        _array(values, port, has_commas, what, is_list=True)
        if len(values)
        else np.zeros((0, *port.shape[1:]))
    )
    check_shape((int(lengths.max()), *array.shape[1:]), array.dtype, port, what)
    return Ragged.packed((rounded_for_port if is_spelt else convert_for_port)(array, port, what), lengths)


def _checked(array: Array, port: Port, what: str, is_spelt: bool) -> Array:
    check_shape(array.shape[1:], array.dtype, port, what)
    convert = rounded_for_port if is_spelt else convert_for_port
    return convert(array, port, what) if len(array) > 1 else convert(array[0, ...], port, what)[None]


def _flattened(cells: Cells, what: str) -> tuple[Cells, Array]:
    """The elements of a column of lists, and the length of each."""
    if isinstance(cells, list):
        if set(map(type, cells)) != {list}:
            raise InputError(f"{what} is {_kind(cells[0])}; expected a list")
        return list(itertools.chain.from_iterable(cells)), np.fromiter(map(len, cells), int, len(cells))
    _refuse_nulls(cells, what)
    return cells.flatten(), cells.value_lengths().to_numpy()


def _refuse_nulls(cells: Cells, what: str) -> None:
    if None in cells if isinstance(cells, list) else cells.null_count:
        raise InputError(f"{what} is null or missing, or holds a null")


def _array(cells: Cells, port: Port, has_commas: bool, what: str, is_list: bool) -> Array:
    """With a row for each cell, in the dtype that the cells have."""
    _refuse_nulls(cells, what)
    if is_list and _holds_lists(cells):
        values, lengths = _flattened(cells, what)
        if lengths.min() != lengths.max():
            raise ValueError
        inner = _array(values, port, has_commas, what, is_list)
        return inner.reshape(len(cells), int(lengths[0]), *inner.shape[1:])
    if not isinstance(cells, list):
        if "decimal" in str(cells.type):
            return _parsed(list(map(str, cells.to_pylist())), port, has_commas, what)
        return np.asarray(cells.to_numpy(zero_copy_only=False))
    kinds = set(map(type, cells))
    if kinds == {str} and not is_list:
        return _parsed(cells, port, has_commas, what)
    if not kinds <= {int, float, bool}:
        raise ValueError
    if kinds == {int} and port.dtype == np.uint64 and min(cells) >= 0:  # NumPy might choose floats for them
        return np.array(cells, np.uint64)
    return _exact(np.array(cells, None if port.dtype.kind in "iub" else float), port, what)


def _parsed(cells: list[str], port: Port, has_commas: bool, what: str) -> Array:
    text = "".join(cells)
    if has_commas:
        if "." in text:
            raise InputError(
                f"{what} is {cells[0]!r:.80}, though other numbers in the table have a decimal comma"
            )
        cells = list(map(str.replace, cells, itertools.repeat(","), itertools.repeat(".")))
    if len(cells) == 1 and not text.strip():
        raise InputError(f"{what} is empty")
    if "_" in text:  # Python reads 1_000
        raise ValueError
    if port.dtype.kind == "c":
        return np.array(list(map(complex, cells)))
    if "ue" in text.lower() or "se" in text.lower():
        cells = [_WORDS.get(it.strip().lower(), it) for it in cells]
    if port.dtype.kind in "iub" and not any(it in text for it in ".,eE"):
        return _exact(np.array(list(map(int, cells))), port, what)
    array = np.array(cells, float)
    if np.isinf(array).sum() > text.lower().count("inf"):  # it is too large even for float64
        raise ValueError
    return _exact(array, port, what)


def _exact(array: Array, port: Port, what: str) -> Array:
    """A whole number that has come by way of a float may have lost digits."""
    if array.dtype == object or (
        port.dtype.kind in "iu" and array.dtype.kind == "f" and (abs(array) >= 2**53).any()
    ):
        raise ValueError
    return array

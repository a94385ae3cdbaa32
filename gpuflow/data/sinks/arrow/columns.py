"""Results, origins and kept cells as Arrow's columns."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpuflow.data.record import Record, Rows
from gpuflow.data.sinks.kept import as_cell, as_values
from gpuflow.data.sinks.numbers import names_of
from gpuflow.data.tables.protocol import Cells
from gpuflow.data.text import spelt
from gpuflow.ports import Port
from gpuflow.tensor import Array

#: What Arrow raises for values that are not of one type.
MISMATCHES = (pa.ArrowException, OverflowError, UnicodeError)


def of_origins(records: Sequence[Record]) -> dict[str, Any]:
    """A block's are counted on from its first."""
    heads, counts = [], []
    for record in records:
        own = record.values.origins if isinstance(record.values, Rows) else ()
        heads += [it.as_json() for it in own or [record.origin]]
        counts += [1] * len(own) or [len(record.span)]
    which = np.repeat(np.arange(len(heads)), counts)
    steps = np.arange(len(which)) - np.repeat(np.cumsum(counts) - counts, counts)
    columns = {}
    for key in heads[0]:
        values = [it.get(key) for it in heads]
        if key in ("item", "row"):
            columns[key] = pa.array(np.array(values, np.int64)[which] + steps)
        else:
            columns[key] = (texts(values) if key == "source" else pa.array(values)).take(which)
    return columns


def texts(values: Sequence[str | None]) -> Any:
    """A byte that was not UTF-8, as in a file's name, becomes its escape."""
    try:
        return pa.array(values, pa.string())
    except UnicodeError:
        return pa.array([it and it.encode(errors="backslashreplace").decode() for it in values], pa.string())


def of_kept(parts: Sequence[Cells]) -> Any:
    """Values that no one type holds, as JSON lines may have, become text."""
    with contextlib.suppress(*MISMATCHES):
        if all(isinstance(it, list) for it in parts):
            return pa.array(list(itertools.chain.from_iterable(parts)))
        tables = [pa.table({"kept": it}) for it in parts]
        return pa.concat_tables(tables, promote_options="permissive")["kept"].combine_chunks()
    return as_text_column(parts)


def as_text_column(parts: Sequence[Cells]) -> Any:
    values = as_values(parts)
    return texts(values if set(map(type, values)) <= {str} else list(map(as_cell, values)))


def of_results(arrays: Sequence[Array] | Array, port: Port) -> Any:
    """An axis is a list of a fixed size, unless its length may differ from row to row."""
    if port.tokenizer:
        return texts([spelt(it, port) for it in arrays])
    if isinstance(arrays, np.ndarray):
        values, shapes = arrays.reshape(-1), np.broadcast_to(arrays.shape[1:], (len(arrays), len(port.shape)))
    else:
        values = np.concatenate([np.zeros(0, port.dtype), *arrays], axis=None)
        shapes = np.array([it.shape for it in arrays], int).reshape(len(arrays), len(port.shape))
    column = _elements(values, port)
    varying = len(port.join.steps) if port.join else port.cut_axes
    for axis in reversed(range(len(port.shape))):
        size = port.shape[axis]
        if size and axis >= varying and all(it[axis] == size for it in port.other_shapes):
            column = pa.FixedSizeListArray.from_arrays(column, size)
        else:
            lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(1)).astype(np.int64)
            column = pa.ListArray.from_arrays(pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), column)
    return column


def _elements(values: Array, port: Port) -> Any:
    if port.names:
        names, places = names_of(values, port)
        return texts(list(map(str, names))).take(places)
    if values.dtype.kind == "c":
        return pa.FixedSizeListArray.from_arrays(
            pa.array(np.ascontiguousarray(values).view(values.real.dtype)), 2
        )
    # Few programs read floats of under 32 bits.
    return pa.array(
        values if values.dtype.kind in "iub" or values.itemsize >= 4 else values.astype(np.float32)
    )

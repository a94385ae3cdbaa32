"""The columns that ``--keep`` takes from a table to the results."""

from __future__ import annotations

import base64
import datetime
import json
import math
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from typing import Any

from gpuflow.data.record import Kept, Record, Rows, count_of
from gpuflow.data.sinks.numbers import as_text
from gpuflow.data.tables.protocol import Cells, values_of


def kept_columns(records: Sequence[Record], taken: Collection[str]) -> dict[str, list[Cells]]:
    """By their names in the results, which are none of ``taken``. Each comes in consecutive parts."""
    spans: list[tuple[Kept, int]] = []
    for origin, values in records:
        own = values.origins if isinstance(values, Rows) else ()
        for kept, count in [(it.kept, 1) for it in own] or [(origin.kept, count_of(values))]:
            kept = kept or Kept({}, 0)
            if spans and spans[-1][0].columns is kept.columns and spans[-1][0].row + spans[-1][1] == kept.row:
                spans[-1] = spans[-1][0], spans[-1][1] + count
            else:
                spans.append((kept, count))
    names = dict.fromkeys(name for kept, _ in spans for name in kept.columns)
    found = {}
    for name in names:
        key = name
        while key in taken or (key != name and key in names):
            key = f"input.{key}"
        found[key] = [
            kept.columns[name][kept.row : kept.row + count] if name in kept.columns else [None] * count
            for kept, count in spans
        ]
    return found


def as_values(parts: Iterable[Cells]) -> list[Any]:
    return [value for part in parts for value in _listed(part)]


def _listed(cells: Cells) -> list[Any]:
    if isinstance(cells, list):
        return cells
    kind = str(cells.type)
    # As a Python float, it would get digits that it does not have. Python's times lack nanoseconds.
    if kind == "float":
        return [it and float(it) for it in cells.cast("string").to_pylist()]
    if kind.startswith("duration"):
        digits = 3 * ("s", "ms", "us", "ns").index(cells.type.unit)
        counts = cells.cast("int64").to_pylist()
        return [None if it is None else f"PT{Decimal(it).scaleb(-digits).normalize():f}S" for it in counts]
    return values_of(cells.cast("string") if kind.startswith("time") and "[ns" in kind else cells)


def as_json(value: Any) -> str:
    try:
        return as_text(value)
    except (TypeError, ValueError):
        return json.dumps(_plain(value), ensure_ascii=False)


def as_cell(value: Any) -> str | None:
    """For a column of text."""
    if isinstance(value, float):
        return repr(value)
    return plain if isinstance(plain := _plain(value), str | None) else as_json(plain)


def _plain(value: Any) -> Any:
    """As strict JSON can hold it."""
    if isinstance(value, dict):
        return {str(key): _plain(it) for key, it in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value if isinstance(value, str | int | None) else str(value)

"""What a job says about its run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuflow.data.record import Origin, Rows, singly
from gpuflow.errors import GpuflowError, notice
from gpuflow.runtime.executor import Executor
from gpuflow.runtime.results import Result
from gpuflow.tensor import Array, describe

#: Ranges are taken from the first results only: scanning every one would slow a fast run down.
_KEPT_BYTES = 32 * 2**20
_KEPT_ITEMS = 10_000
_SHOWN_ELEMENTS = 16


@dataclass
class Summary:
    name: str
    backend: str = ""
    description: str = ""
    engines: Mapping[str, str] = field(default_factory=dict)
    items: int = 0
    #: The items that an earlier run has done.
    resumed: int = 0
    seconds: float = 0.0
    #: The first results, singly or in blocks, and how many they are.
    kept: list[Result | Rows] = field(default_factory=list)
    kept_items: int = 0
    final: dict[str, Array] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    decoded: Mapping[str, int] = field(default_factory=dict)
    exhausted: int = 0
    truncated: int = 0
    #: A camera's frames that the pipeline was too slow for, or that came damaged.
    dropped: int = 0
    #: Those of a table that were passed over.
    empty_rows: int = 0
    skipped: list[dict[str, Any]] = field(default_factory=list)
    uses_stdout: bool = False
    _room: int = _KEPT_BYTES

    def has_room(self) -> bool:
        """Whether the next result would be looked at."""
        return self._room > 0 and self.kept_items < _KEPT_ITEMS

    def add(self, results: Result | Rows) -> None:
        arrays, count = (results.arrays, results.count) if isinstance(results, Rows) else (results, 1)
        if self.has_room():
            nbytes = sum(array.nbytes for array in arrays.values()) // count
            taken = min(count, _KEPT_ITEMS - self.kept_items, -(-self._room // max(nbytes, 1)))
            self.kept.append(results.part(0, taken) if isinstance(results, Rows) else results)
            self.kept_items += taken
            self._room -= taken * nbytes
        self.items += count

    def describe(self, executor: Executor) -> None:
        """After the last item."""
        self.backend, self.description = executor.backend, executor.description
        self.engines, self.decoded, self.exhausted = executor.engines, executor.decoded, executor.exhausted
        self.truncated = executor.truncated
        self.final = {name: executor.read(name) for name in executor.plan.program.final}

    def skip(self, origin: Origin, error: Exception) -> None:
        """Also says so at once."""
        self.skipped.append(origin.as_json() | {"error": str(error)})
        location = error.location if isinstance(error, GpuflowError) else None
        named = origin.source and not (location and location.file.endswith(origin.source))
        source = f" ({origin.source})" if named else ""
        notice(f"skipped item {origin.item}{source}: {error}")

    def as_json(self) -> dict[str, Any]:
        names = next(singly(self.kept), ())
        return {
            "name": self.name,
            "backend": self.backend,
            "description": self.description,
            "engines": dict(self.engines),
            "items": self.items,
            "resumed": self.resumed,
            "seconds": self.seconds,
            "items_per_second": self.items / self.seconds if self.seconds else 0.0,
            "decoded": dict(self.decoded),
            "exhausted": self.exhausted,
            "truncated": self.truncated,
            "dropped": self.dropped,
            "empty_rows": self.empty_rows,
            "skipped": self.skipped,
            "outputs": {name: _described([_stacked(it, name) for it in self.kept]) for name in names},
            "items_in_ranges": self.kept_items,
            "final": {name: _described([array[None]]) for name, array in self.final.items()},
            "expect_passed": self.checked,
        }


def _stacked(results: Result | Rows, name: str) -> Array:
    stacked: Array = results.arrays[name] if isinstance(results, Rows) else results[name][None]
    return stacked


def _described(arrays: list[Array]) -> dict[str, Any]:
    """Each has a row for each item. Of complex numbers, the range is that of their magnitudes."""
    first = arrays[0][0, ...]
    values = np.concatenate(arrays, axis=None)
    if first.dtype.kind not in "iuf":
        values = np.abs(values) if first.dtype.kind == "c" else values.astype(np.float32)
    finite = values if (mask := np.isfinite(values)).all() else values[mask]
    low, high = (finite.min().item(), finite.max().item()) if finite.size else (None, None)
    shown = (
        sum(map(len, arrays)) == 1
        and 1 < finite.size == first.size <= _SHOWN_ELEMENTS
        and first.dtype.kind != "c"
    )
    sizes = zip(*{array.shape[1:] for array in arrays}, strict=True)
    axes = [axis[0] if len(set(axis)) == 1 else f"{min(axis)} to {max(axis)}" for axis in sizes]
    return {
        **(
            {"values": [float(str(v)) if values.dtype.kind == "f" else int(v) for v in values]}
            if shown
            else {}
        ),
        "shape": list(first.shape),
        "dtype": first.dtype.name,
        "type": describe(axes, first.dtype),
        "min": low,
        "max": high,
        "not_finite": math.prod(values.shape) - finite.size,
    }

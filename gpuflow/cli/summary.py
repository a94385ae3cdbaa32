"""What ``gpuflow run`` says about a run."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpuflow.data.values import Origin
from gpuflow.errors import GpuflowError, notice
from gpuflow.tensor import Array, describe
from gpuflow.tools.wording import counted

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
    seconds: float = 0.0
    kept: list[Mapping[str, Array]] = field(default_factory=list)
    final: dict[str, Array] = field(default_factory=dict)
    checked: list[str] = field(default_factory=list)
    decoded: Mapping[str, int] = field(default_factory=dict)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    _room: int = _KEPT_BYTES

    def has_room(self) -> bool:
        """Whether the next result would be looked at."""
        return self._room > 0 and self.items < _KEPT_ITEMS

    def add(self, result: Mapping[str, Array]) -> None:
        if self.has_room():
            self._room -= sum(array.nbytes for array in result.values())
            self.kept.append(result)
        self.items += 1

    def skip(self, origin: Origin, error: GpuflowError) -> None:
        """Also says so at once."""
        self.skipped.append(origin.as_json() | {"error": str(error)})
        named = origin.source and not (error.location and error.location.file.endswith(origin.source))
        source = f" ({origin.source})" if named else ""
        notice(f"skipped item {origin.item}{source}: {error}")

    def as_json(self) -> dict[str, Any]:
        names = self.kept[0] if self.kept else ()
        return {
            "name": self.name,
            "backend": self.backend,
            "description": self.description,
            "engines": dict(self.engines),
            "items": self.items,
            "seconds": self.seconds,
            "items_per_second": self.items / self.seconds if self.seconds else 0.0,
            "decoded": dict(self.decoded),
            "skipped": self.skipped,
            "outputs": {name: _described([result[name] for result in self.kept]) for name in names},
            "items_in_ranges": len(self.kept),
            "final": {name: _described([array]) for name, array in self.final.items()},
            "expect_passed": self.checked,
        }

    def as_text(self) -> str:
        found = self.as_json()
        partial = f" (range of the first {len(self.kept):,})" if len(self.kept) < self.items else ""
        lines = []
        for group, note in (("outputs", partial), ("final", " (final)")):
            for name, data in found[group].items():
                span = "" if data["min"] is None else f"  {data['min']:.6g} to {data['max']:.6g}"
                if data["min"] is not None and data["min"] == data["max"]:
                    span = f"  {data['min']:.6g}"
                odd = f", {data['not_finite']:,} not finite" if data["not_finite"] else ""
                values = f"  {data['values']}" if "values" in data else ""
                verdict = "  as expected" if name in self.checked else ""
                lines.append(f"{name}: {data['type']}{span}{odd}{values}{note}{verdict}")
        if decoded := [f"{count:,} on the {where.upper()}" for where, count in self.decoded.items() if count]:
            lines.append(f"decoded: {', '.join(decoded)}")
        if self.skipped:
            lines.append(f"skipped: {counted(len(self.skipped), 'item')}")
        engines = "".join(f", {node} on {engine}" for node, engine in self.engines.items())
        lines.append(
            f"{counted(self.items, 'item')} in {self.seconds:.3g} s, "
            f"{found['items_per_second']:,.1f} items/s, on {self.description}{engines}"
        )
        return "\n".join(lines)


def _described(arrays: list[Array]) -> dict[str, Any]:
    """Of complex numbers, the range is that of their magnitudes."""
    first = arrays[0]
    values = np.concatenate(arrays, axis=None)
    if first.dtype.kind not in "iuf":
        values = np.abs(values) if first.dtype.kind == "c" else values.astype(np.float32)
    finite = values if (mask := np.isfinite(values)).all() else values[mask]
    low, high = (finite.min().item(), finite.max().item()) if finite.size else (None, None)
    shown = len(arrays) == 1 and 1 < finite.size == first.size <= _SHOWN_ELEMENTS and first.dtype.kind != "c"
    sizes = zip(*{array.shape for array in arrays}, strict=True)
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

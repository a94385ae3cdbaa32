"""Running sums, products and extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from gpuflow.compute import values
from gpuflow.compute.builder import Builder
from gpuflow.compute.functions.layout import along, moved, padded, reshape
from gpuflow.compute.functions.reductions import neutral, power_of_two, taking_part, widened
from gpuflow.compute.functions.table import axis_of, function
from gpuflow.compute.stages import Template
from gpuflow.compute.values import Operand, Value, apply, as_value, stored
from gpuflow.tensor import DType

_SCAN_CHUNK = 1024


def running(build: Builder, x: Value, name: str = "add") -> Value:
    """Each element combined with all before it, along the last axis."""
    *rows, length = x.shape
    if not x.size or length == 1:
        return x
    if length > 4 * _SCAN_CHUNK:
        chunks = reshape(padded(x, len(rows), 0, -length % _SCAN_CHUNK), math.prod(rows), -1, _SCAN_CHUNK)
        within, count = running(build, chunks, name), chunks.shape[1]
        totals = running(build, reshape(along(within, 2, 1, _SCAN_CHUNK - 1), -1, count), name)
        before = padded(along(totals, 1, count - 1), 1, 1, 0, [neutral(name, x.dtype)] * 2)
        whole = apply(name, within, reshape(before, -1, count, 1))
        return reshape(along(reshape(whole, -1, count * _SCAN_CHUNK), 1, length), x.shape)
    dtype: DType = x.element.dtype
    result, lanes = build.temporary(x.shape, dtype), min(power_of_two(length), 32)
    count = math.prod(rows)
    scan = f"scan<{count}, {length}, {lanes}, {dtype.name}, gf::{name}>"
    build.run(
        Template("scan.cu", scan, -(-count * lanes // 128), 128, count), [build.dense(x, dtype)], [result]
    )
    return as_value(stored(result), x.dtype)


def _running_along(name: str) -> Callable[..., Value]:
    def along_axis(
        build: Builder, x: Operand, axis: Operand = None, dtype: Operand = None, *, where: Operand = None
    ) -> Value:
        value, axes, where = taking_part(x, axis if axis is None else axis_of(as_value(x), axis), where)
        value = widened(name, value, dtype)
        value = value if where is None else values.where(where, value, neutral(name, value.dtype))
        rows = reshape(value, value.size) if axis is None else moved(value, axes[0], -1)
        result = replace(running(build, rows.uncounted(), name), counts=rows.counts)
        return result if axis is None else moved(result, -1, axes[0])

    return along_axis


def _accumulate(name: str) -> Callable[..., Value]:
    def accumulate(build: Builder, x: Operand, axis: Operand = 0, dtype: Operand = None) -> Value:
        return _running_along(name)(build, x, axis_of(as_value(x), axis), dtype)

    return accumulate


function("cumsum", method=True)(_running_along("add"))
function("cumprod", method=True)(_running_along("multiply"))
for _name in ("add", "multiply", "maximum", "minimum"):
    function(f"{_name}.accumulate")(_accumulate(_name))

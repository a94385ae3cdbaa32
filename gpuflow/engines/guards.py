"""What an export has assumed of its inputs' shapes, as PyTorch's expressions over ``inputs``.

A branch that the model takes by a length is frozen into its graph, so other lengths would get wrong results.
"""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuflow.tensor import Shape, dense_strides


class _Input(NamedTuple):
    shape: Shape

    def size(self) -> Shape:
        return self.shape

    def stride(self) -> Sequence[int]:
        return dense_strides(self.shape, 1)

    def storage_offset(self) -> int:
        return 0


def broken_guard(guards: Sequence[str], shapes: Sequence[Shape]) -> str | None:
    names: dict[str, Any] = {"math": math, "inf": math.inf, "inputs": list(map(_Input, shapes))}
    if any("torch." in it for it in guards):
        names["torch"] = importlib.import_module("torch")
    return next((it for it in guards if not _holds(it, names)), None)


def _holds(guard: str, names: dict[str, Any]) -> bool:
    try:
        return bool(eval(_compiled(guard), names))
    except ZeroDivisionError:
        return False


@functools.lru_cache(1024)
def _compiled(expression: str) -> Any:
    return compile(expression, "<guard>", "eval")

"""The shapes in which data enters and leaves a pipeline."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpuflow.tensor import Array, DType, Shape


@dataclass(frozen=True)
class Port:
    """An input or output as files and callers see it: under ``batch``, one sample."""

    name: str
    shape: Shape
    dtype: DType
    #: The leading axis may be shorter than ``shape`` says.
    counted: bool = False
    fit: Literal["stretch", "crop", "letterbox"] | None = None


class Sample(NamedTuple):
    """Data that fits its port: the right dtype and shape (shorter, if counted), with any strides."""

    array: Array
    #: Height and width before ``fit``, for a port that has one.
    original_size: tuple[int, int] | None = None

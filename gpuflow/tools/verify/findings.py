"""What verification finds, and how it names a place."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gpuflow import ops
from gpuflow.errors import Location
from gpuflow.tensor import Buffer

Fault: TypeAlias = Literal[
    "expect",
    "writes out of bounds",
    "writes what it reads",
    "reads out of bounds",
    "uses uncleared memory",
    "leaves unwritten",
    "varies",
    "mixes samples",
    "schedule",
]


@dataclass(frozen=True)
class Finding:
    fault: Fault
    node: str | None
    message: str
    location: Location | None

    @classmethod
    def of(cls, fault: Fault, op: ops.Op, problem: str) -> Finding:
        return cls(fault, ops.node_of(op), f"{kind_of(op)} '{ops.node_of(op)}' {problem}", op.location)


def kind_of(op: ops.Op) -> str:
    """Of the node that ``ops.node_of`` names."""
    return "call" if ops.node_of(op) != op.name else op.kind


def element_at(buffer: Buffer, offset: int) -> str:
    """The element that holds a byte, as in ``x[2, 5]``."""
    index = np.unravel_index(offset // buffer.dtype.itemsize, buffer.storage_shape)
    return f"{buffer.name}[{', '.join(map(str, index))}]" if index else buffer.name

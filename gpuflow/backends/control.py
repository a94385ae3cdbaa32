"""Loops and branches that the host drives, on either back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpuflow import ops
from gpuflow.tensor import Array, Region

Action: TypeAlias = Callable[[], None]
#: Gives a scalar as the work so far leaves it.
Read: TypeAlias = Callable[[Region], Array]


def repeat(op: ops.Repeat, passes: Sequence[Action], read: Read, exchange: Action) -> None:
    """Two ``passes`` take turns, and the second finds each buffer that is swapped at the other's address."""
    done = 0
    try:
        while done < op.times and (not op.while_ or read(op.while_).any()):
            passes[done % len(passes)]()
            done += 1
            if len(passes) == 1:
                exchange()
            if op.until and read(op.until).any():
                break
    finally:
        if done % len(passes):
            exchange()


def branch(op: ops.Branch, bodies: Sequence[Action], read: Read) -> None:
    if 0 <= (choice := read(op.choice).item()) < len(bodies):
        bodies[choice]()

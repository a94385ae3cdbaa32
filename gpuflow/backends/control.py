"""Loops and branches that the host drives, on either back end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gpuflow import ops
from gpuflow.backends.binding import Addresses
from gpuflow.tensor import Array, Tensor

Action: TypeAlias = Callable[[], None]
#: Prepares what gives a scalar, each time as the work so far leaves it.
Reader: TypeAlias = Callable[[Tensor], Callable[[], Array]]


def repeat(
    op: ops.Repeat, passes: Sequence[Action], addresses: Addresses, reader: Reader, exchange: Action
) -> Action:
    """Two ``passes`` take turns, and the second finds each buffer that is swapped at the other's address."""
    goes_on, ends = (reader(addresses.of(flag)) if flag else None for flag in (op.while_, op.until))
    turns = len(passes)

    def run() -> None:
        done = 0
        try:
            while done < op.times and (not goes_on or goes_on().item()):
                passes[done % turns]()
                done += 1
                if op.swaps and turns == 1:
                    exchange()
                if ends and ends().item():
                    break
        finally:
            if done % turns:
                exchange()

    return run


def branch(op: ops.Branch, bodies: Sequence[Action], addresses: Addresses, reader: Reader) -> Action:
    choice = reader(addresses.of(op.choice))

    def run() -> None:
        if 0 <= (number := choice().item()) < len(bodies):
            bodies[number]()

    return run

"""Which axis of a named buffer holds the samples of a batch, and which has a count.

This is what a pipeline declares. `passes/samples/` follows the samples through what it computes.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuflow.compute.dtypes import INT32
from gpuflow.errors import Location
from gpuflow.nodes.scope import Scope, Symbol
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Buffer, Region, Shape


class Axes(NamedTuple):
    #: The leading axis holds samples.
    batched: bool
    #: The axis of which only a part is in use: 1 where each sample has a count of its own, else 0.
    counted: int | None


class Length(NamedTuple):
    """Where a slice such as ``x[:found]`` ends."""

    axis: int
    #: An int32 scalar, and the expression that gives it.
    scalar: Region
    text: str


class Slice(NamedTuple):
    """Text that names a region, which may end at a `Length`."""

    #: Of the buffer or view that it is a part of.
    name: str
    #: With all of the axis that ``length`` ends.
    region: Region
    length: Length | None
    #: What selects the region, such as ``[2, :]``.
    brackets: str


def axes_of(name: str, scope: Scope) -> Axes:
    symbol = scope.named(name)
    batched = scope.batched and name in (*scope.inputs, *scope.outputs)
    if not symbol.count:
        return Axes(batched, None)
    if batched or not (counter := scope.buffers.get(symbol.count)):  # it may be allocated later
        return Axes(batched, int(batched))
    shape = symbol.region.shape
    by_sample = scope.batched and len(shape) > 1 and counter.region.shape == shape[:1]
    return Axes(by_sample, int(by_sample))


def count_name(name: str) -> str:
    """Of the count that a model or a used pipeline creates for its output."""
    return f"{name}_count"


def hidden_count(name: str) -> str:
    """Of the count that ``y = x[:found]`` creates. No statement can mean it, so it takes no name away."""
    return f"{name}.count"


def new_count(name: str, shape: Shape, scope: Scope, where: Cursor, location: Location) -> Symbol:
    region = Buffer(scope.prefix + name, shape, INT32, shape, location=location).region()
    return Symbol(region, region, where)


def give_count(name: str, count: str, scope: Scope) -> None:
    """One for each sample applies only under ``batch``, and a scalar to all but a batch of outputs."""
    by_sample = bool(scope.buffers[count].region.shape)
    if scope.batched if by_sample else not axes_of(name, scope).batched:
        scope.buffers[name] = replace(scope.buffers[name], count=count)

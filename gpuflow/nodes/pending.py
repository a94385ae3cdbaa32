"""Ops on their way from nodes to a program, while kernels are not compiled yet."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from gpuflow import ops
from gpuflow.compute.stages import Stage, Statement
from gpuflow.nodes.kinds.kernel import Draft
from gpuflow.tensor import Buffer

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Block(Generic[T]):
    """A loop or a branch. The op has no bodies yet, and only the ``uses`` that are its own."""

    op: ops.Repeat | ops.Branch
    bodies: Sequence[Sequence[T | Block[T]]]


#: Before and after the users' kernels are compiled.
Pending: TypeAlias = "ops.Op | Draft | Statement | Block[ops.Op | Draft | Statement]"
Linked: TypeAlias = "ops.Op | Statement | Block[ops.Op | Statement]"


def leaves(items: Iterable[Pending]) -> Iterator[Any]:
    """All but the blocks, in the order written."""
    for item in items:
        if isinstance(item, Block):
            for body in item.bodies:
                yield from leaves(body)
        else:
            yield item


def may_write(items: Iterable[Pending]) -> Iterator[Buffer]:
    for item in leaves(items):
        regions = (
            item.regions() if isinstance(item, Draft) else (it.region for it in item.uses if it.access.writes)
        )
        yield from (region.buffer for region in regions)


def controls(items: Iterable[Pending]) -> Iterator[ops.Control]:
    for item in items:
        if isinstance(item, Block):
            yield item.op
            for body in item.bodies:
                yield from controls(body)


def with_stages(items: Iterable[Linked], change: Callable[[Stage], list[Stage]]) -> list[Linked]:
    """With what ``change`` gives in place of each stage."""
    return [
        Block(it.op, [with_stages(body, change) for body in it.bodies])
        if isinstance(it, Block)
        else it.with_stages(change)
        if isinstance(it, Statement)
        else it
        for it in items
    ]


def outline(items: Iterable[Linked]) -> Iterator[ops.BaseOp]:
    """In the order written. A branch stands before its bodies, and a loop after its one pass."""
    for item in items:
        if not isinstance(item, Block):
            yield item
            continue
        inner = [op for body in item.bodies for op in outline(body)]
        yield from [item.op, *inner] if isinstance(item.op, ops.Branch) else [*inner, item.op]

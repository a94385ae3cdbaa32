"""Evaluates nodes top to bottom: names, ``when``, ``after``, ``stream`` and loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeAlias, TypeVar

from gpuflow import ops
from gpuflow.compute.stages import Statement
from gpuflow.errors import SpecError, suggest
from gpuflow.nodes import allocate, call, compute, copy, infer, kernel, loops
from gpuflow.nodes.scope import Common, Scope
from gpuflow.spec import expressions, models
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Region

T = TypeVar("T")
_KINDS: dict[type, tuple[str, Callable[[Any, Cursor, Scope, Common], Sequence[Any]]]] = {
    models.Allocate: ("allocate", allocate.lower),
    models.Copy: ("copy", copy.lower),
    models.Compute: ("compute", compute.lower),
    models.Kernel: ("kernel", kernel.lower),
    models.Infer: ("infer", infer.lower),
    models.Call: ("call", call.lower),
}


@dataclass(frozen=True)
class Loop(Generic[T]):
    """A ``repeat`` whose kernels are not compiled yet."""

    name: str
    where: Cursor
    stream: str | None
    times: int
    until: Region | None
    body: list[T]


Pending: TypeAlias = "ops.Op | kernel.Draft | Statement | Loop[Pending]"


def drafts_in(pending: Sequence[Pending]) -> Iterator[kernel.Draft]:
    for item in pending:
        if isinstance(item, Loop):
            yield from drafts_in(item.body)
        elif isinstance(item, kernel.Draft):
            yield item


@dataclass(frozen=True)
class _Inherited:
    """What a loop passes on to its nodes."""

    after: tuple[str, ...] = ()
    stream: str | None = None
    left_out: bool = False
    #: Inside a ``repeat`` of zero times: checked, but never run.
    idle: bool = False


class Walker:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.nodes: dict[str, ops.NodeInfo] = {}
        self.unroller = loops.Unroller(scope.names, scope.tally)
        self._loops = 0

    def walk(
        self, nodes: Sequence[models.Node], where: Cursor, outer: _Inherited | None = None
    ) -> list[Pending]:
        outer = outer or _Inherited()
        pending: list[Pending] = []
        for position, node in enumerate(nodes):
            with where[position] as place:
                _refuse_when_on_own_variable(node, place, self.scope)
                left_out = outer.left_out or not self.scope.truth(node.when, place["when"])
                # A node that is left out may lean on names that exist only when it is not.
                with contextlib.suppress(SpecError) if left_out else contextlib.nullcontext():
                    stream = node.stream and self.scope.text(node.stream, place["stream"])
                    after = outer.after + self._after(node, place)
                    self.scope.tally.add("values", len(after))
                    own = _Inherited(after, stream or outer.stream, left_out, outer.idle)
                    pending += self._node(node, place, own)
        return pending

    def _after(self, node: models.Node, where: Cursor) -> tuple[str, ...]:
        names: list[str] = []
        for position, template in enumerate(node.after):
            place = where["after"][position]
            name = self.scope.text(template, place)
            if name not in self.scope.stands_for:
                message = f"'after' needs an earlier node, and there is no '{name}' above"
                raise SpecError(message + suggest(name, self.scope.stands_for), place.location)
            self.scope.tally.add("values", len(self.scope.stands_for[name]))
            names += [name] if name in self.nodes else self.scope.stands_for[name]
        return tuple(dict.fromkeys(names))

    def _node(self, node: models.Node, where: Cursor, own: _Inherited) -> list[Pending]:
        tally = self.scope.tally
        if not isinstance(node, models.For | models.Repeat):
            if own.left_out:
                tally.add("passes", 1)
            else:
                self.unroller.count(node, where, 0, tally)
            return self._named(node, where, own)
        if isinstance(node, models.For) and not own.left_out:
            self.unroller.refuse_excess_in(node, where)
        self.unroller.count_loop(node, tally)
        if isinstance(node, models.Repeat):
            return self._repeat(node, where, own)
        pending = []
        with contextlib.closing(self.unroller.passes(node, where, tally)) as each:
            for _ in each:
                pending += self.walk(node.nodes, where["nodes"], own)
        return pending

    def _named(self, node: models.Node, where: Cursor, own: _Inherited) -> list[Pending]:
        scope, (kind, lower) = self.scope, _KINDS[type(node)]
        name = scope.text(where[kind].value, where[kind])
        if own.left_out:
            if name not in self.nodes:
                scope.stands_for[name] = own.after
                scope.left_out.add(name)
            return []
        self._claim(name, where[kind])
        after = tuple(dict.fromkeys(op for earlier in own.after for op in scope.stands_for[earlier]))
        location = where.location
        self.nodes[name] = ops.NodeInfo(kind, location, own.after)
        scope.stands_for[name] = after
        scope.left_out.discard(name)
        pending = list(
            lower(
                node,
                where,
                scope,
                Common(name=name, node=name, location=location, after=after, stream=own.stream),
            )
        )
        if pending and not own.idle and not any(0 in draft.grid for draft in drafts_in(pending)):
            scope.stands_for[name] = (pending[-1].name if isinstance(pending[-1], ops.Op) else name,)
        return pending

    def _claim(self, name: str, where: Cursor) -> None:
        if not name.isprintable() or not name.strip() or name != name.strip():
            raise SpecError(
                f"{name!r} is no name: it must be printable, with no space at its ends", where.location
            )
        if name.startswith("repeat #"):
            raise SpecError("names that start with 'repeat #' are kept for loops", where.location)
        if name in self.nodes or name in self.scope.names:
            holder = f"the node at {self.nodes[name].location}" if name in self.nodes else "a param or buffer"
            in_loop = name in self.nodes and self.nodes[name].location == where.parent.location  # type: ignore[union-attr]
            remedy = f'put the loop variable in it: "{name}_{{i}}"' if in_loop else "they share one namespace"
            raise SpecError(f"the name '{name}' is taken by {holder}; {remedy}", where.location)

    def _repeat(self, node: models.Repeat, where: Cursor, own: _Inherited) -> list[Pending]:
        if own.left_out:
            return self.walk(node.nodes, where["nodes"], own)
        times = self.scope.integer(node.repeat, where["repeat"])
        if times >= 2**31:
            raise SpecError(f"repeat is limited to {2**31 - 1} times", where["repeat"].location)
        self._loops += 1
        name = f"repeat #{self._loops}"
        outer, self.scope.repeats = self.scope.repeats, (*self.scope.repeats, name)
        body = self.walk(node.nodes, where["nodes"], replace(own, idle=own.idle or not times))
        self.scope.repeats = outer
        until = self.scope.int32_scalar(node.until, where["until"]) if node.until else None
        return [Loop(name, where, own.stream, times, until, body)]


def _refuse_when_on_own_variable(node: models.Node, where: Cursor, scope: Scope) -> None:
    if isinstance(node, models.For):
        for name in node.variables.keys() & set(expressions.words(str(node.when))) - scope.names.keys():
            message = f"a loop's 'when' is for the whole loop; to test '{name}', put it on the nodes inside"
            raise SpecError(message, where["when"].location)

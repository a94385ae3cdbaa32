"""Evaluates nodes top to bottom: names, ``when``, ``after``, ``stream``, blocks and used pipelines."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpuflow import ops
from gpuflow.errors import SpecError, suggest
from gpuflow.nodes import counts, interface, loops
from gpuflow.nodes.kinds import allocate, call, compute, copy, decisions, infer, kernel
from gpuflow.nodes.kinds.use import Inlining
from gpuflow.nodes.pending import Block, Pending, may_write
from gpuflow.nodes.scope import OpFields, Scope
from gpuflow.nodes.statements import StatementMaker
from gpuflow.spec import expressions, limits, models
from gpuflow.spec.cursor import Cursor

_KINDS: dict[type, tuple[str, Callable[[Any, Cursor, Scope, OpFields], Sequence[Pending]]]] = {
    models.Allocate: ("allocate", allocate.lower),
    models.Copy: ("copy", copy.lower),
    models.Compute: ("compute", compute.lower),
    models.Kernel: ("kernel", kernel.lower),
    models.Infer: ("infer", infer.lower),
    models.Call: ("call", call.lower),
}


@dataclass(frozen=True)
class _Inherited:
    """What a block or a ``use`` passes on to its nodes."""

    after: tuple[str, ...] = ()
    stream: str | None = None
    left_out: bool = False
    #: Inside a ``repeat`` of zero times: checked, but never run.
    idle: bool = False
    depth: int = 0
    across_samples: bool = False


class Walker:
    """Of one pipeline, whose params are in the scope."""

    def __init__(self, spec: models.Spec, where: Cursor, scope: Scope) -> None:
        self._spec, self._where, self.scope = spec, where, scope
        self._unroller = loops.Unroller(scope.names, scope.tally)
        interface.check_requirements(spec, where, scope, early=True)
        scope.inputs, scope.outputs, scope.final = (
            [scope.text(name, where[side][at]) for at, name in enumerate(getattr(spec, side))]
            for side in ("inputs", "outputs", "final")
        )
        scope.batched = bool(spec.batch)
        if isinstance(spec.batch, models.Batch):
            scope.batch_count = scope.text(spec.batch.count, where["batch"]["count"])

    def pipeline(self, outer: _Inherited | None = None) -> list[Pending]:
        """Gives what runs for each item, and adds the rest to ``scope.setup``."""
        draws = self.scope.computed.draws
        draws.batched = draws.batched if outer else self.scope.batched
        with draws.seeded(self.scope.integer(self._spec.seed, self._where["seed"])):
            return self._pipeline(outer or _Inherited())

    def _pipeline(self, outer: _Inherited) -> list[Pending]:
        spec, where, scope = self._spec, self._where, self.scope
        bind, scope.bind = scope.bind, None
        self._unroller.refuse_excess(spec.setup, where["setup"])
        with scope.computed.draws.setting_up():
            setup = self._walk(spec.setup, where["setup"], _Inherited(depth=outer.depth))
        scope.setup += setup
        for name, named in scope.buffers.items():
            if name in scope.inputs:
                raise SpecError(f"'setup' has no inputs; allocate '{name}' in 'nodes'", named.where.location)
            named.region.buffer.role = "state"
            if named.provisional and named.provisional.first_use is not None:
                named.provisional.first_use = ("setup",)
        for region in (it for followed in scope.followed.values() for it in followed.counts.values()):
            region.buffer.role = "state"
        scope.created.clear()
        scope.in_setup = False
        counts.carry_over(scope)

        scope.bind = bind
        self._unroller.refuse_excess(spec.nodes, where["nodes"])
        pending = self._walk(spec.nodes, where["nodes"], outer)
        interface.check_requirements(spec, where, scope, early=False)
        return pending

    def _walk(self, nodes: Sequence[models.Node], where: Cursor, outer: _Inherited) -> list[Pending]:
        if outer.depth > limits.NESTING:
            raise SpecError(f"blocks and used pipelines nest {limits.NESTING} deep at most", where.location)
        pending: list[Pending] = []
        for position, node in enumerate(nodes):
            with where[position] as place:
                _check_when(node, place, self.scope)
                left_out = outer.left_out or not self.scope.truth(node.when, place["when"])
                # A node that is left out may lean on names that exist only when it is not.
                with contextlib.suppress(SpecError) if left_out else contextlib.nullcontext():
                    stream = node.stream and self.scope.prefix + self.scope.text(node.stream, place["stream"])
                    after = outer.after + self._after(node, place)
                    self.scope.tally.add("values", len(after))
                    across = outer.across_samples or node.across_samples
                    own = _Inherited(
                        after, stream or outer.stream, left_out, outer.idle, outer.depth + 1, across
                    )
                    pending += self._node(node, place, own)
        return pending

    def _after(self, node: models.Node, where: Cursor) -> tuple[str, ...]:
        scope = self.scope
        names: list[str] = []
        for position, template in enumerate(node.after):
            place = where["after"][position]
            name = scope.text(template, place)
            if (full := scope.prefix + name) not in scope.stands_for:
                own = [
                    it.removeprefix(scope.prefix) for it in scope.stands_for if it.startswith(scope.prefix)
                ]
                message = f"'after' needs an earlier node, and there is no '{name}' above"
                raise SpecError(message + suggest(name, own), place.location)
            scope.tally.add("values", len(scope.stands_for[full]))
            names += [full] if full in scope.nodes else scope.stands_for[full]
        return tuple(dict.fromkeys(names))

    def _node(self, node: models.Node, where: Cursor, own: _Inherited) -> list[Pending]:
        tally = self.scope.tally
        if not isinstance(node, models.Block):
            if own.left_out:
                tally.add("passes", 1)
            else:
                self._unroller.count(node, where, 0, tally)
            return self._named(node, where, own)
        if isinstance(node, models.For) and not own.left_out:
            self._unroller.refuse_excess_in(node, where)
        self._unroller.count_loop(node, tally)
        pending: list[Pending] = []
        with contextlib.closing(self._unroller.passes(node, where, tally)) as each:
            for _ in each:
                if isinstance(node, models.For) or own.left_out:
                    pending += (
                        it for key, body in node.bodies.items() for it in self._walk(body, where[key], own)
                    )
                else:
                    pending += self._decided(node, where, own)
        return pending

    def _decided(self, node: models.Block, where: Cursor, own: _Inherited) -> list[Pending]:
        scope, kind = self.scope, "if" if isinstance(node, models.If) else "repeat"
        scope.block_counts[kind] += 1
        name = f"{kind} #{scope.block_counts[kind]}"

        def body(key: str, idle: bool) -> list[Pending]:
            outer, scope.blocks = scope.blocks, (*scope.blocks, name if key == "nodes" else f"else of {name}")
            older = len(scope.provisional)
            pending = self._walk(node.bodies[key], where[key], replace(own, idle=own.idle or idle))
            if not isinstance(node, models.Repeat) or node.while_ is not None or idle:
                for created in itertools.islice(scope.provisional.values(), older, None):
                    created.is_buffer = True
            scope.blocks = outer
            return pending

        fields = self._fields(name, where, own) | {"node": None}
        counts.enter(name, (before := StatementMaker.beside(scope, fields, kind, "counts")).build, scope)
        if isinstance(node, models.If):
            return [*before.statements(), *decisions.branch(node, where, scope, fields, body)]
        assert isinstance(node, models.Repeat)
        return [*before.statements(), *decisions.repeat(node, where, scope, fields, body)]

    def _fields(self, name: str, where: Cursor, own: _Inherited) -> OpFields:
        after = tuple(dict.fromkeys(op for earlier in own.after for op in self.scope.stands_for[earlier]))
        return OpFields(
            name=name,
            node=name,
            location=where.location,
            after=after,
            stream=own.stream,
            across_samples=own.across_samples,
        )

    def _named(self, node: models.Node, where: Cursor, own: _Inherited) -> list[Pending]:
        scope, kind = self.scope, "use" if isinstance(node, models.Use) else _KINDS[type(node)][0]
        local = scope.text(where[kind].value, where[kind])
        name = scope.prefix + local
        if own.left_out:
            if name not in scope.nodes:
                scope.stands_for[name] = own.after
                scope.left_out.add(local)
            return []
        self._claim(local, where[kind])
        fields = self._fields(name, where, own)
        scope.nodes[name] = ops.NodeInfo(kind, where.location, own.after)
        scope.stands_for[name] = fields["after"]
        scope.left_out.discard(local)
        if isinstance(node, models.Use):
            inlining = Inlining(node, where, scope, fields)
            pending = inlining.around(Walker(inlining.spec, inlining.document, inlining.child).pipeline(own))
            ends = _names(pending)
        else:
            pending = list(_KINDS[type(node)][1](node, where, scope, fields))
            ends = _names(pending[-1:])
        scope.writers.append(may_write(pending))
        if ends and not own.idle:
            scope.stands_for[name] = ends
        return pending

    def _claim(self, name: str, where: Cursor) -> None:
        if not name.isprintable() or not name.strip() or name != name.strip():
            raise SpecError(
                f"{name!r} is no name: it must be printable, with no space at its ends", where.location
            )
        if name.startswith("repeat #"):
            raise SpecError("names that start with 'repeat #' are kept for loops", where.location)
        other = self.scope.nodes.get(self.scope.prefix + name)
        if other or name in self.scope.names:
            holder = f"the node at {other.location}" if other else "a param or buffer"
            in_loop = other and where.parent and other.location == where.parent.location
            remedy = f'put the loop variable in it: "{name}_{{i}}"' if in_loop else "they share one namespace"
            raise SpecError(f"the name '{name}' is taken by {holder}; {remedy}", where.location)


def _names(pending: Sequence[Pending]) -> tuple[str, ...]:
    """Of what will run."""
    names = []
    for item in pending:
        if not isinstance(item, kernel.Draft):
            names.append(item.op.name if isinstance(item, Block) else item.name)
        elif 0 not in item.grid:
            names.append(item.fields["name"])
    return tuple(dict.fromkeys(names))


def _check_when(node: models.Node, where: Cursor, scope: Scope) -> None:
    if not isinstance(node.when, str):
        return
    if isinstance(node, models.For):
        for name in node.variables.keys() & set(expressions.words(node.when)) - scope.names.keys():
            message = f"a loop's 'when' is for the whole loop; to test '{name}', put it on the nodes inside"
            raise SpecError(message, where["when"].location)
    if expressions.is_expression(node.when) and expressions.needs_content(node.when, scope.names):
        raise SpecError(
            "'when' is decided before the run, so it cannot read a buffer; to decide for each item, put the "
            f"node under '- if: {node.when}'",
            where["when"].location,
        )

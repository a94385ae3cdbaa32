"""Goes through the nodes and links them, again and again until no later one has news for an earlier one."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gpuflow import ops
from gpuflow.compute.stages import Statement
from gpuflow.errors import Location, SpecError
from gpuflow.nodes import counts, interface
from gpuflow.nodes.findings import Creation, Form
from gpuflow.nodes.kinds.kernel import Draft
from gpuflow.nodes.passes.idle_counts import without_idle_counts
from gpuflow.nodes.passes.linking import Linker
from gpuflow.nodes.pending import Block, Linked, Pending, leaves, outline
from gpuflow.nodes.scope import Alias, OpFields, Scope, Unaddressable
from gpuflow.nodes.statements import StatementMaker
from gpuflow.nodes.walk import Walker
from gpuflow.spec import limits
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Spec
from gpuflow.tensor import Buffer, Region

_LISTS = ("inputs", "outputs", "final")
_LONE_SUSPECTS = 4


class Attempt(NamedTuple):
    scope: Scope
    #: The fields of a program that say what goes in and out.
    lists: dict[str, Any]
    linker: Linker
    setup: list[Linked]
    program: list[Linked]


def settled(
    spec: Spec, where: Cursor, params: Mapping[str, Any], new_scope: Callable[[Scope | None], Scope]
) -> Attempt:
    scope, refusal, revisions = None, None, 0
    trials: list[set[Creation]] = []
    while revisions <= limits.REVISIONS:
        scope, attempt = new_scope(scope), None
        findings = scope.findings
        findings.start(suspects=trials[0] if trials else set())
        interface.set_params(spec, where, params, scope)
        try:
            attempt = _attempt(spec, where, scope)
        except limits.Excess:
            raise
        except SpecError as error:
            region = error.region if isinstance(error, Unaddressable) else None
            if region and (alias := next(_aliases_of(region, error.location, scope.aliases), None)):
                findings.unaliased.add(alias.keys[1])
                continue
            if not (findings.are_new or refusal):
                refusal, trials = error, [set(), *_suspects(list(findings.relied_on))]
        if findings.are_new:
            refusal, trials, revisions = None, [], revisions + 1
        elif refusal:
            if not (trials := trials[1:]):
                raise refusal
        else:
            assert attempt
            # Only a kernel's signature tells whether a used pipeline can work in its caller's memory.
            if not (written := set(_written_inputs([*attempt.setup, *attempt.program], scope.aliases))):
                return attempt
            findings.unaliased |= written
    raise limits.Excess(
        f"a type or a count may pass from name to name through {limits.REVISIONS} passes of a loop at most; "
        "give those names their dtype where they are created",
        where.location,
    )


def _suspects(numbers: list[Creation]) -> list[set[Creation]]:
    """A refusal such as that of ``1 / n`` is void if a node further down writes that number.

    So the numbers that were read are tried as buffers: all of them, and each of the last few alone.
    """
    return [set(numbers)] * (len(numbers) > 1) + [{it} for it in reversed(numbers[-_LONE_SUSPECTS:])]


def _attempt(spec: Spec, where: Cursor, scope: Scope) -> Attempt | None:
    """None if it is outdated before its kernels are compiled."""
    pending = Walker(spec, where, scope).pipeline()
    for own in scope.provisional.values():
        own.finish()
    if scope.findings.are_new:
        return None
    scope.buffers = scope.inner | scope.buffers
    lists = _interface(spec, where, scope)
    linker = Linker([it for it in leaves([*scope.setup, *pending]) if isinstance(it, Draft)], scope)
    linked = [_link(part, linker, scope) for part in (scope.setup, pending)]
    setup, program = without_idle_counts(linked, scope.computed.counts)
    if scope.provisional:
        every_op = list(outline([*setup, *program]))
        writes = collections.Counter(it for op in every_op for it in _written(op))
        for buffer, own in scope.provisional.items():
            if writes[buffer] > 1:
                own.write()
        for buffer in (it for op in every_op for it in _given_doubles(op)):
            if buffer in scope.provisional:
                scope.provisional[buffer].take(Form(buffer.shape, buffer.dtype))
    return Attempt(scope, lists, linker, setup, program)


def _given_doubles(op: ops.BaseOp) -> list[Buffer]:
    """The weak floats that a kernel or a copy fills with 64 bits of its own."""
    if isinstance(op, ops.Copy) and op.node:
        targets = {it.destination.buffer for it in op.pairs if it.source.buffer.width != "weak"}
    else:
        targets = _written(op) if isinstance(op, ops.Launch) else set()
    return [it for it in targets if it.width == "weak"]


def _written(op: ops.BaseOp) -> set[Buffer]:
    return {use.region.buffer for use in op.uses if use.access.writes}


def _interface(spec: Spec, where: Cursor, scope: Scope) -> dict[str, Any]:
    inputs, outputs, final = (interface.listed(getattr(spec, key), where[key], scope) for key in _LISTS)
    if both := [name for name in final if name in outputs]:
        raise SpecError(
            f"'{both[0]}' is in 'outputs' and in 'final'; list it in one", where["final"].location
        )
    batched = (*inputs, *outputs) if spec.batch else ()
    batch = interface.batch_size(batched, where["batch"], scope) if spec.batch else None
    interface.check_companions(spec, where, scope)
    if batch:
        scope.computed.draws.require_batch(batch)
    return {
        "inputs": inputs, "outputs": outputs, "final": final, "batch": batch,
        "batch_count": scope.batch_count or None, "endpoints": interface.endpoints(scope, batched),
    }  # fmt: skip


def _link(pending: Sequence[Pending], linker: Linker, scope: Scope) -> list[Linked]:
    """Leaves out what never runs."""
    program: list[Linked] = []
    for item in pending:
        if isinstance(item, Block):
            bodies = [_link(body, linker, scope) for body in item.bodies]
            program += [Block(item.op, bodies)] if item.op.passes else []
            continue
        linked = linker.link(item) if isinstance(item, Draft) else [item]
        if not (isinstance(item, Draft) and 0 in item.grid):
            program += (_after_its_buffers(op, scope) for op in linked)
            program += _ended_counts(linked, scope) if scope.hidden_counts else ()
    return program


def _ended_counts(linked: Sequence[ops.Op | Statement], scope: Scope) -> Iterator[Statement]:
    for op in (it for it in linked if not isinstance(it, Statement)):
        written = _written(op) if scope.hidden_counts else set()
        if buffers := [it for it in scope.hidden_counts if it in written]:
            assert op.location
            fields = OpFields(
                name=op.name, node=op.node, location=op.location, after=(), stream=None, across_samples=False
            )
            counts.end(
                buffers, (maker := StatementMaker.beside(scope, fields, op.kind, "counts")).build, scope
            )
            yield maker.statement()


def _after_its_buffers(op: ops.Op | Statement, scope: Scope) -> ops.Op | Statement:
    held = [earlier for use in op.uses for earlier in scope.held_back.get(use.region.buffer, ())]
    return replace(op, after=tuple(dict.fromkeys([*op.after, *held]))) if held else op


def _aliases_of(region: Region, location: Location | None, aliases: Iterable[Alias]) -> Iterator[Alias]:
    """Those through which a node at this place has the region, from the innermost use outwards."""
    for site in location.uses if location else ():
        yield from (it for it in aliases if it.site.name == site.name and it.region.overlaps(region))


def _written_inputs(program: Sequence[Linked], aliases: Sequence[Alias]) -> Iterator[tuple[object, str]]:
    lent: dict[Buffer, list[Alias]] = {}
    for alias in aliases:
        lent.setdefault(alias.region.buffer, []).extend([alias] * alias.is_input)
    for op in outline(program) if lent else ():
        for region in (use.region for use in op.uses if use.access.writes):
            found = list(_aliases_of(region, op.location, lent.get(region.buffer, ())))
            yield from (alias.keys[0] for alias in found if alias.site == found[0].site)

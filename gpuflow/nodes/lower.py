"""From a validated spec to a program."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuflow import garbage, ops
from gpuflow.compute.stages import Statement
from gpuflow.errors import SpecError, notice, suggest
from gpuflow.nodes import buckets, interface
from gpuflow.nodes.attempts import Attempt, settled
from gpuflow.nodes.passes import checks
from gpuflow.nodes.passes.assembly import Assembly
from gpuflow.nodes.passes.dataflow import Dataflow
from gpuflow.nodes.passes.lost_writes import refuse_lost_writes
from gpuflow.nodes.passes.samples.flow import SampleFlow
from gpuflow.nodes.pending import Linked, controls, outline
from gpuflow.nodes.scope import Scope, Tuning
from gpuflow.ports import ArrayFiles, Port
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Spec
from gpuflow.tensor import Access, Buffer


@garbage.collection_paused()
def lower(
    spec: Spec,
    where: Cursor,
    folder: Path,
    params: Mapping[str, Any],
    target: ops.Target,
    tuning: Mapping[str, Tuning],
    arrays: ArrayFiles,
    dumps: Sequence[str] = (),
) -> ops.Program:
    """Compiles the kernels and describes the models. Needs no GPU and runs none of the user's code.

    ``dumps`` are further outputs, for looking inside a pipeline.
    """
    spec = spec.model_copy(update={"outputs": [*spec.outputs, *dumps]}) if dumps else spec
    memos: dict[Path, dict[Any, Any]] = {}

    def lower_bucket(chosen: Mapping[str, int]) -> ops.Program:
        new_scope = functools.partial(Scope, folder, target, tuning, arrays, chosen, memos)
        return _program(spec, where, settled(spec, where, params, new_scope), dumps)

    return buckets.lower_each(lower_bucket, where)


def _program(spec: Spec, where: Cursor, attempt: Attempt, dumps: Sequence[str]) -> ops.Program:
    scope, lists, linker, setup, program = attempt
    for op in controls([*setup, *program]):
        if op.node is None and op.name in scope.nodes:
            message = f"the name '{op.name}' is that of the block at {op.location}; choose another"
            raise SpecError(message, scope.nodes[op.name].location)
    headers = [header for module in linker.modules.values() for header in module.headers]
    empty = ops.Program(
        name=name_of(spec, where),
        folder=scope.folder,
        target=scope.target,
        params={name: scope.names[name] for name in spec.params},
        params_as_set=scope.params_as_set,
        bucket_values=scope.bucket_values,
        nodes=scope.nodes,
        variables=linker.variables,
    )
    head, flow = replace(empty, **lists), Dataflow(program, lambda it: it.role == "scratch")
    made = Dataflow(setup, lambda it: not it.init and it.memory != "module").written_state
    head = replace(head, written=tuple(outline(program)), written_state=flow.written_state)
    _check_results(head, flow, spec, where)
    results = (name for name in (*head.outputs, *head.final) if name not in dumps)
    refuse_lost_writes([*setup, *program], (head.endpoints[name].region for name in results))
    whole = _filled(*_with_checks(head, program, scope, made, dumps), scope)
    once = (
        _filled(replace(empty, written=tuple(outline(setup)), written_state=made), setup, scope)
        if setup
        else None
    )
    _report_unread_creations(whole, [*outline(setup), *outline(program)], scope)
    used = set(scope.files)
    expect = dict(_expectations(spec, where, (*whole.outputs, *whole.final), scope))
    return replace(
        whole,
        setup=once,
        expect=expect,
        reference_files=tuple(it for it in scope.files if it not in used),
        files=tuple(dict.fromkeys([*scope.files, *headers])),
        unchecked=tuple(scope.unchecked),
        hints=tuple(scope.hints),
    )


def _with_checks(
    head: ops.Program, linked: list[Linked], scope: Scope, made: Collection[Buffer], dumps: Collection[str]
) -> tuple[ops.Program, list[Linked]]:
    """Keeps samples from each other, and failed items from the state. ``made`` is what ``setup`` writes."""
    if head.rows > 1:
        flow = SampleFlow(head, linked, {*made, *head.written_state})
        for name in head.outputs:
            if name not in dumps:
                flow.require_own(name)
        linked = checks.flag_each_sample(linked, flow.checked, head.rows, scope.computed)
        head = replace(head, crosses_samples=any(map(flow.crosses, head.fetched)))
    if head.written_state:
        samples = head.endpoints[head.batch_count].region if head.batch_count else None
        guard = checks.StateGuard(head.written_state, scope.computed, samples)
        linked = guard.guarded(linked)
        head = replace(head, harmless=guard.harmless)
    return head, linked


def _filled(head: ops.Program, linked: list[Linked], scope: Scope) -> ops.Program:
    """The program with these as its ops."""
    flags = scope.computed.flags.region()
    if any(use.region.buffer is flags.buffer for op in head.written for use in op.uses):
        uses = (ops.Use(flags, Access.WRITE),)
        clear = ops.Fill(
            name="clear [failures]", uses=uses, destination=flags, value=bytes(flags.dtype.itemsize)
        )
        linked = [clear, *linked]
        endpoint = ops.Endpoint(Port(ops.FAILURES, flags.shape, flags.dtype), flags, flags)
        head = replace(
            head,
            endpoints={**head.endpoints, ops.FAILURES: endpoint},
            failures=tuple(scope.computed.failures),
        )
    kept = {head.endpoints[name].region.buffer for name in head.fetched}

    def assemble(fuse: bool = False) -> tuple[ops.Op, ...]:
        return Assembly(linked, kept, scope.computed.temporaries, head.target.arch, fuse).program()

    unfuse = assemble if any(isinstance(op, Statement) for op in head.written) else None
    return replace(head, ops=assemble(fuse=True), unfuse=unfuse)


def _check_results(program: ops.Program, flow: Dataflow, spec: Spec, where: Cursor) -> None:
    for position, name in enumerate(program.outputs):
        listed, endpoint = where["outputs"][position].location, program.endpoints[name]
        flow.require_written(endpoint.region, "'outputs' needs", listed)
        for key, other in (("count", endpoint.count), ("size", endpoint.corner)):
            if other:
                why = f"the output '{name}' is cut to its {key}"
                flow.require_written(program.endpoints[other].region, why, listed)
    if spec.batch is True and program.written_state:
        raise SpecError(
            f"the state '{program.written_state[0].name}' is written, so the zeros that pad a short batch "
            "would reach it; use 'batch: {count: BUF}' and skip them",
            where["batch"].location,
        )


def _expectations(
    spec: Spec, where: Cursor, results: Collection[str], scope: Scope
) -> Iterator[tuple[str, ops.Expectation]]:
    for template, given in spec.expect.items():
        with where["expect"][template] as place:
            if (name := scope.text(template, place)) not in results:
                message = f"'{name}' is not in 'outputs' or 'final'{suggest(name, results)}"
                raise SpecError(message, place.key_location)
            yield name, interface.expectation(name, given, place, scope)


def _report_unread_creations(program: ops.Program, written: Sequence[ops.BaseOp], scope: Scope) -> None:
    """A misspelt name among a model's outputs, or left of ``=``, makes a new buffer."""
    read = {program.endpoints[name].region.buffer for name in (*program.fetched, *program.final)}
    read |= {buffer for buffer, own in scope.provisional.items() if own.is_read}
    read |= scope.needed | {use.region.buffer for op in written for use in op.uses if use.access.reads}
    results = (region.buffer for op in written if isinstance(op, ops.Infer) for region in op.outputs.values())
    for buffer in dict.fromkeys(results):
        if buffer not in read and buffer.name not in scope.nodes:
            notice(f"{buffer.location}: '{buffer.name}' is created here, and nothing reads it or lists it")
    for buffer in scope.creations.values():
        if buffer not in read and buffer.nbytes:
            scope.hint(f"'{buffer.name}' is created here, and nothing reads it or lists it", buffer.location)


def name_of(spec: Spec, where: Cursor) -> str:
    return spec.name or Path(where.file).stem.strip("<>")

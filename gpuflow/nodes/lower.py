"""From a validated spec to a program."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuflow import garbage, ops
from gpuflow.compute.stages import Statement
from gpuflow.data.ports import Port
from gpuflow.errors import SpecError, notice, suggest
from gpuflow.nodes import interface
from gpuflow.nodes.assembly import Assembly, Linked, leaves, untils
from gpuflow.nodes.dataflow import Dataflow
from gpuflow.nodes.kernel import Draft
from gpuflow.nodes.linking import Linker
from gpuflow.nodes.scope import Scope, Tuning
from gpuflow.nodes.walk import Loop, Pending, Walker, drafts_in
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Batch, Spec
from gpuflow.tensor import Access, Buffer, Region


@garbage.collection_paused()
def lower(
    spec: Spec,
    where: Cursor,
    folder: Path,
    params: Mapping[str, Any],
    target: ops.Target,
    tuning: Mapping[str, Tuning],
) -> ops.Program:
    """Compiles the kernels and describes the models. Needs no GPU and runs none of the user's code."""
    scope = Scope(folder, target, tuning)
    values = interface.set_params(spec, where, params, scope)
    interface.check_requirements(spec, where, scope, early=True)
    scope.inputs = [scope.text(name, where["inputs"][position]) for position, name in enumerate(spec.inputs)]
    scope.batched = bool(spec.batch)
    walker = Walker(scope)
    walker.unroller.refuse_excess(spec.nodes, where["nodes"])
    pending = walker.walk(spec.nodes, where["nodes"])
    interface.check_requirements(spec, where, scope, early=False)

    inputs, outputs, final = (interface.listed(getattr(spec, key), where[key], scope) for key in _LISTS)
    if both := [name for name in final if name in outputs]:
        raise SpecError(
            f"'{both[0]}' is in 'outputs' and in 'final'; list it in one", where["final"].location
        )
    batched = (*inputs, *outputs) if spec.batch else ()
    batch = interface.batch_size(batched, where["batch"], scope) if spec.batch else None
    endpoints = interface.endpoints(spec, where, scope, batched)

    linker = Linker(list(drafts_in(pending)), target.arch)
    program = _link(pending, linker, scope)
    written, failures = tuple(leaves(program)), tuple(scope.computed.failures)
    fetched = [endpoints[it] for name in outputs for it in (name, endpoints[name].count) if it]
    if failures:
        flags = scope.computed.flags.region()
        program.insert(0, _clearing(flags))
        endpoints[ops.FAILURES] = ops.Endpoint(Port(ops.FAILURES, flags.shape, flags.dtype), flags, flags)
        fetched.append(endpoints[ops.FAILURES])
    kept, temporaries = {end.region.buffer for end in fetched}, scope.computed.temporaries

    def assemble(fuse: bool = False) -> tuple[ops.Op, ...]:
        return Assembly(program, kept, temporaries, target.arch, fuse).program()

    flow = Dataflow(program)
    for position, name in enumerate(outputs):
        listed = where["outputs"][position].location
        flow.require_written(endpoints[name].region, "'outputs' needs", listed)
        if count := endpoints[name].count:
            flow.require_written(endpoints[count].region, f"the output '{name}' is cut to its count", listed)
    _report_unread_creations(written, {*kept, *untils(program), *scope.read_as_numbers}, walker.nodes, scope)
    if spec.batch is True and flow.written_state:
        raise SpecError(
            f"the state '{flow.written_state[0].name}' is written, so the zeros that pad a short batch "
            "would reach it; use 'batch: {count: BUF}' and skip them",
            where["batch"].location,
        )

    expect = {}
    for template, given in spec.expect.items():
        with where["expect"][template] as place:
            if (name := scope.text(template, place)) not in (*outputs, *final):
                message = f"'{name}' is not in 'outputs' or 'final'{suggest(name, (*outputs, *final))}"
                raise SpecError(message, place.key_location)
            expect[name] = interface.expectation(name, given, place, scope)

    headers = [header for module in linker.modules.values() for header in module.headers]
    return ops.Program(
        name=spec.name or Path(where.file).stem.strip("<>"),
        folder=folder,
        target=target,
        params=values,
        nodes=walker.nodes,
        ops=assemble(fuse=True),
        endpoints=endpoints,
        inputs=inputs,
        outputs=outputs,
        final=final,
        batch=batch,
        batch_count=scope.text(spec.batch.count, where["batch"]) if isinstance(spec.batch, Batch) else None,
        variables=linker.variables,
        written_state=flow.written_state,
        expect=expect,
        files=tuple(dict.fromkeys([*scope.files, *headers])),
        unchecked=tuple(scope.unchecked),
        hints=tuple(scope.hints),
        written=written,
        failures=failures,
        unfuse=assemble if any(isinstance(op, Statement) for op in written) else None,
    )


_LISTS = ("inputs", "outputs", "final")


def _link(pending: Sequence[Pending], linker: Linker, scope: Scope) -> list[Linked]:
    """Leaves out what never runs."""
    program: list[Linked] = []
    for item in pending:
        if isinstance(item, Loop):
            if (body := _link(item.body, linker, scope)) and item.times:
                program.append(Loop(item.name, item.where, item.stream, item.times, item.until, body))
            continue
        op = linker.link(item) if isinstance(item, Draft) else item
        if not (isinstance(item, Draft) and 0 in item.grid):
            program.append(_after_its_buffers(op, scope))
    return program


def _after_its_buffers(op: ops.Op | Statement, scope: Scope) -> ops.Op | Statement:
    """An ``after`` on an ``allocate`` holds back whatever uses the buffer."""
    names = (use.region.buffer.name for use in op.uses)
    allocated = (name for name in names if name in scope.buffers and name not in scope.created)
    held = [earlier for name in allocated for earlier in scope.stands_for.get(name, ())]
    return replace(op, after=tuple(dict.fromkeys([*op.after, *held]))) if held else op


def _clearing(flags: Region) -> ops.Fill:
    uses = (ops.Use(flags, Access.WRITE),)
    return ops.Fill(name="clear [failures]", uses=uses, destination=flags, value=bytes(flags.dtype.itemsize))


def _report_unread_creations(
    written: Sequence[ops.BaseOp], read: set[Buffer], nodes: Collection[str], scope: Scope
) -> None:
    """A misspelt name among a model's outputs, or left of ``=``, makes a new buffer."""
    read = read | {use.region.buffer for op in written for use in op.uses if use.access.reads}
    for op in written:
        for region in op.outputs.values() if isinstance(op, ops.Infer) else ():
            if (buffer := region.buffer) not in read and buffer.name not in nodes:
                notice(
                    f"{buffer.location}: '{buffer.name}' is created here, and nothing reads it or lists it"
                )
    for name in scope.created:
        if (buffer := scope.buffers[name].region.buffer) not in read and buffer.nbytes and name[0] != "_":
            scope.hint(f"'{name}' is created here, and nothing reads it or lists it", buffer.location)

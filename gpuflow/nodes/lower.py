"""From a validated spec to a program."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuflow import garbage, ops
from gpuflow.errors import SpecError, notice, suggest
from gpuflow.nodes import interface
from gpuflow.nodes.dataflow import Dataflow
from gpuflow.nodes.kernel import Draft
from gpuflow.nodes.linking import Linker
from gpuflow.nodes.scope import Scope, Tuning
from gpuflow.nodes.walk import Loop, Pending, Walker, drafts_in
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Batch, Spec
from gpuflow.tensor import Access, Region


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
    flow = Dataflow(program)
    for position, name in enumerate(outputs):
        listed = where["outputs"][position].location
        flow.require_written(endpoints[name].region, "'outputs' needs", listed)
        if count := endpoints[name].count:
            flow.require_written(endpoints[count].region, f"the output '{name}' is cut to its count", listed)
    _report_unread_creations(program, walker.nodes, [endpoints[name].region for name in outputs])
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
        ops=program,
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
    )


_LISTS = ("inputs", "outputs", "final")


def _link(pending: Sequence[Pending], linker: Linker, scope: Scope) -> tuple[ops.Op, ...]:
    program: list[ops.Op] = []
    for item in pending:
        op: ops.Op | None
        if isinstance(item, Loop):
            op = _repeat(item, _link(item.body, linker, scope))
        elif isinstance(item, Draft):
            launch = linker.link(item)
            op = None if 0 in item.grid else launch
        else:
            op = item
        if op is not None:
            program.append(_after_its_buffers(op, scope))
    return tuple(program)


def _after_its_buffers(op: ops.Op, scope: Scope) -> ops.Op:
    """An ``after`` on an ``allocate`` holds back whatever uses the buffer."""
    buffers = (use.region.buffer for use in op.uses if use.region.buffer.name in scope.buffers)
    held = [name for buffer in buffers for name in scope.stands_for.get(buffer.name, ())]
    return replace(op, after=tuple(dict.fromkeys([*op.after, *held]))) if held else op


def _repeat(loop: Loop, body: tuple[ops.Op, ...]) -> ops.Repeat | None:
    if not (loop.times and body):
        return None
    uses = [use for op in body for use in op.uses]
    if loop.until:
        uses.append(ops.Use(loop.until, Access.READ))
    return ops.Repeat(
        name=loop.name,
        location=loop.where.location,
        uses=tuple(dict.fromkeys(uses)),
        after=tuple(dict.fromkeys(name for op in body for name in op.after)),
        stream=loop.stream,
        times=loop.times,
        until=loop.until,
        body=body,
    )


def _report_unread_creations(
    program: Sequence[ops.Op], nodes: Collection[str], outputs: list[Region]
) -> None:
    """A misspelt name in a model's ``outputs`` makes a new buffer, and leaves the one meant as it is."""
    read = {use.region.buffer for op in program for use in op.uses if use.access.reads}
    read.update(region.buffer for region in outputs)
    for op in ops.flatten(program):
        for region in op.outputs.values() if isinstance(op, ops.Infer) else ():
            if (buffer := region.buffer) not in read and buffer.name not in nodes:
                notice(
                    f"{buffer.location}: '{buffer.name}' is created here, and nothing reads it or lists it"
                )

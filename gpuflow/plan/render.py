"""A plan for people and for programs: text, JSON and DOT."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from gpuflow import ops, tracing
from gpuflow.errors import format_bytes
from gpuflow.plan.model import Needs, Plan, Schedule, Step
from gpuflow.tensor import align, describe


def _parts(step: Step) -> tuple[ops.Op, ...]:
    return (step.op.parts if isinstance(step.op, ops.Copy) else ()) or (step.op,)


def rewrites_of(step: Step) -> list[str]:
    applied = {"merge-copies": len(_parts(step)) > 1, "programmatic-launch": step.programmatic}
    return [*filter(applied.get, applied), *filter(None, [step.method.rewrite])]


def as_json(plan: Plan) -> dict[str, Any]:
    layout = plan.layout
    buffers = [
        {
            "name": buffer.name,
            "shape": list(buffer.shape),
            "dtype": buffer.dtype.name,
            "memory": buffer.memory,
            "role": buffer.role,
            "offset": offset,
            "bytes": buffer.nbytes,
        }
        for buffer, (_, offset) in layout.places.items()
    ]
    return {
        "name": plan.program.name,
        "arch": plan.program.target.arch,
        "in_flight": plan.in_flight,
        "streams": plan.schedule.stream_count,
        "rewrites": sorted({name for step in plan.schedule.walk() for name in rewrites_of(step)}),
        "steps": _json_steps(plan.schedule),
        "memory": {
            "device_bytes": plan.device_bytes(),
            "state_bytes": plan.device_bytes(0),
            "device_bytes_in_flight": plan.device_bytes(plan.in_flight),
            "unshared_device_bytes": sum(
                align(buffer.nbytes) for buffer in layout.places if not buffer.on_host
            ),
            "host_bytes": sum(layout.bytes_in("pinned", "host", state=state) for state in (True, False)),
            "buffers": buffers,
        },
    }


def _json_steps(schedule: Schedule) -> list[dict[str, Any]]:
    """Merged copies are listed one by one, so that every node has its step."""
    last, count = [], 0
    for step in schedule.steps:
        count += len(_parts(step))
        last.append(count - 1)

    def edges(needs: Needs) -> list[dict[str, Any]]:
        return [
            {"step": last[earlier], "reasons": list(map(str, why))} for earlier, why in sorted(needs.items())
        ]

    entries = []
    for number, segment in enumerate(schedule.segments):
        for step in (schedule.steps[index] for index in segment.steps):
            for position, op in enumerate(_parts(step)):
                entry = {
                    "node": op.node,
                    "name": op.name,
                    "kind": op.kind,
                    "stream": step.stream,
                    "waits": [] if position else [last[wait] for wait in step.waits],
                    "waits_on_previous_item": [] if position else [last[wait] for wait in step.carried],
                    "follows": edges(step.needs),
                    "follows_in_previous_item": edges(step.carried_needs),
                    "method": step.method.name,
                    "rewrites": rewrites_of(step),
                    "graph": number if segment.graph else None,
                }
                if isinstance(op, ops.Repeat) and step.body:
                    entry |= {"repeat": op.times, "steps": _json_steps(step.body)}
                entries.append(entry)
    return entries


def as_text(plan: Plan) -> str:
    program, schedule = plan.program, plan.schedule
    events = len({wait for step in schedule.steps for wait in step.waits})
    graphs = sum(segment.graph for segment in schedule.segments)
    counts = {"step": len(schedule.steps), "stream": schedule.stream_count, "event": events, "graph": graphs}
    totals = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    lines = [
        f"{program.name}, for {program.target.arch}: {totals} for each item; {plan.in_flight} in flight",
        "",
    ]
    lines += _text_steps(schedule, "")

    memory = as_json(plan)["memory"]
    lines += [
        "",
        f"device memory: {format_bytes(memory['device_bytes'])} for one item "
        f"({format_bytes(memory['unshared_device_bytes'])} without sharing), "
        f"{format_bytes(memory['device_bytes_in_flight'])} with {plan.in_flight} in flight",
    ]
    width = max((len(buffer.name) for buffer in plan.layout.places), default=0)
    for buffer, (_, offset) in plan.layout.places.items():
        form = describe(buffer.storage_shape, buffer.dtype)
        size = format_bytes(buffer.nbytes)
        lines.append(
            f"  {buffer.name:{width}}  {size:>10}  {buffer.role} in {buffer.memory} at {offset}: {form}"
        )
    return "\n".join(lines)


def _text_steps(schedule: Schedule, indent: str) -> Iterator[str]:
    steps = schedule.steps
    for segment in schedule.segments:
        for index in segment.steps:
            step = steps[index]
            notes = [step.method.name] if step.method.name != step.op.kind else []
            notes += (
                ["in a graph"] * segment.graph + ["the host waits"] * step.method.blocking + rewrites_of(step)
            )
            what = step.op.name if step.op.node is None else f"{step.op.kind} {step.op.name}"
            yield f"{indent}{index:3}  stream {step.stream}  {what}" + (
                f"  ({', '.join(notes)})" if notes else ""
            )
            edges = (step.needs, step.waits, ""), (step.carried_needs, step.carried, " of the previous item")
            for needs, waits, whose in edges:
                for earlier, why in sorted(needs.items()):
                    how = "waits for" if earlier in waits else "follows"
                    reasons = "; ".join(map(str, why[:3])) + "; ..." * (len(why) > 3)
                    yield f"{indent}{'':17}{how} {earlier} ({steps[earlier].op.name}){whose}: {reasons}"
            if step.body:
                yield from _text_steps(step.body, indent + " " * 15)


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def as_dot(plan: Plan) -> str:
    """Bold edges need an event; dashed ones reach back to the previous item."""
    body = _dot_steps(plan.schedule, "step")
    head = f"digraph {_quoted(plan.program.name)} {{\n  node [shape=box, style=rounded, penwidth=2];\n"
    return head + "".join(f"  {line}\n" for line in body) + "}"


def _dot_steps(schedule: Schedule, prefix: str) -> Iterator[str]:
    for index, step in enumerate(schedule.steps):
        own = f"{prefix}_{index}"
        label = _quoted(step.op.name, f"{step.op.kind}, stream {step.stream}")
        yield f'{own} [label={label}, color="#{tracing.COLOURS[step.op.kind]:06x}"];'
        for earlier, why in step.needs.items():
            style = "bold" if earlier in step.waits else "solid"
            yield f"{prefix}_{earlier} -> {own} [label={_quoted(*map(str, why[:3]))}, style={style}];"
        for earlier in step.carried:
            label = _quoted(*map(str, step.carried_needs[earlier][:3]))
            yield f"{prefix}_{earlier} -> {own} [label={label}, style=dashed, constraint=false];"
        if step.body:
            yield f"subgraph cluster_{own} {{ label={_quoted(step.op.name)};"
            yield from _dot_steps(step.body, own)
            yield "}"

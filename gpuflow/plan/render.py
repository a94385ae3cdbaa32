"""A plan for people and for programs: text, JSON and DOT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from gpuflow import ops, tracing
from gpuflow.errors import format_bytes
from gpuflow.plan.model import Plan, Schedule, Step
from gpuflow.plan.rewrites import group_size, lone_segments
from gpuflow.tensor import align, describe


def _parts(step: Step) -> list[tuple[str | None, str]]:
    """The node and the name of each."""
    op = step.op
    if isinstance(op, ops.Computed):
        return [(node, op.name) for node in op.nodes or [None]]
    return [(part.node, part.name) for part in (op.parts if isinstance(op, ops.Copy) else ()) or (op,)]


def rewrites_of(step: Step) -> list[str]:
    applied = {
        "fuse": isinstance(step.op, ops.Computed) and step.op.statements > 1,
        "merge-copies": isinstance(step.op, ops.Copy) and bool(step.op.parts),
        "programmatic-launch": step.programmatic,
        "swap-addresses": step.method.alternates,
    }
    return [*filter(applied.get, applied), *filter(None, [step.method.rewrite])]


def as_json(plan: Plan) -> dict[str, Any]:
    layout = plan.layout
    rewrites = {name for step in plan.schedule.walk() for name in rewrites_of(step)}
    whole = {"lone-item": lone_segments(plan), "item-groups": group_size(plan)}
    rewrites.update(filter(whole.get, whole))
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
        "rewrites": sorted(rewrites),
        "setup": _Listing(plan.setup.schedule).entries if plan.setup else [],
        "steps": _Listing(plan.schedule).entries,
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


class _Listing:
    """One flat list in which every node has its step: also where merged or fused; a loop as one pass."""

    def __init__(self, schedule: Schedule) -> None:
        self.entries: list[dict[str, Any]] = []
        self._streams = schedule.stream_count
        self._add(schedule, range(self._streams), None, None)

    def _add(
        self, schedule: Schedule, streams: Sequence[int], loop: int | None, case: str | None
    ) -> list[int]:
        """``loop`` is the entry that starts the loop or branch. Returns the last entry on each stream."""
        firsts: list[int] = []
        lasts: list[int] = []
        tails: dict[int, int] = {}
        for number, segment in enumerate(schedule.segments):
            for step in (schedule.steps[index] for index in segment.steps):
                firsts.append(len(self.entries))
                common = {
                    "stream": streams[step.stream],
                    "loop": loop,
                    "case": case,
                    "method": step.method.name,
                    "why": step.method.why or None,
                    "rewrites": rewrites_of(step),
                    "graph": number if segment.graph else None,
                }
                for node, name in _parts(step):
                    self._append(node, name, step.op.kind, common)
                if isinstance(step.op, ops.Repeat):
                    self.entries[firsts[-1]]["repeat"] = step.op.times
                waits: list[int] = []
                for label, body in step.cases():
                    own = range(self._streams, self._streams + body.stream_count - 1)
                    self._streams += len(own)
                    ends = self._add(body, [streams[step.stream], *own], firsts[-1], label)
                    waits += [end for end in ends if self.entries[end]["stream"] in own]
                if step.bodies:
                    self._append(None, f"end of {step.op.name}", step.op.kind, common | {"waits": waits})
                if loop is not None and step.stream and step.stream not in tails and not step.waits:
                    self.entries[firsts[-1]]["waits"].append(loop)
                lasts.append(len(self.entries) - 1)
                tails[step.stream] = lasts[-1]

        for step, first in zip(schedule.steps, firsts, strict=True):
            entry = self.entries[first]
            entry["waits"] += [lasts[wait] for wait in step.waits]
            entry["waits_on_previous_item"] += [lasts[wait] for wait in step.carried]
            for key, needs in (("follows", step.needs), ("follows_in_previous_item", step.carried_needs)):
                entry[key] += [{"step": lasts[i], "reasons": list(map(str, needs[i]))} for i in sorted(needs)]
        return sorted(tails.values())

    def _append(self, node: str | None, name: str, kind: str, fields: dict[str, Any]) -> None:
        edges = ("waits", "waits_on_previous_item", "follows", "follows_in_previous_item")
        self.entries.append(
            {"node": node, "name": name, "kind": kind, **{key: [] for key in edges}, **fields}
        )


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
    if plan.setup:
        lines += ["setup, once:", *_text_steps(plan.setup.schedule, ""), "", "for each item:"]
    lines += _text_steps(schedule, "")
    if lone_segments(plan):
        lines += ["", "lone-item: in executor.run, graphs leave out their waits for the previous item"]
    if items := group_size(plan):
        lines += ["", f"item-groups: a fast stream runs {items} items with each launch"]

    memory = as_json(plan)["memory"]
    lines += [
        "",
        f"device memory: {format_bytes(memory['device_bytes'])} for one item "
        f"({format_bytes(memory['unshared_device_bytes'])} without sharing), "
        f"{format_bytes(memory['device_bytes_in_flight'])} with {plan.in_flight} in flight",
    ]
    if program.find(ops.Infer):
        lines.append("that leaves out the models' weights and working memory, which their engines allocate")
    width = max((len(buffer.name) for buffer in plan.layout.places), default=0)
    for buffer, (_, offset) in plan.layout.places.items():
        form = describe(buffer.storage_shape, buffer.dtype)
        size = format_bytes(buffer.nbytes)
        form += ", an output" * (buffer.name in program.outputs)
        lines.append(
            f"  {buffer.name:{width}}  {size:>10}  {buffer.role} in {buffer.memory} at {offset}: {form}"
        )
    return "\n".join(lines)


def _text_steps(schedule: Schedule, indent: str) -> Iterator[str]:
    steps = schedule.steps
    for segment in schedule.segments:
        for index in segment.steps:
            step = steps[index]
            notes: list[str] = [step.method.name] if step.method.name != step.op.kind else []
            notes += (
                ["in a graph"] * segment.graph + ["the host waits"] * step.method.blocking + rewrites_of(step)
            )
            if isinstance(step.op, ops.Computed) and step.op.location and step.op.location.line:
                notes.append(f"line {step.op.location.line}")
            what = step.op.name if step.op.node is None else f"{step.op.kind} {step.op.name}"
            yield f"{indent}{index:3}  stream {step.stream}  {what}" + (
                f"  ({', '.join(notes)})" if notes else ""
            )
            if step.method.why:
                yield f"{indent}{'':17}by the host, because {step.method.why}"
            edges = (step.needs, step.waits, ""), (step.carried_needs, step.carried, " of the previous item")
            for needs, waits, whose in edges:
                for earlier, why in sorted(needs.items()):
                    how = "waits for" if earlier in waits else "follows"
                    reasons = "; ".join(map(str, why[:3])) + "; ..." * (len(why) > 3)
                    yield f"{indent}{'':17}{how} {earlier} ({steps[earlier].op.name}){whose}: {reasons}"
            for label, body in step.cases():
                yield from [f"{indent}{'':17}{label}:"] * bool(label and body.steps)
                yield from _text_steps(body, indent + " " * 15)


def _quoted(*lines: str) -> str:
    escaped = (line.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for line in lines)
    return '"' + "\\n".join(escaped) + '"'


def as_dot(plan: Plan) -> str:
    """Bold edges need an event; dashed ones reach back to the previous item."""
    body = list(_dot_steps(plan.schedule, "step"))
    if plan.setup:
        body += ['subgraph cluster_setup { label="setup";', *_dot_steps(plan.setup.schedule, "setup"), "}"]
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
        for number, (case, body) in enumerate(step.cases()):
            inner = own + "b" * number
            yield f"subgraph cluster_{inner} {{ label={_quoted(step.op.name, *filter(None, [case]))};"
            yield from _dot_steps(body, inner)
            yield "}"

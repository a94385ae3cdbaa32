"""Names what limits a pipeline, the most that mending it could gain, and what to try."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gpuflow import ops
from gpuflow.errors import format_bytes
from gpuflow.tools.profile.model import Profile, Row, bytes_moved, resource_of
from gpuflow.tools.wording import duration

Bound: TypeAlias = Literal["upload", "download", "node", "input", "host"]

#: Something that is busy for this share of the time sets the pace.
_SATURATED = 0.8
#: Steps whose times add up to this much more than the period must be running side by side.
_SIDE_BY_SIDE = 1.1
#: Roughly what the host pays to queue a graph or a step's events, in microseconds.
_SEGMENT_COST = 15.0


@dataclass(frozen=True)
class Verdict:
    bound: Bound
    #: The node that takes the most of the limiting resource, if a node does.
    node: str | None
    #: The share of the time for which that resource is busy.
    busy: float
    #: The rate could rise by at most this factor if the named cause cost nothing.
    most_gain: float
    headline: str
    advice: tuple[str, ...]


class _Part(NamedTuple):
    bound: Bound
    time: float
    #: For the host, which of its phases.
    phase: str = ""
    row: Row | None = None


def judge(profile: Profile) -> Verdict:
    period, parts = profile.period, _parts(profile)
    loads = {name: sum(part.time for part in own) for name, own in parts.items()}
    others = {name: load for name, load in loads.items() if name != "compute"}
    # Kernels that share the GPU add up to more than they hold it for.
    shared = loads["compute"] / period if loads["compute"] > _SIDE_BY_SIDE * period else 1.0
    candidates = others if shared > 1 and max(others.values()) >= _SATURATED * period else loads
    busiest = max(candidates, key=lambda name: loads[name])

    own = parts[busiest]
    cause = max(own, key=lambda part: part.time)
    if busiest == "host":
        reading = sum(part.time for part in own if part.bound == "input")
        wanted = "input" if reading > loads["host"] / 2 else "host"
        cause = max((part for part in own if part.bound == wanted), key=lambda part: part.time)
    saved = cause.time if busiest == "compute" else sum(p.time for p in own if p.bound == cause.bound)

    if profile.backend == "cpu":  # one thread does it all, in turn
        floor = period - saved
    else:
        left = loads | {busiest: loads[busiest] - saved}
        floor = max(load / shared if name == "compute" else load for name, load in left.items())
    gain = max(period / max(floor, period / 1000), 1.0)
    busy = min(loads[busiest] / period, 1.0)
    advice = [*_advice(profile, cause), *(_turns(profile, busy) if profile.backend == "cuda" else ())]
    return Verdict(
        cause.bound,
        cause.row.step.op.node or cause.row.name
        if cause.row and cause.row.step.op.kind not in _ADDED
        else None,
        busy,
        gain,
        f"{_headline(profile, cause, saved)}. At most {gain:.1f}x faster without that cost.",
        tuple(advice),
    )


_ADDED = ("upload", "download")


def _parts(profile: Profile) -> dict[str, list[_Part]]:
    parts: dict[str, list[_Part]] = {"upload": [], "download": [], "compute": [], "host": []}
    rows = [row for row in profile.rows() if row.loop is None]
    for row in rows:
        resource = resource_of(row.step)
        bound: Bound = "node" if resource == "compute" else resource
        parts[resource].append(_Part(bound, row.cost.time, row=row))

    host = profile.host
    if profile.backend == "cpu":
        queue = max(host.queue - profile.work, 0.0)
    else:
        # Submitting an item also holds the host's own steps, and its waits for the GPU before them.
        queued = [row for row in rows if resource_of(row.step) != "host" and not _waits(row)]
        most = sum(row.cost.queueing for row in queued) + _SEGMENT_COST * len(profile.plan.schedule.segments)
        waits = any(row.step.method.blocking or _waits(row) for row in rows) or profile.plan.options.serial
        queue = min(host.queue, most if waits else 2 * most)
    staging: Bound = "input" if profile.reads_files else "host"
    parts["host"] += [
        _Part("input" if profile.reads_files else "host", host.read, "read"),
        _Part(staging, host.stage, "stage"),
        _Part("host", queue, "queue"),
        _Part("host", host.collect, "collect"),
        _Part("host", host.other, "other"),
    ]
    return parts


def _waits(row: Row) -> bool:
    """Whether queueing the step includes waiting for the GPU."""
    body = row.step.body
    if isinstance(row.step.op, ops.Repeat) and body and row.step.method.name == "host loop":
        on_host = any(resource_of(step) == "host" for step in body.walk())
        return bool(row.step.op.until) and not on_host
    return row.step.method.blocking


def _headline(profile: Profile, cause: _Part, time: float) -> str:
    unit = "batch" if profile.plan.program.batch else "item"
    share = f"{duration(time)} of the {duration(profile.period)} per {unit}"
    if cause.bound == "input":
        return f"Bound by reading the input: it takes {share}"
    if cause.bound == "host":
        doing = f"'{cause.row.name}'" if cause.row else _PHASES[cause.phase]
        return f"Bound by the host: it works for {share}, most of all on {doing}"
    assert cause.row
    if cause.bound == "node":
        return f"Bound by the node '{cause.row.name}': it takes {share}"
    rows = [row for row in profile.rows() if row.loop is None and resource_of(row.step) == cause.bound]
    nbytes = sum(bytes_moved(row.step.op) or 0 for row in rows)
    speed = f" at {nbytes / time / 1e3:.1f} GB/s" if time else ""
    return f"Bound by {cause.bound}: moving {format_bytes(nbytes)}{speed} takes {share}"


_PHASES = {
    "read": "taking items",
    "stage": "copying inputs into pinned memory",
    "queue": "queueing the steps",
    "collect": "copying the results out",
    "other": "the overhead of each item",
}


def _advice(profile: Profile, cause: _Part) -> list[str]:
    if cause.row:
        return _advice_on_step(profile, cause.row)
    if cause.bound == "input":
        return [
            "Store the input as .npy or raw files in the buffer's own dtype, so that nothing is decoded or "
            "converted, on a local disk.",
            "Read a narrower dtype, and widen it in a kernel.",
        ]
    if cause.phase == "stage":
        return ["From Python, pass arrays from gpuflow.pinned_empty, which need no staging."]
    if cause.phase == "collect":
        return ["Return less, or keep the results on the GPU with outputs_on='device'."]
    advice = ["Give each item more work: larger buffers, or 'batch: true'."]
    calls = [
        row.name for row in profile.rows() if row.step.op.kind == "call" and not row.step.method.capturable
    ]
    if profile.backend == "cuda" and not profile.plan.options.graph:
        advice.insert(0, "Use CUDA graphs: leave out --no-graph and --serial.")
    elif calls:
        advice.insert(0, f"If '{calls[0]}' queues the same GPU work each time, give it 'capture: true'.")
    return advice


def _advice_on_step(profile: Profile, row: Row) -> list[str]:
    op, resource = row.step.op, resource_of(row.step)
    if isinstance(op, ops.Call) and resource == "host":
        return [f"Make '{op.name}' a kernel, or a call with 'arrays: cupy' or 'arrays: torch'."]
    if row.step.method.blocking:
        return [f"The host waits for '{op.name}'; use 'memory: pinned' in place of 'memory: host'."]
    if resource == "upload":
        return [
            "Send fewer bytes: upload a narrower dtype and widen it in a kernel.",
            "Give data that is the same for every item an 'init' and leave it out of 'inputs'.",
        ]
    if resource == "download":
        return [
            "Bring back fewer bytes: reduce, crop or narrow the result in a kernel.",
            "List a running total in 'final', or keep results on the GPU with outputs_on='device'.",
        ]
    if isinstance(op, ops.Launch):
        return _advice_on_kernel(profile, op)
    if isinstance(op, ops.Infer):
        return ["Try a larger batch, a float16 model, or another 'engine' (tensorrt is often the fastest)."]
    if isinstance(op, ops.Repeat):
        inside = [other for other in profile.rows() if other.loop == op.name and not other.step.body]
        slowest = max(inside, key=lambda other: other.cost.time)
        return [f"Most of the loop is '{slowest.name}'.", *_advice_on_step(profile, slowest)]
    if isinstance(op, ops.Call):
        return [f"See which kernels '{op.name}' runs, with --nsys."]
    return [f"Let the kernels use the region where it is, in place of '{op.name}'."]


def _advice_on_kernel(profile: Profile, op: ops.Launch) -> list[str]:
    threads, blocks, sm_count = math.prod(op.block), math.prod(op.grid), profile.plan.program.target.sm_count
    advice = []
    if threads < 64 or threads % 32:
        advice.append(f"A block of {threads} threads leaves much of the GPU idle; try 128 or 256.")
    if blocks < sm_count and profile.backend == "cuda":
        advice.append(f"Its {blocks} blocks cannot fill {sm_count} SMs; split the work more finely.")
    if op.block_candidates or op.define_candidates:
        advice.append("Run gpuflow tune.")
    else:
        advice.append("List candidates, as in 'tune: {block: [[128], [256], [512]]}', and run gpuflow tune.")
    return [*advice, f"Look inside '{op.name}' with Nsight Compute."]


def _turns(profile: Profile, busy: float) -> list[str]:
    """Why nothing is busy all the time."""
    if busy >= _SATURATED:
        return []
    plan = profile.plan
    opening = f"Even that is busy only {busy:.0%} of the time, so the steps take turns"
    if plan.in_flight == 1:
        return [f"{opening}: one item is in flight. Try --in-flight 4."]
    if blocking := [step.op.name for step in plan.schedule.walk() if step.method.blocking]:
        return [f"{opening}: the host waits at '{blocking[0]}', and queues nothing meanwhile."]
    for step in plan.schedule.steps:
        for reasons in step.carried_needs.values():
            return [f"{opening}: '{step.op.name}' waits for the item before ({reasons[0]})."]
    return [f"{opening}, or are too short to hide the gaps between them. Try more work for each item."]

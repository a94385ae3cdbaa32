"""Names what limits a pipeline, the most that mending it could gain, and what to try."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gpuflow import ops
from gpuflow.errors import format_bytes
from gpuflow.tools.profile.advice import advice_on, why_in_turns
from gpuflow.tools.profile.model import Profile, Row, resource_of
from gpuflow.tools.wording import duration

Bound: TypeAlias = Literal["upload", "download", "node", "input", "host"]

#: Something that is busy for this share of the time sets the pace.
_SATURATED = 0.8
#: Steps whose times add up to this much more than the period must be running side by side.
_SIDE_BY_SIDE = 1.1
#: A node with less than this share of all the computing is not the cause by itself.
_DOMINANT = 0.15
#: Roughly what the host pays to queue a graph or a step's events, in microseconds.
_SEGMENT_COST = 15.0
#: The same for staging a sample, however small it is.
_STAGING_COST = 10.0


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
        floor = max(period - saved, min(profile.work - saved, period))
    else:
        left = loads | {busiest: loads[busiest] - saved}
        if shared > 1 and busiest != "compute":  # the GPU may have room for more side by side
            shared = max(shared, profile.plan.schedule.stream_count * profile.plan.in_flight)
        floor = max(load / shared if name == "compute" else load for name, load in left.items())
    gain = max(period / max(floor, period / 1000), 1.0)
    busy = min(loads[busiest] / period, 1.0)
    headline, advice = (
        _headline(profile, cause, saved),
        advice_on(profile, cause.bound, cause.phase, cause.row),
    )
    if cause.bound == "node" and cause.row and cause.time < _DOMINANT * loads["compute"]:
        longest = f"the longest, '{cause.row.name}', takes {_share(profile, saved)}"
        headline = f"Bound by {len(own):,} nodes together; {longest}"
        advice = ["No one node matters much: fuse neighbouring kernels, or give each item more work."]
    if profile.backend == "cuda" and busy < _SATURATED:
        advice.append(why_in_turns(profile.plan, busy))
    op = cause.row.step.op if cause.row else None
    node = None if op is None or isinstance(op, ops.Transfer) else op.node or op.name
    headline += f". At most {gain:.1f}x faster without that cost."
    return Verdict(cause.bound, node, busy, gain, headline, tuple(advice))


def _parts(profile: Profile) -> dict[str, list[_Part]]:
    parts: dict[str, list[_Part]] = {"upload": [], "download": [], "compute": [], "host": []}
    rows = [row for row in profile.rows() if row.loop is None]
    for row in rows:
        resource = row.resource
        bound: Bound = "node" if resource == "compute" else resource
        parts[resource].append(_Part(bound, row.cost.time, row=row))

    host = profile.host
    if profile.backend == "cpu":
        queue = max(host.queue - profile.work, 0.0)
    else:
        # Submitting an item also holds the host's own steps, and its waits for the GPU before them.
        queued = [row for row in rows if row.resource != "host" and not _waits(row)]
        most = sum(row.cost.queueing for row in queued) + _SEGMENT_COST * len(profile.plan.schedule.segments)
        waits = any(row.step.method.blocking or _waits(row) for row in rows) or profile.plan.options.serial
        queue = min(host.queue, most if waits else 2 * most)
    staging: Bound = "input" if profile.reads_files else "host"
    decoded = bool(profile.decoding and profile.backend == "cuda")
    fixed = min(host.stage, _STAGING_COST * profile.plan.program.rows)
    if profile.decoding and decoded:  # beside the host, which only waits for it
        parts["decoders"] = [_Part("input", profile.decoding.time)]
    else:
        parts["host"].append(_Part(staging, host.read, "read"))
    parts["host"] += [
        _Part("host" if decoded else staging, host.stage - fixed, "stage"),
        _Part("host", queue, "queue"),
        _Part("host", host.collect, "collect"),
        _Part("host", host.other + fixed, "other"),
    ]
    return parts


def _waits(row: Row) -> bool:
    """Whether queueing the step includes waiting for the GPU."""
    if (op := row.step.op).bodies and not row.step.method.capturable:
        on_host = any(resource_of(step) == "host" for step in row.step.inner())
        return not (on_host or (isinstance(op, ops.Repeat) and not (op.while_ or op.until)))
    return row.step.method.blocking


def _share(profile: Profile, time: float) -> str:
    unit = "batch" if profile.plan.program.batch else "item"
    if time > profile.period:  # it overlaps itself, in other items
        return f"{duration(time)} by itself, and one {unit} ends every {duration(profile.period)}"
    return f"{duration(time)} of the {duration(profile.period)} per {unit}"


def _headline(profile: Profile, cause: _Part, time: float) -> str:
    share = _share(profile, time)
    if cause.bound == "input":
        return f"Bound by {'decoding' if profile.decoding else 'reading'} the input: it takes {share}"
    if cause.bound == "host":
        doing = f"'{cause.row.name}'" if cause.row else _PHASES[cause.phase]
        return f"Bound by the host: it works for {share}, most of all on {doing}"
    assert cause.row
    if cause.bound == "node":
        return f"Bound by the node '{cause.row.name}': it takes {share}"
    rows = [row for row in profile.rows() if row.loop is None and row.resource == cause.bound]
    nbytes = sum(row.nbytes or 0 for row in rows)
    speed = f" at {nbytes / time / 1e3:.1f} GB/s" if time else ""
    return f"Bound by {cause.bound}: moving {format_bytes(nbytes)}{speed} takes {share}"


_PHASES = {
    "read": "taking items",
    "stage": "copying inputs into pinned memory",
    "queue": "queueing the steps",
    "collect": "copying the results out",
    "other": "the overhead of each item",
}

"""A profile's timeline in the Trace Event format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import json
from typing import Any

from gpuflow.tools.profile.model import Profile

_HOST, _DEVICE = 1, 2


def as_trace(profile: Profile) -> str:
    """The host's phases have one track, and each stream of each item in flight has one."""
    schedule = profile.plan.schedule
    steps = {step.op.name: step for step in schedule.steps}
    tracks = {(_HOST, 0): "main thread"}
    ends: dict[tuple[int, int], float] = {}
    events: list[dict[str, Any]] = []
    for span in profile.spans:
        track, category, details = (_HOST, 0), "host", {}
        if span.slot is not None:
            step = steps[span.name]
            track, category = (_DEVICE, 1 + span.slot * schedule.stream_count + step.stream), step.op.kind
            tracks[track] = f"slot {span.slot} stream {step.stream}"
            details = {"own_time_us": round(profile.costs[span.name].time, 3)}
        # Viewers drop slices that overlap on a track, as rounding could make them.
        start = max(round(span.start, 3), ends.get(track, 0.0))
        ends[track] = max(round(span.end, 3), start)
        place = {"pid": track[0], "tid": track[1], "ts": start, "dur": round(ends[track] - start, 3)}
        events.append(
            {"name": span.name, "cat": category, "ph": "X", **place, "args": {"item": span.item, **details}}
        )
    names = [
        {"name": "process_name", "ph": "M", "pid": process, "args": {"name": name}}
        for process, name in ((_HOST, "host"), (_DEVICE, profile.description))
    ]
    names += (
        {"name": "thread_name", "ph": "M", "pid": process, "tid": thread, "args": {"name": name}}
        for (process, thread), name in sorted(tracks.items())
    )
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": [*names, *events]})

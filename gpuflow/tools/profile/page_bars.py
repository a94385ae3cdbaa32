"""The timeline and the memory map: rows of bars."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from gpuflow.errors import format_bytes
from gpuflow.plan.model import Arena
from gpuflow.tensor import Buffer, describe
from gpuflow.tools.profile.markup import Markup, colour, element
from gpuflow.tools.profile.model import Profile, Span, resource_of
from gpuflow.tools.wording import duration

_GROUPS = ("main thread", "host", "upload", "compute", "download")
#: Bars that overlap by less than this, in microseconds, share a lane.
_SLACK = 0.5
#: A bar under this share of the timeline would vanish if it were pale.
_THIN = 0.003


def _bar(text: str, start: float, end: float, whole: float, paint: str, **attributes: object) -> Markup:
    place = f"left:{100 * start / whole:.4f}%;width:{100 * (end - start) / whole:.4f}%"
    return element(
        "div", element("span", text), class_="bar", style=f"{place};background:{paint}", **attributes
    )


def _lane(label: str, bars: Iterable[Markup]) -> Markup:
    return element(
        "div", element("div", label, class_="label"), element("div", bars, class_="track"), class_="lane"
    )


def _axis(whole: float) -> Markup:
    step = 10 ** math.floor(math.log10(whole / 4))
    step *= next(factor for factor in (1, 2, 5, 10) if whole / (step * factor) <= 10)
    ticks = (
        element("div", duration(step * count), class_="tick", style=f"left:{100 * step * count / whole:.3f}%")
        for count in range(math.ceil(0.95 * whole / step))
    )
    return _lane("", ticks)


def timeline(profile: Profile) -> Markup:
    resources = {step.op.name: resource_of(step) for step in profile.plan.schedule.steps}
    lanes: dict[str, list[list[Span]]] = defaultdict(list)
    for span in profile.spans:
        group = "main thread" if span.slot is None else resources[span.name]
        free = next((lane for lane in lanes[group] if lane[-1].end <= span.start + _SLACK), None)
        if free is None:
            lanes[group].append(free := [])
        free.append(span)
    whole = max(span.end for span in profile.spans)

    def bar(span: Span) -> Markup:
        length, paint = span.end - span.start, colour(span.item)
        tip = f"{span.name}, item {span.item}: {duration(length)}"
        if span.slot is None:
            pale = span.name == "wait"
            return _bar(span.name, span.start, span.end, whole, paint + "44" * pale, title=tip)
        own = profile.costs[span.name].time
        held = 100 * max(1 - own / length, 0) if length > 0 and profile.backend == "cuda" else 0
        if length > _THIN * whole:
            paint = f"linear-gradient(90deg,{paint}44 {held:.0f}%,{paint} {held:.0f}%)"
        tip += f" ({duration(own)} by itself)"
        return _bar(span.name, span.start, span.end, whole, paint, title=tip, data_step=span.name)

    rows = (
        _lane("" if number else group, map(bar, lane))
        for group in _GROUPS
        for number, lane in enumerate(lanes[group])
    )
    return element("div", _axis(whole), rows, class_="zoomed")


def memory_map(profile: Profile) -> Markup:
    """A row for each block of memory. A buffer's bar reaches from its first step to its last."""
    plan = profile.plan
    steps = plan.schedule.steps
    lives: dict[Buffer, list[int]] = defaultdict(list)
    for index, step in enumerate(steps):
        for use in step.op.uses:
            lives[use.region.buffer].append(index)
    blocks: dict[tuple[Arena, int], list[Buffer]] = defaultdict(list)
    for buffer, place in plan.layout.places.items():
        if buffer.nbytes:
            blocks[place].append(buffer)
    whole = len(steps) or 1

    def bar(buffer: Buffer, offset: int) -> Markup:
        used = lives[buffer] if buffer.role != "state" else []
        start, end = (used[0], used[-1] + 1) if used else (0, whole)
        form = describe(buffer.storage_shape, buffer.dtype)
        tip = f"{buffer.name}: {form}, {format_bytes(buffer.nbytes)} of {buffer.role} at offset {offset}"
        paint = colour(("input", "state", "scratch").index(buffer.role))
        return _bar(buffer.name, start, end, whole, paint, title=tip)

    sizes = {place: max(buffer.nbytes for buffer in buffers) for place, buffers in blocks.items()}
    rows = (
        _lane(f"{format_bytes(sizes[arena, at])} {arena.space}", (bar(it, at) for it in blocks[arena, at]))
        for arena, at in sorted(blocks, key=lambda place: (place[0].space, -sizes[place]))
    )
    return element("div", rows, class_="zoomed")

"""The race checker. It shares no code with the scheduler, and trusts none of the plan's recorded reasons.

Sets of steps are integers, with a bit for each place from top to bottom; a second item takes the bits above.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from gpuflow import ops
from gpuflow.errors import RunError
from gpuflow.plan.model import Arena, Plan, Schedule, Segment, Step
from gpuflow.tensor import Buffer, Region


class RaceError(RunError):
    def __init__(self, problem: str) -> None:
        super().__init__(f"the plan is not safe: {problem}. This is a fault in gpuflow; --serial avoids it")


def check(plan: Plan) -> None:
    """Raises unless the plan gives the result of running its ops from top to bottom, item after item."""
    for before in _check_schedule(plan.schedule, nested=False):
        _check_sharing(plan, before)


def _check_schedule(schedule: Schedule, nested: bool) -> list[list[int]]:
    steps = schedule.steps
    conflicts, state_conflicts = _conflicts(steps)
    as_listed = [Segment(range(i, i + 1), False, step.stream, step.waits) for i, step in enumerate(steps)]
    views = []
    for segments in (as_listed, schedule.segments):
        before, ends = _precedence(steps, segments, None)
        for step, known, conflicting in zip(steps, before, conflicts, strict=True):
            _require(conflicting & ((1 << step.rank) - 1), known, step, steps, "")
        if not nested and any(state_conflicts):
            later, _ = _precedence(steps, segments, before)
            for step, known, conflicting in zip(steps, later, state_conflicts, strict=True):
                _require(conflicting, known, step, steps, " of the previous item")
        views.append(before)

    finished = 0
    for index, segment in enumerate(schedule.segments):
        if segment.stream == 0 or index in schedule.joins:
            finished |= ends[index]
    if finished != (1 << len(steps)) - 1:
        raise RaceError("an item counts as finished while one of its steps may still run")
    for step in steps:
        for body in step.bodies:
            _check_schedule(body, nested=True)
    return views


def _require(wanted: int, known: int, step: Step, steps: Sequence[Step], of_item: str) -> None:
    if missing := wanted & ~known:
        other = next(other for other in steps if other.rank == missing.bit_length() - 1)
        raise RaceError(f"nothing makes '{step.op.name}' wait for '{other.op.name}'{of_item}")


def _precedence(
    steps: Sequence[Step], segments: Sequence[Segment], previous_item: list[int] | None
) -> tuple[list[int], list[int]]:
    """What is over when each step starts, and when each segment ends."""
    shift = 0 if previous_item is None else len(steps)
    before: list[int] = []
    ends: list[int] = []
    stream_ends: dict[int, int] = {}
    for segment in segments:
        if segment.steps.start != len(before) or any(wait >= len(ends) for wait in segment.waits):
            raise RaceError("a wait is queued before the event that it waits for")
        entry = stream_ends.get(segment.stream, 0)
        for wait in segment.waits:
            entry |= ends[wait]
        inner_ends: dict[int, int] = {}
        for index in segment.steps:
            step = steps[index]
            known = inner_ends.get(step.stream, entry)
            for wait in step.waits:
                if segment.steps.start <= wait < index:
                    known |= before[wait] | 1 << shift + steps[wait].rank
            if previous_item is not None:
                for wait in step.carried:
                    known |= previous_item[wait] | 1 << steps[wait].rank
            before.append(known)
            inner_ends[step.stream] = known | 1 << shift + step.rank
        for known in inner_ends.values():
            entry |= known
        ends.append(entry)
        stream_ends[segment.stream] = entry
    return before, ends


def _conflicts(steps: Sequence[Step]) -> tuple[list[int], list[int]]:
    """For each step, the steps that it may not run beside; and those of them that it meets in state."""
    users: dict[Buffer, dict[Region, list[int]]] = {}
    ranks: dict[str, int] = {}
    for step in steps:
        for region, access in step.op.uses:
            users.setdefault(region.buffer, {}).setdefault(region, [0, 0])[access.writes] |= 1 << step.rank
        ranks.update(dict.fromkeys(step.op.names, step.rank))

    nearby: dict[Region, list[int]] = {}
    for regions in users.values():
        nearby.update((region, list(own)) for region, own in regions.items())
        if any(writers for _, writers in regions.values()):
            for one, other in _overlapping_pairs(list(regions)):
                for side in (0, 1):
                    nearby[one][side] |= regions[other][side]
                    nearby[other][side] |= regions[one][side]

    conflicts, state_conflicts = [], []
    for step in steps:
        found = in_state = 0
        for region, access in step.op.uses:
            readers, writers = nearby[region]
            found |= (met := readers | writers if access.writes else writers)
            if region.buffer.role == "state":
                in_state |= met
        for name in step.op.after:
            found |= 1 << ranks.get(name, step.rank)
        conflicts.append(found)
        state_conflicts.append(in_state)
    return conflicts, state_conflicts


def _overlapping_pairs(regions: list[Region]) -> Iterator[tuple[Region, Region]]:
    """A sweep over the bytes. Where many spans cross, as columns do, their place in a row decides."""
    if len(regions) < 2:
        return
    regions.sort(key=lambda region: region.offset)
    starts = np.array([region.offset for region in regions])
    reaches = np.searchsorted(starts, [region.end for region in regions]).tolist()
    in_rows: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    for index, (region, reach) in enumerate(zip(regions, reaches, strict=True)):
        others: Sequence[int] = range(index + 1, reach)
        if len(others) > 16 and not region.contiguous:
            row = max(
                stride for length, stride in zip(region.shape, region.strides, strict=True) if length > 1
            )
            if row not in in_rows:
                firsts = starts % row
                in_rows[row] = firsts, firsts + [_width_in_row(other, row) for other in regions]
            firsts, lasts = (bound[index:reach] for bound in in_rows[row])
            if lasts[0] <= row:
                near = (lasts > row) | ((firsts < lasts[0]) & (lasts > firsts[0]))
                others = (np.flatnonzero(near)[1:] + index).tolist()
        yield from ((region, regions[other]) for other in others if region.overlaps(regions[other]))


def _width_in_row(region: Region, row: int) -> int:
    inner = (
        (length - 1) * stride
        for length, stride in zip(region.shape, region.strides, strict=True)
        if stride % row
    )
    return sum(inner) + region.dtype.itemsize


def _check_sharing(plan: Plan, before: list[int]) -> None:
    """Paints each arena with its buffers in the order of use: each must follow whatever it paints over."""
    steps, program = plan.schedule.steps, plan.program
    users: dict[Buffer, list[int]] = {}
    for index, step in enumerate(steps):
        for buffer in {use.region.buffer for use in step.op.uses}:
            users.setdefault(buffer, []).append(index)
    transferred = {(step.op.kind, step.op.port) for step in steps if isinstance(step.op, ops.Transfer)}
    in_place = {
        program.endpoints[name].region.buffer
        for kind, names in (("upload", program.fed), ("download", program.fetched))
        for name in names
        if (kind, name) not in transferred
    }

    arenas: dict[Arena, list[tuple[Buffer, int]]] = {}
    for buffer, (arena, offset) in plan.layout.places.items():
        if arena.state != (buffer.role == "state") or offset + buffer.nbytes > plan.layout.sizes[arena]:
            raise RaceError(f"'{buffer.name}' lies outside its memory")
        arenas.setdefault(arena, []).append((buffer, offset))
    for arena, placed in arenas.items():
        placed.sort(key=lambda entry: users.get(entry[0], [0])[0])
        edges = sorted({edge for buffer, offset in placed for edge in (offset, offset + buffer.nbytes)})
        cell = {edge: position for position, edge in enumerate(edges)}
        painted: list[Buffer | None] = [None] * len(edges)
        for buffer, offset in placed:
            cells = slice(cell[offset], cell[offset + buffer.nbytes])
            for other in filter(None, set(painted[cells])):
                wanted = sum(1 << steps[index].rank for index in users.get(other, ()))
                always_live = arena.state or buffer in in_place or other in in_place
                if always_live or any(wanted & ~before[index] for index in users.get(buffer, ())):
                    raise RaceError(f"'{buffer.name}' shares memory with '{other.name}', which may be in use")
            painted[cells] = [buffer] * (cells.stop - cells.start)

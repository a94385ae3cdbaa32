"""Passes that make a plan faster and leave its results as they are. ``Options.disable`` switches each off."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from gpuflow import ops
from gpuflow.kernels.limits import generation
from gpuflow.kernels.programmatic import supports_programmatic
from gpuflow.plan import hazards, methods
from gpuflow.plan.model import Plan, Schedule, Step

#: Fewer copies than this gain too little to give up their separate edges.
MERGED_COPIES = 8
_ITEMS_IN_FLIGHT = 4
_GROUP_ITEMS = 16
#: A launch counts for little beside an item with more steps, or with more bytes in and out, than these.
_GROUP_STEPS = 16
_GROUP_BYTES = 2 * methods.SMALL_COPY_BYTES


def _mergeable(op: ops.Op) -> bool:
    return isinstance(op, ops.Copy) and all(
        pair.source.nbytes <= methods.SMALL_COPY_BYTES
        and pair.source.contiguous
        and pair.destination.contiguous
        and not methods.is_blocking(pair)
        for pair in op.pairs
    )


def merge_copies(program: Sequence[ops.Op]) -> Sequence[ops.Op]:
    """Joins neighbouring small copies that follow the same ops, and so cannot depend on each other."""
    mergeable = [op.stream is None and _mergeable(op) for op in program]
    if sum(mergeable) < MERGED_COPIES:
        return program
    needs = hazards.within_item(program)
    merged: list[ops.Op] = []
    for key, indexes in itertools.groupby(
        range(len(program)), lambda i: needs[i].keys() if mergeable[i] else None
    ):
        run = [program[index] for index in indexes]
        parts = tuple(op for op in run if isinstance(op, ops.Copy))
        if key is None or len(run) < MERGED_COPIES:
            merged += run
            continue
        merged.append(
            replace(
                parts[0],
                name=f"{parts[0].name} .. {parts[-1].name}",
                uses=tuple(use for part in parts for use in part.uses),
                after=tuple(dict.fromkeys(name for part in parts for name in part.after)),
                pairs=tuple(pair for part in parts for pair in part.pairs),
                parts=parts,
            )
        )
    return merged


def _can_wait(step: Step, most_blocks: int) -> bool:
    """Whether the step is one small kernel that can be made to wait before it touches memory."""
    op = step.op
    if not isinstance(op, ops.Launch):
        return step.method.rewrite == "small-copies"
    # Waiting blocks hold their SMs. Module variables and textures have caches that the wait does not refresh.
    return (
        math.prod(op.grid) <= most_blocks
        and not (
            op.kernel.uses or op.symbols or op.scalars or op.cooperative or op.cluster or op.kernel.cluster
        )
        and all(isinstance(argument, ops.Packed) for argument in op.arguments)
        and supports_programmatic(op.module)
    )


def launch_programmatically(schedule: Schedule, target: ops.Target) -> Schedule:
    """Marks each kernel in a graph whose only edge comes from the small kernel before it on its stream."""
    if generation(target.arch) < 90:
        return schedule
    steps = list(schedule.steps)
    recorded = {earlier for step in steps for earlier in step.carried}
    for segment in schedule.segments:
        ready: dict[int, bool] = {}
        branches = len(
            {steps[index].stream for index in segment.steps if isinstance(steps[index].op, ops.Launch)}
        )
        # Blocks that start early are placed before others have left, so busy branches end up sharing SMs.
        most_blocks = target.sm_count if branches < 2 else target.sm_count // (branches * _ITEMS_IN_FLIGHT)
        for index in segment.steps if segment.graph else ():
            step = steps[index]
            small = _can_wait(step, most_blocks)
            joined = step.carried or any(earlier in segment.steps for earlier in step.waits)
            if small and ready.get(step.stream) and not joined:
                steps[index] = replace(step, programmatic=True)
            ready[step.stream] = small and index not in recorded
    return replace(schedule, steps=tuple(steps))


def lone_segments(plan: Plan) -> list[int]:
    """The graphs that are captured a second time, for ``Executor.run``, without their events between items.

    Each such event costs a graph's launch more than two kernels do, and orders nothing when no other item
    is in flight. A batch always takes the way of a stream.
    """
    if plan.in_flight == 1 or plan.program.batch or not plan.options.allows("lone-item"):
        return []
    steps = plan.schedule.steps
    tied = {end for index, step in enumerate(steps) for earlier in step.carried for end in (earlier, index)}
    return [
        number
        for number, segment in enumerate(plan.schedule.segments)
        if segment.graph and not tied.isdisjoint(segment.steps)
    ]


def group_size(plan: Plan) -> int:
    """How many items a fast stream may run with one launch; 0 if it may not.

    The stream then takes more items ahead, so they must have no effect but their results, and the user must
    not have said how many may be in flight.
    """
    program, options, steps = plan.program, plan.options, plan.schedule.steps
    moved = [step.op.region.nbytes for step in steps if isinstance(step.op, ops.Transfer)]
    suitable = (
        options.allows("item-groups")
        and options.in_flight is None
        and plan.in_flight > 1
        and not (program.batch or program.written_state)
        and [segment.graph for segment in plan.schedule.segments] == [True]
        and len(steps) <= _GROUP_STEPS
        and not any(step.op.has_runner or step.bodies for step in steps)
        and len(moved) == len(program.fed) + len(program.fetched)
        and sum(moved) <= _GROUP_BYTES
    )
    return _GROUP_ITEMS if suitable else 0

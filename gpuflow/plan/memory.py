"""Lays memory out once. Two buffers share bytes only if the schedule already keeps them apart."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from gpuflow.plan.model import Arena, Layout, Step
from gpuflow.plan.streams import Timeline
from gpuflow.tensor import Buffer, align

#: How many of the blocks freed last a buffer considers. Bounds the work on huge pipelines.
_CANDIDATES = 128


@dataclass
class _Life:
    #: For each stream, what is over before any use starts; and the last use on it.
    before: list[int]
    last: dict[int, int]
    start: int


@dataclass(eq=False)
class _Block:
    size: int = 0
    buffers: list[Buffer] = field(default_factory=list)
    last: dict[int, int] = field(default_factory=dict)

    def is_free_for(self, life: _Life) -> bool:
        return all(
            stream < len(life.before) and life.before[stream] >= use for stream, use in self.last.items()
        )


def arena_of(buffer: Buffer) -> Arena:
    state = buffer.role == "state"
    match buffer.memory:
        case "managed":
            return Arena("managed", state, buffer.name)
        case "pinned" | "mapped":
            return Arena("pinned", state)
    return Arena("host" if buffer.memory == "host" else "device", state)


def lay_out(
    steps: Sequence[Step], timeline: Timeline, kept: Collection[Buffer], share: bool, guard: int
) -> Layout:
    """``kept`` buffers exist whether or not a step uses them, and are never shared."""
    lives: dict[Buffer, _Life] = {}
    for index, (step, clock) in enumerate(zip(steps, timeline.clocks, strict=True)):
        for buffer in dict.fromkeys(use.region.buffer for use in step.op.uses):
            # Data that the caller lends may be copied into an input before any step runs.
            life = lives.setdefault(buffer, _Life([] if buffer.role == "input" else clock, {}, index))
            if step.stream not in life.last:
                life.before = list(map(min, life.before, clock))
            life.last[step.stream] = index

    blocks: dict[Arena, list[_Block]] = {}
    shareable: dict[Arena, list[tuple[Buffer, _Life]]] = {}
    for buffer in dict.fromkeys([*lives, *kept]):
        if buffer.memory == "module":
            continue
        if share and buffer not in kept and buffer.role != "state":
            shareable.setdefault(arena_of(buffer), []).append((buffer, lives[buffer]))
        else:
            blocks.setdefault(arena_of(buffer), []).append(_Block(buffer.nbytes, [buffer]))
    for arena, buffers in shareable.items():
        blocks.setdefault(arena, []).extend(_shared_blocks(buffers))

    places, sizes = {}, {}
    for arena, own in blocks.items():
        offset = 0
        for block in own:
            offset += align(guard)
            places.update(dict.fromkeys(block.buffers, (arena, offset)))
            offset += align(block.size + guard)
        sizes[arena] = offset
    return Layout(places, sizes)


def _shared_blocks(buffers: Iterable[tuple[Buffer, _Life]]) -> list[_Block]:
    """Best fit, in the order of first use. When no free block is large enough, the largest one grows."""
    blocks: list[_Block] = []
    busy: list[tuple[int, int, _Block]] = []
    idle: list[_Block] = []
    for turn, (buffer, life) in enumerate(buffers):
        while busy and busy[0][0] < life.start:
            idle.append(heapq.heappop(busy)[2])
        size = buffer.nbytes
        free = [index for index in range(len(idle))[-_CANDIDATES:] if idle[index].is_free_for(life)]
        if free:
            block = idle.pop(
                min(free, key=lambda index: (idle[index].size < size, abs(idle[index].size - size)))
            )
        else:
            blocks.append(block := _Block())
        block.size, block.last = max(block.size, size), life.last
        block.buffers.append(buffer)
        heapq.heappush(busy, (max(life.last.values()), turn, block))
    return blocks

"""Decides which stages share a kernel, and which values never reach memory. It changes no bit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from gpuflow.compute import expr, indexes
from gpuflow.compute.builder import in_place
from gpuflow.compute.expr import INDEX, Expr
from gpuflow.compute.kernel import Kernel
from gpuflow.compute.stages import Dense, Stage, Store, is_too_large, overlap
from gpuflow.compute.values import Value
from gpuflow.tensor import Buffer, Region

Unit: TypeAlias = Kernel | Dense
#: A value is computed anew for each use if that takes no more loads and other primitives than these.
_CHEAP_LOADS, _CHEAP_STEPS = 2, 6
_COSTLY = (
    "loop",
    "exp",
    "log",
    "sin",
    "cos",
    "tan",
    "erf",
    "power",
    "arctan",
    "random",
    "sort",
)  # as names start
#: A value of so many elements, and so many times those it is made from, is computed up to so many times.
_LARGE, _GROWTH, _RECOMPUTED = 2**18, 16, 8
#: How many earlier kernels a stage may join.
_LOOK_BACK = 16


def fuse(stages: Sequence[Stage], live: Collection[Buffer], elsewhere: Collection[Buffer] = ()) -> list[Unit]:
    """``live`` buffers are needed afterwards. Those ``elsewhere`` are used by other kinds of node."""
    remaining = _without_unread(list(stages), live)
    place = 0
    while place < len(remaining):
        if not (_inline(remaining, place, live) or _redirect(remaining, place, live)):
            place += 1
    units: list[Unit] = []
    for stage in remaining:
        _join(units, stage if isinstance(stage, Dense) else Kernel((stage,)), elsewhere)
    needed = set(live)
    for place, unit in reversed(list(enumerate(units))):
        units[place] = unit = (
            unit if isinstance(unit, Dense) else replace(unit, needed=frozenset(needed & unit.written))
        )
        needed.update(_buffers(unit.reads))
    return [unit for unit in units if unit.writes]


def _buffers(regions: Iterable[Region]) -> set[Buffer]:
    return {region.buffer for region in regions}


def _without_unread(stages: list[Stage], live: Collection[Buffer]) -> list[Stage]:
    needed, kept = set(live), []
    for stage in reversed(stages):
        if needed & _buffers(stage.writes):
            needed.update(_buffers(stage.reads))
            kept.append(stage)
    return kept[::-1]


def _readers(stages: list[Stage], place: int, region: Region, live: Collection[Buffer]) -> list[int] | None:
    """Those that see what ``place`` writes, if nothing else does, and its inputs last until they have run."""
    readers, spoilt = [], False
    for later, stage in enumerate(stages[place + 1 :], place + 1):
        if overlap(stage.reads, [region]):
            if spoilt:
                return None
            readers.append(later)
        if isinstance(stage, Store) and stage.fills == region:
            return readers
        if overlap(stage.writes, [region]):
            return None
        spoilt = spoilt or overlap(stage.writes, stages[place].reads)
    return None if region.buffer in live else readers


def _is_cheap(store: Store) -> bool:
    parts = [part for part in expr.walk([store.value]) if part.dtype != INDEX and part.op != "constant"]
    steps = [
        part.param if part.op == "call" else part.op
        for part in parts
        if part.op not in ("below", "select", "cast", "length")
    ]
    if store.size == 1:  # a thread pays once, however many elements it takes
        return "loop" not in steps and len(steps) <= 4 * _CHEAP_STEPS
    loads = steps.count("load")
    return (
        loads <= _CHEAP_LOADS
        and len(steps) - loads <= _CHEAP_STEPS
        and not any(it.startswith(_COSTLY) for it in steps)
    )


def _most_computed(store: Store) -> int:
    """How many of its elements it pays to compute, in place of storing each once."""
    has_grown = store.size >= max(_LARGE, _GROWTH * sum(region.size for region in store.reads))
    return store.size * (_RECOMPUTED if has_grown and not expr.find("loop", [store.value]) else 1)


def _inline(stages: list[Stage], place: int, live: Collection[Buffer]) -> bool:
    """Puts a stage's value in place of each load of it, and removes the stage."""
    store = stages[place]
    if not isinstance(store, Store) or not (region := store.fills):
        return False
    if (readers := _readers(stages, place, region, live)) is None:
        return False

    def value_at(load: Expr) -> Expr:
        return indexes.at([store.value], load.args)[0] if load.param == region else load

    changed, computed = {}, 0
    for later in readers:
        if not isinstance(reader := stages[later], Store):
            return False
        for load in reader.loads:
            if load.param == region:
                in_loop = any(not name.startswith("axis") for name in load.free)
                computed += reader.size + store.size * in_loop
        if computed > store.size and computed > _most_computed(store) and not _is_cheap(store):
            return False
        if any(load.param != region and load.param.overlaps(region) for load in reader.loads):
            return False
        value, guard, *position = indexes.rewrite(reader.inputs, "load", value_at)
        origins = tuple(dict.fromkeys([*store.origins, *reader.origins]))
        target = expr.load(reader.target.param, position)
        changed[later] = new = replace(reader, origins=origins, target=target, value=value, guard=guard)
        if new.races or is_too_large(new.inputs):
            return False
    for later, new in changed.items():
        stages[later] = new
    del stages[place]
    return True


def _redirect(stages: list[Stage], place: int, live: Collection[Buffer]) -> bool:
    """Lets a library or a template write where its result would only be copied to."""
    copy = stages[place]
    if not isinstance(copy, Store) or not copy.fills or copy.value.op != "load":
        return False
    source, target = (in_place(Value(copy.shape, it.dtype, it), it.dtype) for it in (copy.value, copy.target))
    if not source or not target or source.nbytes != source.buffer.nbytes or source.buffer in live:
        return False
    first, *others = (
        at for at, stage in enumerate(stages) if source.buffer in _buffers((*stage.reads, *stage.writes))
    )
    maker = stages[first]
    if others != [place] or not isinstance(maker, Dense) or source.buffer in _buffers(maker.reads):
        return False
    if any(overlap((*stage.reads, *stage.writes), [target]) for stage in stages[first:place]):
        return False
    writes = (
        replace(it, buffer=target.buffer, offset=target.offset, label=target.label)
        if it.buffer is source.buffer
        else it
        for it in maker.writes
    )
    stages[first] = replace(
        maker, origins=tuple(dict.fromkeys([*maker.origins, *copy.origins])), writes=tuple(writes)
    )
    del stages[place]
    return True


def _conflict(first: Unit, second: Unit) -> bool:
    return overlap(first.writes, (*second.reads, *second.writes)) or overlap(first.reads, second.writes)


def _gains(first: Kernel, second: Kernel, elsewhere: Collection[Buffer]) -> bool:
    """Kernels that share no data stay apart, to overlap. So do those where one would hold up another node."""
    reads, later_reads = _buffers(first.reads), _buffers(second.reads)
    if not overlap(first.writes, second.reads):
        return (
            bool(reads)
            and (reads <= later_reads or later_reads <= reads)
            and not any(buffer in elsewhere for buffer in reads ^ later_reads)
            and overlap(first.reads, second.reads)
        )
    awaited = any(buffer in elsewhere for buffer in first.written)
    return not (awaited and any(buffer in elsewhere for buffer in later_reads - reads - first.written))


def _join(units: list[Unit], new: Unit, elsewhere: Collection[Buffer]) -> None:
    """Merges earlier kernels into the new one, where they can be moved next to each other."""
    end = len(units)
    for place in reversed(range(max(end - _LOOK_BACK, 0), end)):
        earlier, between = units[place], units[place + 1 : end]
        if not (isinstance(earlier, Kernel) and isinstance(new, Kernel) and _gains(earlier, new, elsewhere)):
            continue
        can_wait = not any(_conflict(earlier, other) for other in between)
        if not can_wait and any(_conflict(other, new) for other in between):
            continue
        if (joint := Kernel(earlier.stages + new.stages)).is_sound:
            del units[place]
            new, end = joint, end - 1 if can_wait else place
    units.insert(end, new)

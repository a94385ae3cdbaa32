"""Explains a result that changes with the poison in scratch memory, or from one serial run to the next."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpuflow import ops
from gpuflow.data.record import Item
from gpuflow.runtime.expect import Difference, difference
from gpuflow.tensor import Array, Buffer, Region
from gpuflow.tools.verify.agreement import Agreement, Mismatch, Results, close
from gpuflow.tools.verify.findings import Fault, Finding, element_at, kind_of
from gpuflow.tools.verify.probe import Area, Probe, Snapshot, State


def _how_to_cover(op: ops.Op) -> str:
    if kind_of(op) == "call":
        return "write all of it in place, as in y[...] = ..., or clear the buffer first"
    return "check its launch size and its bounds, or clear the buffer first"


def writes(use: ops.Use) -> bool:
    return use.access.writes


def byte_at(region: Region, index: Sequence[int]) -> Region:
    """The first byte of one of the region's elements."""
    offset = region.offset + sum(int(at) * stride for at, stride in zip(index, region.strides, strict=True))
    return Region(region.buffer, offset, (1,), (1,), np.dtype(np.uint8), region.label)


def last_writer(program: ops.Program, region: Region, before: ops.Op | None = None) -> ops.Op | None:
    found = None
    for op in ops.flatten(program.ops):
        if op is before:
            break
        if any(use.access.writes and use.region.overlaps(region) for use in op.uses):
            found = op
    return found


def writer_of(program: ops.Program, mismatch: Mismatch) -> ops.Op | None:
    region = program.endpoints[mismatch.name].region
    return last_writer(program, region if mismatch.index is None else byte_at(region, mismatch.index))


def explain_variation(
    probe: Probe, agreement: Agreement, samples: Sequence[Item], state: State, mismatch: Mismatch
) -> Finding:
    first, second = (probe.run(samples, state, snapshots=writes).snapshots for _ in range(2))
    remedy = (
        "look for a race or uncleared __shared__ memory, or give 'expect' a wider tolerance or a 'compare'"
    )
    if found := _first_difference(first, second, agreement, loosely=True):
        op, region, where = found
        label = region.label.removesuffix(f" for {op.name}")  # a call's stand-in on the host
        if isinstance(op, ops.Call):
            remedy = "items are run again, so it may not draw random numbers or keep state outside buffers"
        return Finding.of("varies", op, f"gives another '{label}' each time it runs: {where}; {remedy}")
    return _about(probe, "varies", mismatch, f"changes from one serial run to the next: {mismatch.problem}")


def explain_poison(
    probe: Probe,
    agreement: Agreement,
    samples: Sequence[Item],
    state: State,
    usual: Results,
    mismatch: Mismatch,
) -> Finding:
    """Halves the memory that gets the other poison until one area is left, and then follows that area."""

    def matters(areas: Sequence[Area]) -> bool:
        found = agreement.mismatches(probe.run(samples, state, areas).results, usual)
        return any(other.name == mismatch.name for other in found)

    # The first area at which the result changes: it may take several together.
    low, high = 0, len(probe.areas)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if matters(probe.areas[:middle]) else (middle, high)
    area = probe.areas[low]
    first, second = (
        probe.run(samples, state, probe.areas[:count], snapshots=lambda use: _follows(area, use)).snapshots
        for count in (low, high)
    )
    if area.guards and (found := _first_difference(first, second, agreement)):
        op, region, where = found
        problem = f"reads outside '{area.buffer.name}', and what lies there reaches '{region.label}': {where}"
        return Finding.of("reads out of bounds", op, f"{problem}; check its bounds")
    if not area.guards and (finding := _explain_scratch(probe, area.buffer, first, second, mismatch)):
        return finding
    problem = f"depends on memory {'around' if area.guards else 'in'} '{area.buffer.name}' that nothing wrote"
    return _about(probe, "leaves unwritten", mismatch, f"{problem}: {mismatch.problem}")


def _follows(area: Area, use: ops.Use) -> bool:
    return use.access.writes if area.guards else use.region.buffer is area.buffer


def _about(probe: Probe, fault: Fault, mismatch: Mismatch, problem: str) -> Finding:
    op = writer_of(probe.program, mismatch)
    place = op.location if op else probe.program.endpoints[mismatch.name].region.buffer.location
    return Finding(fault, ops.node_of(op) if op else None, f"'{mismatch.name}' {problem}", place)


def _first_difference(
    first: list[Snapshot], second: list[Snapshot], agreement: Agreement, loosely: bool = False
) -> tuple[ops.Op, Region, Difference] | None:
    for (op, contents), (other_op, other) in zip(first, second, strict=False):
        for region in contents if op is other_op else ():
            loose = loosely or agreement.may_vary(region.buffer)
            tolerance = agreement.tolerance(region.buffer.name, region.dtype) if loose else ()
            if found := difference(other[region], contents[region], *tolerance):
                return op, region, found
    return None


def _raw(data: Array) -> Array:
    """With one more axis, for each element's bytes."""
    return np.array(data, order="C")[..., None].view(np.uint8)


def _untouched(first: Array, second: Array, poisons: tuple[int, int]) -> Array:
    return np.asarray(((_raw(first) == poisons[0]) & (_raw(second) == poisons[1])).all(-1))


def _explain_scratch(
    probe: Probe, buffer: Buffer, first: list[Snapshot], second: list[Snapshot], mismatch: Mismatch
) -> Finding | None:
    program, poisons = probe.program, probe.poisons
    pairs = [(a.op, a.contents, b.contents) for a, b in zip(first, second, strict=False) if a.op is b.op]
    holes: list[tuple[ops.Op, Region]] = []
    for op, one, other in pairs:
        for use in (use for use in op.uses if use.region in one):
            region = use.region
            untouched = _untouched(one[region], other[region], poisons)
            # Float atomics give other last digits each time, but the first poison gives NaN.
            tainted = ~untouched & ~close(one[region], other[region], 1e-3, 0.0)
            if use.access.writes and tainted.any() and not op.bodies:
                place = element_at(buffer, byte_at(region, np.argwhere(tainted)[0]).offset)
                return Finding.of(
                    "uses uncleared memory",
                    op,
                    f"adds into, or otherwise reads, '{region.label}' before anything has cleared it, "
                    f"first at {place}; put {{copy: clear, fill: 0, to: {buffer.name}}} before it, or, to "
                    "keep its content from item to item, give the buffer an 'init'",
                )
            if not use.access.writes and untouched.any() and not op.bodies:
                holes.append((op, byte_at(region, np.argwhere(untouched)[0])))

    output = program.endpoints[mismatch.name].region
    reader: ops.Op | None
    if output.buffer is buffer and mismatch.index is not None:
        hole, reader = byte_at(output, mismatch.index), None
    elif holes:
        # A hole that a step was meant to fill says more than one that was read before any step could.
        reader, hole = next((it for it in holes if last_writer(program, it[1], it[0])), holes[0])
    else:
        return _last_hole(buffer, pairs, mismatch, poisons)
    place = element_at(buffer, hole.offset)
    use_of_it = (
        f"'{reader.name}' reads it, and '{mismatch.name}' depends on it" if reader else "it is an output"
    )
    writer = last_writer(program, hole, reader)
    if writer is None:
        blamed = last_writer(program, buffer.storage(), reader) or reader
        problem = f"is not given {place}, and nothing else writes it, but {use_of_it}; widen the region"
        return Finding.of("leaves unwritten", blamed, problem) if blamed else None
    problem = f"leaves {place} unwritten, but {use_of_it}; {_how_to_cover(writer)}"
    return Finding.of("leaves unwritten", writer, problem)


def _last_hole(
    buffer: Buffer,
    pairs: list[tuple[ops.Op, dict[Region, Array], dict[Region, Array]]],
    mismatch: Mismatch,
    poisons: tuple[int, int],
) -> Finding | None:
    """Every step may write the buffer, for all that is declared; the first that leaves a hole is blamed."""
    for op, one, other in pairs:
        for region in one:
            if (untouched := _untouched(one[region], other[region], poisons)).any():
                place = element_at(buffer, byte_at(region, np.argwhere(untouched)[0]).offset)
                problem = f"leaves {place} unwritten, but '{mismatch.name}' depends on it"
                return Finding.of("leaves unwritten", op, f"{problem}; {_how_to_cover(op)}")
    return None

"""``x[mask]`` and ``x[:found]``, whose lengths depend on the data, and what may be done with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from gpuflow.compute import counts, dtypes, expr
from gpuflow.compute.builder import LENGTHS_DIFFER, Builder
from gpuflow.compute.functions import table
from gpuflow.compute.functions.indexing import cut_at, gather_along
from gpuflow.compute.functions.layout import along, changed, reshape, with_rank
from gpuflow.compute.functions.scans import running
from gpuflow.compute.functions.selection import find
from gpuflow.compute.values import (
    Cut,
    Masked,
    Operand,
    Value,
    apply,
    as_value,
    broadcast,
    common,
    joint_counts,
    kind_of,
    positions,
    where,
)
from gpuflow.errors import SpecError

Uneven = Cut | Masked
_ALL = slice(None)


def mask_among(x: Value, items: Sequence[Operand]) -> tuple[int, Value] | None:
    """For ``x[mask]`` and ``x[:, mask]``: its first axis, and the mask, which broadcasts to ``x``."""
    others = [it for it in items if it is not ... and it != _ALL]
    if len(others) != 1 or not isinstance(others[0], Value | tuple) or kind_of(others[0]) != dtypes.BOOLEAN:
        return None
    mask, place = as_value(others[0]), next(at for at, it in enumerate(items) if it is others[0])
    axis = x.rank - mask.rank - len(items[place + 1 :]) if ... in items[:place] else place
    if axis < 0 or not mask.rank or mask.shape != x.shape[axis : axis + mask.rank] or items.count(...) > 1:
        raise SpecError(f"the mask {mask} must have the shape of the axes of {x} that it stands for")
    if len(items) - items.count(...) - 1 + mask.rank > x.rank:
        raise SpecError(f"too many indexes for {x}, which has {x.rank} axes")
    wide = reshape(mask.uncounted(), (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
    return axis, with_rank(wide.with_counts_of(mask, mask.other_axes()), x.rank)


def masked(build: Builder, x: Value, items: Sequence[Operand]) -> Masked | None:
    if not (found := mask_among(x, items)):
        return None
    (axis, mask), rank = found, next(as_value(it).rank for it in items if isinstance(it, Value | tuple))
    own = range(axis, axis + rank)
    build.require_equal_lengths(x, mask)
    if real := x.with_counts_of(mask, mask.other_axes()).real_part(own):
        mask = mask & real

    def flat(part: Value) -> Value:
        shape = (*part.shape[:axis], math.prod(x.shape[axis : own.stop]), *part.shape[own.stop :])
        kept = {it: it if it < axis else it - rank + 1 for it in part.other_axes(*own)}
        return reshape(part.uncounted(), shape).with_counts_of(part, kept)

    return Masked(flat(x), axis, flat(mask.uncounted()))


@table.function()
def flatnonzero(build: Builder, x: Operand) -> Operand:
    mask = as_value(x, expr.BOOL)
    if any(mask.strict_axes):
        raise SpecError(f"flatnonzero needs rows of a fixed length, but that of {mask} depends on the data")
    places = reshape(positions(mask.size, dtype=dtypes.INT64), mask.shape)
    return masked(build, replace(places, counts=mask.counts), [mask])


def _flags(x: Masked) -> Value:
    if x.mask.size != x.value.shape[x.axis]:
        raise SpecError(
            "the mask differs from row to row by a count; reduce with where=, as in sum(x, 1, where=mask)"
        )
    return reshape(x.mask, x.mask.size)


def _laid_along(line: Value, x: Uneven) -> Value:
    return with_rank(reshape(line, (line.size, *[1] * (x.value.rank - x.axis - 1))), x.value.rank)


def counted(build: Builder, x: Operand) -> Operand:
    """With the elements that are taken side by side, and a strict count."""
    if isinstance(x, tuple):
        return tuple(counted(build, it) for it in x)
    if isinstance(x, Masked):
        places, found = find(build, flags := _flags(x), flags.size)
        x = cut_at(gather_along(x.value, _laid_along(places, x), x.axis), x.axis, found)
    if not isinstance(x, Cut):
        return x
    axis, own = x.axis - x.value.rank, x.value.counts
    return replace(x.value, counts={**own, axis: counts.strict(own[axis])})


def spread(build: Builder, place: Uneven, given: Operand) -> Operand:
    """What is assigned to ``x[mask]`` or ``x[:found]``, with a value for each element of ``x``."""
    if go_together(place, [given]):
        return given.value.uncounted() if isinstance(given, Cut | Masked) else given
    value = with_rank(as_value(counted(build, given)), place.value.rank)
    axis, room = place.axis + value.rank - place.value.rank, place.value.shape[place.axis]
    if value.shape[axis] == room:
        _refuse_full(place, [given])
    build.require(apply("equal", value.real_length(axis), length_of(build, place)), LENGTHS_DIFFER)
    ranks = running(build, as_value(_flags(place), dtypes.INT32)) - 1 if isinstance(place, Masked) else None
    index = with_rank(_laid_along(ranks or positions(room), place), value.rank)
    return gather_along(value.uncounted(), index, axis)


def _extent(x: Uneven) -> tuple[object, ...]:
    own = x.mask if isinstance(x, Masked) else x.count
    return type(x), x.axis - x.value.rank, x.value.shape[x.axis], own.element


def _spanning(x: Uneven, operands: Sequence[Operand]) -> list[Value]:
    """The arrays that are not repeated along its uneven axis."""
    axis, arrays = x.axis - x.value.rank, (as_value(it) for it in operands if isinstance(it, Value | tuple))
    return [
        it for it in arrays if it.rank >= -axis and (it.shape[axis] != 1 or axis + it.rank in it.strict_axes)
    ]


def go_together(x: Uneven, operands: Sequence[Operand]) -> bool:
    """Without being gathered: they were taken by the same mask or count, or are repeated along it."""
    uneven = (it for it in operands if isinstance(it, Cut | Masked))
    return all(_extent(it) == _extent(x) for it in uneven) and not _spanning(x, operands)


def _refuse_full(x: Uneven, operands: Sequence[Operand]) -> None:
    if not all(x.axis - x.value.rank in it.counts for it in _spanning(x, operands)):
        raise SpecError(
            "the length of x[mask] or x[:found] depends on the data, but the array beside it has its full "
            "size; take the same part of both"
        )


def either(build: Builder, test: Value, yes: Operand, no: Operand) -> Operand:
    """``yes if test else no``, with the counts of the side that is taken."""
    yes, no = counted(build, (yes, no))
    if not any(isinstance(it, Value) and it.counts for it in (yes, no)):
        return where(test, yes, no)
    dtype = common(yes, no)
    sides = [as_value(it, dtype) for it in (yes, no)]
    for axis in {axis - it.rank for it in sides for axis in it.strict_axes}:
        if all(it.rank >= -axis for it in sides):
            room = max(it.shape[axis] for it in sides)
            sides = [with_room(build, it, axis + it.rank, room) for it in sides]
    result = as_value(where(test, *sides))
    one, other = (joint_counts(result.shape, it) for it in sides)
    own = {
        it: expr.select(test.element, *(side.get(it, counts.ABSENT) for side in (one, other)))
        for it in {*one, *other}
    }
    return replace(result, counts=own)


def with_room(build: Builder, x: Value, axis: int, room: int) -> Value:
    """The same elements, in an axis of that size with a strict count."""
    length = x.real_length(axis)
    if room < x.shape[axis]:
        build.require(length <= room, f"there is room for only {room} along axis {axis}")
    own = counts.strict(as_value(apply("minimum", length, room), dtypes.INT32).element)
    sized = (
        along(x, axis, room) if x.size else broadcast(as_value(False, x.dtype), changed(x.shape, axis, room))
    )
    return replace(sized, counts={**sized.counts, axis - x.rank: own})


def elementwise(build: Builder, work: Callable[..., Operand], *operands: Operand) -> Operand:
    """On operands of either kind."""
    first = next((it for it in operands if isinstance(it, Cut | Masked)), None)
    if not first or not go_together(first, operands):
        if first:
            _refuse_full(first, operands)
        result = work(*(operands := counted(build, operands)))
        build.require_equal_lengths(*operands)
        return result
    axis = first.axis - first.value.rank
    taken = first.mask if isinstance(first, Masked) else first.value.real_part([first.axis])
    reached, build.reached = build.reached, expr.both(build.reached, taken.element if taken else expr.TRUE)
    result = as_value(work(*(it.value if isinstance(it, Cut | Masked) else it for it in operands)))
    build.reached = reached
    if isinstance(first, Cut):
        return cut_at(result, axis + result.rank, first.count)
    return replace(first, value=result, axis=axis + result.rank)


def length_of(build: Builder, x: Uneven) -> Value:
    """Along its uneven axis, which it keeps."""
    if isinstance(x, Cut):
        return x.value.real_length(x.axis)
    return as_value(table.call(build, "sum", [x.mask, x.axis], {"keepdims": True}))

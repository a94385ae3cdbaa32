"""The counts of names: those that a pipeline declares, and those that follow what is computed from them.

One that follows lies in a hidden int32 buffer. It is set with each write of the whole name, so it is right on
every path, and it keeps its value when the count that it came from changes.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpuflow.compute import counts, expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.counts import ABSENT, Counts
from gpuflow.compute.dtypes import INT32
from gpuflow.compute.expr import Expr
from gpuflow.compute.indexes import axes
from gpuflow.compute.values import Value, joint_counts, stored
from gpuflow.errors import SpecError
from gpuflow.nodes.axes import axes_of, hidden_count
from gpuflow.nodes.findings import CountedAxis
from gpuflow.nodes.scope import Followed, Scope, require_visible
from gpuflow.tensor import Buffer, Region, Shape


def counted(name: str, scope: Scope) -> Value:
    """What the name holds, with its counts."""
    symbol = scope.named(name)
    value, found = stored(symbol.region), dict(_followed(name, symbol.region.shape, scope))
    if scope.batch_count and name in scope.inputs and value.rank:
        samples = _counter(scope.batch_count, (), scope)
        found.update({-value.rank: _element(samples, value.shape)} if samples else {})
    if (declared := _declared(name, scope)) and _is_set(symbol.count, declared[1], scope):
        own = {declared[0]: _element(declared[1], value.shape)}
        found.update(counts.smaller(found, own) if symbol.count == hidden_count(name) else own)
    for axis, count in found.items():
        if CountedAxis(name, value.shape, axis) in scope.strict:
            found[axis] = counts.strict(count)
    return replace(value, counts=found) if found else value


def follow(name: str, region: Region, value: Value, build: Builder, scope: Scope, is_new: bool) -> None:
    """The name has got this value. Its counts must be safe from the writes that were made since."""
    wanted = joint_counts(region.shape, value)
    lasts = region.buffer.role == "state" and not (scope.in_setup or is_new)
    around = [_items(scope)] if lasts else [it.removeprefix("else of ") for it in scope.blocks]
    hidden = dict(_hidden(name, region.shape, scope)) if around else {}
    if not around:
        scope.strict -= {it for it in scope.strict if it.name == name}
    for axis, count in wanted.items():
        if counts.is_strict(count):
            scope.strict.add(key := CountedAxis(name, region.shape, axis))
            for block in () if is_new else around:
                scope.findings.add_strict(block, key)
        old = hidden.get(axis)
        shape = np.broadcast_shapes(counts.shape_of(count, region.shape), old.shape if old else ())
        if not old or old.shape != shape:
            hidden[axis] = build.new_count(shape)
            for block in () if is_new else around:
                scope.findings.add_count(block, CountedAxis(name, region.shape, axis), shape)
    for axis, own in hidden.items():
        _set(own, wanted.get(axis, ABSENT), build)
    if hidden:
        scope.followed[name] = Followed(region.shape, hidden)
        scope.hidden_counts.setdefault(region.buffer, {}).update(dict.fromkeys(hidden.values()))
    else:
        scope.followed.pop(name, None)


def enter(block: str, build: Builder, scope: Scope) -> None:
    """What gets a count inside a block has one before it, for the passes and paths that come without."""
    scope.strict |= scope.findings.strict.get(block, set())
    for (name, shape, axis), wanted in scope.findings.counted.get(block, {}).items():
        hidden, count = dict(_hidden(name, shape, scope)), _followed(name, shape, scope).get(axis, ABSENT)
        wanted = np.broadcast_shapes(wanted, counts.shape_of(count, shape))
        if axis not in hidden or hidden[axis].shape != wanted:
            hidden[axis] = _set(build.new_count(wanted), count, build)
            scope.followed[name] = Followed(shape, hidden)


def carry_over(scope: Scope) -> None:
    """State keeps its count from item to item."""
    scope.strict |= scope.findings.strict.get(_items(scope), set())
    for (name, shape, axis), wanted in scope.findings.counted.get(_items(scope), {}).items():
        hidden = dict(_hidden(name, shape, scope))
        if axis not in hidden or np.broadcast_shapes(wanted, hidden[axis].shape) != hidden[axis].shape:
            absent = np.full(wanted, ABSENT.param, INT32)
            label = f"{scope.prefix}{name} (count {axis % len(shape)})"
            scope.computed.counts.add(
                buffer := Buffer(label, wanted, INT32, wanted, role="state", init=absent.copy)
            )
            scope.followed[name] = Followed(shape, hidden | {axis: buffer.region()})


def _items(scope: Scope) -> str:
    """Among the blocks, for the run of all items."""
    return f"{scope.prefix}items"


def end(buffers: Collection[Buffer], build: Builder, scope: Scope) -> None:
    """Another kind of node has written them, and may have put anything anywhere."""
    for buffer in buffers:
        for region in scope.hidden_counts[buffer]:
            _set(region, ABSENT, build)


def exchange(
    pairs: Sequence[tuple[str, str]], listed: Collection[Buffer], build: Builder, scope: Scope
) -> None:
    """For ``swap``, which exchanges the ``listed`` buffers itself."""
    partners = dict(pairs) | {second: first for first, second in pairs}
    before = {name: build.keep_counts(counted(name, scope)) for name in partners}
    done = set(listed)
    for name, other in partners.items():
        region = scope.named(name).region
        follow(name, region, before[other], build, scope, is_new=False)
        if not (declared := _declared(name, scope)):
            continue
        axis, counter = declared
        count = before[other].counts.get(axis)
        if count and counter.buffer not in done and _may_take(name, partners, scope):
            done.add(counter.buffer)
            is_set = _is_set(scope.named(name).count, counter, scope)
            own = _element(counter, region.shape) if is_set else expr.constant(region.shape[axis], INT32)
            if new := leading(counts.otherwise(count, own), region.shape, axis + len(region.shape)):
                build.store(stored(counter), replace(new, shape=counter.shape))


def leading(count: Expr, shape: Shape, rank: int) -> Value | None:
    """A count as an array over so many leading axes of the shape, unless it depends on others."""
    if math.prod(counts.shape_of(count, shape)[rank:]) > 1:
        return None
    position = [*axes(shape[:rank]), *[expr.constant(0, expr.INDEX)] * (len(shape) - rank)]
    return Value(shape[:rank], INT32, Value(shape, INT32, count).at(position))


def _may_take(name: str, partners: dict[str, str], scope: Scope) -> bool:
    """Whether a declared count can get that of the name's partner, with no other buffer's changing."""
    own, theirs = scope.named(name), scope.named(partners[name]).count
    if own.count == theirs:
        return False
    for sharer in _sharers(name, scope):
        if sharer not in partners or scope.named(partners[sharer]).count != theirs:
            if theirs:
                raise SpecError(
                    f"'swap' exchanges the count of '{name}', but '{own.count}' counts '{sharer}' too; "
                    "give that a count of its own"
                )
            return False
    is_constant = scope.named(own.count or "").region.buffer.role == "state" != own.region.buffer.role
    return bool(theirs) or not is_constant


def _sharers(name: str, scope: Scope) -> Iterator[str]:
    own = scope.named(name)
    for other, symbol in scope.buffers.items():
        if symbol.count == own.count and symbol.region.buffer is not own.region.buffer:
            yield other


def _hidden(name: str, shape: Shape, scope: Scope) -> dict[int, Region]:
    followed = scope.followed.get(name)
    return followed.counts if followed and followed.shape == shape else {}


def _followed(name: str, shape: Shape, scope: Scope) -> Counts:
    return {axis: stored(region).element for axis, region in _hidden(name, shape, scope).items()}


def _set(region: Region, count: Expr, build: Builder) -> Region:
    build.store(stored(region), Value(region.shape, INT32, count))
    return region


def _declared(name: str, scope: Scope) -> tuple[int, Region] | None:
    """The axis and the buffer of its ``count``."""
    symbol, axis = scope.named(name), axes_of(name, scope).counted
    if axis is None or axis >= len(shape := symbol.region.shape):
        return None
    counter = _counter(symbol.count or "", shape[:axis], scope)
    return (axis - len(shape), counter) if counter else None


def _counter(name: str, shape: Shape, scope: Scope) -> Region | None:
    """None for one that does not fit, which is refused after the last node."""
    if name not in scope.buffers:
        if not _comes_with_item(name, scope):
            return None
        region = scope.awaited.setdefault(name, Buffer(scope.prefix + name, shape, INT32, shape)).region()
    else:
        region = scope.buffers[name].region
    fits = region.dtype == INT32 and (region.shape == shape if shape else region.size == 1)
    return region if fits else None


def _comes_with_item(count: str | None, scope: Scope) -> bool:
    inputs = (scope.buffers[name] for name in scope.inputs if name in scope.buffers)
    return count == scope.batch_count or any(symbol.count == count for symbol in inputs)


def _is_set(count: str | None, counter: Region, scope: Scope) -> bool:
    """One that a later node sets does not hold yet."""
    is_blank = counter.buffer.role == "scratch" and not _comes_with_item(count, scope)
    return not is_blank or scope.may_be_written(counter.buffer)


def _element(counter: Region, shape: Shape) -> Expr:
    require_visible(counter, "compute")
    each = axes(shape)[:1] if counter.size > 1 else [expr.constant(0, expr.INDEX)] * len(counter.shape)
    return expr.load(counter, each)

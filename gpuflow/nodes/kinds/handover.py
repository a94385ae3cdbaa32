"""The steps that carry data into a used pipeline and out of it, where a region cannot simply be shared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.compute.counts import Counts, at_most
from gpuflow.compute.values import (
    Operand,
    Value,
    apply,
    as_length,
    as_value,
    new_buffer,
    positions,
    stored,
    where,
)
from gpuflow.errors import SpecError
from gpuflow.nodes.axes import Length
from gpuflow.nodes.counts import follow, leading
from gpuflow.nodes.kinds.copy import uses_of
from gpuflow.nodes.kinds.text import require_alike
from gpuflow.nodes.pending import Pending
from gpuflow.nodes.rounding import can_round
from gpuflow.nodes.scope import OpFields, Scope, Symbol, require_visible
from gpuflow.nodes.statements import StatementMaker, reshaped
from gpuflow.spec import regions
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Region, describe


class Bound(NamedTuple):
    """What the caller gives for an input, or for an output."""

    region: Region
    #: The caller's buffer or view that it is a part of.
    named: Symbol
    length: Length | None
    #: None for the input's own default.
    where: Cursor | None
    counts: Counts = MappingProxyType({})

    @classmethod
    def of(cls, template: str, place: Cursor, scope: Scope, maker: StatementMaker) -> Bound:
        part = maker.slice(template, place)
        with place:
            return cls(part.region, scope.named(part.name), part.length, place, maker.counts_of(part))

    def count_along(self, axis: int) -> Value | None:
        """One for each place along the axes before it."""
        if self.length and self.length.axis == axis:
            return stored(self.length.scalar)
        shape = self.region.shape
        count = self.counts.get(axis - len(shape))
        return leading(at_most(count, shape[axis]), shape, axis) if count else None

    def companion_region(
        self, name: str | None, axes: int, scope: Scope, pair: bool = False
    ) -> Region | None:
        """The caller's counts or sizes, if the region's last ``axes`` axes are all that each measures."""
        if name is None:
            return None
        table, whole, region = scope.named(name).region, self.named.region, self.region
        each = len(table.shape) > pair and table.shape[0] == whole.shape[0] and len(whole.shape) > axes
        parts = math.prod(region.shape[:-axes])
        if (region.shape[-axes:], region.strides[-axes:]) != (whole.shape[each:], whole.strides[each:]):
            return None
        if each and region.size:
            first, step = (it // whole.strides[0] for it in (region.offset - whole.offset, region.strides[0]))
            step = step if parts > 1 else 1
            table = regions.part(table, [slice(first, first + (parts - 1) * step + 1, step)])
        require_visible(table, "'use'")
        return table


def sized_for(bound: Bound, name: str, own: Symbol) -> Symbol:
    """Refuses a region that the input cannot take. With ``fit: pad``, the input takes its shape."""
    given, wanted, buffer = bound.region.shape, own.region.shape, own.region.buffer
    first = bool(own.batched)
    free = (first, first + 1) if own.fit else (first,) if own.count or own.tokenizer else ()
    differ = [axis for axis, pair in enumerate(zip(given, wanted, strict=False)) if pair[0] != pair[1]]
    too_long = not own.fit and any(given[axis] > wanted[axis] for axis in differ)
    fits = bound.region.dtype == buffer.dtype or can_round(bound.region, buffer.dtype)
    if not fits or len(given) != len(wanted) or too_long or set(differ) - set(free):
        found, takes = describe(given, bound.region.dtype), describe(wanted, buffer.dtype)
        raise SpecError(f"'{bound.region.label}' is {found}, but the input '{name}' is {takes}")
    if own.fit != "pad":
        return own
    buffer.shape = buffer.storage_shape = given
    return replace(own, region=buffer.region(), storage=buffer.region())


def is_resized(bound: Bound, own: Symbol) -> bool:
    """With ``shortest``, so is a picture of the input's own shape, unless it has been fitted in that way."""
    if own.fit in (None, "pad"):
        return False
    zooms = own.port("", own.region.shape[own.batched :], False).zooms
    is_fitted = not bound.where or bound.named.shortest == own.shortest
    return bound.region.shape != own.region.shape or (zooms and not is_fitted)


class Handover:
    """All values are statements, which fuse with their neighbours; only pageable memory needs a copy."""

    def __init__(self, maker: StatementMaker, fields: OpFields, side: str) -> None:
        self._maker = maker
        self._fields = fields | {"name": f"{fields['name']} ({side} on the host)"}
        self._pairs: list[ops.Pair] = []

    def pending(self) -> list[Pending]:
        pairs = tuple(self._pairs)
        copies = [ops.Copy(**self._fields, uses=uses_of(pairs), pairs=pairs)] if pairs else []
        return [*self._maker.statements(), *copies]

    def copy(self, source: Region, target: Region) -> None:
        if source == target or not source.size:
            return
        if "host" in (source.buffer.memory, target.buffer.memory):
            self._pairs.append(ops.Pair(source, target))
        else:
            self._maker.assign(target, stored(source))

    def follow(self, name: str, region: Region, value: Value, scope: Scope) -> None:
        build = self._maker.build
        follow(name, region, build.keep_counts(value), build, scope, is_new=name not in scope.buffers)

    def count(self, source: Region, target: Region) -> None:
        if (source.size, source.dtype) != (target.size, target.dtype):
            found, wanted = (describe(it.shape, it.dtype) for it in (target, source))
            raise SpecError(f"the count '{target.label}' is {found}, but the output's is {wanted}")
        self.copy(replace(source, shape=target.shape, strides=target.strides), target)

    def private(self, region: Region, name: str) -> Region:
        """The same values under the caller's name, in memory that it is free to change."""
        buffer = region.buffer
        if (
            buffer.role == "scratch"
            and buffer.name.startswith(f"{self._fields['node']}.")
            and region == buffer.storage()
        ):
            return replace(region, label=name)
        target = new_buffer(name, region.shape, stored(region).dtype, self._fields["location"]).region()
        self.copy(region, target)
        return target

    def input(self, bound: Bound, own: Symbol, caller: Scope, child: Scope) -> None:
        region, first = bound.region, int(own.batched)
        axes = len(region.shape) - first
        # With ``pad``, a size tells how much of the buffer is filled, and a resized image fills all of it.
        carries = own.fit and (own.fit != "pad" or bound.named.fit == "pad")
        sizes = bound.companion_region(bound.named.size, axes, caller, pair=True) if carries else None
        size = stored(sizes) if sizes else None
        if own.size:
            given = () if bound.where else own.region.buffer.original_size
            self._set(child.named(own.size).region, size or given or region.shape[first:][:2])
        if own.position:
            self._position(bound, child.named(own.position).region, caller)
        if own.tokenizer:
            self._tokens(bound, own, caller, child)
        elif own.count:
            self._set(child.named(own.count).region, bound.count_along(first) or region.shape[first])
        resizes = is_resized(bound, own)
        if region == own.region:
            return
        if region.shape == own.storage.shape and not (bound.length or resizes):
            self.copy(region, own.region)
            return
        require_visible(region, "'use'")
        value, target = stored(region), own.region
        if bound.length:
            axis, length, _ = bound.length
            rows = positions(region.shape[axis], value.rank - axis - 1)
            value = as_value(
                where(rows < as_length(reshaped(stored(length), ())), value, as_value(False, value.dtype))
            )
        if resizes:
            value = self._fitted(value, own, size if bound.named.fit == "pad" else None)
        if value.shape != own.storage.shape:
            self._maker.assign(own.storage, False)
            target = regions.part(target, list(map(slice, value.shape)))
        self._maker.assign(target, value)

    def _position(self, bound: Bound, target: Region, caller: Scope) -> None:
        """That of the caller's buffer; or for data that the caller has computed, its only one."""
        known = [it.position for it in caller.buffers.values() if it.position]
        if not bound.where:
            self._maker.assign(target, 0)
            return
        if not (name := bound.named.position or (len(known) == 1 and known[0])):
            raise SpecError("this input has a 'position', so give one to the input that its data comes from")
        if (source := caller.named(name).region).size != target.size:
            raise SpecError(
                f"'{name}' is {list(source.shape)}, and this input's position {list(target.shape)}"
            )
        self._set(target, stored(source))

    def _tokens(self, bound: Bound, own: Symbol, caller: Scope, child: Scope) -> None:
        """The caller's mask tells which ids are real; or its count; or else the token that pads."""
        assert own.tokenizer
        region, named, first = bound.region, bound.named, int(own.batched)
        if named.tokenizer:
            require_alike(named.tokenizer, own.tokenizer, own.region.label)
        if (named.mask or named.types) and (region != named.region or bound.length):
            raise SpecError(f"'{named.region.label}' has a mask or types, so bind all of it")
        if named.mask:
            real = apply("not_equal", stored(caller.named(named.mask).region), 0)
        elif count := bound.count_along(first):
            real = positions(region.shape[first], 0) < as_length(reshaped(count, (*count.shape, 1)))
        else:
            real = (
                True if own.tokenizer.pad is None else apply("not_equal", stored(region), own.tokenizer.pad)
            )
        types = stored(caller.named(named.types).region) if named.types else 0
        for name, value in ((own.mask, real), (own.types, types)):
            if name and (target := child.named(name).region).shape != region.shape:
                self._maker.assign(target, False)
            if name:
                self._maker.assign(regions.part(target, list(map(slice, region.shape))), value)
        if own.count:
            if named.mask and not named.count:
                raise SpecError(f"the input has a count, so give '{named.region.label}' one too")
            self._set(child.named(own.count).region, bound.count_along(first) or region.shape[first])

    def samples(self, target: Region, rows: int, inputs: Sequence[Bound], caller: Scope) -> None:
        """For ``batch: {count: BUF}``."""
        count: Operand = rows
        for bound in inputs[:1]:
            if own := bound.count_along(0):
                count = own
            elif (
                caller.batch_count in caller.buffers
                and caller.buffers[caller.inputs[0]].region.shape[0] == rows
            ):
                count = stored(caller.buffers[caller.batch_count].region)
        self._set(target, count)

    def _set(self, target: Region, value: Operand) -> None:
        fits = isinstance(value, Value) and value.size == target.size
        self._maker.assign(target, reshaped(value, target.shape) if fits else value)

    def _fitted(self, image: Value, own: Symbol, size: Value | None) -> Value:
        from gpuflow.compute.functions.images import resized

        first, shape = int(own.batched), own.region.shape
        image = reshaped(image, (*image.shape[: first + 2], math.prod(shape[first + 2 :])))
        size = size and reshaped(size, (*shape[:first], 2) if size.size > 2 else (2,))
        whole = np.iinfo(image.dtype) if image.dtype.kind in "iu" and own.filter == "bicubic" else None
        limits = (float(whole.min), float(whole.max)) if whole else None
        sides, build = shape[first:][:2], self._maker.build
        result = resized(build, image, sides, own.fit or "", own.fill, size, own.filter, own.shortest, limits)
        return reshaped(as_value(apply("rint", result)) if image.dtype.kind in "iu" else result, shape)

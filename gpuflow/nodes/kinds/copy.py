"""``copy``: one copy, a fill, or a batch of copies."""

from __future__ import annotations

from dataclasses import replace

from gpuflow import ops
from gpuflow.compute.stages import Statement
from gpuflow.errors import SpecError
from gpuflow.nodes.kinds.initial import element
from gpuflow.nodes.rounding import Rounding
from gpuflow.nodes.scope import OpFields, Scope, Unaddressable
from gpuflow.overlap import RegionIndex
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Copy, CopyOptions
from gpuflow.tensor import Access, Region, describe


def lower(node: Copy, where: Cursor, scope: Scope, fields: OpFields) -> list[ops.Op | Statement]:
    given = sum(value is not None for value in (node.source, node.fill, node.items))
    if given != 1 or (node.to is None) == (node.items is None):
        raise SpecError("a copy has 'from' and 'to', or 'fill' and 'to', or 'items'")
    if node.fill is not None:
        # Filling a padded buffer by name fills its padding too, which kernels can see.
        region = scope.region(node.to or "", where["to"], padded=True)
        value = element(node.fill, region.dtype, where["fill"], scope).tobytes()
        fill = ops.Fill(**fields, uses=(ops.Use(region, Access.WRITE),), destination=region, value=value)
        return [fill] if region.size else []

    rounding = Rounding(scope, fields, "copy")
    if node.items is None:
        located = [(_pair(node.source or "", node.to or "", node.options, where, scope, rounding), where)]
    else:
        located = []
        for position, item in enumerate(node.items):
            options = node.options
            if own := item.options.model_fields_set:
                options = options.model_copy(update=item.options.model_dump(include=own))
            place = where["items"][position]
            located.append((_pair(item.source, item.to, options, place, scope, rounding), place))
    located = [(pair, place) for pair, place in located if pair.source.size]
    _refuse_overlap(located)
    pairs = tuple(pair for pair, _ in located)
    before, after = rounding.around(uses := uses_of(pairs))
    return [*before, ops.Copy(**fields, uses=uses, pairs=pairs), *after] if pairs else []


def uses_of(pairs: tuple[ops.Pair, ...]) -> tuple[ops.Use, ...]:
    reads = [ops.Use(pair.source, Access.READ) for pair in pairs]
    return (*reads, *(ops.Use(pair.destination, Access.WRITE) for pair in pairs))


def _squeezed(region: Region) -> Region:
    if 1 not in region.shape:
        return region
    kept = [axis for axis, length in enumerate(region.shape) if length != 1]
    shape, strides = (tuple(values[axis] for axis in kept) for values in (region.shape, region.strides))
    return replace(region, shape=shape, strides=strides)


def _pair(
    origin: str, to: str, options: CopyOptions, where: Cursor, scope: Scope, rounding: Rounding
) -> ops.Pair:
    source, destination = scope.region(origin, where["from"]), scope.region(to, where["to"])
    source = rounding.region(source, destination.dtype)
    destination = rounding.region(destination, source.dtype)
    pair = ops.Pair(_squeezed(source), _squeezed(destination), ops.CopyOptions(**vars(options)))
    if source.dtype != destination.dtype or pair.source.shape != pair.destination.shape:
        remedy = "a kernel converts" if source.dtype != destination.dtype else "a view reshapes"
        raise SpecError(
            f"'{source.label}' is {describe(source.shape, source.dtype)} and '{destination.label}' is "
            f"{describe(destination.shape, destination.dtype)}; a copy keeps dtype and shape ({remedy})",
            where["to"].location,
        )
    return pair


def _refuse_overlap(located: list[tuple[ops.Pair, Cursor]]) -> None:
    touched: RegionIndex[None] = RegionIndex()
    for pair, _ in located:
        touched.put(pair.source, None)
    for pair, where in located:
        for other, _value in touched.overlapping(pair.destination):
            raise Unaddressable(
                pair.destination,
                f"'{pair.destination.label}' overlaps '{other.label}' in the same copy; "
                "go through another buffer, or use separate nodes",
                where["to"].location,
            )
        touched.put(pair.destination, None)

"""Hands a weak float to a kernel, a model or a copy that takes a narrower one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from gpuflow import ops
from gpuflow.compute import dtypes
from gpuflow.compute.stages import Statement
from gpuflow.compute.values import stored
from gpuflow.nodes.scope import OpFields, Scope
from gpuflow.nodes.statements import StatementMaker
from gpuflow.tensor import Buffer, DType, Region


def can_round(region: Region, dtype: DType) -> bool:
    return region.buffer.width == "weak" and dtypes.kind(dtype) == dtypes.kind(region.dtype)


def unknown_width(region: Region, user: str) -> str:
    """The refusal where bytes are taken as they are."""
    name, narrow = region.label.partition("[")[0], "complex64" if region.dtype.kind == "c" else "float32"
    return (
        f"'{name}' has no width of its own, as only integers and plain numbers made it, but {user} takes its "
        f"bytes; give it one where it is created, as in {name} = {narrow}(...)"
    )


class Rounding:
    """Of one node. It works on a stand-in, which is filled before it, and copied back where it writes."""

    def __init__(self, scope: Scope, fields: OpFields, kind: str) -> None:
        self._scope, self._fields, self._kind = scope, fields, kind
        self._stand_ins: dict[tuple[Buffer, DType], Buffer] = {}

    def region(self, region: Region, dtype: DType) -> Region:
        """In that dtype, if it is a weak float. Any other stays as it is."""
        if not can_round(region, dtype) or dtype == region.dtype:
            return region
        own = region.buffer
        stand_in = Buffer(f"{own.name} for {self._fields['name']}", own.shape, dtype, own.storage_shape)
        return _within(region, self._stand_ins.setdefault((own, dtype), stand_in))

    def as_taken(self, use: ops.Use) -> list[ops.Use]:
        """A use of a buffer, as one of each of its stand-ins."""
        others = (it for (own, _), it in self._stand_ins.items() if own is use.region.buffer)
        return [ops.Use(_within(use.region, it), use.access) for it in others] or [use]

    def around(self, uses: Iterable[ops.Use]) -> tuple[list[Statement], list[Statement]]:
        """What comes before the node, and what after it."""
        if not self._stand_ins:
            return [], []
        before, after = (
            StatementMaker.beside(self._scope, self._fields, self._kind, it) for it in ("rounding", "results")
        )
        originals = {stand_in: own for (own, _), stand_in in self._stand_ins.items()}
        for region, access in dict.fromkeys(uses):
            if own := originals.get(region.buffer):
                before.assign(region, stored(_within(region, own)))
                if access.writes:
                    after.assign(_within(region, own), stored(region))
        return before.statements(), after.statements()


def _within(region: Region, buffer: Buffer) -> Region:
    """The same elements of a buffer of the same shape."""
    offset, *strides = (
        it // region.dtype.itemsize * buffer.dtype.itemsize for it in (region.offset, *region.strides)
    )
    return replace(region, buffer=buffer, offset=offset, strides=tuple(strides), dtype=buffer.dtype)

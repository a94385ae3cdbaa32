"""What ``check`` learns from compiled kernels: a missing ``const`` that costs overlap, a misread texture."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from gpuflow import ops
from gpuflow.errors import Location
from gpuflow.kernels import ptx
from gpuflow.kernels.model import Module
from gpuflow.plan import hazards
from gpuflow.tensor import Access, Region
from gpuflow.tools.pointers import only_read

_TEXTURE_READ = re.compile(r"\b(?:tex|tld4)[.\w]*?\.(\d)d\.")


class Hint(NamedTuple):
    node: str
    region: str
    message: str
    location: Location | None

    def __str__(self) -> str:
        return f"{self.location}: hint: {self.message}"


def misread_textures(program: ops.Program) -> list[Hint]:
    """The GPU reports no error for a read with another number of coordinates than the texture has axes."""
    hints: dict[tuple[Location | None, str], Hint] = {}
    reads_in = functools.cache(lambda module: sorted(set(_TEXTURE_READ.findall(module.ptx))))
    for op in program.find_with_setup(ops.Launch):
        for texture in (argument for argument in op.arguments if isinstance(argument, ops.Sampled)):
            label, axes = texture.region.label, len(texture.settings.sizes(texture.region.shape))
            if (read := reads_in(op.module)) and str(axes) not in read:
                message = (
                    f"'{label}' is a {axes}D texture, but the kernel's source reads only with "
                    f"tex{'D and tex'.join(read)}D; pass a 'view' of it with other axes"
                )
                hints.setdefault((op.location, message), Hint(op.name, label, message, op.location))
    return list(hints.values())


def missing_const(program: ops.Program) -> list[Hint]:
    parsed: dict[Module, ptx.Program] = {}
    read: dict[tuple[Module, str], set[int]] = {}
    suspects: dict[ops.Op, list[Region]] = {}
    op: ops.Op
    for op in program.find(ops.Launch):
        if op.assumed_written:
            if (key := (op.module, op.kernel.symbol)) not in read:
                if op.module not in parsed:
                    parsed[op.module] = ptx.Program(op.module.ptx)
                read[key] = only_read(parsed[op.module].functions[op.kernel.symbol])
            if regions := _never_written(op, read[key]):
                suspects[op] = regions
    if not suspects:
        return []

    hints: dict[tuple[Location | None, str], Hint] = {}
    for op, region, cost in _costs(list(ops.flatten(program.ops)), suspects):
        assert isinstance(op, ops.Launch)
        message = (
            f"'{op.name}' never writes '{region.label}', but {op.kernel.function} takes it by a pointer "
            f"that is not const, so {cost}; add const, or 'reads: [{region.label.partition('[')[0]}]'"
        )
        hints.setdefault((op.location, region.buffer.name), Hint(op.name, region.label, message, op.location))
    return list(hints.values())


def _never_written(op: ops.Launch, read: set[int]) -> list[Region]:
    written = [
        region
        for position, argument in enumerate(op.arguments)
        if isinstance(argument, ops.Packed) and position not in read
        for _, region in argument.pointers
    ]
    return [region for region in op.assumed_written if region not in written]


def _costs(
    flat: Sequence[ops.Op], suspects: dict[ops.Op, list[Region]]
) -> Iterator[tuple[ops.Op, Region, str]]:
    """Each order that would be gone if all the suspects were ``const``."""
    mended = [
        replace(op, uses=tuple(_as_read(use, suspects[op]) for use in op.uses)) if op in suspects else op
        for op in flat
    ]
    ancestors: list[int] = []
    for needs in hazards.within_item(mended):
        ancestors.append(0)
        for earlier in needs:
            ancestors[-1] |= ancestors[earlier] | 1 << earlier
    for later, needs in enumerate(hazards.within_item(flat)):
        for earlier in (earlier for earlier in needs if not ancestors[later] >> earlier & 1):
            for op, other in ((flat[earlier], flat[later]), (flat[later], flat[earlier])):
                for region in suspects.get(op, ()):
                    if any(use.region.overlaps(region) for use in other.uses):
                        yield op, region, f"it cannot overlap '{other.name}'"

    written = {use.region.buffer for op in mended for use in op.uses if use.access.writes}
    for op, regions in suspects.items():
        for region in regions:
            if region.buffer.role == "state" and region.buffer not in written:
                yield op, region, "each item waits for the one before"


def _as_read(use: ops.Use, regions: list[Region]) -> ops.Use:
    return ops.Use(use.region, Access.READ) if use.region in regions else use

"""NumPy's basic indexing on regions, with bounds checked and never clipped."""

from __future__ import annotations

from typing import Any

from gpuflow.errors import SpecError
from gpuflow.spec import limits
from gpuflow.spec.expressions import Names, subscripts
from gpuflow.tensor import Region, describe


def select(region: Region, brackets: str, names: Names) -> Region:
    """The part of ``region`` that text such as ``[8:72, :, 0]`` names."""
    for indexes in subscripts(brackets, names):
        region = part(region, indexes)
    return region


def _spelled(index: Any) -> str:
    if not isinstance(index, slice):
        return "..." if index is ... else str(index)
    bounds = (index.start, index.stop) if index.step is None else (index.start, index.stop, index.step)
    return ":".join("" if bound is None else str(bound) for bound in bounds)


def part(region: Region, indexes: list[Any]) -> Region:
    label = f"{region.label}[{', '.join(map(_spelled, indexes))}]"
    whole = f"'{region.label}' is {describe(region.shape, region.dtype)}"
    if indexes.count(...) > 1:
        raise SpecError(f"{label} has more than one '...'")
    missing = len(region.shape) - len(indexes) + indexes.count(...) + indexes.count(None)
    if missing < 0:
        raise SpecError(f"{label} has too many indexes: {whole}")
    if missing + sum(index is None or isinstance(index, slice) for index in indexes) > limits.AXES:
        raise SpecError(f"a region of '{region.buffer.name}' is limited to {limits.AXES} axes")
    gap = indexes.index(...) if ... in indexes else len(indexes)
    indexes = [*indexes[:gap], *[slice(None)] * missing, *indexes[gap + 1 :]]

    offset, shape, strides = region.offset, [], []
    axes = enumerate(zip(region.shape, region.strides, strict=True))
    for index in indexes:
        if index is None:
            shape.append(1)
            strides.append(region.dtype.itemsize)
            continue
        axis, (length, stride) = next(axes)
        sliced = isinstance(index, slice)
        for bound in (index.start, index.stop) if sliced else (index,):
            if bound is not None and not -length <= bound < length + sliced:
                raise SpecError(f"{label} is out of bounds: {whole}, so axis {axis} has length {length}")
        if not sliced:
            offset += index % length * stride
            continue
        if index.step is not None and index.step < 1:
            raise SpecError(f"{label} has step {index.step}; steps are positive")
        picked = range(length)[index]
        offset += picked.start * stride
        shape.append(len(picked))
        strides.append(stride * picked.step if len(picked) > 1 else stride)
    return Region(region.buffer, offset, tuple(shape), tuple(strides), region.dtype, label)

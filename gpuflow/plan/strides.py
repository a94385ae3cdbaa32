"""The arithmetic of strided copies."""

from __future__ import annotations

from typing import NamedTuple

from gpuflow.tensor import Region, Tensor

#: The largest pitch that ``cuMemcpy3D`` takes.
MAX_PITCH = 2**31 - 1
#: Narrower rows move faster by a kernel than by the copy engine.
MIN_ROW_BYTES = 16


class Axis(NamedTuple):
    length: int
    source: int
    destination: int


class Walk(NamedTuple):
    """A copy as runs of ``width`` contiguous bytes, repeated along ``axes``, outermost first."""

    width: int
    axes: tuple[Axis, ...]

    @property
    def rectangular(self) -> bool:
        """Whether one 2D or 3D copy can do it."""
        if not 1 <= len(self.axes) <= 2:
            return False
        rows, planes = self.axes[-1], self.axes[0]
        for pitch, plane in ((rows.source, planes.source), (rows.destination, planes.destination)):
            if not self.width <= pitch <= MAX_PITCH:
                return False
            if len(self.axes) == 2 and (plane % pitch or plane < pitch * rows.length):
                return False
        return True

    def word(self, *addresses: int) -> int:
        """The widest load, up to 16 bytes, that is aligned at every element."""
        bits = 16 | self.width
        for value in (*addresses, *(stride for axis in self.axes for stride in axis[1:])):
            bits |= value
        return bits & -bits


def collapse(source: Region | Tensor, destination: Region | Tensor) -> Walk:
    """Joins the axes that follow on from each other on both sides. The two have one shape."""
    axes = [Axis(source.dtype.itemsize, 1, 1)]
    for axis in map(Axis, source.shape[::-1], source.strides[::-1], destination.strides[::-1]):
        inner = axes[-1]
        if axis[1:] == (inner.length * inner.source, inner.length * inner.destination):
            axes[-1] = inner._replace(length=inner.length * axis.length)
        elif axis.length != 1:
            axes.append(axis)
    return Walk(axes[0].length, tuple(axes[:0:-1]))

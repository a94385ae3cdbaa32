"""What a subscript on the left of an assignment stands for."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuflow.compute import expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import Expr
from gpuflow.compute.functions import indexing, masks, scatter
from gpuflow.compute.stages import Scatter
from gpuflow.compute.values import Cut, Masked, Operand, Value
from gpuflow.errors import SpecError


class Place(NamedTuple):
    """Stored elements of a name, and the condition under which each is written."""

    name: str
    elements: Value
    guard: Expr = expr.TRUE
    scatter: Scatter = ""
    #: For ``x[mask]`` and ``x[:found]``: the same as it would be read.
    uneven: Cut | Masked | None = None

    def part(self, build: Builder, items: list[Operand], has_arrays: bool) -> Place:
        x = self.elements
        if self.scatter or self.uneven:
            raise SpecError(
                "an index array or a mask gives a copy, so this would be lost; use one pair of brackets"
            )
        if masked := masks.masked(build, x, items):
            return Place(self.name, masked.value, expr.both(self.guard, masked.mask.element), uneven=masked)
        if cut := indexing.cut(build, x, items):
            real = cut.value.real_part([cut.axis])
            return Place(self.name, x, expr.both(self.guard, real.element if real else expr.TRUE), uneven=cut)
        selection = indexing.select(build, x, items)
        guard = scatter.last_writers(build, x, selection) if has_arrays else selection.inside
        return Place(self.name, selection.value, expr.both(self.guard, guard), "set" if has_arrays else "")

    def kept(self, build: Builder) -> Place:
        """The same place, whatever is written from now on."""
        elements, guard = build.keep_indexes(self.elements, self.guard)
        return self._replace(elements=elements, guard=guard)

    def settled(self, build: Builder, result: Operand) -> Operand:
        """What is assigned, so that `spread` reads no mask again, whatever is written from now on."""
        if self.uneven and masks.go_together(self.uneven, [result]):
            return result
        given = self.spread(build, result)
        if self.uneven:
            return replace(self.uneven, value=build.keep(given))
        return build.keep_counts(build.keep(given)) if isinstance(result, Masked) else result

    def spread(self, build: Builder, result: Operand) -> Operand:
        """What is assigned, with a value for each element, whether that is written or not."""
        return masks.spread(build, self.uneven, result) if self.uneven else masks.counted(build, result)

"""Makes a ``compute`` statement: from a node's text, or for a small step that gpuflow adds."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from gpuflow.compute import expr, indexes
from gpuflow.compute.builder import Builder
from gpuflow.compute.counts import Counts
from gpuflow.compute.dtypes import INT32
from gpuflow.compute.stages import Statement, StatementId, uses_of
from gpuflow.compute.text import Text
from gpuflow.compute.values import Operand, Value, as_value, broadcast, spell, stored
from gpuflow.errors import SpecError
from gpuflow.nodes import counts
from gpuflow.nodes.axes import Length, Slice
from gpuflow.nodes.scope import OpFields, Scope, require_visible
from gpuflow.spec import document, expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Buffer, Region

if TYPE_CHECKING:
    from gpuflow.compute.reader import Reader


class StatementMaker:
    """``number`` is the statement's place in its node."""

    def __init__(self, scope: Scope, fields: OpFields, number: int = 0) -> None:
        self._scope, self._fields = scope, fields
        #: Around the statement.
        self.blocks = scope.blocks
        #: Each key's name stands for the other buffer.
        self.exchanged: Mapping[Buffer, Buffer] = {}
        origin = StatementId(fields["name"], number, fields["location"])
        self.build = Builder(scope.computed, origin, self._hint)

    @classmethod
    def beside(cls, scope: Scope, fields: OpFields, kind: str, purpose: str) -> StatementMaker:
        """For a step of a node or block that is not ``compute``."""
        maker = cls(scope, fields | {"name": f"{fields['name']} ({purpose})"})
        maker.build.subject = f"{kind} '{fields['node']}'" if fields["node"] else fields["name"]
        return maker

    def statement(self) -> Statement:
        stages = tuple(self.build.stages)
        reads = (region for stage in stages for region in stage.reads)
        writes = (region for stage in stages for region in stage.writes)
        uses = uses_of(reads, writes)
        self._scope.writers.append([use.region.buffer for use in uses if use.access.writes])
        return Statement(**self._fields, uses=uses, stages=stages)

    def statements(self) -> list[Statement]:
        """Empty if there is nothing to do."""
        return [self.statement()] if self.build.stages else []

    def reader(self, text: Text) -> Reader:
        from gpuflow.compute.reader import Reader  # with every function, which other pipelines do without

        return Reader(text, self.build, self._scope.names, self._look_up, self._scope.constants_read)

    def scalar(self, expression: Any, where: Cursor) -> Value:
        """The one value of an expression, such as a condition."""
        source = expression if isinstance(expression, str) else str(expression)
        self._scope.tally.add("statements", 1)
        self._scope.tally.add("statement text", len(source))
        with where:
            text = Text(source, where.location, self._scope.names)
            value = as_value(result := self.reader(text).read(text.expression()))
            if value.size != 1:
                raise SpecError(f"one value is needed, not {spell(result)}; reduce it, as with any or all")
        return reshaped(value, ())

    def int32_named(self, expression: Any, where: Cursor) -> Region | None:
        """The int32 scalar that the expression names, if that is all that it does."""
        with contextlib.suppress(SpecError):
            return self._in_effect(self._scope.int32_scalar(str(expression), where))
        return None

    def slice(self, template: str, where: Cursor) -> Slice:
        scope = self._scope
        with where:
            name, bracket, rest = scope.text(template, where).strip().partition("[")
            cut = bracket and name + bracket + rest not in scope.buffers
            if not (cut and (parts := expressions.open_end(bracket + rest, scope.names))):
                return Slice(name.strip(), scope.region(template, where), None, bracket + rest)
            brackets, end, axis = parts
            if not (length := self.int32_named(end, where)):
                if (value := self.scalar(end, where)).dtype.kind not in "iu":
                    raise SpecError(f"a slice ends at a whole number, but {end} is {value.dtype.name}")
                length = self.int32(value)
            require_visible(length, "a slice")
            return Slice(
                name.strip(), scope.region(name + brackets, where), Length(axis, length, end), brackets
            )

    def counts_of(self, part: Slice) -> Counts:
        value = counts.counted(part.name, self._scope)
        if value.counts and part.brackets:
            from gpuflow.compute.functions.indexing import subscript

            for items in expressions.subscripts(part.brackets, self._scope.names):
                value = subscript(self.build, value, items)
        if not part.length:
            return value.counts
        end = reshaped(stored(part.length.scalar), ()).element
        return {**value.counts, part.length.axis - len(part.region.shape): end}

    def assign(self, target: Region, value: Operand) -> Region:
        require_visible(target, "compute")
        own = value if isinstance(value, Value) else as_value(value, target.dtype)
        self.build.store(stored(target), broadcast(own, target.shape))
        return target

    def int32(self, value: Operand) -> Region:
        """In a new scalar."""
        return self.assign(self.build.temporary((), INT32), value)

    def _hint(self, message: str) -> None:
        self._scope.hint(message, self.build.location)

    def _in_effect(self, region: Region) -> Region:
        other = self.exchanged.get(region.buffer)
        return replace(region, buffer=other, label=other.name) if other else region

    def _look_up(self, name: str) -> Operand:
        scope = self._scope
        if name not in scope.buffers:
            value = scope.names[name]
            number = document.scalar(value.strip()) if isinstance(value, str) else value
            return number if isinstance(number, int | float) else value
        named = scope.buffers[name]
        if own := named.provisional:
            plain = own.plain(node := self._fields["name"])
            if plain is None or node != own.creation.node:
                own.use(self.blocks)
            if plain is not None:
                return plain
        require_visible(named.region, "compute")
        value = counts.counted(name, scope)
        if not self.exchanged:
            return value
        element, *moved = indexes.rewrite(
            [value.element, *value.counts.values()],
            "load",
            lambda it: expr.load(self._in_effect(it.param), it.args),
        )
        return replace(value, element=element, counts=dict(zip(value.counts, moved, strict=True)))


def reshaped(value: Value, shape: tuple[int, ...]) -> Value:
    from gpuflow.compute.functions.layout import reshape

    return reshape(value, shape)

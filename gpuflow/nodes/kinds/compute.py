"""``compute``: reads each statement, and decides what its targets mean."""

from __future__ import annotations

import ast
from dataclasses import replace

from gpuflow.compute import dtypes, expr
from gpuflow.compute.expr import Expr
from gpuflow.compute.stages import Statement
from gpuflow.compute.text import ONLY_ASSIGNMENTS, Text
from gpuflow.compute.values import Cut, Operand, Value, as_value, broadcast, kind_of, spell, stored
from gpuflow.errors import SpecError, located
from gpuflow.nodes import axes
from gpuflow.nodes.scope import OpFields, Scope, require_visible
from gpuflow.nodes.statements import StatementMaker
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Compute
from gpuflow.tensor import describe


def lower(node: Compute, where: Cursor, scope: Scope, fields: OpFields) -> list[Statement]:
    text = Text(where["do"].value, where["do"].location, scope.names)
    scope.tally.add("statement text", max(text.length - len(node.do), 0))
    statements = []
    numbers: dict[str, Operand] = {}
    for number, tree in enumerate(text.statements()):
        with located(location := text.locate(tree)):
            assignment = _Assignment(text, scope, fields | {"location": location}, number, where, numbers)
            assignment.read(tree)
        statements.append(assignment.statement())
    if not statements:
        raise SpecError(f"'do' is empty; {ONLY_ASSIGNMENTS}", where["do"].location)
    return statements


class _Assignment(StatementMaker):
    """``numbers`` has the names that the node's statements so far have given a plain number or list."""

    def __init__(
        self,
        text: Text,
        scope: Scope,
        fields: OpFields,
        number: int,
        where: Cursor,
        numbers: dict[str, Operand],
    ) -> None:
        super().__init__(scope, fields, number)
        self._text, self._where, self._numbers = text, where, numbers
        self._seen: set[str] = set()
        self._reader = self.reader(text)

    def _look_up(self, name: str) -> Operand:
        self._seen.add(name)
        if name not in self._numbers:
            return super()._look_up(name)
        self._scope.needed.add(self._scope.buffers[name].region.buffer)
        return self._numbers[name]

    def read(self, tree: ast.stmt) -> None:
        match tree:
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], source):
                results = self._reader.read(source)
                if not isinstance(results, tuple) or len(results) != len(targets):
                    raise SpecError(
                        f"{len(targets)} values are needed, as from topk or 'a, b', not {spell(results)}"
                    )
                # Every value is read before any target changes.
                results = [self._kept(result) for result in results]
                for target, result in zip(targets, results, strict=True):
                    self._assign(target, result)
            case ast.Assign([target], source):
                self._assign(target, self._reader.read(source))
            case ast.AugAssign(ast.Name() as name, op, source) if self._text.name(name) in self._numbers:
                self._assign(
                    name, self._reader.binary(op, self._reader.read(name), self._reader.read(source))
                )
            case ast.AugAssign(target, op, source):
                place, guard = self._place(target)
                self._write(target, place, self._reader.binary(op, place, self._reader.read(source)), guard)
            case _:
                raise SpecError(f"{ONLY_ASSIGNMENTS}, with one '='")

    def _kept(self, result: Operand) -> Operand:
        if isinstance(result, Cut):
            return Cut(self.build.keep(result.value), result.axis, self.build.keep(result.count))
        return self.build.keep(result) if isinstance(result, Value) else result

    def _place(self, target: ast.expr) -> tuple[Value, Expr]:
        """Stored elements, and the condition that its indexes are inside."""
        with located(location := self._text.locate(target)):
            if isinstance(target, ast.Name):
                self._numbers.pop(self._text.name(target), None)
                if not isinstance(whole := self._reader.read(target), Value):
                    raise SpecError(
                        f"'{self._text.name(target)}' is a param or a constant; only a buffer can be written"
                    )
                return whole, expr.TRUE
            if not isinstance(target, ast.Subscript):
                raise SpecError("the left side is a name, or a part of a buffer such as x[1:, 0]")
            owner, outer = self._place(target.value)
            self.build.location = location
            place, guard = self._reader.subscript(owner, target)
            if isinstance(place, Cut):
                raise SpecError(
                    "on the left, a slice cannot end at a buffer; use where(arange(N) < count, new, old)"
                )
            if guard.free or any(index.free for index in expr.find("clamp", [place.element])):
                raise SpecError(
                    "on the left, an index must be a number, a slice or a scalar buffer, not an array"
                )
            return place, expr.both(outer, guard)

    def _write(self, target: ast.expr, place: Value, result: Operand, guard: Expr = expr.TRUE) -> None:
        name = self._text.source(target)
        is_flag = place.dtype == expr.BOOL and type(result) is int and result in (0, 1)
        if kind_of(result) > dtypes.kind(place.dtype) and not is_flag:
            remedy = "real or abs" if kind_of(result) == dtypes.COMPLEX else f".astype({place.dtype.name})"
            raise SpecError(
                f"'{name}' is {place}, so it cannot take {spell(result)}; use a new name, or {remedy}"
            )
        value = result if isinstance(result, Value) else as_value(result, place.dtype)
        self.build.store(place, broadcast(value, place.shape), guard)

    def _assign(self, target: ast.expr, result: Operand) -> None:
        if isinstance(result, tuple) and any(isinstance(item, Value) for item in result):
            raise SpecError(f"this gives {len(result)} arrays; name each, as in a, b = ..., or use stack")
        if not isinstance(target, ast.Name):
            place, guard = self._place(target)
            self._write(target, place, result, guard)
            return
        name, cut = self._text.name(target), result if isinstance(result, Cut) else None
        result = cut.value if cut else result
        count = cut and self.build.keep(cut.count)
        is_new, is_read = self._is_new(name, result), name in self._seen
        if is_new:
            value = as_value(result)
            with located(self._text.locate(target)):
                self._scope.create(name, value.shape, value.dtype, self._where, self.build.location)
        self._write(target, place := self._place(target)[0], result)
        if is_new and not isinstance(result, Value):
            self._numbers[name] = result
        elif is_read and isinstance(result, Value) and str(result) != str(place):
            self._hint(f"'{name}' stays {place}, so {result} is fitted back into it; give that a new name")
        if cut and count:
            self._set_count(name, cut, count)

    def _is_new(self, name: str, result: Operand) -> bool:
        scope = self._scope
        if name not in scope.created:
            return name not in scope.names
        old, outside = scope.buffers[name].region, scope.is_from_outside(name)
        weak = isinstance(result, int | float) and not old.shape and outside
        if weak:
            return False
        value = as_value(result)
        if (value.shape, value.dtype) == (old.shape, old.dtype):
            return not outside and not any(
                it.view and it.region.buffer is old.buffer for it in scope.buffers.values()
            )
        if outside:
            block, form = scope.blocks[-1].split()[0], describe(old.shape, old.dtype)
            raise SpecError(
                f"'{name}' was created outside this '{block}' as {form}, so it "
                f"cannot become {value}; give that another name, or write into it with {name}[...] = "
            )
        return True

    def _set_count(self, name: str, cut: Cut, count: Value) -> None:
        scope, named = self._scope, self._scope.buffers[name]
        shape = cut.value.shape[: cut.axis]
        if cut.axis and not scope.batched:
            raise SpecError(
                "x[:, :found] counts each sample's rows, so it needs 'batch'; otherwise write x[:found]"
            )
        if named.region.shape != cut.value.shape:
            raise SpecError(
                f"'{name}' must have the full size, {list(cut.value.shape)}, not {list(named.region.shape)}"
            )
        if not named.count:
            if named.region.buffer.role == "input":
                raise SpecError(f"the input '{name}' has no 'count'; assign to another name")
            hidden = f"{name}.count"  # no statement can mean it, so it takes no name from the pipeline
            scope.buffers[name] = named = replace(named, count=hidden)
            scope.buffers[hidden] = axes.new_count(hidden, shape, scope, self._where, self.build.location)
        counter = scope.named(named.count or "").region
        if counter.shape != shape and (cut.axis or counter.size != 1):
            found, wanted = describe(counter.shape, counter.dtype), describe(shape, dtypes.INT32)
            raise SpecError(f"the count '{counter.label}' is {found}, but this slice gives {wanted}")
        require_visible(counter, "compute")
        self._numbers.pop(named.count or "", None)
        self.build.store(stored(counter), broadcast(count, counter.shape))

"""``compute``: reads each statement, and decides what its targets mean."""

from __future__ import annotations

import ast
from dataclasses import replace

from gpuflow.compute import dtypes, expr
from gpuflow.compute.builder import Builder
from gpuflow.compute.expr import Expr
from gpuflow.compute.stages import Origin, Statement, uses_of
from gpuflow.compute.text import ONLY_ASSIGNMENTS, Text
from gpuflow.compute.values import Cut, Operand, Value, as_value, broadcast, kind_of, spell, stored
from gpuflow.errors import SpecError, located
from gpuflow.nodes.scope import Common, Named, Scope, require_visible
from gpuflow.spec import document
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Compute
from gpuflow.tensor import Buffer, DType, Region, Shape, describe


def lower(node: Compute, where: Cursor, scope: Scope, common: Common) -> list[Statement]:
    text = Text(where["do"].value, where["do"].location, scope.names)
    scope.tally.add("statement text", max(text.length - len(node.do), 0))
    statements = []
    numbers: dict[str, Operand] = {}
    for number, tree in enumerate(text.statements()):
        with located(location := text.locate(tree)):
            assignment = _Assignment(text, Origin(common["node"], number, location), where, scope, numbers)
            assignment.read(tree)
        stages = tuple(assignment.build.stages)
        uses = uses_of(
            (it for stage in stages for it in stage.reads), (it for stage in stages for it in stage.writes)
        )
        statements.append(Statement(**common | {"location": location}, uses=uses, stages=stages))
    if not statements:
        raise SpecError(f"'do' is empty; {ONLY_ASSIGNMENTS}", where["do"].location)
    return statements


def _as_floats(value: Operand) -> Operand:
    return (
        tuple(map(_as_floats, value))
        if isinstance(value, tuple)
        else float(value)
        if type(value) is int
        else value
    )


class _Assignment:
    """``numbers`` has the names that the node's statements so far have given a plain number or list."""

    def __init__(
        self, text: Text, origin: Origin, where: Cursor, scope: Scope, numbers: dict[str, Operand]
    ) -> None:
        from gpuflow.compute.reader import Reader  # with every function, which other pipelines do without

        self._text, self._where, self._scope, self._numbers = text, where, scope, numbers
        self._padded: dict[tuple[Region, int], str] = {}
        self._seen: set[str] = set()
        self.build = Builder(scope.computed, origin, self._padded, self._hint)
        self._reader = Reader(text, self.build, scope.names, self._look_up)

    def _hint(self, message: str) -> None:
        self._scope.hint(message, self.build.location)

    def _look_up(self, name: str) -> Operand:
        scope = self._scope
        self._seen.add(name)
        if name in self._numbers:
            scope.read_as_numbers.add(scope.buffers[name].region.buffer)
            return self._numbers[name]
        if name not in scope.buffers:
            value = scope.names[name]
            number = document.scalar(value.strip()) if isinstance(value, str) else value
            value = number if isinstance(number, int | float) else value
            return _as_floats(value) if name in scope.float_params else value
        named, remedy = scope.buffers[name], "leave them out with where=arange(LENGTH) < COUNT"
        require_visible(named.region, "compute")
        if scope.batched and name in scope.inputs:
            self._padded[named.region, 0] = (
                f"this mixes the samples of '{name}', and the zeros that pad a short batch; give it an 'axis'"
            )
        if named.count:
            counter = scope.buffers.get(named.count)
            axis = len(counter.region.shape) if counter else int(scope.batched and name in scope.inputs)
            self._padded[named.region, axis] = f"this takes in the rows of '{name}' past its count; {remedy}"
        return stored(named.region)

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
                self._create(name, value.shape, value.dtype)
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
        old, outside = scope.buffers[name].region, scope.created[name][: len(scope.repeats)] != scope.repeats
        weak = isinstance(result, int | float) and not old.shape and outside
        if weak:
            return False
        value = as_value(result)
        if (value.shape, value.dtype) == (old.shape, old.dtype):
            return not outside and not any(
                it.view and it.region.buffer is old.buffer for it in scope.buffers.values()
            )
        if outside:
            raise SpecError(
                f"'{name}' was created outside this 'repeat' as {describe(old.shape, old.dtype)}, so it "
                f"cannot become {value}; give that another name, or write into it with {name}[...] = "
            )
        return True

    def _create(self, name: str, shape: Shape, dtype: DType) -> None:
        scope = self._scope
        if name in scope.left_out:
            scope.named(name)
        if name in scope.inputs or name == "None":
            raise SpecError(
                f"'{name}' cannot be created here" + "; allocate an input above" * (name != "None")
            )
        if name in scope.created:
            del scope.names[name]
        scope.created[name] = scope.repeats
        scope.define_buffer(Buffer(name, shape, dtype, shape, location=self.build.location), self._where)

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
            scope.buffers[name] = named = replace(named, count=f"{name}.count")
            region = Buffer(
                f"{name}.count", shape, dtypes.INT32, shape, location=self.build.location
            ).region()
            scope.buffers[region.label] = Named(region, region, self._where)
        counter = scope.named(named.count or "").region
        if counter.shape != shape and (cut.axis or counter.size != 1):
            found, wanted = describe(counter.shape, counter.dtype), describe(shape, dtypes.INT32)
            raise SpecError(f"the count '{counter.label}' is {found}, but this slice gives {wanted}")
        require_visible(counter, "compute")
        self._numbers.pop(counter.label, None)
        self.build.store(stored(counter), broadcast(count, counter.shape))

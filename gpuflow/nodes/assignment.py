"""An assignment of ``compute``: what its targets mean, and what becomes of their types and counts."""

from __future__ import annotations

import ast
from dataclasses import replace

import numpy as np

from gpuflow.compute import dtypes, expr
from gpuflow.compute.functions import indexing, masks, scatter, table
from gpuflow.compute.functions.places import Place
from gpuflow.compute.stages import Statement
from gpuflow.compute.text import ONLY_ASSIGNMENTS, Text
from gpuflow.compute.values import (
    Cut,
    Masked,
    Operand,
    Value,
    as_value,
    broadcast,
    common,
    kind_of,
    spell,
    stored,
)
from gpuflow.errors import SpecError, located
from gpuflow.nodes import axes, counts, strict_names, views
from gpuflow.nodes.findings import Creation, Form, Provisional
from gpuflow.nodes.scope import OpFields, Scope, require_visible
from gpuflow.nodes.statements import StatementMaker
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import DTYPES, Buffer, Region, describe

_CASTS = ("astype", "int", "float", *DTYPES)


def _require_one(result: Operand) -> None:
    if isinstance(result, tuple) and any(isinstance(item, Value) for item in result):
        raise SpecError(f"this gives {len(result)} arrays; name each, as in a, b = ..., or use stack")


class Assignment(StatementMaker):
    def __init__(self, text: Text, scope: Scope, fields: OpFields, number: int, where: Cursor) -> None:
        super().__init__(scope, fields, number)
        self._text, self._number, self._where = text, number, where
        self._seen: set[str] = set()
        self._views: list[tuple[str, tuple[Region, ...]]] = []
        self._reader = self.reader(text)

    def _look_up(self, name: str) -> Operand:
        self._seen.add(name)
        return super()._look_up(name)

    def read(self, tree: ast.stmt) -> Statement:
        match tree:
            case ast.Assign([ast.Tuple(targets) | ast.List(targets)], source):
                self._assign_each(targets, source)
            case ast.Assign([target], source):
                result = self._side_by_side(target, self._reader.read(source))
                self._assign(target, self._counts_kept(result), source, self._viewed(source, result))
            case ast.AugAssign(target, op, source):
                self._update(target, op, source)
            case ast.Expr(ast.Call(ast.Attribute(_, "at")) as call):
                self._update_at(call)
            case ast.Expr(ast.Call(ast.Attribute(_, "sort"))):
                raise SpecError("nothing is sorted in place; write x = sort(x)")
            case _:
                raise SpecError(f"{ONLY_ASSIGNMENTS}, with one '='")
        return replace(self.statement(), views=tuple(self._views))

    def _assign_each(self, targets: list[ast.expr], source: ast.expr) -> None:
        results = self._reader.read(source)
        if isinstance(results, Value) and results.shape[:1] == (len(targets),):
            results = self._reader.rows(results)
        if not isinstance(results, tuple) or len(results) != len(targets):
            raise SpecError(f"{len(targets)} values are needed, as from topk or 'a, b', not {spell(results)}")
        sources = source.elts if isinstance(source, ast.Tuple | ast.List) else [source] * len(targets)
        names = [self._text.name(it) for it in targets if isinstance(it, ast.Name)]
        rebound = {self._scope.buffers[it].region.buffer for it in names if it in self._scope.buffers}
        shared = [
            tuple(it for it in self._viewed(*pair) if it.buffer not in rebound)
            for pair in zip(sources, results, strict=True)
        ]
        # Every value and every index is read before any target changes.
        results = [self._counts_kept(self._kept(it)) for it in map(self._side_by_side, targets, results)]
        places = [None if isinstance(it, ast.Name) else self._place(it).kept(self.build) for it in targets]
        results = [
            it.settled(self.build, own) if it else own for it, own in zip(places, results, strict=True)
        ]
        for target, place, result, own, viewed in zip(targets, places, results, sources, shared, strict=True):
            if place:
                self._write(target, place, result)
            else:
                self._assign(target, result, own, viewed)

    def _update(self, target: ast.expr, op: ast.operator, source: ast.expr) -> None:
        symbol = self._scope.buffers.get(self._text.name(target)) if isinstance(target, ast.Name) else None
        if symbol and (own := symbol.provisional) and (own.is_number or own.plain(self._fields["name"])):
            result = self._reader.binary(op, self._reader.read(target), self._reader.read(source))
            self._assign(target, self._counts_kept(result))  # Python's numbers are never changed in place
            return
        place, operand = self._place(target), self._reader.read(source)
        is_weak = dtypes.is_weak(place.elements.dtype)
        if is_weak and isinstance(operand, Value) and not dtypes.is_double(operand.dtype):
            operand = as_value(operand, dtypes.DEFAULTS[max(kind_of(operand), dtypes.FLOAT)])
        self._seen.add(place.name)
        old = place.uneven or place.elements
        self._write(target, place, self._counts_kept(self._reader.binary(op, old, operand)))

    def _update_at(self, call: ast.Call) -> None:
        """As in ``add.at(x, i, v)``."""
        name, _ = self._reader.callee(call)
        if len(call.args) != 3 or call.keywords:
            raise SpecError(f"write it as in {name}(x, indexes, values)")
        target, where, source = call.args
        place = self._place(target)
        if place.scatter or place.uneven:
            raise SpecError(f"an index array or a mask gives a copy, so the work of {name} would be lost")
        given, values = self._reader.read(where), masks.counted(self.build, self._reader.read(source))
        has_several = isinstance(where, ast.Tuple | ast.Call) and isinstance(given, tuple)
        items = [masks.counted(self.build, it) for it in (given if has_several else [given])]
        selection = indexing.select(
            self.build, place.elements, [table.integers(it, "an index") for it in items]
        )
        self._fitted(self._text.source(target), selection.value, values, place.elements)
        self.build.require_equal_lengths(selection.value, values)
        self._seen.add(place.name)
        result = scatter.updated(self.build, name.removesuffix(".at"), place.elements, selection, values)
        self._write(target, place, self._counts_kept(result))

    def _side_by_side(self, target: ast.expr, result: Operand) -> Operand:
        if not isinstance(target, ast.Name):
            return result
        return strict_names.side_by_side(self._text.name(target), result, self.build, self._scope)

    def _viewed(self, source: ast.expr, result: Operand) -> tuple[Region, ...]:
        return views.viewed(source, result, self._text, self._reader.gathers, self._scope)

    def _kept(self, result: Operand) -> Operand:
        if isinstance(result, Cut):
            return Cut(self.build.keep(result.value), result.axis, self.build.keep(result.count))
        if isinstance(result, Masked):
            return replace(result, value=self.build.keep(result.value))
        return self.build.keep(result) if isinstance(result, Value) else result

    def _counts_kept(self, result: Operand) -> Operand:
        if isinstance(result, Cut):
            return replace(result, value=self.build.keep_counts(result.value))
        return self.build.keep_counts(result) if isinstance(result, Value) else result

    def _place(self, target: ast.expr) -> Place:
        with located(location := self._text.locate(target)):
            if isinstance(target, ast.Name):
                symbol = self._scope.buffers.get(name := self._text.name(target))
                if not symbol:
                    self._reader.read(target)
                    raise SpecError(f"'{name}' is a param or a constant; only a buffer can be written")
                require_visible(symbol.region, "compute")
                if symbol.provisional:
                    symbol.provisional.write()
                    symbol.provisional.use(self._scope.blocks)
                return Place(name, counts.counted(name, self._scope))
            if not isinstance(target, ast.Subscript):
                raise SpecError("the left side is a name, or a part of a buffer such as x[1:, 0]")
            owner = self._place(target.value)
            self.build.location = location
            items = self._reader.items(target)
            return owner.part(self.build, items, target in self._reader.gathers)

    def _write(self, target: ast.expr, place: Place, result: Operand, rebinds: bool = False) -> None:
        """Into what is there already. ``rebinds``: NumPy would give the name a new array."""
        _require_one(result)
        scope, name, elements, result = (
            self._scope,
            place.name,
            place.elements,
            place.spread(self.build, result),
        )
        symbol = scope.buffers[name]
        whole = stored(symbol.region)
        if symbol.provisional and (form := symbol.provisional.revise(whole, result, rebinds, scope.blocks)):
            scope.reform(name, form)
            return
        value = self._fitted(self._text.source(target), elements, result)
        if not (rebinds or place.uneven):
            self.build.require_equal_lengths(elements, result)
        self.build.store(elements, value, place.guard, place.scatter)
        if not rebinds and (shared := views.changed_by(name, scope)):
            self._views.append((name, shared))
            for other in (it.buffer.name for it in shared if it.buffer.role == "state"):
                self._hint(f"'{name}' is a value and no view, so the state '{other}' does not change with it")
        # What builds up in state comes from many items, so no one count holds for it.
        builds_up = symbol.region.buffer in (state := self._state_read())
        scope.from_state.setdefault(symbol.region.buffer, set()).update(state)
        keeps_length = place.uneven or (elements.strict_axes and not rebinds)
        if (elements.shape, elements.element) == (whole.shape, whole.element) and not keeps_length:
            own = value.uncounted() if builds_up and not value.strict_axes else value
            counts.follow(name, symbol.region, own, self.build, scope, is_new=False)

    def _state_read(self) -> set[Buffer]:
        """By this statement, or by those that made what it reads."""
        scope = self._scope
        read = (scope.buffers[it].region.buffer for it in self._seen if it in scope.buffers)
        return {
            it for own in read for it in ([own] if own.role == "state" else scope.from_state.get(own, ()))
        }

    def _fitted(self, shown: str, place: Value, result: Operand, named: Value | None = None) -> Value:
        """``named``: what is shown, if the place is only a selection from it."""
        own = f"'{shown}' is {named or place}"
        is_flag = place.dtype == expr.BOOL and type(result) is int and result in (0, 1)
        if kind_of(result) > dtypes.kind(place.dtype) and not is_flag:
            remedy = "real or abs" if kind_of(result) == dtypes.COMPLEX else f".astype({place.dtype.name})"
            raise SpecError(f"{own}, so it cannot take {spell(result)}; use a new name, or {remedy}")
        if dtypes.width_of(place.dtype) == "preset" and dtypes.is_double(common(result)):
            raise SpecError(
                f"{own}, as zeros and ones are without a dtype, so it would round {result}; "
                f"give them one, as in zeros(n, {result.dtype.name})"
            )
        return broadcast(result if isinstance(result, Value) else as_value(result, place.dtype), place.shape)

    def _assign(
        self,
        target: ast.expr,
        result: Operand,
        source: ast.expr | None = None,
        viewed: tuple[Region, ...] = (),
    ) -> None:
        if not isinstance(target, ast.Name):
            self._write(target, self._place(target), result)
            return
        scope, name, cut = self._scope, self._text.name(target), result if isinstance(result, Cut) else None
        _require_one(result := cut.value if cut else result)
        count, stands_alone = cut and self.build.keep(cut.count), name not in self._seen
        if self._is_new(name, result):
            with located(self._text.locate(target)):
                self._create(name, result)
        else:
            place = self._place(target)
            stands_alone |= bool(place.elements.strict_axes)
            if not scope.buffers[name].provisional and isinstance(result, Value):
                self._require_room(name, place.elements, result, source)
            self._write(target, place, result, rebinds=True)
            views.detach(name, scope)
        if viewed and name in scope.created:
            buffer = scope.buffers[name].region.buffer
            scope.views[name] = tuple(it for it in viewed if it.buffer is not buffer)
        if cut and count:
            self._set_count(name, cut, count)
        elif stands_alone and name in scope.created and scope.buffers[name].count == axes.hidden_count(name):
            self._lift_count(name)

    def _lift_count(self, name: str) -> None:
        """The count of an earlier slice or mask does not hold for a whole new value."""
        counter = self._scope.named(axes.hidden_count(name)).region
        length = self._scope.buffers[name].region.shape[len(counter.shape)]
        self.assign(counter, length)

    def _create(self, name: str, result: Operand) -> None:
        scope, value = self._scope, as_value(result)
        creation, provisional = Creation(self._fields["name"], self._number, name), None
        form = Form(value.shape, value.dtype)
        if not isinstance(result, Value) or dtypes.is_weak(value.dtype):
            provisional = Provisional(
                creation, scope.findings, scope.blocks, None if isinstance(result, Value) else result
            )
            form = scope.findings.forms.get(creation, form)
        state = self._state_read()
        scope.create(name, form, self._where, self.build.location, provisional)
        scope.from_state[scope.buffers[name].region.buffer] = state
        require_visible(region := scope.buffers[name].region, "compute")
        self.build.store(stored(region), value := broadcast(value, form.shape))
        counts.follow(name, region, value, self.build, scope, is_new=True)

    def _require_room(self, name: str, place: Value, result: Value, source: ast.expr | None) -> None:
        """A name that keeps its buffer keeps its shape and dtype."""
        converts = (
            isinstance(source, ast.Call) and self._text.source(source.func).rpartition(".")[2] in _CASTS
        )
        if converts and not np.can_cast(result.dtype, place.dtype):
            raise SpecError(
                f"'{name}' is allocated as {place}, so it stays {place.dtype.name} and this conversion to "
                f"{result.dtype.name} would be undone; give the result a new name"
            )
        if name in self._seen and str(result) != str(place) and not dtypes.is_weak(result.dtype):
            self._hint(f"'{name}' stays {place}, so {result} is fitted back into it; give that a new name")

    def _is_new(self, name: str, result: Operand) -> bool:
        scope = self._scope
        if name not in scope.created:
            return name not in scope.names
        symbol, outside, value = scope.buffers[name], scope.is_from_outside(name), as_value(result)
        old, own = symbol.region, symbol.provisional
        if outside:
            is_weak = not isinstance(result, Value | tuple) or dtypes.is_weak(value.dtype)
            gives_way = own and dtypes.is_weak(stored(old).dtype)
            fits = value.shape == old.shape and (value.dtype == old.dtype or is_weak or gives_way)
            if fits or (own and own.is_number):
                return False
            block, form = scope.blocks[-1].split()[0], describe(old.shape, old.dtype)
            raise SpecError(
                f"'{name}' was created outside this '{block}' as {form}, so it "
                f"cannot become {value}; give that another name, or write into it with {name}[...] = "
            )
        if value.shape != old.shape or not (value.dtype == old.dtype or dtypes.is_weak(value.dtype)):
            return True
        return not any(it.view and it.region.buffer is old.buffer for it in scope.buffers.values())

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
            hidden = axes.hidden_count(name)
            scope.buffers[name] = named = replace(named, count=hidden)
            scope.buffers[hidden] = axes.new_count(hidden, shape, scope, self._where, self.build.location)
        counter = scope.named(named.count or "").region
        if counter.shape != shape and (cut.axis or counter.size != 1):
            found, wanted = describe(counter.shape, counter.dtype), describe(shape, dtypes.INT32)
            raise SpecError(f"the count '{counter.label}' is {found}, but this slice gives {wanted}")
        require_visible(counter, "compute")
        self.build.store(stored(counter), broadcast(count, counter.shape))

"""``use``: another pipeline, inlined. Its inputs and outputs are the caller's regions where they can be."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any, NamedTuple

from gpuflow.compute.values import leaves, stored
from gpuflow.errors import SpecError, UsageError, UseSite, suggest
from gpuflow.nodes import axes, counts, interface
from gpuflow.nodes.kinds import handover
from gpuflow.nodes.kinds.handover import Bound
from gpuflow.nodes.pending import Pending
from gpuflow.nodes.rounding import can_round
from gpuflow.nodes.scope import Alias, OpFields, Scope, Symbol
from gpuflow.nodes.statements import StatementMaker
from gpuflow.recipes.writing import file_of, is_model
from gpuflow.spec import document, expressions, validation
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Batch, Spec, Use
from gpuflow.tensor import Region, describe

#: What a pipeline says of its files, and does not hold once it is used.
_OF_ITS_OWN_FILES: dict[str, Any] = dict.fromkeys(
    ("count", "size", "fit", "mask", "types", "window", "position", "join", "corner")
)


class _Output(NamedTuple):
    #: The caller's text, and its region unless that is a new name.
    name: str
    region: Region | None
    where: Cursor


class Inlining:
    """The caller walks ``spec`` in the scope ``child``, and hands the result to `around`."""

    def __init__(self, node: Use, where: Cursor, scope: Scope, fields: OpFields) -> None:
        self._scope, self._fields, self._where = scope, fields, where
        self._site = UseSite(fields["name"], fields["location"])
        self._before = StatementMaker.beside(scope, fields, "use", "inputs")
        self._read(node.pipeline, where["pipeline"])
        self._set_params(node, where["params"])
        self._inputs = {
            name: Bound.of(text, place, scope, self._before)
            for name, text, place in self._bindings(node.inputs, "inputs")
        }
        self._outputs: dict[str, _Output] = {}
        for name, template, place in self._bindings(node.outputs, "outputs"):
            text = scope.text(template, place).strip()
            region = scope.region(text, place) if text in scope.names or "[" in text else None
            for other in self._outputs.values():
                if other.name == text or (region and other.region and region.overlaps(other.region)):
                    raise SpecError(f"'{text}' overlaps '{other.name}', another output", place.location)
            self._outputs[name] = _Output(text, region, place)
        self.child.bind = self._bind

    def _read(self, template: str, where: Cursor) -> None:
        scope = self._scope
        if is_recipe := is_model(name := scope.text(template, where), scope.folder):
            with where:
                scope.files[path := file_of(name, scope.folder)] = None
        else:
            path = scope.path(template, where)
        chain = [where.file, *(site.location.file for site in where.location.uses)]
        if any(os.path.isfile(file) and path.samefile(file) for file in chain):
            names = (os.path.basename(file) for file in (*reversed(chain), str(path)))
            raise SpecError(f"a pipeline cannot use itself: {' uses '.join(names)}", where.location)
        shown = os.path.normpath(
            os.path.join(os.path.dirname(where.file), os.path.relpath(path, scope.folder))
        )
        shown = name if is_recipe else shown
        with Cursor(None, shown, use=self._site):
            if ("pipeline", path) not in scope.memo:
                read = document.read(path, shown)
                scope.memo["pipeline", path] = read.value, validation.validate(read)
        value, spec = scope.memo["pipeline", path]
        self.spec: Spec = spec
        self.document = Cursor(value, shown, use=self._site)
        self.child = scope.child(self._site.name, path.parent)

    def _set_params(self, node: Use, where: Cursor) -> None:
        given = {}
        for name, value in node.params.items():
            with where[name] as place:
                if name not in self.spec.params:
                    message = f"{self.document.file} has no param '{name}'{suggest(name, self.spec.params)}"
                    raise SpecError(message, place.key_location)
                is_text = any(isinstance(it, str) for it in leaves(self.spec.params[name]))
                value = (
                    self._text(value, place) if is_text else expressions.value_of(value, self._scope.names)
                )
                try:
                    given[name] = interface.param_like(self.spec.params[name], value, name)
                except UsageError as error:
                    raise SpecError(error.message) from None
        interface.set_params(self.spec, self.document, given, self.child)

    def _text(self, value: Any, where: Cursor) -> Any:
        """A name of the caller's stands for its value."""
        if isinstance(value, tuple):
            return tuple(self._text(item, where) for item in value)
        if isinstance(value, str) and value not in self._scope.names:
            return self._scope.text(value, where)
        return expressions.value_of(value, self._scope.names)

    def _bindings(self, given: list[str] | dict[str, str], side: str) -> list[tuple[str, str, Cursor]]:
        listed, where = self.document[side], self._where[side]
        names = [self.child.text(it, listed[at]) for at, it in enumerate(getattr(self.spec, side))]
        has = f"it has {', '.join(names) or 'none'}"
        if self.spec.final and side == "outputs":
            has += f". Its 'final' can be listed in yours, as {self._site.name}.{self.spec.final[0]}"
        if isinstance(given, list):
            if len(given) > len(names):
                raise SpecError(f"too many {side} are listed for {self.document.file}; {has}", where.location)
            return [(names[at], text, where[at]) for at, text in enumerate(given)]
        for name in given.keys() - names:
            raise SpecError(
                f"{self.document.file} has no {side[:-1]} '{name}'; {has}", where[name].key_location
            )
        return [(name, text, where[name]) for name, text in given.items()]

    def _bind(self, name: str, own: Symbol) -> Symbol:
        """Called for each name that the used pipeline defines."""
        if name in self.child.inputs and own.region.buffer.role == "input":
            return self._bind_input(name, own)
        output, buffer = self._outputs.get(name), own.region.buffer
        if not (output and (region := output.region)) or own.view or name in self.child.buffers:
            return own
        if own.provisional:
            return own
        alike = region.dtype == buffer.dtype and region.shape == buffer.shape == buffer.storage_shape
        return self._aliased(name, own, region) if alike and buffer.role == "scratch" else own

    def _bind_input(self, name: str, own: Symbol) -> Symbol:
        buffer = own.region.buffer
        if name not in self._inputs:
            if "init" not in own.where:
                message = f"the input '{name}' of {self.document.file} is not bound, and has no 'init'"
                raise SpecError(message, self._where["inputs"].location)
            # The default is state, which it is bound to, so that writing the input does not change it.
            default, buffer = buffer, replace(buffer)
            default.role, default.name = "state", f"{buffer.name} (default)"
            self._inputs[name] = Bound(own.region, Symbol(own.region, own.storage, own.where), None, None)
            own = replace(
                own, region=replace(own.region, buffer=buffer), storage=replace(own.storage, buffer=buffer)
            )
        buffer.role, bound = "scratch", self._inputs[name]
        with bound.where or own.where:
            own = handover.sized_for(bound, name, own)
        value = replace(stored(bound.region), counts=bound.counts)
        counts.follow(name, own.region, value, self._before.build, self.child, is_new=True)
        written = (output.region for output in self._outputs.values() if output.region)
        if bound.length or any(map(bound.region.overlaps, written)) or own.storage != own.region:
            return own
        is_alike = bound.region.shape == own.region.shape and not handover.is_resized(bound, own)
        return self._aliased(name, own, bound.region) if is_alike else own

    def _aliased(self, name: str, own: Symbol, region: Region) -> Symbol:
        alias = Alias(self._site, name, region, name in self._inputs)
        if region.buffer.width == "weak" or not self._scope.findings.unaliased.isdisjoint(alias.keys):
            return own
        self._scope.aliases.append(alias)
        return replace(own, region=region, storage=region)

    def around(self, pending: list[Pending]) -> list[Pending]:
        """With what hands the inputs over before it, and the outputs after it."""
        child, spec, where = self.child, self.spec, self.document
        inputs = interface.listed(spec.inputs, where["inputs"], child)
        outputs = interface.listed(spec.outputs, where["outputs"], child)
        interface.check_companions(spec, where, child)
        before = handover.Handover(self._before, self._fields, "inputs")
        for name in inputs:
            own, bound = child.buffers[name], self._inputs[name]
            with bound.where or own.where:
                before.input(bound, own, self._scope, child)
        if isinstance(spec.batch, Batch):
            target = child.int32_scalar(spec.batch.count, where["batch"]["count"])
            rows = interface.batch_size((*inputs, *outputs), where["batch"], child)
            before.samples(target, rows, list(self._inputs.values()), self._scope)

        after = handover.Handover(
            StatementMaker.beside(self._scope, self._fields, "use", "outputs"), self._fields, "outputs"
        )
        for name, output in self._outputs.items():
            with output.where:
                self._hand_back(name, output, after)
        self._scope.needed.update(child.buffers[name].region.buffer for name in outputs)
        for name, named in child.buffers.items():
            self._scope.inner[child.prefix + name] = replace(named, **_OF_ITS_OWN_FILES)
        return [*before.pending(), *pending, *after.pending()]

    def _hand_back(self, name: str, output: _Output, after: handover.Handover) -> None:
        scope, own = self._scope, self.child.buffers[name]
        count = own.count and self.child.buffers[own.count].region
        if output.region is None:
            source = after.private(own.region, output.name)
            counter = axes.count_name(output.name) if count else None
            after.follow(output.name, source, counts.counted(name, self.child), scope)
            scope.introduce(
                output.name, Symbol(source, source, output.where, names=own.names, tokenizer=own.tokenizer)
            )
        else:
            sides = (own.region, output.region.dtype), (output.region, own.region.dtype)
            fits = own.region.dtype == output.region.dtype or any(can_round(*it) for it in sides)
            if own.region.shape != output.region.shape or not fits:
                found, wanted = (describe(it.shape, it.dtype) for it in (output.region, own.region))
                raise SpecError(f"'{output.region.label}' is {found}, but the output '{name}' is {wanted}")
            after.copy(own.region, output.region)
            if named := scope.buffers.get(output.name):
                after.follow(output.name, output.region, counts.counted(name, self.child), scope)
            counter = (named.count or axes.count_name(output.name)) if named else None
            if count and not named:
                self._count_part(output, len(own.region.shape) - len(count.shape), count, after)
        if not (count and counter):
            return
        if counter in scope.buffers or (output.region and scope.buffers[output.name].count):
            after.count(count, scope.named(counter).region)
        else:
            count = after.private(count, counter)
            scope.introduce(counter, Symbol(count, count, output.where))
        axes.give_count(output.name, counter, scope)

    def _count_part(self, output: _Output, rank: int, count: Region, after: handover.Handover) -> None:
        """For an output such as ``x[None]`` or ``x[2]``, whose buffer may have a count for just that."""
        assert output.region
        scope = self._scope
        named = scope.named(output.name.partition("[")[0].strip())
        bound = Bound(output.region, named, None, output.where)
        if target := bound.companion_region(named.count, rank, scope):
            after.count(count, target)
        elif named.count:
            message = f"'{named.count}' does not count just '{output.name}', so the output's count is dropped"
            scope.hint(message, output.where.location)

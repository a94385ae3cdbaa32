"""The last step of lowering: statements become kernels, and blocks become ops."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from gpuflow import ops
from gpuflow.compute.stages import Dense, Statement, Template, uses_of
from gpuflow.nodes.pending import Block, Linked, controls, leaves
from gpuflow.tensor import Buffer, Region

if TYPE_CHECKING:
    from gpuflow.compute import fusion

#: So many statements at most are fused at a time, which bounds the work.
_LONGEST_RUN = 128


@dataclass
class _Run:
    """Neighbouring statements with the same ``after`` and ``stream``, and what fusion made of them."""

    statements: list[Statement]
    units: Sequence[tuple[str, fusion.Unit]] = ()


class Assembly:
    """``kept`` is what an item leaves behind. Without ``fuse``, so is all but the ``temporaries``."""

    def __init__(
        self,
        linked: Sequence[Linked],
        kept: Collection[Buffer],
        temporaries: Collection[Buffer],
        arch: str,
        fuse: bool,
    ) -> None:
        self._runs: list[_Run] = []
        self._elsewhere: set[Buffer] = set()
        self._tree = self._grouped(linked, _LONGEST_RUN if fuse else 1)
        #: For each ``compute`` node, the ops that an ``after`` on it waits for.
        self._stands_for: dict[str, list[str]] = {}
        if not self._runs:
            return
        from gpuflow.compute import fusion, source  # most of the compiler, which other pipelines do without

        live = {*kept, *(use.region.buffer for op in controls(linked) for use in op.uses), *self._elsewhere}
        for run in self._runs:
            live.update(_needed_before(run.statements))
            written = (use.region.buffer for it in run.statements for use in it.uses if use.access.writes)
            live.update(it for it in written if it.role == "state" or not (fuse or it in temporaries))
        taken = {item.name for item in leaves(linked) if not isinstance(item, Statement)}
        taken.update(op.name for op in controls(linked))
        functions: set[str] = set()
        self._kernels: dict[str, source.Generated] = {}
        for run in self._runs:
            stages = [stage for statement in run.statements for stage in statement.stages]
            units = fusion.fuse(stages, live, self._elsewhere)
            run.units = [(_unique(_title(_statements(unit, run)), " #", taken), unit) for unit in units]
            for name, unit in run.units:
                if not isinstance(unit, Dense) or isinstance(unit.work, Template):
                    self._kernels[name] = source.generate(
                        unit, _unique(source.function_name(name), "_", functions)
                    )
        self._modules = source.compile_all(list(self._kernels.values()), arch) if self._kernels else {}

    def program(self) -> tuple[ops.Op, ...]:
        return self._ops(self._tree)

    def _grouped(self, linked: Sequence[Linked], longest: int) -> list[Any]:
        items: list[Any] = []
        for item in linked:
            if isinstance(item, Block):
                items.append(Block(item.op, [self._grouped(body, longest) for body in item.bodies]))
            elif not isinstance(item, Statement):
                items.append(item)
                self._elsewhere.update(use.region.buffer for use in item.uses)
            else:
                run = items[-1].statements if items and isinstance(items[-1], _Run) else []
                if not 0 < len(run) < longest or (run[0].after, run[0].stream) != (item.after, item.stream):
                    self._runs.append(_Run([]))
                    items.append(self._runs[-1])
                items[-1].statements.append(item)
        return items

    def _after(self, names: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op for name in names for op in self._stands_for.get(name, [name])))

    def _ops(self, items: Sequence[Any]) -> tuple[ops.Op, ...]:
        program: list[ops.Op] = []
        for item in items:
            if isinstance(item, Block):
                op = replace(item.op, after=self._after(item.op.after))
                program += _with_bodies(op, [self._ops(body) for body in item.bodies])
            elif isinstance(item, _Run):
                program += self._computed(item)
            else:
                after = self._after(item.after) if self._runs else item.after
                program.append(item if after == item.after else replace(item, after=after))
        return tuple(program)

    def _computed(self, run: _Run) -> Iterator[ops.Op]:
        after = self._after(run.statements[0].after)
        for statement in run.statements:
            self._stands_for.setdefault(statement.name, []).extend(after)
        for name, unit in run.units:
            statements = _statements(unit, run)
            for own in dict.fromkeys(statement.name for statement in statements):
                self._stands_for[own].append(name)
            nodes = tuple(dict.fromkeys(statement.node for statement in statements if statement.node))
            fields: dict[str, Any] = {
                "name": name, "node": nodes[-1] if nodes else None, "location": unit.origins[-1].location,
                "after": after, "uses": uses_of(unit.reads, unit.writes), "stream": run.statements[0].stream,
                "nodes": nodes, "statements": len(unit.origins),
            }  # fmt: skip
            if isinstance(unit, Dense) and not isinstance(unit.work, Template):
                yield ops.Library(**fields, routine=unit.work, arrays=(*unit.reads, *unit.writes))
                continue
            kernel = self._kernels[name]
            yield ops.Generated(
                **fields,
                module=(module := self._modules[kernel.function]),
                kernel=module.kernels[kernel.function],
                grid=(kernel.geometry.blocks, 1, 1),
                block=(kernel.geometry.threads, 1, 1),
                arguments=tuple(ops.Packed(bytes(8), ((0, region),)) for region in kernel.pointers),
            )


def _needed_before(statements: Sequence[Statement]) -> Iterator[Buffer]:
    """What they read without having written all of it first."""
    filled: dict[Buffer, list[Region]] = {}
    for stage in (stage for statement in statements for stage in statement.stages):
        for region in stage.reads:
            if not any(own.covers(region) for own in filled.get(region.buffer, ())):
                yield region.buffer
        whole = stage.writes if isinstance(stage, Dense) or stage.reduction else filter(None, [stage.fills])
        for region in whole:
            filled.setdefault(region.buffer, []).append(region)


def _statements(unit: fusion.Unit, run: _Run) -> list[Statement]:
    own = {origin.node for origin in unit.origins}
    return [statement for statement in run.statements if statement.name in own]


def _title(statements: Sequence[Statement]) -> str:
    names = list(dict.fromkeys(statement.name for statement in statements))
    return " + ".join(names) if len(names) <= 8 else f"{names[0]} .. {names[-1]}"


def _unique(name: str, mark: str, taken: set[str]) -> str:
    others = (f"{name}{mark}{number}" for number in itertools.count(2))
    taken.add(name := next(it for it in itertools.chain([name], others) if it not in taken))
    return name


def _with_bodies(op: ops.Repeat | ops.Branch, bodies: list[tuple[ops.Op, ...]]) -> list[ops.Op]:
    """Nothing, if there is nothing to do."""
    while len(bodies) > 1 and not bodies[-1]:
        bodies.pop()
    inner = [it for body in bodies for it in body]
    if not inner and not any(use.access.writes for use in op.uses):
        return []
    uses = dict.fromkeys([*(use for it in inner for use in it.uses), *op.uses])
    after = dict.fromkeys([*op.after, *(name for it in inner for name in it.after)])
    return [replace(op, uses=tuple(uses), after=tuple(after), nested=tuple(bodies))]

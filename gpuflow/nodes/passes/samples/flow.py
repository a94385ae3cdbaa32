"""Goes through the ops from top to bottom, and keeps track of whose data each buffer holds."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.compute import expr, indexes
from gpuflow.compute.expr import Expr
from gpuflow.compute.stages import MOST_PRIMITIVES, Dense, Statement, Store, Template, reach
from gpuflow.engines.math.routines import Product
from gpuflow.errors import SpecError
from gpuflow.nodes.passes.samples import holdings
from gpuflow.nodes.passes.samples.holdings import NOBODY, Holding, Layout, Part, Parts
from gpuflow.nodes.passes.samples.points import Points
from gpuflow.nodes.pending import Block, Linked
from gpuflow.tensor import Array, Buffer, Region, Shape

_LARGEST_TABLE = 2**20


class _Known(NamedTuple):
    """What is known at one place in a pipeline."""

    contents: dict[Buffer, Parts]
    #: Integers that follow from the shapes alone, such as ``arange(batch)``, in terms of their axes.
    formulas: dict[Region, Expr]

    def copy(self) -> _Known:
        return _Known(dict(self.contents), dict(self.formulas))


class SampleFlow:
    """``changing`` is the state that is written, whether by ``setup`` or by the items."""

    def __init__(self, program: ops.Program, linked: Sequence[Linked], changing: Collection[Buffer]) -> None:
        self._program, self._batch, self._changing = program, program.rows, changing
        self._known = _Known({}, {})
        self._constant = functools.cache(self._read_constant)
        #: The conditions of the blocks around the op, and what holds at the start of each loop's passes.
        self._conditions: list[Expr] = []
        self._invariants: dict[ops.Control, _Known] = {}
        self._writers: dict[Buffer, ops.BaseOp] = {}
        #: For each check, the sample at each of its positions, if it looks at no other sample's data.
        self.checked: dict[Store, Layout | None] = {}
        for name in program.fed:
            if name != program.batch_count and (storage := program.endpoints[name].storage).size:
                self._put(storage, Holding(Layout(storage.strides[0])))
        self._follow(linked)

    def require_own(self, name: str) -> None:
        """Refuses an output that can hold another sample's values."""
        if not (region := self._program.endpoints[name].region).size:
            return
        points = self._points([load := _whole(region)])
        owners, rows = points[load].owners, points[load.args[0]].number
        if owners is None or ((owners == NOBODY) | (owners == rows)).all():
            return
        # A turned array keeps its samples apart, so it has no cause until its rows are handed out.
        writer = self._writers.get(region.buffer)
        if not points.cause and writer and writer.across_samples:
            return
        if not (op := points.cause or (writer if region.shape == region.buffer.shape else None)):
            problem = f"'{name}' is laid over the rows of several samples; keep the batch as its leading axis"
            raise SpecError(problem, region.buffer.location)
        subject = f"{self._program.nodes[op.node].kind} '{op.node}'" if op.node else "this condition"
        raise SpecError(
            f"{subject} mixes the samples of a batch, so other samples' values reach the output '{name}'; "
            "keep to each sample's own row, with axis= (or a filter's axes=), or if it is meant, add "
            f"'across_samples: true' to the {'node' if op.node else 'block'}"
            + ". A loop that leaves finished samples as they are can say 'settles: true'"
            * (op.kind == "repeat"),
            op.location,
        )

    def crosses(self, name: str) -> bool:
        """Whether an endpoint comes by way of a step across the batch."""
        parts = self._known.contents.get(self._program.endpoints[name].region.buffer, ())
        return any(it.holding.crossed or it.holding.mixed for it in parts)

    def _follow(self, linked: Sequence[Linked]) -> None:
        for op in linked:
            if isinstance(op, Block):
                self._block(op)
            elif isinstance(op, Statement):
                for stage in op.stages:
                    if isinstance(stage, Store):
                        self._stage(op, stage)
                        continue
                    for target, sources in _dependence(stage):
                        self._store(op, target, sources, exact=True)
            elif isinstance(op, ops.Copy):
                for source, destination, _ in op.pairs:
                    self._store(op, _whole(destination), [_whole(source)], exact=True)
            elif isinstance(op, ops.Fill):
                self._store(op, _whole(op.destination), [], exact=True)
            else:
                self._opaque(op)

    def _stage(self, op: Statement, store: Store) -> None:
        value, guard, *position = self._with_formulas(store.inputs)
        region: Region = store.target.param
        if region.buffer.name == ops.FAILURES:
            self._check(store, [value, guard])
            return
        target = expr.load(region, position)
        count = region.size if store.reduction else store.size
        exact = guard == expr.TRUE and count == reach(target).size and not expr.find("load", position)
        self._store(op, target, [value, guard, *position * bool(store.scatter)], exact and not store.scatter)
        parts = expr.walk([value])
        by_shapes = len(parts) <= MOST_PRIMITIVES and not any(it.op in ("load", "loop") for it in parts)
        if store.fills and region.dtype.kind in "iu" and by_shapes and region.buffer.role != "state":
            self._known.formulas[region] = value

    def _with_formulas(self, roots: Sequence[Expr]) -> Sequence[Expr]:
        def filled_in(load: Expr) -> Expr:
            return indexes.at([formulas[load.param]], load.args)[0] if load.param in formulas else load

        return indexes.rewrite(roots, "load", filled_in) if (formulas := self._known.formulas) else roots

    def _check(self, store: Store, sources: list[Expr]) -> None:
        position = indexes.flatten(indexes.axes(store.shape), store.shape)
        points = self._points([position, *sources, *self._conditions])
        offsets = points[position].number
        assert offsets is not None
        found = self._fitted(points, [*sources, *self._conditions], offsets, store.shape, 1)
        layout = None if found.crossed else found.layout
        self.checked[store] = layout if self.checked.get(store, layout) == layout else None

    def _store(self, op: ops.BaseOp, target: Expr, sources: Sequence[Expr], exact: bool) -> None:
        buffer, sources = target.param.buffer, [*sources, *self._conditions]
        if buffer.role == "state" or not target.param.size:
            return
        self._writers[buffer] = op
        points = self._points([*target.args, *sources])
        place = points.offsets(target), buffer.storage_shape, buffer.dtype.itemsize
        found = self._fitted(points, sources, *place)
        if op.across_samples and not found.is_plain:
            each = (self._fitted(points, [load], *place) for load in expr.find("load", sources))
            found = Holding(next((it.layout for it in each if it.layout and it.is_plain), None), crossed=True)
        self._put(reach(target), holdings.blamed(found, points.cause or op, found.crossed), exact)

    def _fitted(
        self, points: Points, sources: Sequence[Expr], offsets: Array, shape: Shape, itemsize: int
    ) -> Holding:
        owners = functools.reduce(holdings.join, (points[it].owners for it in sources), None)
        found = holdings.fit(owners, offsets, shape, itemsize, self._batch)
        return replace(found, crossed=any(points[it].crossed for it in sources))

    def _opaque(self, op: ops.BaseOp) -> None:
        """A kernel, a model or a function is trusted to keep each sample in its row of a leading axis."""
        reads = [_whole(use.region) for use in op.uses if use.access.reads and use.region.size]
        samples: set[int] = set()
        crossed, cause, moved = op.across_samples, None, None
        for load in (*reads, *self._conditions):
            traced = (points := self._points([load]))[load]
            found = set() if traced.owners is None else set(traced.owners.ravel().tolist()) - {NOBODY}
            crossed |= traced.crossed
            if holdings.SEVERAL not in found:
                samples |= found
                moved = moved or points.cause
            elif op.across_samples or (load in reads and load.dtype.kind in "iu"):  # indexes or lengths
                crossed = True
            else:
                cause = cause or points.cause
        if len(samples) > 1 and not op.across_samples:
            cause = cause or moved
        for region in (use.region for use in op.uses if use.access.writes and use.region.size):
            if cause:
                holding = Holding(mixed=True, cause=cause)
            elif len(samples) == 1 and not op.across_samples:
                holding = Holding(Layout(1, 0, min(samples)), crossed=crossed, cause=op)
            elif layout := self._leading_batch(region) if samples or crossed else None:
                holding = Holding(layout, crossed=crossed)
            else:
                holding = Holding(crossed=crossed or bool(samples))
            if region.buffer.role != "state":
                self._put(region, holding)

    def _leading_batch(self, region: Region) -> Layout | None:
        for each in (region, region.buffer.region()):
            if each.shape[:1] == (self._batch,):
                return Layout(each.strides[0], 1, -(each.offset // each.strides[0]) % self._batch)
        return None

    def _block(self, block: Block[ops.Op | Statement]) -> None:
        op, before = block.op, self._known
        flags = [op.choice] if isinstance(op, ops.Branch) else filter(None, (op.while_, op.until))
        flags = [] if isinstance(op, ops.Repeat) and op.settles else flags
        # A model's bucket follows from a length, and leaves each row what it would be in any other.
        outer = self._conditions
        self._conditions = [*outer, *(_whole(it) for it in flags if not op.node)]
        if isinstance(op, ops.Repeat):
            self._loop(op, block.bodies[0])
        else:
            ends = []
            for body in [*block.bodies, []] if op.node else block.bodies:
                self._known = before.copy()
                self._follow(body)
                ends.append(self._known)
            self._known = functools.reduce(self._either, ends)
        self._conditions = outer

    def _loop(self, op: ops.Repeat, body: Sequence[Linked]) -> None:
        """What an earlier visit found is kept, or nested loops would take exponential time."""
        before = self._known
        start = self._either(self._invariants.get(op, before), before)
        while True:
            self._known = start.copy()
            self._follow(body)
            for pair in op.swaps:
                swapped = [self._flattened(buffer, self._known) for buffer in pair]
                for buffer, holding in zip(pair, reversed(swapped), strict=True):
                    if buffer.role != "state":
                        self._put(buffer.storage(), holding)
            if op.passes == 1 or (joined := self._either(start, self._known)) == start:
                break
            start = joined
        self._invariants[op] = start
        if op.while_:
            self._known = self._either(before, self._known)

    def _either(self, one: _Known, other: _Known) -> _Known:
        contents = dict(one.contents)
        for buffer, parts in other.contents.items():
            if (own := contents.setdefault(buffer, parts)) != parts:
                holding = self._flattened(buffer, one, other)
                same = len(own) == 1 and own[0].holding == holding and own[0].region == buffer.storage()
                contents[buffer] = own if same else (Part(buffer.storage(), holding, True),)
        formulas = {region: it for region, it in one.formulas.items() if other.formulas.get(region) == it}
        return _Known(contents, formulas)

    def _flattened(self, buffer: Buffer, *paths: _Known) -> Holding:
        """One holding for all of a buffer, whichever path is taken."""
        load, owners, cause, crossed = _whole(buffer.storage()), None, None, False
        for path in paths:
            points = Points([load], path.contents, self._batch, self._constant)
            owners = holdings.join(owners, points[load].owners)
            cause, crossed = cause or points.cause, crossed or points[load].crossed
        found = holdings.fit(
            owners, points.offsets(load), buffer.storage_shape, buffer.dtype.itemsize, self._batch
        )
        return holdings.blamed(found, cause, crossed)

    def _put(self, region: Region, holding: Holding, exact: bool = True) -> None:
        contents, formulas = self._known
        contents[region.buffer] = holdings.written(
            contents.get(region.buffer, ()), Part(region, holding, exact)
        )
        for stale in [it for it in formulas if it.buffer is region.buffer]:
            del formulas[stale]

    def _points(self, roots: Sequence[Expr]) -> Points:
        return Points(roots, self._known.contents, self._batch, self._constant)

    def _read_constant(self, buffer: Buffer) -> Array | None:
        fixed = buffer.role == "state" and buffer not in self._changing and not buffer.from_file
        small = buffer.shape == buffer.storage_shape and buffer.region().size <= _LARGEST_TABLE
        return (
            np.asarray(buffer.init())
            if buffer.init and fixed and small and buffer.dtype.kind in "iu"
            else None
        )


def _whole(region: Region) -> Expr:
    return expr.load(region, indexes.axes(region.shape))


def _dependence(stage: Dense) -> Iterator[tuple[Expr, list[Expr]]]:
    """For each array that a library or a template writes: an element, and those that it may come from."""
    if isinstance(work := stage.work, Product):
        (left, right), result = stage.reads, stage.writes[0]
        stack, row, column = (load := _whole(result)).args
        term = expr.variable("term", left.shape[1 if work.turn_left else 2])
        operands = (left, work.turn_left, row, term), (right, work.turn_right, term, column)
        yield (
            load,
            [expr.load(it, (stack, b, a) if turned else (stack, a, b)) for it, turned, a, b in operands],
        )
        return
    if isinstance(work, Template):
        rows = work.rows
    else:
        rows = int(np.prod(stage.reads[0].shape[: -len(work.lengths)]))

    def element(region: Region, name: str) -> Expr:
        parts = 1 if region.size % rows else rows
        length, itemsize = region.size // parts, region.dtype.itemsize
        split = replace(region, shape=(parts, length), strides=(length * itemsize, itemsize))
        return expr.load(split, (expr.variable("row", parts), expr.variable(name, length)))

    sources = [element(region, f"read {at}") for at, region in enumerate(stage.reads) if region.size]
    yield from ((element(region, "written"), sources) for region in stage.writes if region.size)

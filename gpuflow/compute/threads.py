"""Lays threads over a kernel's elements: in runs, in tiles to transpose, in lanes to reduce, or to tally."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuflow.compute import expr, indexes
from gpuflow.compute.expr import TRUE, Expr, both
from gpuflow.compute.indexes import affine, below, clamp, divide, scaled
from gpuflow.compute.kernel import COLUMN, ROW, Kernel, Write, inputs_of
from gpuflow.compute.writer import WIDEST_ACCESS, Writer, packs, type_name
from gpuflow.tensor import Shape, align

_BLOCK, _TILE = 256, 32
#: With fewer elements than the first, each has a thread. From the second on, a thread takes several runs.
_FEW, _MANY = 2**12, 2**20
#: How many primitives a thread may have written out.
_UNROLLED = 2400
#: An axis this short, such as that of colours, can be given whole to one thread.
_SHORT = 4
_SHARED_BYTES = 40 * 1024
#: Few and large blocks, since each adds its own tally to the target at its end.
_TALLY_BLOCKS, _TALLY_BLOCK = 264, 1024


class Geometry(NamedTuple):
    blocks: int
    threads: int


def lay_out(kernel: Kernel, out: Writer) -> Geometry:
    """Writes the kernel's body."""
    if kernel.lead.reduction:
        return _Reduction(kernel, out).write()
    if any(write.value.op == "accumulate" for write in kernel.stores):
        return _tallied(list(kernel.stores), kernel.rows, out)
    shape = tuple(length for length in kernel.lead.shape if length > 1)
    writes = _placed(kernel.stores, {ROW: indexes.flatten(indexes.axes(shape), shape)})
    reads = expr.find("read", inputs_of(writes))
    crossing = {read: axis for read in reads if (axis := _crossing_axis(read, shape)) is not None}
    has_loop = bool(expr.find("loop", inputs_of(writes)))
    short = _SHORT
    if kernel.rows >= _MANY and not has_loop:  # also those that are too short for tiles
        short = max(short, min(_TILE // 2 - 1, _UNROLLED // len(expr.walk(itertools.chain(*writes)))))
    for axis in [*crossing.values(), *[len(shape) - 1] * (has_loop and bool(shape))]:
        if shape[axis] <= short:
            return _runs(_whole_axis(writes, shape, axis), kernel.rows // shape[axis], out)
    for axis in crossing.values():
        if min(shape[axis], shape[-1]) >= _TILE // 2 and not has_loop:
            return _tiles(writes, shape, axis, [read for read in crossing if crossing[read] == axis], out)
    return _runs(list(kernel.stores), kernel.rows, out)


def _changed(
    writes: Iterable[Write], change: Callable[[list[Expr]], list[Expr]], guard: Expr = TRUE
) -> list[Write]:
    parts = iter(change(list(itertools.chain(*writes))))
    return [
        Write(target, value, both(own, guard)) for target, value, own in zip(parts, parts, parts, strict=True)
    ]


def _placed(writes: Iterable[Write], values: Mapping[str, Expr], guard: Expr = TRUE) -> list[Write]:
    return _changed(writes, lambda parts: indexes.substitute(parts, values), guard)


def _at(writes: Iterable[Write], position: Sequence[Expr], guard: Expr = TRUE) -> list[Write]:
    return _changed(writes, lambda parts: indexes.at(parts, position), guard)


def _replaced(writes: Iterable[Write], op: str, new: Mapping[Expr, Expr]) -> list[Write]:
    return _changed(writes, lambda parts: indexes.rewrite(parts, op, lambda part: new.get(part, part)))


def _within(index: Expr, length: int) -> tuple[Expr, Expr]:
    """A thread past the end repeats the last one's loads, so that it needs no branch, and stores nothing."""
    return clamp(index, length), below(index, length)


def _crossing_axis(read: Expr, shape: Shape) -> int | None:
    """The axis along which it reads neighbours, if the stores go across that."""
    terms, axes = indexes.terms_of(read.args[0])[0], indexes.axes(shape)
    if axes and axes[-1].param in read.free and abs(terms.get(axes[-1], 0)) != 1:
        return next((axis for axis, own in enumerate(axes[:-1]) if abs(terms.get(own, 0)) == 1), None)
    return None


def _whole_axis(writes: list[Write], shape: Shape, axis: int) -> list[Write]:
    rest = (*shape[:axis], *shape[axis + 1 :])
    others = indexes.unflatten(expr.variable(ROW, math.prod(rest)), rest)
    places = ([*others[:axis], expr.constant(at, expr.INDEX), *others[axis:]] for at in range(shape[axis]))
    return [new for place in places for new in _at(writes, place)]


def _widest(writes: list[Write], count: int, room: int) -> int:
    """How many neighbours a thread takes: 16 bytes of the widest type, if the stores then merge."""
    accesses = [part for part in expr.find("read", itertools.chain(*writes)) if ROW in part.free]
    width = WIDEST_ACCESS // max((access.dtype.itemsize for access in accesses), default=WIDEST_ACCESS)
    while width > 1:
        run = expr.variable("run", count // width)
        lanes = [
            it.target for lane in range(width) for it in _placed(writes, {ROW: scaled(run, width, lane)})
        ]
        if width <= room and len(packs(lanes)) >= len({lane for lane in lanes if lane.free}):
            break
        width //= 2
    return width


def _runs(writes: list[Write], count: int, out: Writer) -> Geometry:
    parts = expr.walk(itertools.chain(*writes))
    room = 1 if count < _FEW or any(part.op == "loop" for part in parts) else _UNROLLED // len(parts)
    width = _widest(writes, count, room)
    turns = max(min(room // width, 2 if width > 1 else 4), 1) if count >= _MANY else 1
    runs, left_over = divmod(count, width)
    threads = min(_BLOCK, align(runs, 32))
    blocks = -(-runs // (threads * turns))
    block, thread = out.index("block", blocks, "blockIdx.x"), out.index("thread", threads, "threadIdx.x")
    own: list[Write] = []
    for turn in range(turns):
        run, inside = _within(affine([(block, threads * turns), (thread, 1)], turn * threads), runs)
        own += (
            it for lane in range(width) for it in _placed(writes, {ROW: scaled(run, width, lane)}, inside)
        )
    out.store(own)
    if left_over:
        with out.block(f"if (blockIdx.x == 0 && threadIdx.x < {left_over})"):
            out.store(_placed(writes, {ROW: scaled(clamp(thread, left_over), 1, runs * width)}))
    return Geometry(blocks, threads)


def _tallied(writes: list[Write], count: int, out: Writer) -> Geometry:
    """A block takes one stretch of the elements, and accumulates in shared memory as far as that goes."""
    targets = {it.target.param: it.value.param for it in writes if it.value.op == "accumulate"}
    out.files.add("tally.cu")
    for region, function in targets.items():
        room, size = _SHARED_BYTES // len(targets), region.dtype.itemsize
        slots = region.size if region.size * size <= room else 1 << (room // (size + 8)).bit_length() - 1
        kind = f"{region.dtype.name}, {region.size}LL, {slots}, {str(function == 'add').lower()}"
        out.line(f"__shared__ gf::tally::Tally<{kind}> tally_{out.pointer(region)};")
        out.line(f"tally_{out.pointer(region)}.clear();")
    out.line("__syncthreads();")
    is_small = count >= _MANY and len(expr.walk(itertools.chain(*writes))) * 8 <= _UNROLLED
    width, turns = (4, 2) if is_small and not count % 4 else (1, 4 if is_small else 1)
    runs = count // width
    threads = min(_TALLY_BLOCK, align(runs, 32))
    passes = -(-runs // (threads * turns * _TALLY_BLOCKS))
    blocks = -(-runs // (threads * turns * passes))
    block, thread = out.index("block", blocks, "blockIdx.x"), out.index("thread", threads, "threadIdx.x")
    with out.block(f"for (Index pass = 0; pass < {passes}; ++pass)"):
        step = affine([(block, passes), (out.index("pass", passes), 1)])
        own: list[Write] = []
        for turn in range(turns):
            run, inside = _within(affine([(step, threads * turns), (thread, 1)], turn * threads), runs)
            own += (
                it for lane in range(width) for it in _placed(writes, {ROW: scaled(run, width, lane)}, inside)
            )
        out.store(own)
    out.line("__syncthreads();")
    for region in targets:
        out.line("tally_{0}.flush({0});".format(out.pointer(region)))
    return Geometry(blocks, threads)


def _tiles(writes: list[Write], shape: Shape, axis: int, reads: list[Expr], out: Writer) -> Geometry:
    """The reads go through shared memory, so that both they and the stores touch neighbours."""
    counts = tuple(
        -(-length // _TILE) if own in (axis, len(shape) - 1) else length for own, length in enumerate(shape)
    )
    tile = indexes.unflatten(out.index("block", math.prod(counts), "blockIdx.x"), counts)
    y, x = divide(out.index("thread", _BLOCK, "threadIdx.x"), _TILE)
    rows = [scaled(y, 1, start) for start in range(0, _TILE, _BLOCK // _TILE)]

    def position(down: Expr, across: Expr) -> tuple[list[Expr], Expr]:
        place, inside = list(tile), TRUE
        for own, step in ((axis, down), (-1, across)):
            place[own], fits = _within(affine([(tile[own], _TILE), (step, 1)]), shape[own])
            inside = both(inside, fits)
        return place, inside

    reads = reads[: _SHARED_BYTES // (_TILE * (_TILE + 1) * max(read.dtype.itemsize for read in reads))]
    for number, read in enumerate(reads):
        out.line(f"__shared__ {type_name(read.dtype)} tile{number}[{_TILE}][{_TILE + 1}];")
        for row in rows:
            names = out.write([row, x, *indexes.at([read], position(x, row)[0])])
            out.line("tile{}[{}][{}] = {};".format(number, *names))
    out.line("__syncthreads();")
    own = []
    for row in rows:
        place, inside = position(row, x)
        cell = "[{}][{}]".format(*out.write([x, row]))
        shared = {read: out.register(read.dtype, f"tile{number}{cell}") for number, read in enumerate(reads)}
        own += _at(_replaced(writes, "read", shared), place, inside)
    out.store(own)
    return Geometry(math.prod(counts), _BLOCK)


class _Reduction:
    """Each lane adds its columns in order, and then the lanes meet. Short rows stay in registers."""

    def __init__(self, kernel: Kernel, out: Writer) -> None:
        assert kernel.lead.reduction
        self._kernel, self._out = kernel, out
        out.only_reduces = not any(kernel.stores.values())
        self._lanes, self._width, self._stride = kernel.lead.reduction.lanes
        size = len(expr.walk(itertools.chain(*kernel.stores)))
        #: Where the inner axis is long, a thread takes four neighbouring rows, to load them at once.
        self._together = (
            4 if not kernel.lead.shape[2] % 128 and kernel.lead.size >= _MANY and size < 100 else 1
        )
        self._turns = -(-kernel.columns // (self._width * self._lanes))
        room = _UNROLLED // (size * self._width * self._together)
        self._unrolled = self._turns if self._turns <= min(room, 8) else max(min(room, 4), 1)

    def write(self) -> Geometry:
        kernel, out, team = self._kernel, self._out, self._lanes * self._stride
        threads, count = max(team, _BLOCK), kernel.rows // self._together
        blocks = -(-count // (threads // self._lanes))
        block, thread = out.index("block", blocks, "blockIdx.x"), out.index("thread", threads, "threadIdx.x")
        own_team, self._lane, beside = indexes.unflatten(thread, (threads // team, self._lanes, self._stride))
        first, inside = _within(
            affine([(block, threads // self._lanes), (own_team, self._stride), (beside, 1)]), count
        )
        rows = (scaled(first, self._together, step) for step in range(self._together))
        writes = [it for row in rows for it in _placed(kernel.stores, {ROW: row}, inside)]
        while found := expr.find("reduce", inputs_of(writes)):
            ready = [part for part in found if not expr.find("reduce", part.args)]
            writes = _replaced(writes, "reduce", self._totals(ready, threads))

        per_column = list(kernel.stores.values()) * self._together
        wide, narrow = (
            [it for it, own in zip(writes, per_column, strict=True) if own == side] for side in (True, False)
        )
        if wide:
            with self._sweep() as columns:
                out.store([it for column, valid in columns for it in _placed(wide, {COLUMN: column}, valid)])
        if narrow and self._lanes > 1:
            out.line("__syncthreads();")  # another lane may still have to read what this one overwrites
        out.store(_placed(narrow, {}, below(self._lane, 1)))
        return Geometry(blocks, threads)

    @contextlib.contextmanager
    def _sweep(self) -> Iterator[list[tuple[Expr, Expr]]]:
        """Gives the columns of one pass, each with whether it exists."""
        passes = -(-self._turns // self._unrolled)
        with (
            self._out.block(f"for (Index pass = 0; pass < {passes}; ++pass)")
            if passes > 1
            else contextlib.nullcontext()
        ):
            start = affine([(self._out.index("pass", passes), self._unrolled * self._lanes), (self._lane, 1)])
            runs = (
                _within(scaled(start, 1, turn * self._lanes), self._kernel.columns // self._width)
                for turn in range(self._unrolled)
            )
            yield [
                (scaled(run, self._width, step), valid) for run, valid in runs for step in range(self._width)
            ]

    def _totals(self, reductions: Sequence[Expr], threads: int) -> dict[Expr, Expr]:
        out = self._out
        totals = {part: out.register(part.dtype, out.write([part.args[0]])[0]) for part in reductions}
        with self._sweep() as columns:
            terms = [
                (part, valid, indexes.substitute([part.args[1]], {COLUMN: column})[0])
                for column, valid in columns
                for part in reductions
            ]
            out.write([term for _, _, term in terms])
            for part, valid, term in terms:
                (exists, name), total = out.write([valid, term]), totals[part].param
                out.line(
                    f"if ({exists}) " * (valid != TRUE) + f"{total} = gf::{part.param[1]}({total}, {name});"
                )
        for part, total in totals.items():
            own = type_name(part.dtype)
            combine = f"[]({own} a, {own} b) {{ return gf::{part.param[1]}(a, b); }}"
            team = f"{self._lanes}, {self._stride}, {threads}"
            out.line(f"{total.param} = gf::across<{team}>({total.param}, {combine});")
        return totals

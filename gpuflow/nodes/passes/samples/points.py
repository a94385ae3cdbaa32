"""Evaluates expressions at chosen points: their indexes as numbers, and whose data each value comes from.

The algebra of indexes cannot tell whether two of them always agree, and numbers can. A large shape is
represented by its ends, the places where its indexes wrap or switch, and points spread between those.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuflow import ops
from gpuflow.compute import expr, indexes
from gpuflow.compute.expr import INDEX, Expr
from gpuflow.compute.stages import reach
from gpuflow.nodes.passes.samples.holdings import NOBODY, SEVERAL, Owners, Parts, join, owners_at
from gpuflow.tensor import Array, Buffer

_POINTS = 1024


class Traced(NamedTuple):
    #: Of an integer that the shapes alone decide, or a guess at an index that the data decides.
    number: Array | None = None
    owners: Owners = None
    crossed: bool = False


class Points:
    """Each array has a column for each point. A second row has another guess at each trusted index.

    ``constant`` gives the content of a buffer that never changes, if that is known.
    """

    def __init__(
        self,
        roots: Sequence[Expr],
        contents: Mapping[Buffer, Parts],
        batch: int,
        constant: Callable[[Buffer], Array | None],
    ) -> None:
        self._contents, self._batch, self._constant = contents, batch, constant
        #: The first op behind any data that is mixed, or in another sample's row.
        self.cause: ops.BaseOp | None = None
        parts = expr.walk(roots)
        self._variables, self._every_point = _choose(parts)
        self._count = max(map(len, self._variables.values()), default=1)
        self._traced: dict[Expr, Traced] = {}
        with np.errstate(all="ignore"):
            for part in parts:
                self._traced[part] = self._trace(part, [self._traced[it] for it in part.args])

    def __getitem__(self, part: Expr) -> Traced:
        return self._traced[part]

    def offsets(self, load: Expr) -> Array:
        """In bytes from the start of its buffer."""
        offsets = np.full((2, self._count), load.param.offset)
        for index, stride in zip(load.args, load.param.strides, strict=True):
            offsets += stride * self._traced[index].number
        return offsets

    def _trace(self, part: Expr, args: list[Traced]) -> Traced:
        owners, crossed = None, any(it.crossed for it in args)
        if part.op == "select" and (taken := args[0].number) is not None:
            yes, no = (it.owners for it in args[1:])
            if yes is not None or no is not None:
                owners = np.where(taken, NOBODY if yes is None else yes, NOBODY if no is None else no)
            owners = join(owners, args[0].owners)
        else:
            for each in args:
                owners = join(owners, each.owners)
        if part.op == "load":
            return self._load(part, owners, crossed)
        number = self._number(part, [it.number for it in args])
        if part.op in ("clamp", "length") and owners is not None and (owners == SEVERAL).any():
            owners, crossed = None, True
        if part.op == "clamp" and number is None:
            self._every_point = False
            number = part.low + _spread(part.digest[:4], self._count) % (part.high - part.low + 1)
            if owners is None or crossed:
                other = np.where(number == part.low, part.high, part.low)
                number = np.stack([number, other])
        return Traced(number, owners, crossed)

    def _load(self, load: Expr, of_indexes: Owners, crossed: bool) -> Traced:
        buffer, offsets, number = load.param.buffer, self.offsets(load), None
        if parts := self._contents.get(buffer, ()):
            reached = reach(load)
            parts = tuple(it for it in parts if it.region.overlaps(reached))
        elif not expr.find("load", load.args) and load.dtype == buffer.dtype:
            table = self._constant(buffer)
            number = None if table is None else table.ravel()[offsets // buffer.dtype.itemsize]
        owners = owners_at(parts, offsets, self._batch, self._every_point)
        if owners is not None and (owners[0] != owners[1]).any():  # a gather along the batch
            owners, crossed = None, True
        for part in parts:
            self.cause = self.cause or part.holding.cause
            crossed |= part.holding.crossed
        return Traced(number, join(owners, of_indexes), crossed)

    def _number(self, part: Expr, given: list[Array | None]) -> Array | None:
        if part.dtype != INDEX and part.dtype.kind not in "iub":
            return None
        if part.op == "variable":
            return self._variables[part.param]
        if len(args := [it for it in given if it is not None]) < len(given):
            return None
        found = None
        match part.op:
            case "constant":
                found = part.param
            case "affine":
                found = (
                    sum(it * factor for it, factor in zip(args, part.param[0], strict=True)) + part.param[1]
                )
            case "quotient" | "remainder":
                found = divmod(args[0], part.param)[part.op == "remainder"]
            case "clamp":
                found = np.clip(args[0].astype(np.int64), 0, part.param - 1)
            case "below":
                found = args[0] < part.param
            case "select":
                found = np.where(*args)
            case "cast" | "length":
                found = args[0]
            case "call" if part.param != "power" and isinstance(ufunc := vars(np).get(part.param), np.ufunc):
                found = ufunc(*args)
        return (
            None
            if found is None
            else np.asarray(found).astype(np.int64 if part.dtype == INDEX else part.dtype)
        )


def _choose(parts: Sequence[Expr]) -> tuple[dict[str, Array], bool]:
    """The value of each variable at each point, and whether those are all the points that there are."""
    lengths: dict[str, int] = {}
    for part in parts:
        if part.op == "variable":
            lengths[part.param] = max(lengths.get(part.param, 1), part.high + 1)
    if math.prod(lengths.values()) <= 4 * _POINTS:
        grid = np.indices(tuple(lengths.values()))
        return {name: axis.ravel() for name, axis in zip(lengths, grid, strict=True)}, True
    chosen = {}
    for name, length in lengths.items():
        edges = {0, length - 1}
        for part in parts:
            if part.op in ("quotient", "remainder", "below", "clamp") and name in part.free:
                shift = indexes.terms_of(part.args[0])[1]
                edges.update(times * part.param - shift - back for times in range(3) for back in (0, 1))
        near = np.array(sorted(it for it in edges if 0 <= it < length))
        anywhere, pick = (_spread(name.encode() + salt, _POINTS) for salt in (b"", b"'"))
        chosen[name] = np.where(pick % 2, anywhere % length, near[pick // 2 % len(near)])
    return chosen, False


def _spread(seed: bytes, count: int) -> Array:
    """Scrambled numbers of 48 bits. NumPy's generators would take longer to import than the whole pass."""
    state = (np.arange(count, dtype=np.uint64) + np.uint64(zlib.crc32(seed))) * np.uint64(0x9E3779B97F4A7C15)
    for _ in range(2):
        state = (state ^ state >> np.uint64(29)) * np.uint64(0xD6E8FEB86659FD93)
    return np.asarray(state >> np.uint64(16), np.int64)

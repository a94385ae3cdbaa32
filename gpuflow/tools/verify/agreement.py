"""When two results of one pipeline count as the same."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gpuflow import ops
from gpuflow.engines.python.functions import load_function
from gpuflow.errors import RunError, located
from gpuflow.kernels import ptx
from gpuflow.nodes.interface import default_tolerance
from gpuflow.runtime import expect
from gpuflow.tensor import Array, Buffer, DType, describe

#: An item's results: one mapping, or under ``batch`` one for each sample.
Results: TypeAlias = Sequence[Mapping[str, Array]]
_ATOMIC = re.compile(r"\b(?:atom|red)\.")


@dataclass(frozen=True)
class Mismatch:
    name: str
    problem: str
    #: Within the buffer, if one element is to blame.
    index: tuple[int, ...] | None = None


class Agreement:
    """Exactly; but what is known to vary from run to run, only within the tolerance of ``expect``."""

    def __init__(self, program: ops.Program) -> None:
        self._program = program
        self._unordered = _after_atomics(program)
        #: Results on which two serial runs have disagreed.
        self.varying: set[str] = set()

    def is_exact(self, name: str) -> bool:
        region, expectation = self._program.endpoints[name].region, self._program.expect.get(name)
        has_leeway = any(self.tolerance(name, region.dtype)) or bool(expectation and expectation.compare)
        return not (has_leeway and (name in self.varying or region.buffer in self._unordered))

    def tolerance(self, name: str, dtype: DType) -> tuple[float, float]:
        expectation = self._program.expect.get(name)
        if expectation is None or expectation.compare:
            return default_tolerance(dtype), default_tolerance(dtype)
        return expectation.rtol, expectation.atol

    def may_vary(self, buffer: Buffer) -> bool:
        return bool(self.varying) or buffer in self._unordered

    def mismatches(self, got: Results, expected: Results, loosely: bool = False) -> list[Mismatch]:
        """The first for each name. ``loosely`` gives every result its tolerance."""
        found: dict[str, Mismatch] = {}
        for row, (own, other) in enumerate(zip(got, expected, strict=True)):
            for name in (name for name in own if name not in found):
                if mismatch := self._compare(
                    name, own[name], other[name], loosely or not self.is_exact(name)
                ):
                    if self._program.batch and name in self._program.outputs and mismatch.index is not None:
                        mismatch = Mismatch(
                            name, f"in sample {row}, {mismatch.problem}", (row, *mismatch.index)
                        )
                    found[name] = mismatch
        return list(found.values())

    def _compare(self, name: str, got: Array, expected: Array, loosely: bool) -> Mismatch | None:
        if got.shape != expected.shape:
            shapes = describe(got.shape, got.dtype), describe(expected.shape, expected.dtype)
            return Mismatch(name, "it is {}, not {}".format(*shapes))
        if got.tobytes() == expected.tobytes():
            return None
        expectation = self._program.expect.get(name)
        if loosely and expectation and expectation.compare and self._accepts(expectation, got, expected):
            return None
        found = expect.difference(got, expected, *(self.tolerance(name, got.dtype) if loosely else ()))
        return Mismatch(name, str(found), found.index) if found else None

    def _accepts(self, expectation: ops.Expectation, got: Array, expected: Array) -> bool:
        with located(expectation.location):
            compare = load_function(expectation.compare or "", self._program.folder)
            try:
                verdict = compare(got.copy(), expected.copy())
            except AssertionError:
                return False
            except Exception as error:
                raise RunError(f"{expectation.compare} raised {type(error).__name__}: {error}") from error
        return verdict is None or bool(np.all(verdict))


def close(first: Array, second: Array, rtol: float, atol: float) -> Array:
    """For each element, whether the two agree. Integers must be equal."""
    return expect.close(first, second, *((0, 0) if first.dtype.kind in "iub" else (rtol, atol)))


def _after_atomics(program: ops.Program) -> set[Buffer]:
    """Buffers that depend on the order of atomic operations, even if a few runs happen to agree."""
    flat = list(ops.flatten(program.ops))
    modules = {op.module for op in flat if isinstance(op, ops.Launch) and op.runs_user_code}
    parsed = {module: ptx.Program(module.ptx).functions for module in modules if _ATOMIC.search(module.ptx)}

    def is_atomic(op: ops.Op) -> bool:
        if not isinstance(op, ops.Launch) or op.module not in parsed:
            return False
        functions = parsed[op.module].items()
        return any(
            _ATOMIC.search(f.body) for name, f in functions if name == op.kernel.symbol or not f.kernel
        )

    return reached(
        flat, {use.region.buffer for op in filter(is_atomic, flat) for use in op.uses if use.access.writes}
    )


def reached(steps: Sequence[ops.Op], buffers: set[Buffer]) -> set[Buffer]:
    """These, and every buffer that depends on one of them."""
    buffers = set(buffers)
    while True:  # state and loops carry it backwards
        known = len(buffers)
        for op in steps:
            if any(use.region.buffer in buffers for use in op.uses if use.access.reads):
                buffers |= {use.region.buffer for use in op.uses if use.access.writes}
        if len(buffers) == known:
            return buffers

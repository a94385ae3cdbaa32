"""What later nodes tell about earlier ones. When it changes, the nodes are gone through again."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuflow.compute import dtypes
from gpuflow.compute.values import Operand, Value, common, joint_shape, kind_of
from gpuflow.tensor import DType, Shape


class Creation(NamedTuple):
    """A name, and the statement that gave it a buffer."""

    node: str
    number: int
    name: str


class Form(NamedTuple):
    shape: Shape
    dtype: DType


class CountedAxis(NamedTuple):
    name: str
    shape: Shape
    axis: int


@dataclass
class Findings:
    #: A key of each `Alias` that must be a copy instead.
    unaliased: set[tuple[object, str]] = field(default_factory=set)
    #: Named numbers that are written again, and so are buffers; and those that are tried as buffers.
    rewritten: set[Creation] = field(default_factory=set)
    suspects: set[Creation] = field(default_factory=set)
    #: Where a later write has changed it.
    forms: dict[Creation, Form] = field(default_factory=dict)
    #: For each block, the axes that get a count in it, each with the shape of that count.
    counted: dict[str, dict[CountedAxis, Shape]] = field(default_factory=dict)
    #: Those of them whose count is strict.
    strict: dict[str, set[CountedAxis]] = field(default_factory=dict)
    #: Something was found that the nodes above had needed to know.
    are_new: bool = False
    #: The numbers that other nodes than their own have taken as plain, the latest last.
    relied_on: dict[Creation, None] = field(default_factory=dict)

    def start(self, suspects: set[Creation]) -> None:
        self.suspects, self.are_new, self.relied_on = suspects, False, {}

    def add_count(self, block: str, axis: CountedAxis, shape: Shape) -> None:
        known = self.counted.setdefault(block, {})
        joint = np.broadcast_shapes(shape, known.get(axis, ()))
        self.are_new |= known.get(axis) != joint
        known[axis] = joint

    def add_strict(self, block: str, axis: CountedAxis) -> None:
        self.are_new |= axis not in (known := self.strict.setdefault(block, set()))
        known.add(axis)


@dataclass(eq=False)
class Provisional:
    """A name that was created from a plain number or list, or from a weak float."""

    creation: Creation
    findings: Findings
    #: Those around its creation.
    blocks: tuple[str, ...]
    #: That number or list.
    first: Operand = None
    #: From here on: something has written it, or it exists on only some paths.
    is_buffer: bool = False
    #: As a plain number, which no op shows.
    is_read: bool = False
    #: The blocks around its first use as a buffer.
    first_use: tuple[str, ...] | None = None
    #: For each write so far, a narrower form that it would do with, if it is the only one.
    offers: list[Form | None] = field(default_factory=list)

    @property
    def is_number(self) -> bool:
        return isinstance(self.first, int | float | complex)

    def plain(self, node: str = "") -> Operand:
        """What it stands for in that node, or None where it is a buffer."""
        if self.is_buffer or self.first is None:
            return None
        if node != self.creation.node:
            as_buffer = self.creation in self.findings.rewritten or self.creation in self.findings.suspects
            if as_buffer or not self.is_number:
                return None
            self.findings.relied_on[self.creation] = self.findings.relied_on.pop(self.creation, None)
        self.is_read = True
        return self.first

    def write(self) -> None:
        findings, self.is_buffer = self.findings, True
        if self.creation not in findings.rewritten:
            findings.are_new |= self.creation in findings.relied_on or self.creation in findings.suspects
            findings.rewritten.add(self.creation)

    def use(self, blocks: tuple[str, ...]) -> None:
        self.first_use = blocks if self.first_use is None else self.first_use

    def revise(self, old: Value, result: Operand, rebinds: bool, blocks: tuple[str, ...]) -> Form | None:
        """The form that it needs from its start, if a write changes that. ``rebinds``: by a bare ``=``.

        It gets narrower only where no statement above, and no path without this write, would lose by that.
        """
        self.use(blocks)
        dtype, shape, offer = common(result), old.shape, None
        if not rebinds:
            dtype = dtypes.bare(old.dtype) if dtypes.is_double(dtype) else old.dtype
        else:
            dtype = self._joint(old.dtype, result)
            if self.is_number and isinstance(result, Value):
                shape = joint_shape(old, result)
        wide, depth = dtypes.DEFAULTS[dtypes.kind(dtype)], len(self.blocks)
        is_wide = old.dtype == dtypes.DEFAULTS[dtypes.kind(old.dtype)]
        if is_wide and dtype.itemsize < wide.itemsize:
            was_used = (self.first_use or ())[depth:][:1] != blocks[depth:][:1]
            if was_used or not all(it.startswith("repeat") for it in blocks[depth:]):
                offer = (
                    Form(shape, dtype)
                    if not was_used and self.is_number and _holds(dtype, self.first)
                    else None
                )
                dtype = wide
        self.offers.append(offer)
        if (shape, dtype, dtypes.is_weak(dtype)) == (old.shape, old.dtype, dtypes.is_weak(old.dtype)):
            return None
        return self.take(Form(shape, dtype))

    def take(self, form: Form) -> Form:
        self.findings.forms[self.creation], self.findings.are_new = form, True
        return form

    def finish(self) -> None:
        """After the last node."""
        if len(self.offers) == 1 and self.offers[0]:
            self.take(self.offers[0])

    def _joint(self, old: DType, result: Operand) -> DType:
        """A plain integer takes the type of what it meets, as long as that holds it."""
        new = common(result)
        if (kinds := (dtypes.kind(old), dtypes.kind(new)))[0] != kinds[1] and min(kinds) < dtypes.FLOAT:
            return max(old, new, key=dtypes.kind)
        if kind_of(result) == dtypes.INTEGER:
            if isinstance(result, int):
                return old if _holds(old, result) else dtypes.INT64
            if self.is_number and self.creation not in self.findings.forms:
                return new if _holds(new, self.first) else old
        return dtypes.promote([old, new])


def _holds(dtype: DType, number: Operand) -> bool:
    if dtypes.kind(dtype) == dtypes.INTEGER:
        return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return bool(np.array(number).astype(dtype).item() == number)

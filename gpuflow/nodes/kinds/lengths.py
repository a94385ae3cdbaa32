"""Inputs such as ``x[:found]``, which a model sees at their real length or rounded up to a bucket."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeAlias

from gpuflow import ops
from gpuflow.compute.stages import uses_of
from gpuflow.compute.values import as_length, as_value, positions, stored, where
from gpuflow.engines.protocol import OutputShape, TensorInfo, with_length
from gpuflow.errors import SpecError
from gpuflow.nodes.axes import axes_of
from gpuflow.nodes.pending import Block, Pending
from gpuflow.nodes.scope import OpFields, Scope
from gpuflow.nodes.statements import StatementMaker, reshaped
from gpuflow.spec import limits, regions
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import Access, Region, Shape

Key: TypeAlias = str | int
#: From the inputs' shapes to those of the outputs, by name.
Shapes: TypeAlias = Callable[[Mapping[Key, Shape]], Mapping[str, OutputShape]]


class Lengths:
    """Of one ``infer`` node, which may have no such input."""

    def __init__(self, scope: Scope, fields: OpFields) -> None:
        self._scope, self._fields = scope, fields
        self._before = StatementMaker.beside(scope, fields, "infer", "length")
        #: For each such input: its axis, and its int32 scalar.
        self.axes: dict[Key, int] = {}
        self.scalars: dict[Key, Region] = {}
        self._whole: dict[Key, Region] = {}
        self._ends: set[str] = set()
        self.buckets: tuple[int, ...] = ()

    @property
    def rows(self) -> int:
        """The full length of the first of them."""
        return next(self._whole[key].shape[axis] for key, axis in self.axes.items())

    def input(self, key: Key, template: str, place: Cursor, tensor: TensorInfo | None) -> Region:
        """The region of one of the model's inputs, at its full length."""
        _, region, cut, _ = self._before.slice(template, place)
        self._whole[key] = region
        declared = (tensor and tensor.shape) or ()
        if not cut:
            self._hint_at_padding(region, declared, place)
            return region
        axis, self.scalars[key], end = cut
        self.axes[key] = axis
        self._ends.add(end)
        if any(length != 1 for length in region.shape[:axis]) or not region.shape[axis]:
            raise SpecError(
                f"'{region.label}' is {list(region.shape)} and is cut along axis {axis}; only axes of "
                "length 1 may precede the cut, and that axis cannot be empty"
            )
        if tensor and len(declared) == len(region.shape) and isinstance(declared[axis], int):
            raise SpecError(
                f"axis {axis} of the model's '{tensor.name}' is fixed at {declared[axis]}; export the model "
                "with that axis dynamic, or bind the whole buffer"
            )
        return region

    def _hint_at_padding(self, region: Region, declared: tuple[object, ...], place: Cursor) -> None:
        scope, name = self._scope, region.label.partition("[")[0]
        for own in (name, region.buffer.name.removeprefix(scope.prefix)):
            named = scope.buffers.get(own)
            if not (named and named.region.shape) or axes_of(own, scope).counted != 0:
                continue
            axis = len(region.shape) - len(named.region.shape)
            whole = axis >= 0 and region.shape[axis:] == named.region.shape
            if whole and len(declared) == len(region.shape) and not isinstance(declared[axis], int):
                cut = f"{own}[{'None, ' * axis}:{named.count}]"
                message = f"the model sees the rows of '{own}' past its count too; \"{cut}\" leaves them out"
                scope.hint(message, place.location)
                return

    def set_buckets(self, listed: tuple[int, ...], place: Cursor) -> None:
        with place:
            if not self.axes:
                raise SpecError(
                    "'buckets' needs an input that ends at a scalar buffer, such as \"x[:found]\""
                )
            if not 0 < len(listed) <= limits.BUCKETS or any(a >= b for a, b in itertools.pairwise(listed)):
                raise SpecError(f"'buckets' lists 1 to {limits.BUCKETS} lengths, each above the one before")
            rows = {self._whole[key].shape[axis] for key, axis in self.axes.items()}
            if len(rows) > 1 or min(len(self._ends), len(set(self.scalars.values()))) > 1:
                raise SpecError(
                    "with 'buckets', the inputs that are cut have one length, and end at one scalar"
                )
        self.buckets = tuple(dict.fromkeys(min(bucket, self.rows) for bucket in listed))

    def shapes(self, length: Callable[[int], int] | None = None) -> dict[Key, Shape]:
        """Of all inputs. ``length`` turns the largest length of each that is cut into another."""
        shapes = {key: region.shape for key, region in self._whole.items()}
        for key, axis in self.axes.items():
            most = self.buckets[-1] if self.buckets else shapes[key][axis]
            shapes[key] = with_length(shapes[key], axis, length(most) if length else most)
        return shapes

    def following(self, full: Mapping[str, OutputShape], shapes: Shapes) -> dict[str, int]:
        """For each output that changes with the lengths, the first axis that does."""
        if self.buckets:  # the model's range must hold the first as well
            shapes(self.shapes(lambda _: self.buckets[0]))
        found: dict[str, int] = {}
        for other in (lambda most: most - 1 or 2, lambda most: most // 2 or 2) if self.axes else ():
            with contextlib.suppress(SpecError):  # the model's range may leave that length out
                for name, shape in shapes(self.shapes(other)).items():
                    pairs = enumerate(zip(full[name].likely or (), shape.likely or (), strict=False))
                    found.update([(name, axis) for axis, (one, two) in pairs if one != two][:1])
        return found

    def pending(self, whole: ops.Infer, follow: Mapping[Key, int]) -> list[Pending]:
        """``whole`` has the full regions. ``follow`` has the axes that each output which follows lacks."""
        if not self.buckets:
            return [*self._before.statements(), _with_uses(replace(whole, lengths=self.scalars))]
        before, most = self._before, self.buckets[-1]
        asked = reshaped(stored(next(iter(self.scalars.values()))), ())
        wrong = (asked < 0) | (asked > most)
        before.build.fail_if(
            wrong, asked, "the length is ", f", but must lie between 0 and the last bucket, {most}"
        )
        length = stored(before.int32(where(wrong, 0, asked)))
        number = sum(
            (as_value(length > bucket, length.dtype) for bucket in (0, *self.buckets[:-1])), start=-1
        )
        choice = before.int32(number)
        cases = tuple(f"bucket {bucket}" for bucket in self.buckets)
        branch = ops.Branch(**self._fields, uses=(ops.Use(choice, Access.READ),), choice=choice, cases=cases)

        after = StatementMaker.beside(self._scope, self._fields, "infer", "later rows")
        for key, region in whole.outputs.items():
            row = positions(region.shape[0], len(region.shape) - 1) if key in follow else as_value(0)
            after.build.store(
                stored(region), as_value(False, region.dtype), (row >= as_length(length)).element
            )
            if key in whole.counts and whole.counts[key] not in self.scalars.values():
                after.assign(whole.counts[key], length)
        bodies: list[list[Pending]] = [[self._at(bucket, whole, follow)] for bucket in self.buckets]
        return [before.statement(), Block(branch, bodies), *after.statements()]

    def _at(self, bucket: int, whole: ops.Infer, follow: Mapping[Key, int]) -> ops.Infer:
        inputs, outputs = dict(whole.inputs), dict(whole.outputs)
        for key, axis in self.axes.items():
            inputs[key] = regions.part(inputs[key], [*[slice(None)] * axis, slice(bucket)])
        for key, lacking in follow.items():
            outputs[key] = regions.part(outputs[key], [*[None] * lacking, slice(bucket)])
        largest = {key: (region.shape, region.dtype) for key, region in outputs.items()}
        for key, lacking in follow.items():
            largest[key] = with_length(largest[key][0], lacking, self.buckets[-1]), largest[key][1]
        request = replace(whole.request, outputs=largest, counted=frozenset())
        name = f"{whole.name} (bucket {bucket})"
        return _with_uses(
            replace(whole, name=name, request=request, inputs=inputs, outputs=outputs, counts={})
        )


def _with_uses(op: ops.Infer) -> ops.Infer:
    reads, writes = (*op.inputs.values(), *op.lengths.values()), (*op.outputs.values(), *op.counts.values())
    return replace(op, uses=uses_of(reads, (*writes, *(op.inputs[key] for key in op.request.writes))))

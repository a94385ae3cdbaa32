"""The outputs of ``infer``: their buffers, which it may create, and their counts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gpuflow.compute.dtypes import INT32
from gpuflow.engines.protocol import OutputShape, TensorInfo
from gpuflow.errors import SpecError
from gpuflow.nodes import axes
from gpuflow.nodes.kinds.lengths import Key, Lengths, Shapes
from gpuflow.nodes.rounding import Rounding
from gpuflow.nodes.scope import Scope, Symbol, Unaddressable, require_addressable
from gpuflow.spec import regions
from gpuflow.spec.cursor import Cursor
from gpuflow.tensor import ALIGNMENT, Buffer, Region, describe


class ModelOutputs:
    def __init__(
        self, scope: Scope, lengths: Lengths, shapes: Shapes, inputs: Sequence[Region], rounding: Rounding
    ) -> None:
        self._rounding = rounding
        self._scope, self._lengths, self._inputs = scope, lengths, inputs
        self._shapes = shapes(lengths.shapes())
        self._axes = lengths.following(self._shapes, shapes)
        self.regions: dict[Key, Region] = {}
        self.counts: dict[Key, Region] = {}
        #: For those whose length follows an input's: how many leading axes of length 1 their buffer lacks.
        self.follow: dict[Key, int] = {}

    def bind(self, key: Key, name: str, place: Cursor, tensor: TensorInfo | None) -> None:
        scope, lengths = self._scope, self._lengths
        shape = self._shapes[tensor.name] if tensor else OutputShape(None, None, length_varies=True)
        axis = self._axes.get(tensor.name) if tensor else None
        if axis is not None and tensor:
            shape = self._along(axis, shape, tensor)
        if not scope.is_region(name) and "[" not in name:
            self._create(name, tensor and replace(tensor, shape=shape.likely), axis, place)
        region, named = scope.region(name, place), scope.buffers.get(name)
        region = self._rounding.region(region, tensor.dtype) if tensor else region
        # A model gives one length for a whole output, so it cannot set a count for each sample.
        each = named and named.count and axes.axes_of(name, scope).counted and named.region.shape[0] > 1
        count = named.count if named and not each else None

        lacking = max(len(shape.likely or ()) - len(region.shape), 0) if lengths.axes else 0
        lacking *= all(length == 1 for length in (shape.likely or ())[:lacking])
        own = OutputShape(
            shape.likely and shape.likely[lacking:], shape.sure and shape.sure[lacking:], shape.length_varies
        )
        if axis not in (None, lacking):
            wanted = describe((shape.likely or ())[axis:], region.dtype)
            raise SpecError(f"this output's length follows an input's, so '{region.label}' must be {wanted}")
        unknown = lengths.axes and (own.likely is None or own.likely[:1] == (None,))
        if axis is not None or (unknown and count):
            self._follow(key, region, count, lacking)
        elif lengths.buckets:
            message = "has no row for each row of the input, so the rows that fill a bucket up can change it"
            scope.hint(f"'{region.label}' {message}", place.location)
        if named and count and (key in self.follow or (not lengths.buckets and _is_counted(own, region))):
            self.counts[key] = scope.int32_scalar(count, named.where["count"])

        checked(region, tensor and replace(tensor, shape=own.sure), key in self.follow)
        likely = tensor and replace(tensor, shape=own.likely)
        if likely and not likely.accepts(region.shape, region.dtype, key in self.counts):
            scope.unchecked.append(
                f"{place.location}: the model's file makes '{likely.name}' {likely.spelled}, and "
                f"'{region.label}' is {describe(region.shape, region.dtype)}; a run will tell"
            )
        if other := next((it for it in (*self._inputs, *self.regions.values()) if it.overlaps(region)), None):
            raise Unaddressable(
                region,
                f"'{region.label}' overlaps '{other.label}'; a model's output needs its own memory. "
                "To update a buffer, bind the output to a second one and copy that back",
            )
        as_it_is = key in self.counts or key in self.follow or not lacking
        self.regions[key] = region if as_it_is else regions.part(region, [None] * lacking)

    def _along(self, axis: int, shape: OutputShape, tensor: TensorInfo) -> OutputShape:
        """The shape of an output that follows, with the inputs at their full length."""
        likely, lengths = shape.likely or (), self._lengths
        if any(length != 1 for length in likely[:axis]):
            raise SpecError(
                f"the model's '{tensor.name}' follows the input's length along axis {axis}, and only axes of "
                "length 1 may precede that one; transpose it in the model"
            )
        if not lengths.buckets:
            return shape
        if likely[axis] != lengths.buckets[-1]:
            raise SpecError(
                f"'buckets' needs a row of '{tensor.name}' for each row of the input, but "
                f"{lengths.buckets[-1]} give {likely[axis]}; without them, it sees the exact length"
            )
        return shape._replace(likely=(*likely[:axis], lengths.rows, *likely[axis + 1 :]))

    def _follow(self, key: Key, region: Region, count: str | None, lacking: int) -> None:
        lengths = self._lengths
        self.follow[key] = lacking
        if lengths.buckets and region.shape[:1] < lengths.buckets[-1:]:
            raise SpecError(
                f"'{region.label}' is {list(region.shape)}, but a bucket has {lengths.buckets[-1]} rows"
            )
        if count:
            return
        if not self._scope.batched:
            raise SpecError(f"this output's length follows an input's, so '{region.label}' needs a 'count'")
        if not lengths.buckets:  # the samples that pad a batch are dropped without one
            self.counts[key] = Buffer(f"{region.label} rows", (), INT32, ()).region()

    def _create(self, name: str, tensor: TensorInfo | None, axis: int | None, where: Cursor) -> None:
        scope = self._scope
        if tensor is None:
            raise SpecError(
                f"allocate '{name}' first: a function's or a serialized engine's shapes show only in a run"
            )
        shape = tuple(length for length in tensor.shape or () if isinstance(length, int))
        if shape != tensor.shape:
            raise SpecError(
                f"the model's '{tensor.name}' is {tensor.spelled}, which its inputs do not fix; allocate "
                f"'{name}' first, with the largest size and a 'count' if its length depends on the data"
            )
        region = Buffer(
            scope.prefix + name, shape[axis:], tensor.dtype, shape[axis:], location=where.location
        ).region()
        scope.introduce(name, Symbol(region, region, where))
        if axis is None:
            return
        if (count := axes.count_name(name)) not in scope.buffers:
            scope.introduce(count, axes.new_count(count, (), scope, where, where.location))
        axes.give_count(name, count, scope)


def _is_counted(shape: OutputShape, region: Region) -> bool:
    """A length that is fixed, though not known for sure, is counted if the buffer has another."""
    unsure = shape.sure is None or shape.sure[:1] == (None,)
    return shape.length_varies or (unsure and (shape.likely or ())[:1] != region.shape[:1])


def checked(region: Region, tensor: TensorInfo | None, counted: bool = False) -> Region:
    require_addressable(region, ALIGNMENT, "a model")
    if tensor and not tensor.accepts(region.shape, region.dtype, counted):
        found = describe(region.shape, region.dtype)
        raise SpecError(f"'{region.label}' is {found}, but the model's '{tensor.name}' is {tensor.spelled}")
    return region

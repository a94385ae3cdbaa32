"""``infer``: binds regions to a model's tensors, and creates the outputs that have no buffer yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuflow import ops
from gpuflow.compute.dtypes import INT32
from gpuflow.engines import registry
from gpuflow.engines.protocol import ModelInfo, OutputShape, Request, TensorInfo
from gpuflow.errors import SpecError, abridged, did_you_mean
from gpuflow.nodes.lengths import Key, Lengths, Shapes
from gpuflow.nodes.pending import Pending
from gpuflow.nodes.scope import Common, Named, Scope, Unaddressable, require_addressable
from gpuflow.spec import expressions, regions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Infer
from gpuflow.tensor import ALIGNMENT, Buffer, Region, Shape, describe


def lower(node: Infer, where: Cursor, scope: Scope, common: Common) -> list[Pending]:
    engine = scope.text(node.engine, where["engine"])
    with where["engine"]:
        registry.check_engine(engine)
    with where["model"]:
        path, info, size = _model(scope.text(node.model, where["model"]), engine, scope)
    with where["options"]:
        options = {key: _option(value, scope) for key, value in node.options.items()}
        registry.check_options(path, engine, options)
    if info is None:
        scope.unchecked.append(
            f"{where.location}: {path.name}'s tensor names, dtypes and shapes are unchecked until it runs"
        )

    lengths = Lengths(scope, common)
    inputs: dict[Key, Region] = {}
    for key, text, place, tensor in _bindings(
        node.inputs, info.inputs if info else None, where["inputs"], "input"
    ):
        with place:
            inputs[key] = _checked(lengths.input(key, text, place, tensor), tensor)
    if info:
        _check_inputs(info, inputs, where["inputs"], scope)
    if node.buckets is not None:
        lengths.set_buckets(scope.sizes(node.buckets, where["buckets"], least=1), where["buckets"])

    def shapes_for(given: Mapping[Key, Shape]) -> dict[str, OutputShape]:
        return registry.output_shapes(path, info, {str(key): it for key, it in given.items()}) if info else {}

    with where["inputs"]:
        outputs = _Outputs(scope, lengths, shapes_for, list(inputs.values()))
    for key, text, place, tensor in _bindings(
        node.outputs, info.outputs if info else None, where["outputs"], "output"
    ):
        with place:
            outputs.bind(key, scope.text(text, place).strip(), place, tensor)
    if not outputs.regions:
        raise SpecError("bind at least one of the model's outputs", where["outputs"].location)

    request = Request(
        path,
        engine,
        {key: (shape, inputs[key].dtype) for key, shape in lengths.shapes().items()},
        {key: (region.shape, region.dtype) for key, region in outputs.regions.items()},
        frozenset(outputs.counts),
        options,
        scope.folder,
        lengths.axes,
        lengths.buckets,
    )
    whole = ops.Infer(
        **common,
        request=request,
        inputs=inputs,
        outputs=outputs.regions,
        counts=outputs.counts,
        weight_bytes=size,
    )
    return lengths.pending(whole, outputs.follow)


class _Outputs:
    def __init__(self, scope: Scope, lengths: Lengths, shapes: Shapes, inputs: Sequence[Region]) -> None:
        self._scope, self._lengths, self._inputs = scope, lengths, inputs
        self._shapes, self._axes = shapes(lengths.shapes()), lengths.following(shapes)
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
        count = named.count if named and not _by_sample(named, scope) else None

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

        _checked(region, tensor and replace(tensor, shape=own.sure), key in self.follow)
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
        """The shape of an output that follows, with the inputs uncut."""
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
                f"allocate '{name}' first: a serialized engine's shapes cannot be read without a GPU"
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
        scope.introduce(name, Named(region, region, where))
        if axis is None:
            return
        if (count := f"{name}_count") not in scope.buffers:
            counter = Buffer(scope.prefix + count, (), INT32, (), location=where.location).region()
            scope.introduce(count, Named(counter, counter, where))
        scope.give_count(name, count)


def _by_sample(named: Named, scope: Scope) -> bool:
    """A model gives one length for a whole output, so it cannot set a count for each sample."""
    return scope.batched and named.count in scope.buffers and scope.named(named.count).region.size > 1


def _option(value: Any, scope: Scope) -> Any:
    """Text is an expression if it gives a number, and otherwise a word or a path."""
    if not isinstance(value, str):
        return value
    try:
        return expressions.number(value, scope.names)
    except SpecError:
        return expressions.fill_in(value, scope.names)


def _model(model: str, engine: str, scope: Scope) -> tuple[Path, ModelInfo | None, int]:
    key = "model", model, engine
    if key not in scope.memo:
        path = registry.locate(model, scope.folder)
        info, files = registry.describe(path, engine), registry.model_files(path)
        scope.memo[key] = path, info, sum(file.stat().st_size for file in files)
        scope.files.update(dict.fromkeys(files))
    found: tuple[Path, ModelInfo | None, int] = scope.memo[key]
    return found


def _is_counted(shape: OutputShape, region: Region) -> bool:
    """A length that is fixed, though not known for sure, is counted if the buffer has another."""
    unsure = shape.sure is None or shape.sure[:1] == (None,)
    return shape.length_varies or (unsure and (shape.likely or ())[:1] != region.shape[:1])


def _offer(tensors: Sequence[TensorInfo]) -> str:
    return abridged((f"{it.name}: {it.spelled}{' (optional)' * it.optional}" for it in tensors), 16)


def _bindings(
    given: list[str] | dict[str, str], tensors: Sequence[TensorInfo] | None, where: Cursor, side: str
) -> list[tuple[Key, str, Cursor, TensorInfo | None]]:
    pairs: list[tuple[Key, str]] = list(given.items() if isinstance(given, dict) else enumerate(given))
    if tensors is None:
        return [(key, text, where[key], None) for key, text in pairs]
    known: dict[Key, TensorInfo] = {
        key: t for position, t in enumerate(tensors) for key in (position, t.name)
    }
    for key, _ in pairs:
        if key not in known:
            hint = did_you_mean(key, [tensor.name for tensor in tensors])
            problem = (
                f"the model has no {side} '{key}'" if isinstance(key, str) else f"too many {side}s are listed"
            )
            message = f"{problem}; it has {_offer(tensors)}{hint}"
            raise SpecError(message, where[key].key_location)
        if (tensor := known[key]).unbindable:
            remedy = (
                "leave it out"
                if isinstance(key, str)
                else f"bind the others by name, as in {side}s: {{NAME: BUF}}"
            )
            message = f"the model's {side} '{tensor.name}' is {tensor.unbindable}, which no buffer can hold"
            raise SpecError(f"{message}; {remedy}", where[key].key_location)
    return [(known[key].name, text, where[key], known[key]) for key, text in pairs]


def _checked(region: Region, tensor: TensorInfo | None, counted: bool = False) -> Region:
    require_addressable(region, ALIGNMENT, "a model")
    if tensor and not tensor.accepts(region.shape, region.dtype, counted):
        found = describe(region.shape, region.dtype)
        raise SpecError(f"'{region.label}' is {found}, but the model's '{tensor.name}' is {tensor.spelled}")
    return region


def _check_inputs(info: ModelInfo, bound: Mapping[Key, Region], where: Cursor, scope: Scope) -> None:
    axes: dict[str, tuple[int, str]] = {}
    for tensor in info.inputs:
        if tensor.name not in bound:
            if tensor.optional:
                continue
            message = f"the model's input '{tensor.name}' is not bound; it takes {_offer(info.inputs)}"
            raise SpecError(message, where.location)
        region = bound[tensor.name]
        for axis, size in zip(tensor.shape or (), region.shape, strict=False):
            if isinstance(axis, str) and axes.setdefault(axis, (size, region.label))[0] != size:
                first, label = axes[axis]
                other = "another of its axes" if label == region.label else f"'{label}'"
                message = f"the model's axis '{axis}' is {size} in '{region.label}' but {first} in {other}"
                if not info.loose_shapes:
                    raise SpecError(message, where.location)
                scope.hint(f"{message}; that is right only if they may differ", where.location)

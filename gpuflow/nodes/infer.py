"""``infer``: binds regions to a model's tensors, and creates the outputs that have no buffer yet."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpuflow import ops
from gpuflow.engines import registry
from gpuflow.engines.protocol import ModelInfo, OutputShape, Request, TensorInfo
from gpuflow.errors import SpecError, abridged, did_you_mean
from gpuflow.nodes.scope import Common, Named, Scope, require_addressable
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Infer
from gpuflow.tensor import ALIGNMENT, Access, Buffer, Region, describe

Key = str | int


def lower(node: Infer, where: Cursor, scope: Scope, common: Common) -> list[ops.Op]:
    engine = scope.text(node.engine, where["engine"])
    with where["engine"]:
        registry.check_engine(engine)
    with where["model"]:
        path, info = _model(scope.text(node.model, where["model"]), engine, scope)
    with where["options"]:
        options = {key: _option(value, scope) for key, value in node.options.items()}
        registry.check_options(path, engine, options)
    if info is None:
        scope.unchecked.append(
            f"{where.location}: {path.name}'s tensor names, dtypes and shapes are unchecked until it runs"
        )

    inputs: dict[Key, Region] = {}
    for key, text, place, tensor in _bindings(
        node.inputs, info.inputs if info else None, where["inputs"], "input"
    ):
        with place:
            inputs[key] = _checked(scope.region(text, place), tensor)
    if info:
        _check_inputs(info, inputs, where["inputs"], scope)

    with where["inputs"]:
        given = {str(key): region.shape for key, region in inputs.items()}
        shapes = registry.output_shapes(path, info, given) if info else {}
    outputs: dict[Key, Region] = {}
    counts: dict[Key, Region] = {}
    for key, text, place, tensor in _bindings(
        node.outputs, info.outputs if info else None, where["outputs"], "output"
    ):
        with place:
            name = scope.text(text, place).strip()
            shape = shapes[tensor.name] if tensor else OutputShape(None, None, length_varies=True)
            likely = tensor and replace(tensor, shape=shape.likely)
            if not scope.is_region(name) and "[" not in name:
                _create(name, likely, place, scope)
            named = scope.buffers.get(name)
            if named and named.count and _is_counted(shape, named.region) and not _by_sample(named, scope):
                counts[key] = scope.int32_scalar(named.count, named.where["count"])
            region = _checked(scope.region(name, place), tensor and replace(tensor, shape=shape.sure))
            if likely and not likely.accepts(region.shape, region.dtype, key in counts):
                scope.unchecked.append(
                    f"{place.location}: the model's file makes '{likely.name}' {likely.spelled}, and "
                    f"'{region.label}' is {describe(region.shape, region.dtype)}; a run will tell"
                )
            if other := next((r for r in (*inputs.values(), *outputs.values()) if r.overlaps(region)), None):
                raise SpecError(
                    f"'{region.label}' overlaps '{other.label}'; a model's output needs its own memory. "
                    "To update a buffer, bind the output to a second one and copy that back"
                )
            outputs[key] = region
    if not outputs:
        raise SpecError("bind at least one of the model's outputs", where["outputs"].location)

    request = Request(
        path,
        engine,
        {key: (region.shape, region.dtype) for key, region in inputs.items()},
        {key: (region.shape, region.dtype) for key, region in outputs.items()},
        frozenset(counts),
        options,
        scope.folder,
    )
    uses = [ops.Use(region, Access.READ) for region in inputs.values()]
    uses += (ops.Use(region, Access.WRITE) for region in (*outputs.values(), *counts.values()))
    used = tuple(use for use in uses if use.region.size)
    return [ops.Infer(**common, uses=used, request=request, inputs=inputs, outputs=outputs, counts=counts)]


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


def _model(model: str, engine: str, scope: Scope) -> tuple[Path, ModelInfo | None]:
    key = "model", model, engine
    if key not in scope.memo:
        path = registry.locate(model, scope.folder)
        scope.memo[key] = path, registry.describe(path, engine)
        scope.files.update(dict.fromkeys(registry.model_files(path)))
    found: tuple[Path, ModelInfo | None] = scope.memo[key]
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


def _checked(region: Region, tensor: TensorInfo | None) -> Region:
    require_addressable(region, ALIGNMENT, "a model")
    if tensor and not tensor.accepts(region.shape, region.dtype):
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


def _create(name: str, tensor: TensorInfo | None, where: Cursor, scope: Scope) -> None:
    if tensor is None:
        raise SpecError(f"allocate '{name}' first: a serialized engine's shapes cannot be read without a GPU")
    shape = tuple(axis for axis in tensor.shape or () if isinstance(axis, int))
    if shape != tensor.shape:
        raise SpecError(
            f"the model's '{tensor.name}' is {tensor.spelled}, which its inputs do not fix; allocate "
            f"'{name}' first, with the largest size and a 'count' if its length depends on the data"
        )
    if name in scope.stands_for and name not in scope.left_out:
        raise SpecError(f"the name '{name}' is taken; nodes, buffers and params share one namespace")
    scope.define_buffer(Buffer(name, shape, tensor.dtype, shape, location=where.location), where)

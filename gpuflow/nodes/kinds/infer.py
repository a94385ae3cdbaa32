"""``infer``: binds regions to a model's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuflow import ops
from gpuflow.compute.stages import uses_of
from gpuflow.engines import registry
from gpuflow.engines.protocol import ModelInfo, OutputShape, Request, TensorInfo
from gpuflow.errors import SpecError, abridged, did_you_mean
from gpuflow.nodes.kinds.lengths import Key, Lengths
from gpuflow.nodes.kinds.model_outputs import ModelOutputs, checked
from gpuflow.nodes.pending import Pending
from gpuflow.nodes.rounding import Rounding
from gpuflow.nodes.scope import OpFields, Scope
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Infer
from gpuflow.tensor import Region, Shape


def lower(node: Infer, where: Cursor, scope: Scope, fields: OpFields) -> list[Pending]:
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

    lengths, rounding = Lengths(scope, fields), Rounding(scope, fields, "infer")
    inputs: dict[Key, Region] = {}
    for key, text, place, tensor in _bindings(
        node.inputs, info.inputs if info else None, where["inputs"], "input"
    ):
        with place:
            region = lengths.input(key, text, place, tensor)
            inputs[key] = checked(rounding.region(region, tensor.dtype) if tensor else region, tensor)
    if info:
        _check_inputs(info, inputs, where["inputs"], scope)
    if node.buckets is not None:
        lengths.set_buckets(scope.sizes(node.buckets, where["buckets"], least=1), where["buckets"])

    def shapes_for(given: Mapping[Key, Shape]) -> dict[str, OutputShape]:
        return registry.output_shapes(path, info, {str(key): it for key, it in given.items()}) if info else {}

    with where["inputs"]:
        outputs = ModelOutputs(scope, lengths, shapes_for, list(inputs.values()), rounding)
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
        **fields,
        request=request,
        inputs=inputs,
        outputs=outputs.regions,
        counts=outputs.counts,
        weight_bytes=size,
    )
    before, after = rounding.around(uses_of(inputs.values(), outputs.regions.values()))
    return [*before, *lengths.pending(whole, outputs.follow), *after]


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

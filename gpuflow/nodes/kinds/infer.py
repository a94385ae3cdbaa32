"""``infer``: binds regions to a model's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gpuflow import ops
from gpuflow.compute.dtypes import FLOAT32, INT32
from gpuflow.compute.stages import uses_of
from gpuflow.compute.values import stored
from gpuflow.engines import registry
from gpuflow.engines.modules.shapes import outputs_of
from gpuflow.engines.modules.source import CROSS, LENGTH, PAST
from gpuflow.engines.protocol import FAILED, ModelInfo, OutputShape, Request, TensorInfo
from gpuflow.engines.resolve import Located, resolve
from gpuflow.engines.torch import reading
from gpuflow.errors import SpecError, abridged, did_you_mean, suggest
from gpuflow.nodes.kinds.lengths import Key, Lengths
from gpuflow.nodes.kinds.model_outputs import ModelOutputs, checked
from gpuflow.nodes.pending import Pending
from gpuflow.nodes.rounding import Rounding
from gpuflow.nodes.scope import OpFields, Scope, Tuning
from gpuflow.nodes.statements import StatementMaker
from gpuflow.spec import expressions
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Infer
from gpuflow.tensor import DTYPES, Buffer, Region, Shape, is_float


def lower(node: Infer, where: Cursor, scope: Scope, fields: OpFields) -> list[Pending]:
    tuning = scope.tuning.get(fields["name"], Tuning())
    engine = tuning.engine or scope.text(node.engine, where["engine"])
    with where["engine"]:
        registry.check_engine(engine)
    with where["options"]:
        options = {key: _option(value, scope) for key, value in node.options.items()}
        if isinstance(args := options.get("args"), dict):
            options["args"] = {key: _option(it, scope) for key, it in args.items()}
        # False is left out, so that no other engine remarks on it.
        if (compiles := options.pop("compile", False) or tuning.compile) is not False:
            options["compile"] = compiles
    with where["model"]:
        model, info, size = _model(scope.text(node.model, where["model"]), engine, options, scope)
    with where["options"]:
        registry.check_options(model, engine, options)
    if info is None and model.format != "transformers":
        scope.unchecked.append(
            f"{where.location}: {model.name}'s tensor names, dtypes and shapes are unchecked until it runs"
        )

    lengths, rounding = Lengths(scope, fields), Rounding(scope, fields, "infer")
    inputs: dict[Key, Region] = {}
    texts: dict[str, Key] = {}
    for key, text, place, tensor in _bindings(
        node.inputs, info.inputs if info else None, where["inputs"], "input"
    ):
        with place:
            region = lengths.input(key, text, place, tensor)
            if tensor or model.source:
                wide = DTYPES["float64"] if options.get("dtype") == "float64" else FLOAT32
                region = rounding.region(region, tensor.dtype if tensor else wide)
            inputs[key], texts[scope.text(text, place).strip()] = checked(region, tensor), key
    if info:
        _check_inputs(info, inputs, where["inputs"], scope)
    if node.buckets is not None:
        lengths.set_buckets(scope.sizes(node.buckets, where["buckets"], least=1), where["buckets"])
    with where["writes"] as place:
        if node.writes and (model.format in ("onnx", "serialized") or engine not in ("auto", "torch")):
            raise SpecError(
                "only a model on PyTorch can write its inputs; bind an output, and copy that back"
            )
        writes = _written([scope.text(it, place) for it in node.writes], inputs, texts)
    if model.format == "transformers":
        _check_cache(inputs, writes, where)

    def traced(given: Mapping[Key, Shape]) -> tuple[TensorInfo, ...]:
        assert model.source
        typed = {key: (it, inputs[key].dtype) for key, it in given.items()}
        return outputs_of(model.source, typed, others_follow=bool(scope.bucket_values))

    def shapes_for(given: Mapping[Key, Shape]) -> dict[str, OutputShape]:
        if model.format == "transformers":
            return {it.name: OutputShape.exactly(it.shape) for it in traced(given)}
        named = {str(key): it for key, it in given.items()}
        return registry.output_shapes(model.path, info, named) if info else {}

    with where["inputs"]:
        described = info.outputs if info else None
        offered = traced(lengths.shapes()) if model.format == "transformers" else described
        outputs = ModelOutputs(scope, lengths, shapes_for, list(inputs.values()), rounding)
    for key, text, place, tensor in _bindings(node.outputs, offered, where["outputs"], "output"):
        with place:
            outputs.bind(key, scope.text(text, place).strip(), place, tensor)
    if not outputs.regions:
        raise SpecError("bind at least one of the model's outputs", where["outputs"].location)

    failure = StatementMaker.beside(scope, fields, "infer", "check")
    if _can_fail(model, inputs):
        flag = outputs.regions[FAILED] = Buffer(f"{fields['name']} {FAILED}", (), INT32, ()).region()
        message = f"an index in {model.name} is out of range, or an assertion of its own has failed"
        if model.format == "transformers" and PAST in inputs:
            message = f"'{inputs[PAST].label}' has no room for another token, or {message}"
        failure.build.fail_if(stored(flag) > 0, stored(flag), message, "")

    request = Request(
        model.path,
        engine,
        {key: (shape, inputs[key].dtype) for key, shape in lengths.shapes().items()},
        {key: (region.shape, region.dtype) for key, region in outputs.regions.items()},
        frozenset(outputs.counts),
        options,
        scope.folder,
        lengths.axes,
        lengths.buckets,
        model.source,
        writes,
    )
    whole = ops.Infer(
        **fields,
        request=request,
        inputs=inputs,
        outputs=outputs.regions,
        counts=outputs.counts,
        weight_bytes=size,
    )
    written = (*outputs.regions.values(), *(inputs[key] for key in writes))
    before, after = rounding.around(uses_of(inputs.values(), written))
    return [*before, *lengths.pending(whole, outputs.follow), *failure.statements(), *after]


def _option(value: Any, scope: Scope) -> Any:
    """Text is an expression if it gives a number, and otherwise a word or a path."""
    if not isinstance(value, str):
        return value
    try:
        return expressions.number(value, scope.names)
    except SpecError:
        return expressions.fill_in(value, scope.names)


def _model(
    name: str, engine: str, options: Mapping[str, Any], scope: Scope
) -> tuple[Located, ModelInfo | None, int]:
    key = "model", name, engine, repr(options)
    if key not in scope.memo:
        model = resolve(name, scope.folder, options)
        info, files = None if model.source else registry.describe(model.path, engine), model.files()
        scope.memo[key] = model, info, sum(file.stat().st_size for file in files)
        scope.files.update(dict.fromkeys(files))
    found: tuple[Located, ModelInfo | None, int] = scope.memo[key]
    return found


def _written(
    listed: Sequence[str], inputs: Mapping[Key, Region], texts: Mapping[str, Key]
) -> tuple[Key, ...]:
    """Each is named as the model knows it, or by what is bound to it."""
    known = {key: key for key in inputs if isinstance(key, str)} | dict(texts)
    for name in listed:
        if name not in known:
            raise SpecError(f"'{name}' is none of this node's inputs{suggest(name, known)}")
        own = inputs[known[name]]
        for key, other in inputs.items():
            if key != known[name] and other.overlaps(own):
                raise SpecError(f"'{own.label}' is written, and overlaps the input '{other.label}'")
    return tuple(dict.fromkeys(known[name] for name in listed))


def _check_cache(inputs: Mapping[Key, Region], writes: Sequence[Key], where: Cursor) -> None:
    if inputs.keys().isdisjoint((PAST, LENGTH, CROSS)):
        return
    if not inputs.keys() >= {PAST, LENGTH}:
        raise SpecError(f"a cache needs both '{PAST}' and '{LENGTH}'", where["inputs"].location)
    if inputs[LENGTH].size != 1 or inputs[LENGTH].dtype.kind not in "iu":
        message = f"'{LENGTH}' is one integer for all of the batch: how many tokens the cache holds"
        raise SpecError(message, where["inputs"][LENGTH].location)
    if PAST not in writes:
        raise SpecError(
            f"the model adds to its cache, so list '{PAST}' in 'writes'", where["inputs"][PAST].location
        )


def _can_fail(model: Located, inputs: Mapping[Key, Region]) -> bool:
    """Indexes that a transformers model takes from floats, by ``argmax`` or the like, are in range."""
    if model.format == "transformers":
        return not all(is_float(it.dtype) for it in inputs.values())
    return model.format == "function" or (model.format == "pt2" and reading.read(model.path).can_fail)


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

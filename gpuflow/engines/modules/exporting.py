"""Exports a module at one node's shapes, with the tensors that the node binds."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gpuflow.engines.modules import pretrained
from gpuflow.engines.modules.source import CROSS, LENGTH, PAST, Source
from gpuflow.engines.protocol import FAILED, Request
from gpuflow.engines.python.functions import load_function, summary
from gpuflow.engines.torch import converting
from gpuflow.engines.torch.preparing import guards_of
from gpuflow.engines.torch.reading import output_name
from gpuflow.errors import SpecError, abridged, did_you_mean, suggest
from gpuflow.tensor import DType, Shape

_HALVES = (torch.float16, torch.bfloat16)


class Bound(torch.nn.Module):  # type: ignore[misc]
    """Calls a module by a node's keys. With a ``dtype``, that is what it makes of floating inputs."""

    def __init__(self, name: str, module: Any, inputs: Sequence[str | int], dtype: Any) -> None:
        super().__init__()
        self.module, self._name, self._inputs, self._dtype = module, name, inputs, dtype
        #: The dtype of each output that is wanted; and whether a float of another width is made into that.
        self.outputs: dict[str | int, Any] = {}
        self.converts = False
        self.writes: Sequence[str | int] = ()
        parameters = inspect.signature(module.forward).parameters.values()
        self.names = names = [
            it.name for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)
        ]
        self._cache = next((it for it in (PAST, "cache") if it in names and _is_pretrained(module)), None)
        if self._cache:
            self.names = names = [*(it for it in names if it not in (PAST, "cache")), PAST, LENGTH, CROSS]
        for key in inputs:
            # transformers' models take any keyword, and would ignore a misspelt one.
            if isinstance(key, str) and key not in names:
                raise SpecError(f"{name} has no input '{key}'{suggest(key, names)}")

    def results(self, tensors: Sequence[Any]) -> dict[str, Any]:
        given = {
            key: it.to(self._dtype) if self._dtype not in (None, it.dtype) and it.is_floating_point() else it
            for key, it in zip(self._inputs, tensors, strict=True)
        }
        positional = [it for key, it in given.items() if isinstance(key, int)]
        keywords = {key: it for key, it in given.items() if isinstance(key, str)}
        if self._cache and "encoder_outputs" in keywords:
            keywords["encoder_outputs"] = (keywords["encoder_outputs"],)
        if self._cache and PAST in keywords:
            from gpuflow.engines.modules import caches

            keywords = caches.with_cache(keywords, self.writes, self._cache, self.module.config)
        returned = self.module(*positional, **keywords)
        for key, own in zip(self._inputs, tensors, strict=True):
            if key in self.writes and given[key].dtype != own.dtype:
                own.copy_(given[key])
        return {
            output_name(keys, position): it
            for position, (keys, it) in enumerate(_leaves(returned, ()))
            if isinstance(it, torch.Tensor)
        }

    def forward(self, inputs: list[Any]) -> Any:
        results, picked = self.results(inputs), []
        if not self.outputs:
            return results
        names = list(results)
        for key, dtype in self.outputs.items():
            name = names[key] if isinstance(key, int) and key < len(names) else key
            if name not in results:
                hint = did_you_mean(key, names)
                raise SpecError(f"{self._name} has no output {key!r}; it has {abridged(names, 16)}{hint}")
            result = results[name]
            if result.dtype != dtype and not (
                self.converts and dtype.is_floating_point and result.is_floating_point()
            ):
                found, wanted = (str(it).removeprefix("torch.") for it in (result.dtype, dtype))
                raise SpecError(f"output '{name}' of {self._name} is {found}, but its buffer is {wanted}")
            picked.append(result.to(dtype))
        return tuple(picked)


def _is_pretrained(module: Any) -> bool:
    """Of transformers' own, and not a module of a user's that happens to name an argument alike."""
    return type(module).__module__.startswith("transformers.") and hasattr(module, "config")


def _leaves(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        value = {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    if not isinstance(value, Mapping | list | tuple):
        yield keys, value
        return
    for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _leaves(part, (*keys, key))


def export(
    request: Request, examples: Sequence[Any], shapes: Sequence[Sequence[int | None]], on_gpu: bool
) -> tuple[Any, set[str]]:
    """The program, and the names of its weights that have no values. The CPU computes halves as float32."""
    source = request.source
    assert source
    config = None if source.function else pretrained.read_config(source)
    asked = source.options.get("dtype")
    dtype = pretrained.dtype_of(source, config) if config else asked and getattr(torch, asked)
    widens = dtype in _HALVES and not on_gpu
    dtype, missing = torch.float32 if widens else dtype, set[str]()
    if config:
        model, missing = pretrained.load(source, config, dtype)
    else:
        model = _built(source, dtype)
    part = source.options.get("part", "")
    bound = Bound(source.name, _part(source, model), list(request.inputs), dtype)
    bound.outputs = {key: getattr(torch, it[1].name) for key, it in request.outputs.items() if key != FAILED}
    bound.converts, bound.writes = widens, request.writes
    with converting.attempting(f"{source.name} cannot be exported"):
        program = converting.export(bound, examples, shapes)
    return program, {f"module.{it.removeprefix(part + '.' * bool(part))}" for it in missing}


def _built(source: Source, dtype: Any) -> Any:
    assert source.function
    build = load_function(source.function, source.folder)
    try:
        model = build(**source.options.get("args", {}))
    except (Exception, SystemExit) as error:
        raise SpecError(f"{source.function} raised {summary(error)}") from error
    if not isinstance(model, torch.nn.Module):
        raise SpecError(f"{source.function} returned {type(model).__name__}, not a torch.nn.Module")
    if isinstance(model, torch.jit.ScriptModule):
        raise SpecError(
            f"{source.function} returned TorchScript, which cannot be exported; return its module"
        )
    tensors = [*model.parameters(), *model.buffers()]
    if any(not it.is_cpu or (dtype and it.is_floating_point() and it.dtype != dtype) for it in tensors):
        model = copy.deepcopy(model).to("cpu", dtype or None)  # the program may go on using its own
    return model.eval()


def _part(source: Source, model: Any) -> Any:
    name = source.options.get("part", "")
    try:
        return model.get_submodule(name)
    except AttributeError:
        parts = [it for it, _ in model.named_modules() if it and it.count(".") <= name.count(".")]
        raise SpecError(f"{source.name} has no part '{name}'{suggest(name, parts)}") from None


def trace(
    source: Source, inputs: Mapping[str | int, tuple[Shape, DType]]
) -> list[tuple[str, str, list[Any]]]:
    """The name, dtype and shape of each output of a transformers model. It reads no weights."""
    outputs = _outputs(_outlined(source, inputs, is_open=False))
    return [
        (name, dtype, [it if isinstance(it, int) else None for it in shape]) for name, dtype, shape in outputs
    ]


def trace_open(source: Source, inputs: Mapping[str | int, tuple[Shape, DType]]) -> dict[str, Any] | None:
    """As `trace`, for any sizes within its ``guards``: an axis is a number, or an input and its axis.

    None if the model is not that simple.
    """
    try:
        program = _outlined(source, inputs, is_open=True)
    except SpecError:
        return None
    given = [
        it.meta["val"]
        for it in program.graph.find_nodes(op="placeholder")
        if it.name in program.graph_signature.user_inputs
    ]
    sizes = [(at, axis, size) for at, it in enumerate(given) for axis, size in enumerate(it.shape)]
    places = {str(size): (at, axis) for at, axis, size in sizes if not str(size).isdigit()}
    fixed = [f"inputs[{at}].shape[{axis}] == {size}" for at, axis, size in sizes if str(size).isdigit()]
    outputs = [
        (name, dtype, [int(str(it)) if str(it).isdigit() else places.get(str(it)) for it in shape])
        for name, dtype, shape in _outputs(program)
    ]
    if any(None in axes for _, _, axes in outputs):
        return None
    return {"guards": [*fixed, *guards_of(program)], "outputs": outputs}


def _outlined(source: Source, inputs: Mapping[str | int, tuple[Shape, DType]], is_open: bool) -> Any:
    config = pretrained.read_config(source)
    dtype = pretrained.dtype_of(source, config)
    bound = Bound(source.name, _part(source, pretrained.outline(source, config, dtype)), list(inputs), dtype)
    takes = f"it takes {abridged(bound.names, 8)}, and the option 'part' runs a submodule alone"
    # By exporting, since transformers then knows to keep these tensors out of its own caches.
    with converting.attempting(f"{source.name} does not take these inputs", takes), torch.device("meta"):
        examples = [
            torch.empty([max(size, 2 * is_open) for size in shape], dtype=getattr(torch, it.name))
            for shape, it in inputs.values()
        ]
        shapes = [[None] * it.ndim if is_open else it.shape for it in examples]
        return converting.export(bound, examples, shapes, may_fix=True)


def _outputs(program: Any) -> list[tuple[str, str, Any]]:
    returned = (it.meta["val"] for it in program.graph.output_node().args[0])
    named = zip(program.call_spec.out_spec.context, returned, strict=True)
    return [(name, str(it.dtype).removeprefix("torch."), it.shape) for name, it in named]

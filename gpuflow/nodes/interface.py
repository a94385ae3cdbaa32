"""The top level of a pipeline: params, inputs, outputs, batching and expectations."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from gpuflow import ops
from gpuflow.compute.values import leaves
from gpuflow.errors import SpecError, UsageError, suggest
from gpuflow.nodes.axes import axes_of
from gpuflow.nodes.kinds import windows
from gpuflow.nodes.kinds.call import function_named
from gpuflow.nodes.kinds.initial import file_with_key
from gpuflow.nodes.scope import Scope
from gpuflow.ports import ITEM, Port
from gpuflow.spec import document, expressions, limits
from gpuflow.spec.cursor import Cursor
from gpuflow.spec.models import Batch, Buckets, Derived, Expectation, FileData, Spec, param_value
from gpuflow.tensor import DTYPES, DType, Shape, describe


def set_params(spec: Spec, where: Cursor, given: Mapping[str, Any], scope: Scope) -> None:
    for name in given:
        if name not in spec.params:
            raise UsageError(f"the pipeline has no param '{name}'{suggest(name, spec.params)}")
    for name, default in spec.params.items():
        with where["params"][name] as place:
            if not name.isidentifier() or name in ("sm_count", "true", "false"):
                message = f"'{name}' cannot name a param; use letters, digits and _, and no built-in name"
                raise SpecError(message, place.key_location)
            if name == "batch" and type(default) is int and _is_list(given.get(name)):
                default = Buckets(buckets=[default])
            if isinstance(default, Buckets):
                values = _bucket_values(default, given.get(name), name, place, scope)
                # A used pipeline is inlined, so it takes what its caller gives, or else the last.
                is_open = len(values) > 1 and not scope.prefix
                scope.bucket_values.update({name: values} if is_open else {})
                value = scope.chosen.get(name, values[-1]) if is_open else values[-1]
                scope.params_as_set[name] = scope.names[name] = value
                continue
            usual: Any = default
            if isinstance(default, Derived):
                with (
                    contextlib.suppress(SpecError) if name in given else contextlib.nullcontext(),
                    place["expr"],
                ):
                    usual = expressions.evaluate(default.expr, scope.names)
            is_float = any(isinstance(number, float) for number in leaves(usual))
            value = param_like(usual if is_float else default, given[name], name) if name in given else usual
            scope.params_as_set[name], scope.names[name] = value, _as_floats(value) if is_float else value


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, str) and value.startswith("["))


def _bucket_values(default: Buckets, given: Any, name: str, where: Cursor, scope: Scope) -> tuple[int, ...]:
    values = scope.sizes(default.buckets, where := where["buckets"], least=1) if given is None else given
    with contextlib.suppress(SpecError):
        values = expressions.evaluate(values, {}) if isinstance(values, str) else values
    values = tuple(values) if isinstance(values, list | tuple) else (values,)
    are_whole = 0 < len(values) <= limits.BUCKETS and all(type(it) is int for it in values)
    if are_whole and all(a < b for a, b in itertools.pairwise((0, *values))):
        return values
    wanted = f"1 to {limits.BUCKETS} whole numbers from 1 on, each above the one before"
    if given is None:
        raise SpecError(f"'buckets' lists {wanted}", where.location)
    raise UsageError(f"the param '{name}' takes {wanted}, such as 64 or [16, 64]; not {given!r}")


def _as_floats(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_as_floats, value))
    return float(expressions.as_number(value)) if type(value) is int else value


def param_like(default: Any, value: Any, name: str) -> Any:
    if isinstance(default, tuple):
        texts = any(isinstance(item, str) for item in leaves(default))
        with contextlib.suppress(SpecError, ValueError):
            listed = value
            if isinstance(value, str):
                listed = (
                    document.parse(f"it: {value}", name).value["it"]
                    if texts
                    else expressions.evaluate(value, {})
                )
            if isinstance(listed, list | tuple):
                found = param_value(listed)
                if texts or not default or not any(isinstance(item, str) for item in leaves(found)):
                    return found
        wanted = "a list, such as [a, b]" if texts else "a list of numbers, such as [1, 2]"
        raise UsageError(f"the param '{name}' takes {wanted}, not {value!r}")
    if not isinstance(value, int | float | str):
        raise UsageError(f"the param '{name}' takes a number, a boolean or text, not {value!r}")
    if isinstance(default, int | float) and isinstance(value, str):
        try:
            return expressions.as_number(value)
        except SpecError:
            wanted = "true or false" if isinstance(default, bool) else "a number"
            raise UsageError(f"the param '{name}' takes {wanted}, not '{value}'") from None
    return value


def check_requirements(spec: Spec, where: Cursor, scope: Scope, early: bool) -> None:
    """The ``early`` pass skips those that need buffers, so that the rest are met before any node fails."""
    for position, requirement in enumerate(spec.require):
        place = where["require"][position]
        try:
            met = scope.truth(requirement, place)
        except SpecError:
            if early:
                continue
            raise
        if not met:
            used = [name for name in spec.params if name in expressions.words(str(requirement))]
            values = ", ".join(f"{name} = {scope.names[name]}" for name in used)
            raise SpecError(
                f"the pipeline requires {requirement}{values and f', but {values}'}", place.location
            )


def listed(names: Sequence[str], where: Cursor, scope: Scope) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for position, template in enumerate(names):
        with where[position] as place:
            name = scope.text(template, place)
            if "[" in name:
                raise SpecError(
                    f'only names can be listed; name the region: {{allocate: NAME, view: "{name}"}}'
                )
            named = scope.named(name)
            if name in found:
                raise SpecError(f"'{name}' is listed twice")
            if where.key == "final" and named.region.buffer.role != "state":
                raise SpecError(
                    f"'final' lists state, but '{name}' is not; give it an 'init', or list it in 'outputs'"
                )
            if (
                where.key == "final"
                and named.count
                and scope.named(named.count).region.buffer.role != "state"
            ):
                raise SpecError(f"'{name}' is read after the last item, so its count needs an 'init' too")
            found[name] = None
    return tuple(found)


def batch_size(names: Sequence[str], where: Cursor, scope: Scope) -> int:
    shapes = {name: scope.buffers[name].region.shape for name in names}
    if not shapes:
        raise SpecError("'batch' needs inputs or outputs", where.location)
    for name, shape in shapes.items():
        named = scope.buffers[name]
        if not shape or not shape[0] or shape[0] != shapes[names[0]][0]:
            other = f", and '{names[0]}' has {list(shapes[names[0]])}" if name != names[0] else ""
            message = (
                f"with 'batch', inputs and outputs share their leading axis, but '{name}' has {list(shape)}"
            )
            raise SpecError(message + other, named.where["shape"].location)
    if (rows := shapes[names[0]][0]) > limits.BATCH_ROWS:
        message = f"a batch is limited to {limits.BATCH_ROWS:,} samples, not {rows:,}"
        raise SpecError(message, scope.buffers[names[0]].where["shape"].location)
    return rows


def endpoints(scope: Scope, batched: Sequence[str]) -> dict[str, ops.Endpoint]:
    found, by_sample = {}, {*batched, *(scope.buffers[name].position for name in batched)}
    for name, named in scope.buffers.items():
        shape = named.region.shape[1:] if name in by_sample else named.region.shape
        port = replace(named.port(name, shape, bool(named.count)), join=windows.join_of(name, scope))
        companions = named.count, named.size, named.mask, named.types, named.corner
        found[name] = ops.Endpoint(port, named.region, named.storage, *companions)
    if numbers := scope.computed.draws.items:
        found[ITEM] = ops.Endpoint(Port(ITEM, (), numbers.dtype), region := numbers.region(), region)
    for name, named in scope.buffers.items():
        if named.position:
            found[name] = replace(
                found[name], port=replace(found[name].port, position=found[named.position].port)
            )
    return found


def check_companions(spec: Spec, where: Cursor, scope: Scope) -> None:
    """Counts, sizes, positions, masks and types. Those that come with each item become inputs."""
    windows.check(scope)
    taken = {it.count for it in scope.buffers.values()}
    for name, named in scope.buffers.items():
        region, lead = named.region, named.region.shape[: scope.batched]
        if named.count:
            with named.where["count"] as place:
                _check_count(name, named.count, place, scope)
                if name in scope.inputs:
                    _set_by_gpuflow(named.count, scope)
        if named.size:
            with named.where["fit"]["size"]:
                _require_form(named.size, "int32", [(*lead, 2)], scope)
                _set_by_gpuflow(named.size, scope)
        if named.corner:
            with named.where["size"]:
                _require_form(named.corner, "int32", [(*lead, 2)], scope)
        if named.position:
            with named.where["position"]:
                if named.position in taken:
                    raise SpecError(
                        f"gpuflow sets '{named.position}' already; each needs a buffer of its own"
                    )
                taken.add(named.position)
                axes = len(named.window.steps) if named.window else 1
                _require_form(named.position, "int64", [lead] * (axes == 1) + [(*lead, axes)], scope)
                _set_by_gpuflow(named.position, scope)
                buffer = scope.named(named.position).region.buffer
                if buffer.role == "input":
                    buffer.init = buffer.init or functools.partial(np.zeros, buffer.shape, buffer.dtype)
        for key, other in (("mask", named.mask), ("types", named.types)):
            if other:
                with named.where["tokenizer"][key]:
                    if other in taken:
                        raise SpecError(f"gpuflow sets '{other}' already; each needs a buffer of its own")
                    if (shape := scope.named(other).region.shape) != region.shape:
                        raise SpecError(f"'{other}' is {list(shape)}; allocate it with 'like: {name}'")
                    taken.add(other)
                    _set_by_gpuflow(other, scope)
    if isinstance(spec.batch, Batch):
        with where["batch"]["count"] as place:
            scope.int32_scalar(spec.batch.count, place)
            _set_by_gpuflow(scope.batch_count, scope)


def _require_form(name: str, dtype: str, shapes: Sequence[Shape], scope: Scope) -> None:
    region = scope.named(name).region
    if region.shape not in shapes or region.dtype != DTYPES[dtype]:
        found, wanted = describe(region.shape, region.dtype), describe(shapes[0], DTYPES[dtype])
        raise SpecError(f"'{name}' is {found}, but {wanted} is needed")


def _check_count(name: str, count: str, where: Cursor, scope: Scope) -> None:
    shape, counter = scope.named(name).region.shape, scope.named(count).region
    by_sample = axes_of(name, scope).batched
    if len(shape) <= by_sample:
        what = f"each sample of '{name}'" if by_sample else f"'{name}'"
        raise SpecError(f"{what} is a scalar, so it has no leading axis to count")
    if not by_sample:
        scope.int32_scalar(count, where)
    elif (counter.shape, counter.dtype) != (shape[:1], DTYPES["int32"]):
        raise SpecError(
            f"with 'batch', each sample has a count, so {describe(shape[:1], DTYPES['int32'])} is needed, "
            f"but '{count}' is {describe(counter.shape, counter.dtype)}; to count the samples themselves, "
            "use 'batch: {count: BUF}'"
        )


def _set_by_gpuflow(name: str, scope: Scope) -> None:
    named = scope.named(name)
    if named.view or name in scope.inputs:
        raise SpecError(
            f"gpuflow sets '{name}' for each item, so it cannot be a view or be listed in 'inputs'"
        )
    if scope.prefix + name == named.region.buffer.name:  # a used pipeline's are set by its caller
        named.region.buffer.role = "scratch" if scope.prefix else "input"


def default_tolerance(dtype: DType) -> float:
    """Exact for integers; for floats, about two thirds of their digits."""
    return 0.0 if dtype.kind in "iub" else float(f"{float(ml_dtypes.finfo(dtype).eps) ** (2 / 3):.0e}")


def expectation(name: str, given: Expectation, where: Cursor, scope: Scope) -> ops.Expectation:
    if (given.reference is None) == (given.file is None):
        raise SpecError("an expectation has 'reference: \"file.py:function\"' or 'file: PATH'")
    if given.compare and (given.rtol is not None or given.atol is not None):
        raise SpecError("'compare' replaces 'rtol' and 'atol'; give one or the other")
    file = given.reference.file if isinstance(given.reference, FileData) else given.file
    reference = given.reference if isinstance(given.reference, str) else None
    unset = given.rtol is None and given.atol is None
    tolerances = []
    for key in ("rtol", "atol"):
        with where[key]:
            default = default_tolerance(scope.buffers[name].region.dtype) if unset else 0.0
            value = getattr(given, key)
            tolerances.append(default if value is None else float(expressions.number(value, scope.names)))
            if not tolerances[-1] >= 0:
                raise SpecError(f"'{key}' cannot be negative")
    return ops.Expectation(
        where.location,
        reference and function_named(reference, where["reference"], scope),
        file and file_with_key(file, where["file" if given.file else "reference"], scope),
        given.compare and function_named(given.compare, where["compare"], scope),
        *tolerances,
    )

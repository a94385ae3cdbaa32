"""Params with ``buckets``: a program for each value, and the one that stands for them all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from gpuflow import ops
from gpuflow.errors import GpuflowError, SpecError, told_once
from gpuflow.nodes.sizing import batch_params
from gpuflow.ports import describe_port
from gpuflow.spec import limits
from gpuflow.spec.cursor import Cursor

#: From the values that are chosen for some of the params. The others take their largest.
Lower = Callable[[Mapping[str, int]], ops.Program]


def lower_each(lower: Lower, where: Cursor) -> ops.Program:
    """The program of the largest values, whose ports also have the shapes of the others."""
    with told_once():
        largest = lower({})
        if not largest.bucket_values:
            return largest
        with where["params"][next(iter(largest.bucket_values))]:
            _refuse_state(largest)
            programs = [largest]
            for program in _others(lower, largest, {}):
                programs.append(program)
                if len(programs) > limits.BUCKET_PLANS:
                    raise SpecError(f"a pipeline's buckets are limited to {limits.BUCKET_PLANS} in all")
    by_inputs: dict[object, list[ops.Program]] = {}
    for program in sorted(programs, key=lambda it: [it.params[name] for name in largest.bucket_values]):
        _refuse_state(program)
        by_inputs.setdefault(tuple(it.shape for it in program.input_ports.values()), []).append(program)
    groups = tuple(map(tuple, by_inputs.values()))
    _check_kinds(largest, groups, where)
    endpoints = dict(largest.endpoints)
    for name in (*largest.inputs, *largest.outputs):
        port = endpoints[name].port
        shapes = dict.fromkeys(it.endpoints[name].port.shape for it in programs)
        endpoints[name] = replace(endpoints[name], port=replace(port, other_shapes=tuple(shapes)[1:]))
    files = tuple(dict.fromkeys(file for it in programs for file in it.files))
    return replace(largest, endpoints=endpoints, buckets=groups, files=files)


def _others(lower: Lower, largest: ops.Program, chosen: Mapping[str, int]) -> Iterator[ops.Program]:
    for name, values in largest.bucket_values.items():
        if name in chosen:
            continue
        for value in values[:-1]:
            try:
                program = lower(own := {**chosen, name: value})
            except GpuflowError as error:
                error.message += f" (in the bucket where {name} is {value})"
                raise
            yield program
            yield from _others(lower, program, own)
        chosen = {**chosen, name: values[-1]}


def _refuse_state(program: ops.Program) -> None:
    for state in program.written_state:
        name = next(iter(program.bucket_values))
        raise SpecError(
            f"the state '{state.name}' is written, and each bucket of '{name}' would have its own; "
            f"give '{name}' one value",
            state.location,
        )


def _check_kinds(largest: ops.Program, groups: Sequence[Sequence[ops.Program]], where: Cursor) -> None:
    """One param may choose by the inputs' shapes, and one by the number of samples."""
    names = list(largest.bucket_values)
    by_batch = [it for it in names if any(len({one.params[it] for one in group}) > 1 for group in groups)]
    for name in names:
        with where["params"][name]:
            if name not in by_batch:
                if len(names) - len(by_batch) > 1:
                    raise SpecError("only one param with 'buckets' may set the shapes of the inputs")
                _check_lengths(name, largest, [program for group in groups for program in group])
            elif len(by_batch) > 1 or any(len({one.rows for one in it}) < len(it) for it in groups):
                raise SpecError(
                    f"nothing could choose among the buckets of '{name}': each must give an input another "
                    "shape, or else the batch another size"
                )
            elif name not in batch_params(largest, where.value):
                raise SpecError(
                    f"'{name}' sets the batch's size and is used as a value too, so a sample's result would "
                    "depend on how many share its batch; give it one value"
                )


def _check_lengths(name: str, largest: ops.Program, programs: Sequence[ops.Program]) -> None:
    if largest.mixes_samples:
        raise SpecError(
            f"the buckets of '{name}' change which samples share a batch, and 'across_samples' lets that "
            "change their results; give it one value"
        )
    for program in programs:
        if (program.inputs, program.outputs) != (largest.inputs, largest.outputs):
            raise SpecError(f"the buckets of '{name}' must have the same inputs and outputs")
        for end in (*program.inputs, *program.outputs):
            own, most = program.endpoints[end].port, largest.endpoints[end].port
            if own.shape != most.shape and own.fit not in (None, "pad"):
                raise SpecError(
                    f"'{end}' is resized, so every bucket of '{name}' would hold every picture; "
                    "use 'fit: pad'"
                )
            if own.shape != most.shape and (own.window or own.join):
                raise SpecError(f"all pieces of a file have one size, so '{end}' cannot follow '{name}'")
            alike = len(own.shape) == len(most.shape) and replace(own, shape=most.shape) == most
            if not alike or any(a > b for a, b in zip(own.shape, most.shape, strict=True)):
                raise SpecError(
                    f"'{end}' is {describe_port(own)} where {name} is {program.params[name]}, and "
                    f"{describe_port(most)} in the last bucket; only its sizes may differ, and they must grow"
                )

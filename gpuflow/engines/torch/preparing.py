"""From an exported program to the script that runs it at one node's shapes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from gpuflow.engines.torch import fusions, rewrites, script
from gpuflow.engines.torch.aliases import Aliases
from gpuflow.engines.torch.folding import fold_constants
from gpuflow.engines.torch.graph import Graph, draws, example
from gpuflow.engines.torch.indexes import flag_failures
from gpuflow.errors import SpecError

#: What is to run the script: PyTorch's own kernels on either, Inductor, or another engine.
Runtime: TypeAlias = Literal["cpu", "cuda", "inductor", "onnx"]


@dataclass(frozen=True)
class Usage:
    """How a node uses a program. Its tensors go by position."""

    model: str
    #: With None for an axis that varies.
    shapes: Sequence[Sequence[int | None]]
    outputs: Sequence[int]
    writes: Collection[int] = ()
    #: Whether the node has a flag for failures.
    is_checked: bool = False
    #: Weights that no file has given a value.
    missing: Collection[str] = ()
    #: The user has its source, and can change it.
    is_users: bool = True


def prepare(program: Any, usage: Usage, runtime: Runtime) -> script.Script:
    graph = Graph(program, usage.shapes, usage.outputs)
    graph.drop_unused()
    _check_weights(graph, usage)
    rewrites.use_one_spelling(graph)
    _protect_inputs(graph, usage)
    fold_constants(graph)
    rewrites.drop_idle_masks(graph)
    rewrites.fold_scales(graph)
    if any_layout := rewrites.free_the_layout(graph):
        rewrites.select_early(graph)
    if any_layout and runtime != "onnx":
        rewrites.multiply_patches(graph)
        rewrites.merge_projections(graph)
        rewrites.put_channels_last(graph)
        if runtime == "cuda":
            fusions.fuse_activations(graph)
            fusions.fuse_norms(graph)
    flags_failures = usage.is_checked and flag_failures(graph)
    graph.drop_unused()
    repeatable = not any(draws(it) or free_unbacked_symbols(example(it)) for it in _calls(graph.fx))
    source, constants = script.write(graph.fx, graph.inputs)
    return script.Script(source, constants, list(guards_of(program)), repeatable, flags_failures)


def _check_weights(graph: Graph, usage: Usage) -> None:
    aliases = Aliases(graph.fx)
    for node, name in graph.weights.items():
        if node.users and aliases.is_written(node):
            remedy = "if an input is cut, bind its whole buffer"
            if usage.is_users:
                remedy = "call .eval() before exporting it, and pass state in as an input that it 'writes'"
            raise SpecError(f"{usage.model} changes its own '{name}' as it runs: {remedy}")
        if node.users and name in usage.missing:
            raise SpecError(
                f"{usage.model} has no weights for '{name.partition('.')[2]}', so its results would be "
                "random: give the option 'class' that it was trained as, or bind another output "
                "(`gpuflow new --from` writes a pipeline to edit)"
            )


def _protect_inputs(graph: Graph, usage: Usage) -> None:
    """The model changes a copy of each input that the node does not let it write."""
    aliases, first = Aliases(graph.fx), next(graph.calls(), graph.output)
    for position, node in enumerate(graph.inputs):
        if aliases.is_written(node) and position not in usage.writes:
            copy = graph.add(first, torch.ops.aten.clone.default, node, like=node)
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)


def _calls(graph: Any) -> Iterator[Any]:
    for node in graph.nodes:
        if node.op == "call_function":
            yield node
        for body in node.args:
            for module in body.modules() if isinstance(body, torch.fx.GraphModule) else ():
                yield from module.graph.nodes


def guards_of(program: Any) -> Iterator[str]:
    """PyTorch spells an input by its place among the arguments of ``forward``."""
    given = [it.arg for it in program.graph_signature.input_specs if it.kind.name == "USER_INPUT"]
    tensors = [it.name for it in given if not hasattr(it, "value")]
    spelled = [
        repr(it.value) if hasattr(it, "value") else f"inputs[{tensors.index(it.name)}]" for it in given
    ]
    positional, keywords = torch.utils._pytree.tree_unflatten(spelled, program.call_spec.in_spec)
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    by_name = dict(zip(names, positional, strict=False)) | keywords | {"flat_args": spelled}
    for guard in program._guards_code:
        for path, text in torch.utils._pytree.tree_leaves_with_path(by_name):
            guard = guard.replace(f"L{torch.utils._pytree.keystr(path)}", text)
        if "L[" not in guard:
            yield guard
    sizes: dict[Any, str] = {}
    for node in program.graph.find_nodes(op="placeholder"):
        for axis, size in enumerate(example(node).shape if node.name in tensors else ()):
            if isinstance(size, torch.SymInt):
                own, symbol = f"inputs[{tensors.index(node.name)}].shape[{axis}]", size.node.expr
                if sizes.setdefault(symbol, own) != own:
                    yield f"{own} == {sizes[symbol]}"
                elif span := program.range_constraints.get(symbol):
                    # PyTorch records 2 for an axis that also takes 0 and 1.
                    low, high = int(span.lower), float(span.upper)
                    yield from [f"{own} >= {low}"] * (low > 2)
                    yield from [f"{own} <= {high:.0f}"] * math.isfinite(high)

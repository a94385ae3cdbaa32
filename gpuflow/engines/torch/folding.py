"""Computes once what does not depend on a graph's inputs, such as masks and tables of positions."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from gpuflow.engines.torch.aliases import Aliases
from gpuflow.engines.torch.graph import Graph, constant_of, draws, is_opaque


def fold_constants(graph: Graph) -> None:
    aliases, varying = (
        Aliases(graph.fx),
        {*graph.inputs, *(it for it in graph.calls() if is_opaque(it) or draws(it))},
    )
    while True:
        _spread(graph, aliases, varying)
        values = {it: constant_of(it) for it in graph.fx.nodes if constant_of(it) is not None}
        if not (failed := _evaluate(graph, varying, values)):
            break
        varying.add(failed)  # it may need a GPU; if not, its error comes with the first item

    def stored(value: Any) -> Any:
        return graph.constant(value) if isinstance(value, torch.Tensor) else value

    for node in reversed(list(graph.calls())):
        if node not in varying:
            graph.replace(node, map_aggregate(values[node], stored) if node.users else None)
    graph.drop_unused()


def _spread(graph: Graph, aliases: Aliases, varying: set[Node]) -> None:
    """Memory is made anew in each run if a step that runs writes it, or reads it before its last write."""
    known = 0
    while known != len(varying):
        known, renewed = len(varying), set[Node]()
        for node in graph.calls():
            if node in varying or not varying.isdisjoint(node.all_input_nodes):
                varying.add(node)
                early = (it for it in node.all_input_nodes if aliases.is_written_after(it, node))
                renewed.update(map(aliases.group, (*early, *aliases.changed_by(node))))
        for node in graph.calls():
            if not renewed.isdisjoint(map(aliases.group, (node, *aliases.changed_by(node)))):
                varying.add(node)


def _evaluate(graph: Graph, varying: set[Node], values: dict[Node, Any]) -> Node | None:
    """Gives the first node that fails."""
    for node in graph.calls():
        if node not in varying:
            given, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            given, keywords = map_aggregate((given, keywords), _on_host)
            with contextlib.suppress(Exception), torch.no_grad():
                values[node] = node.target(*given, **keywords)
            if node not in values:
                return node
    return None


def _on_host(value: Any) -> Any:
    return torch.device("cpu") if isinstance(value, torch.device) else value

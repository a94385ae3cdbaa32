"""Which values of a graph may share memory, and which of that memory is written in place."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import networkx as nx
import torch
from torch.fx import Node

from gpuflow.engines.torch.graph import arguments, example, is_higher_order, is_operator, name_of

#: These may return a view of an argument, though their schemas do not say so.
_UNDECLARED_VIEWS = frozenset({
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "cartesian_prod", "einsum", "meshgrid",
    "sum_to_size", "type_as", "unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes", "_unsafe_view",
    "conj_physical", "to_dense",
})  # fmt: skip
_NORMS = {"batch_norm": "training", "native_batch_norm": "training", "instance_norm": "use_input_stats"}


class Aliases:
    def __init__(self, graph: Any) -> None:
        self._groups: Any = nx.utils.UnionFind(graph.nodes)
        self._position = {node: at for at, node in enumerate(graph.nodes)}
        writes = []
        for node in graph.nodes:
            for other, is_shared, is_written in _effects(node):
                if is_shared:
                    self._groups.union(node, other)
                if is_written:
                    writes.append((other, self._position[node]))
        self._last_write = {self._groups[node]: position for node, position in writes}

    def group(self, node: Node) -> Any:
        return self._groups[node]

    def share(self, new: Node, old: Node) -> None:
        """For a node that takes another's place."""
        self._groups.parents[new] = self._groups[old]

    def is_written(self, node: Node) -> bool:
        return self._groups[node] in self._last_write

    def is_written_after(self, node: Node, reader: Node) -> bool:
        return self._last_write.get(self._groups[node], -1) > self._position[reader]

    def changed_by(self, node: Node) -> Iterator[Node]:
        return (other for other, _, is_written in _effects(node) if is_written)


def _effects(node: Node) -> Iterator[tuple[Node, bool, bool]]:
    """An argument, whether the result may share its memory, and whether it is written."""
    if node.target is operator.getitem:
        yield node.args[0], True, False
    elif is_higher_order(node, "wrap_with_autocast"):  # the only kind of body that may write
        body = node.args[4].graph
        inner, returned = Aliases(body), body.output_node().all_input_nodes
        for own, operand in zip(body.find_nodes(op="placeholder"), node.args[5:], strict=True):
            if isinstance(operand, Node):
                yield operand, inner.group(own) in map(inner.group, returned), inner.is_written(own)
    elif is_operator(node.target):
        given, name = arguments(node), name_of(node)
        for parameter in node.target._schema.arguments:
            declared = parameter.alias_info
            is_shared = (declared is not None or name in _UNDECLARED_VIEWS) and not _copies(
                node, parameter.name
            )
            is_written = declared is not None and declared.is_write
            if name in _NORMS and parameter.name.startswith("running_"):
                is_written = given[_NORMS[name]]
            for other in torch.utils._pytree.tree_leaves(given[parameter.name]):
                if isinstance(other, Node) and (is_shared or is_written):
                    yield other, is_shared, is_written


def _copies(node: Node, parameter: str) -> bool:
    """Whether an operator that may return a view is sure to give new memory here."""
    name = name_of(node)
    if name == "einsum":
        return len(node.args[1]) > 1
    if name not in ("to", "type_as", "contiguous") or (source := example(node.args[0])) is None:
        return False
    if name == "contiguous":
        return str(source.stride()) != str(example(node).stride())
    return bool(parameter != "self" or source.dtype != example(node).dtype)

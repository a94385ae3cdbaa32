"""Turns an index that is out of range into a flag. On a GPU it would end all use of the device."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from gpuflow.engines.torch.aliases import Aliases
from gpuflow.engines.torch.graph import Graph, arguments, constant_of, example, name_of, set_argument
from gpuflow.engines.torch.reading import ASSERTING, INDEXING

aten = torch.ops.aten


def flag_failures(graph: Graph) -> bool:
    """Adds a last output, which is 1 if an index or an assertion has failed. False if none can."""
    aliases = Aliases(graph.fx)
    wrong: list[Node] = []
    clamped: dict[tuple[Node, Any, bool], Node] = {}

    def checked(node: Node, index: Node, size: Any, wraps: bool) -> Node:
        values = constant_of(index)
        if (
            values is not None
            and isinstance(size, int)
            and ((values >= -size * wraps) & (values < size)).all()
        ):
            return index
        if (index, size, wraps) not in clamped or aliases.is_written(index):
            low, high = (
                (-size * wraps, size - 1)
                if isinstance(size, int)
                else (graph.add(node, operator.mul, size, -wraps), graph.add(node, operator.sub, size, 1))
            )
            clamped[index, size, wraps] = safe = graph.add(node, aten.clamp.default, index, low, high)
            wrong.append(graph.add(node, aten.ne.Tensor, safe, index))
        return clamped[index, size, wraps]

    for node in graph.calls():
        if (name := name_of(node).rstrip("_")) == ASSERTING:
            wrong.append(graph.add(node, aten.logical_not.default, node.args[0]))
            graph.fx.erase_node(node)
        elif name in INDEXING:
            key, wraps = INDEXING[name]
            given = arguments(node)
            safe = [
                index if size is None else checked(node, index, size, wraps)
                for index, size in _indexes(graph, node, given, key)
            ]
            set_argument(node, key, safe[0] if isinstance(given[key], Node) else safe)
    if not wrong:
        return False
    end = graph.output
    flags = graph.add(end, aten.cat.default, [graph.add(end, aten.reshape.default, it, [-1]) for it in wrong])
    failed = graph.add(end, aten.to.dtype, graph.add(end, aten.any.default, flags), torch.int32)
    end.args = ([*end.args[0], failed],)
    return True


def _indexes(graph: Graph, node: Node, given: dict[str, Any], key: str) -> Iterator[tuple[Any, Any]]:
    """Each index, and the size of its axis. None where there is nothing to check."""
    tensor = node.args[0]

    def size(axis: int) -> Any:
        shape = getattr(example(tensor), "shape", None)
        if shape is not None and (not shape or isinstance(shape[axis], int)):
            return shape[axis] if shape else 1
        return graph.add(node, aten.sym_size.int, tensor, axis)

    if not isinstance(given[key], Node):
        axis = 0
        for index in given[key]:
            is_mask = index is not None and example(index).dtype in (torch.bool, torch.uint8)
            yield index, None if index is None or is_mask else size(axis)
            axis += example(index).ndim if is_mask else 1
    elif "num_classes" in given:
        yield given[key], None if given["num_classes"] == -1 else given["num_classes"]
    elif name_of(node).startswith("take") and given.get("dim") is None:
        yield given[key], graph.add(node, aten.sym_numel.default, tensor)
    else:
        yield given[key], size(given.get("dim", 0))

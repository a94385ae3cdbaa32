"""The pipeline's nodes as a networkx graph."""

from __future__ import annotations

import networkx as nx

from gpuflow import ops
from gpuflow.plan import hazards


def _owner(op: ops.BaseOp) -> str:
    if isinstance(op, ops.Copy) and op.stages:
        return op.stages
    return op.node or op.name.partition(" (")[0]


def graph_of(program: ops.Program) -> nx.DiGraph[str]:
    """Nodes have ``kind`` and ``location``; edges have ``reasons``. A loop's nodes appear as one pass."""
    graph: nx.DiGraph[str] = nx.DiGraph(name=program.name)
    for name, node in program.nodes.items():
        graph.add_node(name, kind=node.kind, location=str(node.location))

    def join(earlier: str, later: str, reason: str) -> None:
        if earlier == later or earlier not in graph or later not in graph:
            return
        if not graph.has_edge(earlier, later):
            graph.add_edge(earlier, later, reasons=[])
        if reason not in (reasons := graph.edges[earlier, later]["reasons"]):
            reasons.append(reason)

    # A loop or branch is a node only if it has a condition or a swap of its own.
    flat = [
        op
        for op in (*(program.setup.written if program.setup else ()), *program.written)
        if op.uses or op.node
    ]
    owners = [_owner(op) for op in flat]
    for op in flat:
        if isinstance(op, ops.Control) and not op.node:
            graph.add_node(op.name, kind=op.kind, location=str(op.location))
    for op, owner, needs in zip(flat, owners, hazards.within_item(flat), strict=True):
        for use in op.uses:
            buffer = use.region.buffer
            if buffer.name in program.endpoints and buffer.memory != "module":
                for name in (buffer.name, use.region.label.partition("[")[0]):
                    join(name, owner, "allocates")
        for earlier, reasons in needs.items():
            for reason in reasons:
                join(owners[earlier], owner, str(reason))
    for name, node in program.nodes.items():
        for earlier_name in node.after:
            join(earlier_name, name, "'after'")
        if node.kind == "allocate":
            join(program.endpoints[name].region.buffer.name, name, "view")
    return graph

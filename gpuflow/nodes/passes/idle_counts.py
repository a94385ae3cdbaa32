"""Leaves out the counts that follow a value and that nothing comes to need, as most do not."""

from __future__ import annotations

from collections.abc import Sequence, Set

from gpuflow.compute.stages import Stage, Statement
from gpuflow.nodes.pending import Linked, leaves, with_stages
from gpuflow.tensor import Buffer


def without_idle_counts(programs: Sequence[list[Linked]], counts: Set[Buffer]) -> list[list[Linked]]:
    if not counts:
        return list(programs)
    #: What each count is made from; under None, what everything else is.
    sources: dict[Buffer | None, set[Buffer]] = {}

    def count_of(stage: Stage) -> Buffer | None:
        return next((it.buffer for it in stage.writes if it.buffer in counts), None)

    statements = (it for program in programs for it in leaves(program) if isinstance(it, Statement))
    for stage in (stage for statement in statements for stage in statement.stages):
        sources.setdefault(count_of(stage), set()).update(it.buffer for it in stage.reads)
    pending = list(sources.pop(None, ()))
    while pending:
        pending += sources.pop(pending.pop(), ())
    return [with_stages(it, lambda stage: [stage] * (count_of(stage) not in sources)) for it in programs]

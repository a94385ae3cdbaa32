"""The settings that shape a plan. None of them changes a result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from gpuflow.errors import UsageError, suggest

Rewrite: TypeAlias = Literal[
    "fuse",
    "merge-copies",
    "gather-kernel",
    "small-copies",
    "programmatic-launch",
    "graph-loop",
    "graph-branch",
    "swap-addresses",
    "lone-item",
    "item-groups",
]
REWRITES: dict[Rewrite, str] = {
    "fuse": "neighbouring compute statements share kernels, and what nothing else reads is not stored",
    "merge-copies": "a run of small independent copies becomes one batch",
    "gather-kernel": "a batch of small copies becomes one kernel",
    "small-copies": "a small copy, upload or download becomes a kernel in the graph",
    "programmatic-launch": "a small kernel is launched while the one before it runs, and waits on the GPU",
    "graph-loop": "a repeat becomes a conditional graph node",
    "graph-branch": "an if, or the choice of a bucket, becomes conditional graph nodes",
    "swap-addresses": "a loop's swap changes the addresses that a pass uses, and moves data once at most",
    "lone-item": "an item that runs alone replays graphs without the events between items",
    "item-groups": "a fast stream of small items launches one graph for several of them",
}
MOST_STREAMS = 32
MOST_IN_FLIGHT = 64
#: Capture into a given graph, data on edges and conditional nodes all came with this version of CUDA.
GRAPH_DRIVER = (12, 3)
#: And with this one, kernels that set the arguments of other kernels.
UPDATE_DRIVER = (12, 4)


@dataclass(frozen=True)
class Options:
    #: At most this many streams for each item.
    streams: int | None = None
    #: Chosen from sizes when None.
    in_flight: int | None = None
    graph: bool = True
    #: One stream, one item, no graph, rewrite or reuse of memory, and a wait after each step.
    serial: bool = False
    #: Rewrites that are switched off.
    disable: frozenset[str] = frozenset()
    outputs_on: Literal["host", "device"] = "host"
    #: Unused bytes on both sides of every buffer.
    guard: int = 0
    #: Nodes, loops and branches whose work turned out not to be recordable in a graph.
    direct: frozenset[str] = frozenset()
    #: Stands in for the choice from sizes. Unlike ``in_flight``, it gives way when memory is short.
    preferred_in_flight: int | None = None
    #: The version of CUDA that the driver serves. The default stands in where there is none.
    driver: tuple[int, int] = UPDATE_DRIVER

    def __post_init__(self) -> None:
        for name, most in (
            ("streams", 1024),
            ("in_flight", MOST_IN_FLIGHT),
            ("preferred_in_flight", MOST_IN_FLIGHT),
        ):
            value = getattr(self, name)
            if value is not None and not (type(value) is int and 1 <= value <= most):
                raise UsageError(
                    f"{name.replace('_', '-')} must be a whole number from 1 to {most}, not {value!r}"
                )
        if self.outputs_on not in ("host", "device"):
            raise UsageError(f"outputs_on is 'host' or 'device', not {self.outputs_on!r}")
        for name in sorted(self.disable - REWRITES.keys()):
            raise UsageError(f"unknown rewrite '{name}'{suggest(name, REWRITES)}")
        if self.serial and max(self.streams or 1, self.in_flight or 1) > 1:
            raise UsageError(
                "serial means one stream and one item in flight; leave out streams and in-flight"
            )

    def resolved(self) -> Options:
        """With all that ``serial`` and the driver imply spelt out."""
        if not self.serial:
            return replace(self, graph=self.graph and self.driver >= GRAPH_DRIVER)
        return replace(self, streams=1, in_flight=1, graph=False, disable=frozenset(REWRITES))

    def allows(self, rewrite: Rewrite) -> bool:
        return rewrite not in self.disable

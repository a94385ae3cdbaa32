"""What ``gpuflow tune`` tries. Each candidate is the best settings so far, with one thing changed."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from gpuflow import ops
from gpuflow.engines import registry
from gpuflow.errors import Location
from gpuflow.plan.model import Plan
from gpuflow.plan.render import rewrites_of
from gpuflow.runtime.tuned import KernelSettings, ModelSettings, Settings
from gpuflow.tools.workload import Workload

#: What was changed, for people; and the settings with that change.
Candidate: TypeAlias = tuple[str, Settings]
#: A kernel with more combinations than this has its block and each macro searched in turn.
_MOST_COMBINATIONS = 32
_STREAMS = (1, 2, 4, 8)
_IN_FLIGHT = (1, 2, 3, 4, 6, 8)
#: The key for the block, among those for macros.
_BLOCK = None


def for_kernels(program: ops.Program, best: Callable[[], Settings]) -> Iterator[Candidate]:
    """The copies of one node that a ``for`` makes are tuned together."""
    groups: dict[tuple[Location | None, str], list[ops.Launch]] = defaultdict(list)
    for op in program.find(ops.Launch):
        if op.block_candidates or op.define_candidates:
            groups[op.location, repr((op.block_candidates, op.define_candidates))].append(op)
    for group in groups.values():
        first = group[0]
        title = first.name if len(group) == 1 else f"{first.name} .. {group[-1].name}"
        written: dict[str | None, Any] = {_BLOCK: first.block, **dict(first.module.source.defines)}
        axes: dict[str | None, list[Any]] = {}
        for key, values in ((_BLOCK, first.block_candidates), *first.define_candidates.items()):
            # None stands for the value as written.
            others = [it for it in values if (it if key else (*it, 1, 1)[:3]) != written.get(key)]
            axes[key] = [None, *dict.fromkeys(others)]
        together = math.prod(map(len, axes.values())) <= _MOST_COMBINATIONS
        for keys in [list(axes)] if together else [[key] for key in axes]:
            start = best().kernels.get(first.name, KernelSettings())
            for values in list(itertools.product(*(axes[key] for key in keys)))[1:]:
                chosen: dict[str | None, Any] = {
                    key: value for key, value in zip(keys, values, strict=True) if value is not None
                }
                own = KernelSettings(
                    block=chosen.get(_BLOCK, start.block),
                    defines=start.defines | {key: value for key, value in chosen.items() if key},
                )
                kernels = best().kernels | {op.name: own for op in group}
                yield f"{title}: {describe(own)}", best().model_copy(update={"kernels": kernels})


def for_models(workload: Workload, best: Callable[[], Settings]) -> Iterator[Candidate]:
    """The other engines that are installed, where the node leaves the choice open; and ``compile``."""
    requests = {op.node or op.name: op.request for op in workload.program.find(ops.Infer)}
    for name, request in requests.items():
        engines = registry.installed_for(request, workload.ordinal)
        choices = {it: ModelSettings(engine=it) for it in engines[1:] if "compile" not in request.options}
        if "torch" in engines and "compile" not in request.options:
            choices["torch, compiled"] = ModelSettings(engine="torch", compile=True)
        for title, own in choices.items():
            yield f"{name}: {title}", best().model_copy(update={"models": best().models | {name: own}})


def describe(settings: KernelSettings) -> str:
    block = [f"block {list(settings.block)}"] if settings.block else []
    return ", ".join([*block, *(f"{name}={value}" for name, value in settings.defines.items())])


def for_schedule(
    workload: Workload, best: Callable[[], Settings], plan: Callable[[], Plan]
) -> Iterator[Candidate]:
    """None on the CPU, where a schedule makes no difference; and none for what the user's flags fix."""
    given = workload.options
    if workload.ordinal is None or given.serial:
        return

    def changed(**update: Any) -> Settings:
        return best().model_copy(update=update)

    streams, in_flight = plan().schedule.stream_count, plan().in_flight
    for count in () if given.streams else reversed(_STREAMS):
        if count < streams:
            yield f"--streams {count}", changed(streams=count)
    for count in () if given.in_flight else _IN_FLIGHT:
        if count != in_flight:
            yield f"--in-flight {count}", changed(in_flight=count)
    for name in sorted({name for step in plan().schedule.walk() for name in rewrites_of(step)}):
        yield f"--disable {name}", changed(disable=(*best().disable, name))
    if any(segment.graph for segment in plan().schedule.segments):
        yield "--no-graph", changed(graph=False)

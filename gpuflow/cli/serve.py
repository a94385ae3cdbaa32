"""``gpuflow serve``: checks the flags, and loads the pipelines."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpuflow.cli import flags
from gpuflow.engines import libraries
from gpuflow.errors import UsageError, suggest
from gpuflow.jobs.assignments import assignments
from gpuflow.nodes.lower import name_of
from gpuflow.pipeline import Pipeline, parse_devices
from gpuflow.plan.options import Options
from gpuflow.runtime import definition, machines
from gpuflow.runtime.executor import Executor
from gpuflow.serve import sockets
from gpuflow.serve.batches import with_small_batches
from gpuflow.serve.settings import TOKEN_VARIABLE, Settings
from gpuflow.spec import validation
from gpuflow.threads import cores
from gpuflow.tools.workload import Workload

_SIZE = re.compile(r"(\d{1,12})\s*(?:([kmg])(i?)b?|b)?", re.IGNORECASE)
_MOST_USUAL_WORKERS = 8


def settings_from(max_body: str, workers: int | None, **given: Any) -> Settings:
    if not ((size := _SIZE.fullmatch(max_body.strip())) and int(size[1])):
        raise UsageError(f"--max-body is '{max_body}'; expected a number of bytes, or a size such as 64MiB")
    nbytes = int(size[1]) * (1024 if size[3] else 1000) ** " kmg".index((size[2] or " ").lower())
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{TOKEN_VARIABLE} must be printable ASCII, since clients send it in a header")
    if token and given["is_open"]:
        raise UsageError(f"--open lets anyone in, and {TOKEN_VARIABLE} is set; leave one of them out")
    settings = Settings(**given, max_body=nbytes, token=token, workers=workers or 0)
    sockets.resolved(settings)
    return settings


def show(
    settings: Settings,
    sources: Sequence[str],
    params: Sequence[str],
    shares_state: bool,
    options: Options,
    backend: str,
    device: str | None,
    decode: str,
) -> None:
    for module in ("aiohttp", "uvloop", "prometheus_client", *["grpc"] * (settings.grpc_port is not None)):
        if not libraries.installed(module):
            libraries.require(module, "gpuflow serve")
    from gpuflow.serve.server import serve

    ordinals, pipelines = parse_devices(device), _loaded(sources, params)
    backend = machines.choose_backend("cuda" if backend == "auto" and any(ordinals) else backend)
    machines.check_decode(decode, backend)
    for pipeline in pipelines:
        _require_servable(pipeline, shares_state)
    if not settings.workers:
        is_stateful = any(it.program.written_state for it in pipelines)
        usual = 1 if is_stateful or backend == "cpu" else cores() * 3 // 8
        settings = replace(settings, workers=max(1, min(usual, _MOST_USUAL_WORKERS)))

    def start(workload: Workload) -> Executor:
        schedule = {
            name: getattr(options, name) for name in ("streams", "in_flight", "graph", "serial", "disable")
        }
        return workload.pipeline.compile(backend, device=device, decode=decode, **schedule)

    serve(
        settings,
        [Workload(it, ordinals[0] if backend == "cuda" else None, options) for it in pipelines],
        start,
    )


def _loaded(sources: Sequence[str], params: Sequence[str]) -> list[Pipeline]:
    """A param goes to every pipeline that has it, and ``NAME.param`` to one."""
    declared: dict[str, list[str]] = {}
    for source in sources:
        spec = validation.validate(document := definition.read(source)[0])
        if (name := name_of(spec, document)) in declared:
            raise UsageError(f"two pipelines are called '{name}'; give {source} another 'name'")
        declared[name] = list(spec.params)
    given = assignments(params, "--param")
    known = {key for name, own in declared.items() for it in own for key in (it, f"{name}.{it}")}
    for key in given.keys() - known:
        raise UsageError(f"no pipeline has the param '{key}'{suggest(key, sorted(known))}")
    pipelines = []
    for source, (name, own) in zip(sources, declared.items(), strict=True):
        chosen = {it: given[key] for it in own for key in (it, f"{name}.{it}") if key in given}
        pipeline = flags.load(source, [f"{key}={it}" for key, it in chosen.items()])
        pipelines.append(with_small_batches(pipeline))
    return pipelines


def _require_servable(pipeline: Pipeline, shares_state: bool) -> None:
    program = pipeline.program
    if not program.outputs:
        raise UsageError(f"'{pipeline.name}' has no 'outputs', so a request would get nothing")
    for state in () if shares_state else program.written_state:
        raise UsageError(
            f"the state '{state.name}' is written, so one client's requests would change another's results; "
            "if that is meant, add --shared-state",
            state.location,
        )

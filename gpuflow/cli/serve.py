"""``gpuflow serve``: checks the flags, and loads the pipelines."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpuflow.cli import flags, groups
from gpuflow.engines import libraries
from gpuflow.errors import UsageError, suggest
from gpuflow.jobs.assignments import assignments
from gpuflow.nodes.lower import name_of
from gpuflow.pipeline import Pipeline, parse_devices
from gpuflow.plan.options import Options
from gpuflow.runtime import definition, machines
from gpuflow.serve import sizing, sockets
from gpuflow.serve.settings import TOKEN_VARIABLE, Settings
from gpuflow.spec import validation
from gpuflow.tools.workload import Workload

_SIZE = re.compile(r"(\d{1,12})\s*(?:([kmg])(i?)b?|b)?", re.IGNORECASE)


def settings_from(max_body: str, **given: Any) -> Settings:
    if not ((size := _SIZE.fullmatch(max_body.strip())) and int(size[1])):
        raise UsageError(f"--max-body is '{max_body}'; expected a number of bytes, or a size such as 64MiB")
    nbytes = int(size[1]) * (1024 if size[3] else 1000) ** " kmg".index((size[2] or " ").lower())
    token = os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise UsageError(f"{TOKEN_VARIABLE} must be printable ASCII, since clients send it in a header")
    if token and given["is_open"]:
        raise UsageError(f"--open lets anyone in, and {TOKEN_VARIABLE} is set; leave one of them out")
    settings = Settings(**given, max_body=nbytes, token=token)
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
    """Where ``settings`` has no workers or executors, their number is chosen here."""
    for module in ("aiohttp", "uvloop", "prometheus_client", *["grpc"] * (settings.grpc_port is not None)):
        if not libraries.installed(module):
            libraries.require(module, "gpuflow serve")
    from gpuflow.serve.server import serve

    ordinals, pipelines = parse_devices(device), loaded(sources, params)
    backend = machines.choose_backend(backend, ordinals)
    machines.check_decode(decode, backend)
    programs, ordinal = [it.program for it in pipelines], ordinals[0] if backend == "cuda" else None
    executors = settings.executors or min(
        sizing.usual_executors(programs, ordinal), settings.workers or sys.maxsize
    )
    workers = settings.workers or sizing.usual_workers(programs, ordinal, executors)
    if workers < executors:
        raise UsageError(f"each of {executors} executors needs a worker, and --workers is {workers}")
    for pipeline in pipelines:
        _require_servable(pipeline, shares_state, executors)
    serve(
        replace(settings, workers=workers, executors=executors),
        {source: Workload(it, ordinal, options) for source, it in zip(sources, pipelines, strict=True)},
        groups.as_keywords(options) | {"backend": backend, "device": device, "decode": decode},
    )


def loaded(sources: Sequence[str], params: Sequence[str]) -> list[Pipeline]:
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
        pipelines.append(sizing.with_small_batches(pipeline))
    return pipelines


def _require_servable(pipeline: Pipeline, shares_state: bool, executors: int) -> None:
    program = pipeline.program
    if not program.outputs:
        raise UsageError(f"'{pipeline.name}' has no 'outputs', so a request would get nothing")
    if program.written_state and executors > 1:
        raise UsageError(f"'{pipeline.name}' writes state, so it has one executor; leave out --executors")
    for state in () if shares_state else program.written_state:
        raise UsageError(
            f"the state '{state.name}' is written, so one client's requests would change another's results; "
            "if that is meant, add --shared-state",
            state.location,
        )
